/* The daemon serves one session at a time. Between two it finishes the calls that are under way, lets go of
 * all but the machines that still run, and exits once there are none. They die with it. */
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/microvm/daemon/daemon.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#define LOOK_INTERVAL_MS 500
#define REJOIN_DEADLINE_US ((int64_t)30 * 1000000)
#define REJOIN_POLL_US 2000

static int dir_fd = -1;

/* As in a power cut: the next server recovers what the guests had synced. */
static void on_termination(int number)
{
    (void)number;
    unlinkat(dir_fd, MACHINES_SOCKET, 0);
    _exit(EXIT_FAILURE);
}

/* Returns whether any machine is left. */
static bool sweep(struct daemon *daemon)
{
    list_for_each (struct lent, lent, &daemon->lent, link) {
        if (lent->sandbox && vm_fault(lent->sandbox->vm)) {
            lent->sandbox->mark.is_abandoned = true;
            microvm_sandbox_destroy(take_pointer(&lent->sandbox));
        }
        if (!lent->sandbox)
            machines_forget(daemon, lent);
    }
    return !list_is_empty(&daemon->lent);
}

static bool is_running(void *context, const char *folder)
{
    list_for_each (struct lent, lent, &((struct daemon *)context)->lent, link)
        if (text_equal(lent->sandbox->name, folder))
            return true;
    return false;
}

static int gather_survivors(struct daemon *daemon, struct error *err)
{
    int64_t deadline_us = monotonic_us() + REJOIN_DEADLINE_US;
    list_for_each (struct lent, lent, &daemon->lent, link) {
        struct vm *vm = lent->sandbox->vm;
        while (!vm_offers_channel(vm) && !vm_fault(vm) && monotonic_us() < deadline_us)
            usleep(REJOIN_POLL_US);
        if (!(lent->is_survivor = vm_offers_channel(vm)))
            vm_fail(vm, "its agent did not answer");
    }
    sweep(daemon);
    remains_close(&daemon->engine->remains);
    return remains_open(daemon->engine->dir, is_running, daemon, &daemon->engine->remains, err);
}

static void serve_session(struct daemon *daemon, int session_fd, struct machines_greeting greeting)
{
    if (daemon->engine && gather_survivors(daemon, &greeting.failure) == 0)
        greeting.failure.code = 0;
    message_send(session_fd, &greeting, sizeof greeting, NULL, 0);
    int fds[MESSAGE_MAX_FDS];
    while (!greeting.failure.code && message_receive(session_fd, &(char){0}, 1, fds) > 0)
        if (fds[0] >= 0)
            machines_answer(daemon, fds[0]);
    machines_await_answers(daemon);
}

/* -1 once there is nothing left to wait with. */
static int await_session(struct daemon *daemon, int listener_fd)
{
    int fd = -1;
    while (fd < 0 && sweep(daemon))
        if (poll(&(struct pollfd){listener_fd, POLLIN, 0}, 1, LOOK_INTERVAL_MS) > 0)
            fd = accept4(listener_fd, NULL, NULL, SOCK_CLOEXEC);
    return fd;
}

/* The lock lasts until the daemon exits. */
static int listen_in_folder(const char *dir, struct error *err)
{
    if (make_directories(dir, 0700, err) < 0)
        return error_result(err);
    dir_fd = open(dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int lock_fd = openat(dir_fd, MACHINES_LOCK, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (lock_fd < 0 || TEMP_FAILURE_RETRY(flock(lock_fd, LOCK_EX)) < 0 || ftruncate(lock_fd, 0) < 0)
        return error_errno(err, "lock %s/" MACHINES_LOCK, dir);
    dprintf(lock_fd, "%d\n", getpid());
    signal(SIGTERM, on_termination);
    unlinkat(dir_fd, MACHINES_SOCKET, 0);
    struct sockaddr_un address = machines_address(dir_fd);
    scoped_fd int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) < 0 ||
        fchmodat(dir_fd, MACHINES_SOCKET, 0600, 0) < 0 || listen(fd, 1) < 0)
        return error_errno(err, "listen on %s/" MACHINES_SOCKET, dir);
    return take_fd(&fd);
}

/* It would otherwise keep the process engine's mounts, and so their device numbers, once those have ended. */
static void leave_mounts(void)
{
    scoped_free char *mounts = xasprintf("%s/engine/mounts", engine_data_dir());
    if (unshare(CLONE_NEWNS) == 0)
        umount2(mounts, MNT_DETACH);
}

static const char *unless_empty(const char *text)
{
    return *text ? text : NULL;
}

/* The arguments are the data folder, the cache, --firecracker and --accel. */
int engine_machines_main(int argc, char **argv)
{
    int session_fd = MACHINES_FIRST_SESSION_FD;
    struct machines_setup setup;
    if (argc != 4 || fcntl(session_fd, F_SETFD, FD_CLOEXEC) < 0 ||
        message_receive(session_fd, &setup, sizeof setup, (int[MESSAGE_MAX_FDS]){0}) != sizeof setup)
        return EXIT_FAILURE;
    prctl(PR_SET_NAME, MACHINES_NAME);
    if (setup.logs_json)
        log_use_json();
    engine_set_first_id(setup.first_id);
    struct machines_greeting greeting = {MACHINES_PROTOCOL_VERSION, getpid(), .limits = setup.limits};
    struct engine_options options = {
        .cache_dir = argv[1], .firecracker = unless_empty(argv[2]), .accelerator = unless_empty(argv[3])};
    struct daemon daemon = {.lock = PTHREAD_MUTEX_INITIALIZER, .call_ended = PTHREAD_COND_INITIALIZER};
    list_init(&daemon.lent);

    struct error err;
    scoped_free char *dir = xasprintf("%s/microvm", argv[0]);
    scoped_fd int listener_fd = -1;
    if (engine_choose("microvm", &options, &err) == 0 && engine_set_data_dir(argv[0], &err) == 0)
        listener_fd = listen_in_folder(dir, &err);
    if (listener_fd >= 0)
        leave_mounts();
    if (listener_fd < 0 || microvm_open(dir, &setup.limits, &daemon.engine, &err) < 0)
        greeting.failure = err;
    else if (cgroups_shortfall(daemon.engine->cgroups))
        snprintf(greeting.shortfall, sizeof greeting.shortfall, "%s",
                 cgroups_shortfall(daemon.engine->cgroups));

    for (; session_fd >= 0; session_fd = await_session(&daemon, listener_fd)) {
        serve_session(&daemon, session_fd, greeting);
        close(session_fd);
    }
    if (listener_fd >= 0)
        unlinkat(dir_fd, MACHINES_SOCKET, 0);
    if (daemon.engine)
        microvm_close(daemon.engine);
    return greeting.failure.code ? EXIT_FAILURE : EXIT_SUCCESS;
}
