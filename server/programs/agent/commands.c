/* Running commands: their input, output, deadlines and ends, and the table that carries them to a child. */
#include "programs/agent/agent.h"

#include "coppice/clock.h"
#include "coppice/memory.h"

#include <signal.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>

/* One read of this size empties an ordinary pipe. */
#define PIPE_BYTES (64 * KIB)
/* More than a terminal can hold. */
#define TERMINAL_BYTES (128 * KIB)

struct input {
    struct list link;
    uint64_t request_id;
    struct buffer bytes;
    bool then_close;
};

struct port {
    struct watch watch;
    struct command *command;
};

struct command {
    struct exchange exchange;
    pid_t pid;
    unsigned flags;
    int wait_status;
    int64_t deadline_ms; /* monotonic; 0 for none */
    int64_t credit_bytes;
    struct buffer config;
    struct port ports[WIRE_PORT_COUNT];
    struct list inputs;
};

static struct exchanges commands = NO_EXCHANGES(commands);

static int64_t now_ms(void)
{
    return monotonic_us() / 1000;
}

static struct wire_command describe(const struct command *command)
{
    struct wire_command entry = {
        .id = command->exchange.id,
        .pid = command->pid,
        .flags = command->flags,
        .wait_status = command->wait_status,
        .config = {.next = command->config.data, .left = command->config.length},
    };
    if (command->deadline_ms) {
        int64_t remaining_ms = command->deadline_ms - now_ms();
        entry.remaining_ms = remaining_ms > 0 ? remaining_ms : 1;
    }
    for (int port = 0; port < WIRE_PORT_COUNT; port++)
        entry.fds[port] = command->ports[port].watch.fd;
    return entry;
}

static struct watch *input_watch(struct command *command)
{
    return &command->ports[command->flags & WIRE_INTERPRETER ? WIRE_CONTROL : WIRE_STDIN].watch;
}

static void forward_output(struct command *command, int port)
{
    struct watch *watch = &command->ports[port].watch;
    if (watch->fd < 0)
        return;
    size_t frame = wire_begin(&outgoing, WIRE_OUTPUT, command->exchange.id);
    wire_put_number(&outgoing, (uint64_t)port);
    ssize_t length = read(watch->fd, buffer_reserve(&outgoing, PIPE_BYTES), PIPE_BYTES);
    if (length > 0) {
        buffer_commit(&outgoing, (size_t)length);
        wire_end(&outgoing, frame);
        journal_add(frame, NULL);
        command->credit_bytes -= length;
        return;
    }
    outgoing.length = frame;
    if (length == 0 || errno != EAGAIN)
        watch_close(watch);
}

/* Stops at the end of a message if it can, so that a next server need not begin in the middle of one. */
static ssize_t read_lines(int fd, char *bytes, size_t size)
{
    ssize_t length = recv(fd, bytes, size, MSG_PEEK);
    const char *end = length > 0 ? memrchr(bytes, '\n', (size_t)length) : NULL;
    return length <= 0 ? length : read(fd, bytes, (size_t)(end ? end + 1 - bytes : length));
}

/* What the interpreter wrote to its pipes before a message must reach the server before that message. So
 * the message is read first, when all such output is already in the pipes, and sent last. */
static void forward_control(struct command *command)
{
    struct watch *watch = &command->ports[WIRE_CONTROL].watch;
    char message[PIPE_BYTES / 2];
    ssize_t length = watch->fd < 0 ? 0 : read_lines(watch->fd, message, sizeof message);
    if (length == 0 || (length < 0 && errno != EAGAIN))
        watch_close(watch);
    forward_output(command, WIRE_STDOUT);
    forward_output(command, WIRE_STDERR);
    if (length <= 0)
        return;
    size_t frame = wire_begin(&outgoing, WIRE_OUTPUT, command->exchange.id);
    wire_put_number(&outgoing, WIRE_CONTROL);
    buffer_append(&outgoing, message, (size_t)length);
    wire_end(&outgoing, frame);
    journal_add(frame, NULL);
    command->credit_bytes -= length;
}

