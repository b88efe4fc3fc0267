/* The agent's loop and its end of the channel.
 *
 * NEW -> SERVING <-> PARKED, and SERVING <-> ALONE
 * NEW: waits for WIRE_HELLO. It must not reap yet, since it does not know its commands.
 * PARKED: touches no pipe or file and reaps nothing, so its table stays true through the capture.
 * ALONE: the server has gone. Only deadlines are kept, so a command that fills its pipe waits.
 *
 * Writes to the channel block: the server always reads, and credit bounds what there is to write. */
#include "programs/agent/agent.h"

#include "coppice/egress.h"
#include "coppice/engine.h"
#include "coppice/fs.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#define READ_BYTES (384 * KIB)
#define HEARTBEAT_MS 500

struct buffer outgoing;

static struct buffer incoming;
static int epoll_fd = -1;
static enum {
    NEW,
    SERVING,
    PARKED,
    ALONE
} state;
static uint64_t last_id;

void require(bool condition)
{
    if (!condition)
        _exit(EXIT_FAILURE);
}

void send_reply(uint64_t id)
{
    wire_end(&outgoing, wire_begin(&outgoing, WIRE_REPLY, id));
}

void send_number(enum wire_type type, uint64_t id, uint64_t number)
{
    size_t frame = wire_begin(&outgoing, type, id);
    wire_put_number(&outgoing, number);
    wire_end(&outgoing, frame);
}

void send_failure(uint64_t id, const struct error *err)
{
    size_t frame = wire_begin(&outgoing, WIRE_FAILURE, id);
    wire_put_number(&outgoing, (uint64_t)err->code);
    wire_put_text(&outgoing, err->message);
    wire_end(&outgoing, frame);
}

void send_command(struct buffer *out, const struct wire_command *command)
{
    size_t frame = wire_begin(out, WIRE_COMMAND, 0);
    wire_put_command(out, command);
    wire_end(out, frame);
}

bool send_now(void)
{
    bool is_sent =
        !outgoing.length || write_all(ENGINE_AGENT_CHANNEL_FD, outgoing.data, outgoing.length) == 0;
    buffer_clear(&outgoing);
    return is_sent;
}

void watch_set(struct watch *watch, uint32_t events)
{
    if (watch->fd < 0 || events == watch->events)
        return;
    /* A hang-up is reported whatever the mask, so a descriptor of no interest has to leave the set. */
    int change = watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    struct epoll_event event = {.events = events, .data.ptr = watch};
    require(epoll_ctl(epoll_fd, events ? change : EPOLL_CTL_DEL, watch->fd, &event) == 0);
    watch->events = events;
}

void watch_close(struct watch *watch)
{
    watch_set(watch, 0);
    close_fd(&watch->fd);
}

/* Whatever an image has there came from the machine that built it. Without /etc, it goes without names. */
static void name_the_resolver(void)
{
    static const char path[] = "/etc/resolv.conf";
    unlink(path);
    write_file_at(AT_FDCWD, path, EGRESS_RESOLV_CONF, sizeof EGRESS_RESOLV_CONF - 1, 0644,
                  &(struct error){0});
}

static void greet(struct wire_frame *frame)
{
    require(frame->type == WIRE_HELLO && wire_get_number(&frame->payload, UINT64_MAX) == WIRE_VERSION);
    spawn_set_environment(&frame->payload);
    user_set_defaults(&frame->payload);
    struct wire_reader table = wire_get_blob(&frame->payload);
    require(wire_is_complete(&frame->payload));
    if (table.left)
        commands_restore(table);
    else
        name_the_resolver();
    listeners_open(WIRE_LOCAL_ENVD);
    /* Children may have exited before this process could be told. */
    commands_reap();
    state = SERVING;
}

static void park(uint64_t id)
{
    state = PARKED;
    files_park();
    struct error err;
    scoped_buffer struct buffer last_pid = {0};
    if (read_file_at(AT_FDCWD, "/proc/sys/kernel/ns_last_pid", 32, &last_pid, &err) < 0) {
        send_failure(id, &err);
        return;
    }
    size_t frame = wire_begin(&outgoing, WIRE_REPLY, id);
    wire_put_number(&outgoing, last_pid.length ? strtoull(last_pid.data, NULL, 10) : 0);
    commands_save(&outgoing);
    wire_end(&outgoing, frame);
}

/* In a restored virtual machine. The byte says that nothing sent from now on will be read by the old agent.
 */
static void renew(struct wire_reader *fds)
{
    dials_reset_on_close();
    require(close_range(ENGINE_AGENT_CHANNEL_FD + 1, ~0U, CLOSE_RANGE_CLOEXEC) == 0);
    while (fds->left)
        require(fcntl((int)wire_get_number(fds, INT32_MAX), F_SETFD, 0) == 0 && !fds->failed);
    require(write_all(ENGINE_AGENT_CHANNEL_FD, "", 1) == 0);
    execve("/proc/self/exe", (char *[]){"coppice-agent", NULL}, (char *[]){NULL});
    require(false);
}

static void go_alone(void)
{
    require(journal_has_memo());
    if (state == PARKED)
        files_resume();
    state = ALONE;
    dials_drop_all();
    transfers_drop_all();
    watchers_drop_streams();
    buffer_clear(&outgoing);
}

