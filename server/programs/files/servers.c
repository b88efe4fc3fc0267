/* The daemon's servers. Between two of them it keeps the sandboxes' files, mounts and cgroups. */
#include "coppice/descriptors.h"
#include "programs/files/daemon.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>

/* An agent without a server makes a request twice a second. */
#define MAX_SILENT_SECONDS 15

static struct files_message deposit;
static int deposited_fds[MESSAGE_MAX_FDS];
static size_t deposited_count;
static atomic_uint silent_seconds;
static size_t sandbox_count;

void servers_note_life(void)
{
    silent_seconds = 0;
}

static void take_deposit(const struct files_message *message, const int fds[static MESSAGE_MAX_FDS])
{
    while (deposited_count)
        close(deposited_fds[--deposited_count]);
    for (; deposited_count < MESSAGE_MAX_FDS && fds[deposited_count] >= 0; deposited_count++)
        deposited_fds[deposited_count] = fds[deposited_count];
    deposit = *message;
    sys_files_set_limits(&message->limits);
}

static void forget_server(struct served *served)
{
    volume_unpin_all(served->volume);
    served->shown.numbers.count = 0;
}

static bool take_message(void)
{
    struct files_message message;
    int fds[MESSAGE_MAX_FDS];
    if (message_receive(FILES_SERVER_FD, &message, sizeof message, fds) != sizeof message)
        return false;
    switch ((enum files_message_type)message.type) {
    case FILES_MOUNT:
        connection_start(fds[0], volumes_serve);
        break;
    case FILES_SYS:
        sys_files_set_limits(&message.limits);
        sys_files_prepare(message.has_memory_cgroups ? fds[1] : -1,
                          message.has_pids_cgroups ? fds[1 + message.has_memory_cgroups] : -1);
        connection_start(fds[0], sys_files_serve);
        break;
    case FILES_DEPOSIT:
        take_deposit(&message, fds);
        break;
    case FILES_ATTACH:
        dup2(STDIN_FILENO, FILES_OFFER_FD);
        served_visit_all(forget_server);
        message_send(FILES_SERVER_FD, &deposit, sizeof deposit, deposited_fds, deposited_count);
        break;
    }
    return true;
}

static void count_sandbox(struct served *served)
{
    sandbox_count += *served->opening.own_dir != '\0';
}

/* SIGTERM is blocked, so one that came while it had a server counts now. */
static bool await_server(int signals_fd)
{
    sandbox_count = 0;
    served_visit_all(count_sandbox);
    scoped_fd int offered_fd = -1, own_fd = sandbox_count ? message_pair(&offered_fd) : -1;
    if (own_fd < 0 || dup2(own_fd, FILES_SERVER_FD) < 0 || dup2(offered_fd, FILES_OFFER_FD) < 0)
        return false;
    struct pollfd polled[] = {{signals_fd, POLLIN, 0}, {FILES_SERVER_FD, POLLIN, 0}};
    for (silent_seconds = 0; silent_seconds < MAX_SILENT_SECONDS; silent_seconds++)
        if (poll(polled, ARRAY_LENGTH(polled), 1000) > 0)
            return !polled[0].revents;
    return false;
}

void servers_serve(void)
{
    sigset_t ending;
    sigemptyset(&ending);
    sigaddset(&ending, SIGTERM);
    int signals_fd = signalfd(-1, &ending, SFD_CLOEXEC);
    dprintf(FILES_LOCK_FD, "%d %d\n", getpid(), FILES_PROTOCOL_VERSION);
    do {
        while (take_message())
            continue;
    } while (await_server(signals_fd));
    dup2(STDIN_FILENO, FILES_OFFER_FD);
    close(FILES_SERVER_FD);
}