/* A read takes only a little of what a terminal holds, and a background job may never stop adding to it. */
static void empty_terminal(struct command *command)
{
    int64_t last_credit = command->credit_bytes - (int64_t)TERMINAL_BYTES, before;
    do {
        before = command->credit_bytes;
        forward_output(command, WIRE_STDOUT);
    } while (command->credit_bytes < before && command->credit_bytes > last_credit);
}

/* Unlike a pipe, a full terminal that nobody has open never fails a write: `hung_up` says to give up. */
static void write_inputs(struct command *command, bool hung_up)
{
    struct watch *watch = input_watch(command);
    list_for_each (struct input, input, &command->inputs, link) {
        while (input->bytes.length && watch->fd >= 0) {
            ssize_t length = write(watch->fd, input->bytes.data, input->bytes.length);
            if (length >= 0)
                buffer_consume(&input->bytes, (size_t)length);
            else if (errno == EAGAIN && !hung_up)
                return;
            else
                break;
        }
        if (input->bytes.length)
            send_failure(input->request_id, &(struct error){EPIPE, "the command's stdin is closed"});
        else
            send_reply(input->request_id);
        if (input->then_close)
            watch_close(watch);
        list_remove(&input->link);
        buffer_free(&input->bytes);
        free(input);
    }
}

static void finish(struct command *command)
{
    if (command->flags & WIRE_TERMINAL)
        empty_terminal(command);
    forward_control(command);
    for (int port = 0; port < WIRE_PORT_COUNT; port++)
        watch_close(&command->ports[port].watch);
    write_inputs(command, false);

    size_t frame = wire_begin(&outgoing, WIRE_EXIT, command->exchange.id);
    wire_put_number(&outgoing, (uint64_t)command->wait_status);
    wire_put_number(&outgoing, (command->flags & WIRE_TIMED_OUT) != 0);
    wire_end(&outgoing, frame);
    struct wire_command entry = describe(command);
    journal_add(frame, &entry);
    exchanges_remove(&commands, &command->exchange);
    buffer_free(&command->config);
    free(command);
}

static void watch_ports(struct command *command)
{
    struct port *ports = command->ports;
    uint32_t reading = command->credit_bytes > 0 ? EPOLLIN : 0;
    uint32_t writing = list_is_empty(&command->inputs) ? 0 : EPOLLOUT;
    watch_set(&ports[WIRE_STDIN].watch, writing);
    watch_set(&ports[WIRE_STDOUT].watch, reading);
    watch_set(&ports[WIRE_STDERR].watch, reading);
    watch_set(&ports[WIRE_CONTROL].watch, reading | writing);
}

/* Follows every change: ends and frees the command, or waits for whatever it can use next. */
static void settle(struct command *command)
{
    struct port *ports = command->ports;
    bool output_ended = ports[WIRE_STDOUT].watch.fd < 0 && ports[WIRE_STDERR].watch.fd < 0;
    bool cut_short = command->flags & (WIRE_SIGNALLED | WIRE_TIMED_OUT | WIRE_INTERPRETER | WIRE_TERMINAL);
    if ((command->flags & WIRE_EXITED) && (output_ended || cut_short)) {
        finish(command);
        return;
    }
    watch_ports(command);
}

static void on_port_ready(struct watch *watch, uint32_t events)
{
    struct port *port = container_of(watch, struct port, watch);
    struct command *command = port->command;
    int number = (int)(port - command->ports);
    if (number == WIRE_STDOUT || number == WIRE_STDERR)
        forward_output(command, number);
    else if (number == WIRE_CONTROL && (events & ~(uint32_t)EPOLLOUT) && command->credit_bytes > 0)
        forward_control(command);
    write_inputs(command, number == WIRE_STDIN && (events & EPOLLHUP));
    settle(command);
}