static void offer_new_channel(struct watch *channel)
{
    buffer_clear(&incoming);
    int ends[2];
    watch_set(channel, 0);
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 &&
            dup3(ends[0], channel->fd, O_CLOEXEC) >= 0 && dup2(ends[1], ENGINE_AGENT_OFFER_FD) >= 0);
    close(ends[0]);
    close(ends[1]);
    watch_set(channel, EPOLLIN);
}

/* Asking after its files also tells coppice-files that the sandbox still lives. */
static void await_next_server(void)
{
    for (int ready = 0; ready <= 0;) {
        require(statfs("/", &(struct statfs){0}) == 0);
        int due_ms = commands_expire();
        buffer_clear(&outgoing);
        ready = poll(&(struct pollfd){ENGINE_AGENT_CHANNEL_FD, POLLIN, 0}, 1,
                     due_ms < 0 ? HEARTBEAT_MS : MIN(due_ms, HEARTBEAT_MS));
    }
}

static void rejoin(struct wire_frame *frame)
{
    require(frame->type == WIRE_REJOIN && dup2(STDOUT_FILENO, ENGINE_AGENT_OFFER_FD) >= 0);
    journal_rejoin(frame, last_id);
    listeners_rearm();
    commands_reap();
    state = SERVING;
}

static void serve(struct wire_frame *frame)
{
    static void (*const handlers[])(struct wire_frame *) = {
        [WIRE_START] = commands_start,      [WIRE_CREDIT] = commands_credit,
        [WIRE_INPUT] = commands_input,      [WIRE_SIGNAL] = commands_signal,
        [WIRE_OPEN_READ] = transfers_open,  [WIRE_READ] = transfers_read,
        [WIRE_OPEN_WRITE] = transfers_open, [WIRE_WRITE] = transfers_write,
        [WIRE_CLOSE] = transfers_close,     [WIRE_FILE_REQUEST] = files_request,
        [WIRE_RESIZE] = commands_resize,    [WIRE_DIAL] = dials_open,
        [WIRE_DIAL_SEND] = dials_send,      [WIRE_DIAL_CREDIT] = dials_credit,
        [WIRE_HANG_UP] = dials_hang_up,     [WIRE_ACCEPT] = listeners_accept,
        [WIRE_MEMO] = journal_take_memo,    [WIRE_STORED] = journal_trim,
    };
    last_id = MAX(last_id, frame->id);
    if (state == NEW) {
        greet(frame);
    } else if (frame->type == WIRE_ALONE) {
        go_alone();
        buffer_append(&outgoing, frame->payload.next, frame->payload.left);
    } else if (state == ALONE) {
        rejoin(frame);
    } else if (state == PARKED && frame->type == WIRE_RENEW) {
        renew(&frame->payload);
    } else if (state == PARKED) {
        require(frame->type == WIRE_RESUME);
        files_resume();
        state = SERVING;
    } else if (frame->type == WIRE_PARK) {
        park(frame->id);
    } else if (frame->type < ARRAY_LENGTH(handlers) && handlers[frame->type]) {
        handlers[frame->type](frame);
    } else {
        require(false);
    }
}

static void read_channel(struct watch *channel, uint32_t events)
{
    (void)events;
    ssize_t length = read(channel->fd, buffer_reserve(&incoming, READ_BYTES), READ_BYTES);
    if (length < 0 && errno == EINTR)
        return;
    if (length <= 0) {
        go_alone();
        offer_new_channel(channel);
        return;
    }
    buffer_commit(&incoming, (size_t)length);

    struct wire_reader in = {.next = incoming.data, .left = incoming.length};
    struct wire_frame frame;
    int found;
    while ((found = wire_get_frame(&in, WIRE_MAX_REQUEST_BYTES, &frame)) > 0)
        serve(&frame);
    require(found == 0);
    buffer_consume(&incoming, incoming.length - in.left);
    if (!incoming.length && incoming.capacity > MIB)
        buffer_free(&incoming);
}

static void read_signals(struct watch *signals, uint32_t events)
{
    (void)events;
    struct signalfd_siginfo info;
    if (read(signals->fd, &info, sizeof info) > 0)
        commands_reap();
}

int main(void)
{
    /* Keeps even the sandbox's root from tracing the agent or taking its descriptors. */
    require(prctl(PR_SET_DUMPABLE, 0) == 0);
    require(signal(SIGCHLD, SIG_DFL) != SIG_ERR && fcntl(ENGINE_AGENT_CHANNEL_FD, F_SETFL, 0) == 0);
    umask(022);

    sigset_t child_exits;
    sigemptyset(&child_exits);
    sigaddset(&child_exits, SIGCHLD);
    static struct watch channel = {.fd = ENGINE_AGENT_CHANNEL_FD, .on_ready = read_channel};
    static struct watch signals = {.on_ready = read_signals};
    signals.fd = signalfd(-1, &child_exits, SFD_NONBLOCK | SFD_CLOEXEC);
    epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    require(signals.fd >= 0 && epoll_fd >= 0);
    watch_set(&channel, EPOLLIN);
    watch_set(&signals, EPOLLIN);

    for (;;) {
        int timeout_ms = state == SERVING ? commands_expire() : -1;
        send_now(); /* a failure shows as the end of the channel */

        /* One event at a time, so that a handler may free any watch. The kernel takes them in turn. */
        struct epoll_event event;
        if (state == ALONE)
            await_next_server();
        if (state != SERVING) {
            read_channel(&channel, EPOLLIN);
        } else if (epoll_wait(epoll_fd, &event, 1, timeout_ms) == 1) {
            struct watch *watch = event.data.ptr;
            watch->on_ready(watch, event.events);
        }
    }
}