static void adopt(const struct wire_command *entry)
{
    struct command *command = xcalloc(1, sizeof *command);
    command->pid = entry->pid;
    command->flags = entry->flags;
    command->wait_status = entry->wait_status;
    command->deadline_ms = entry->remaining_ms ? now_ms() + entry->remaining_ms : 0;
    command->credit_bytes = WIRE_OUTPUT_WINDOW_BYTES;
    /* As on E2B, that port is free in a sandbox that has no interpreter. */
    if (entry->flags & WIRE_INTERPRETER)
        listeners_open(WIRE_LOCAL_INTERPRETER);
    else
        buffer_append(&command->config, entry->config.next, entry->config.left);
    for (int port = 0; port < WIRE_PORT_COUNT; port++)
        command->ports[port] = (struct port){{.fd = entry->fds[port], .on_ready = on_port_ready}, command};
    list_init(&command->inputs);
    exchanges_add(&commands, &command->exchange, entry->id);
    settle(command);
}

static int check_room(const struct wire_command *entry, struct error *err)
{
    unsigned is_interpreter = entry->flags & WIRE_INTERPRETER;
    size_t limit = is_interpreter ? WIRE_MAX_INTERPRETERS : WIRE_MAX_COMMANDS - WIRE_MAX_INTERPRETERS;
    size_t count = 0;
    size_t config_bytes = is_interpreter ? 0 : entry->config.left;
    list_for_each (struct command, command, &commands.list, exchange.link) {
        count += (command->flags & WIRE_INTERPRETER) == is_interpreter;
        config_bytes += command->config.length;
    }
    if (count >= limit)
        return error_set(err, EAGAIN, "%zu %s are already running", limit,
                         is_interpreter ? "interpreters" : "commands");
    if (config_bytes > WIRE_MAX_CONFIG_BYTES)
        return error_set(err, EAGAIN,
                         "the arguments and variables of the running commands would exceed %zu MiB",
                         WIRE_MAX_CONFIG_BYTES / MIB);
    return 0;
}

void commands_start(struct wire_frame *frame)
{
    struct wire_command entry = {.id = frame->id};
    entry.flags =
        (unsigned)wire_get_number(&frame->payload, WIRE_INTERPRETER | WIRE_OPEN_STDIN | WIRE_TERMINAL);
    entry.remaining_ms = (int64_t)wire_get_number(&frame->payload, INT64_MAX / 2);
    entry.config = wire_get_blob(&frame->payload);
    uint64_t terminal_size = wire_get_number(&frame->payload, UINT32_MAX);
    require(wire_is_complete(&frame->payload));

    struct error err;
    if (check_room(&entry, &err) < 0 || spawn(&entry, terminal_size, &err) < 0) {
        send_failure(frame->id, &err);
        return;
    }
    send_number(WIRE_REPLY, frame->id, (uint64_t)entry.pid);
    adopt(&entry);
}

void commands_credit(struct wire_frame *frame)
{
    struct command *command = exchanges_find(&commands, frame->id);
    if (!command)
        return;
    command->credit_bytes += (int64_t)wire_get_number(&frame->payload, WIRE_MAX_UNCREDITED_BYTES);
    settle(command);
}

/* Answers the request itself if its command is gone. */
static struct command *find_target(struct wire_frame *frame)
{
    struct command *command = exchanges_find(&commands, wire_get_number(&frame->payload, WIRE_MAX_ID));
    if (!command)
        send_failure(frame->id, &(struct error){ESRCH, "the command has ended"});
    return command;
}

void commands_input(struct wire_frame *frame)
{
    struct command *command = find_target(frame);
    if (!command)
        return;
    struct input *input = xcalloc(1, sizeof *input);
    input->request_id = frame->id;
    input->then_close = wire_get_number(&frame->payload, 1);
    buffer_append(&input->bytes, frame->payload.next, frame->payload.left);
    list_append(&command->inputs, &input->link);
    write_inputs(command, false);
    settle(command);
}

void commands_signal(struct wire_frame *frame)
{
    struct command *command = find_target(frame);
    if (!command)
        return;
    int number = (int)wire_get_number(&frame->payload, NSIG - 1);
    struct error err;
    /* Once it has been reaped, its PID may belong to another process. */
    if (number == SIGKILL) {
        descendants_kill(command->exchange.id, command->pid, command->flags & WIRE_EXITED);
    } else if (!(command->flags & WIRE_EXITED) && kill(command->pid, number) < 0) {
        error_describe_errno(&err, "signal process %d", command->pid);
        send_failure(frame->id, &err);
        return;
    }
    command->flags |= WIRE_SIGNALLED;
    send_reply(frame->id);
    settle(command);
}

void commands_resize(struct wire_frame *frame)
{
    struct command *command = find_target(frame);
    if (!command)
        return;
    struct error err;
    uint64_t size = wire_get_number(&frame->payload, UINT32_MAX);
    if (terminal_set_size(input_watch(command)->fd, size, &err) < 0)
        send_failure(frame->id, &err);
    else
        send_reply(frame->id);
}

void commands_reap(void)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0;) {
        list_for_each (struct command, command, &commands.list, exchange.link) {
            /* A process that asked its parent to trace it reports stops here too. */
            if (command->pid != pid || (command->flags & WIRE_EXITED) || WIFSTOPPED(status))
                continue;
            command->flags |= WIRE_EXITED;
            command->wait_status = status;
            settle(command);
        }
    }
}

int commands_expire(void)
{
    int64_t soonest_ms = INT_MAX;
    list_for_each (struct command, command, &commands.list, exchange.link) {
        if (!command->deadline_ms)
            continue;
        int64_t remaining_ms = command->deadline_ms - now_ms();
        if (remaining_ms > 0) {
            soonest_ms = remaining_ms < soonest_ms ? remaining_ms : soonest_ms;
            continue;
        }
        descendants_kill(command->exchange.id, command->pid, command->flags & WIRE_EXITED);
        command->deadline_ms = 0;
        command->flags |= WIRE_TIMED_OUT;
        settle(command);
    }
    return soonest_ms == INT_MAX ? -1 : (int)soonest_ms;
}

void commands_save(struct buffer *out)
{
    scoped_buffer struct buffer table = {0};
    scoped_buffer struct buffer fds = {0};
    wire_put_number(&table, WIRE_TABLE_VERSION);
    list_for_each (struct command, command, &commands.list, exchange.link) {
        struct wire_command entry = describe(command);
        for (int port = 0; port < WIRE_PORT_COUNT; port++)
            if (entry.fds[port] >= 0)
                wire_put_number(&fds, (uint64_t)entry.fds[port]);
        wire_put_command(&table, &entry);
    }
    wire_put_blob(out, table.data, table.length);
    buffer_append(out, fds.data, fds.length);
}

void commands_restore(struct wire_reader table)
{
    require(wire_get_number(&table, UINT64_MAX) == WIRE_TABLE_VERSION);
    for (struct wire_command entry; wire_get_command(&table, &entry);)
        adopt(&entry);
    require(wire_is_complete(&table));
}

void commands_rejoin(void)
{
    list_for_each (struct command, command, &commands.list, exchange.link) {
        for (struct input *input; (input = list_pop(&command->inputs, struct input, link)); free(input))
            buffer_free(&input->bytes);
        command->credit_bytes = WIRE_OUTPUT_WINDOW_BYTES;
        watch_ports(command);
        struct wire_command entry = describe(command);
        send_command(&outgoing, &entry);
    }
}

void commands_charge(uint64_t id, size_t bytes)
{
    struct command *command = exchanges_find(&commands, id);
    if (!command)
        return;
    command->credit_bytes -= (int64_t)bytes;
    watch_ports(command);
}
