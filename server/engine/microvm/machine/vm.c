/* Each machine has a thread, which starts its monitor, passes bytes between the agent's channel and the
 * guest's stream, and keeps the end of the console. So the channel outlasts a stream that a pause breaks, and
 * ends only once the reason is known.
 *
 * Only whole frames go to the guest. When the channel ends, WIRE_ALONE follows them, and all that the guest
 * sends is dropped until its token comes back. Both directions are then between frames, for the next server.
 *
 * The stream is either the thread's or borrowed. It starts out borrowed by vm_start. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define RELAY_BYTES (128 * KIB)
#define TOKEN_BYTES 16
#define CONSOLE_BYTES (16 * KIB)
#define ANSWER_DEADLINE_S 300 /* long, since a guest that misses it is ended */
#define EXIT_GRACE_MS 2000
#define THREAD_STACK_BYTES (512 * KIB)

struct vm {
    const struct monitor_driver *driver;
    struct machine *machine;
    pthread_t thread;
    bool has_thread;
    sem_t started;
    struct error start_failure;
    atomic_int channel_fd;
    int relay_fd; /* -1 until the token is back */
    int console_fd, wake_fd;
    struct buffer to_guest, to_server, console;
    size_t whole_bytes; /* of to_guest */
    char token[TOKEN_BYTES];

    pthread_mutex_t lock; /* for these two */
    int stream_fd;
    bool is_borrowed;

    _Atomic(char *) fault;
};

static void set_fault(struct vm *vm, char *reason)
{
    for (char *at = reason; *at; at++)
        if (*at < ' ' || *at > '~')
            *at = '?';
    if (!atomic_compare_exchange_strong(&vm->fault, &(char *){NULL}, reason))
        free(reason);
}

/* False at its end. */
static bool read_console(struct vm *vm)
{
    char *room = buffer_reserve(&vm->console, CONSOLE_BYTES);
    ssize_t size = read(vm->console_fd, room, CONSOLE_BYTES);
    for (ssize_t i = 0; i < size; i++)
        if (!room[i] || room[i] == '\r')
            room[i] = '\n';
    buffer_commit(&vm->console, size > 0 ? (size_t)size : 0);
    if (vm->console.length > CONSOLE_BYTES)
        buffer_consume(&vm->console, vm->console.length - CONSOLE_BYTES);
    return size > 0 || (size < 0 && errno == EINTR);
}

static char *quote_line(const char *introduction, const char *line)
{
    size_t length = strcspn(line, "\n");
    return xasprintf("%s%.*s", introduction, length < 300 ? (int)length : 300, line);
}

static char *explain_exit(struct vm *vm, const siginfo_t *exit)
{
    static const char panic[] = "Kernel panic - not syncing: ";
    while (vm->console.length && vm->console.data[vm->console.length - 1] == '\n')
        vm->console.data[--vm->console.length] = '\0';
    const char *console = vm->console.length ? vm->console.data : "", *at;
    if (exit->si_code != CLD_EXITED)
        return xasprintf("its monitor was killed by signal %d", exit->si_status);
    if ((at = strstr(console, GUEST_LAST_WORDS)))
        return quote_line("", at + strlen(GUEST_LAST_WORDS));
    if ((at = strstr(console, panic)))
        return quote_line("its guest's kernel panicked: ", at + strlen(panic));
    if (!exit->si_status)
        return xstrdup("its guest shut down");
    return quote_line("its monitor failed: ", (at = strrchr(console, '\n')) ? at + 1 : console);
}

/* The monitor is left for vm_destroy to reap, so that its PID stays its own. */
static void see_out(struct vm *vm)
{
    int64_t deadline_us = monotonic_us() + (int64_t)EXIT_GRACE_MS * 1000;
    bool is_open = true;
    while (is_open && monotonic_us() < deadline_us)
        is_open =
            poll(&(struct pollfd){vm->console_fd, POLLIN, 0}, 1, EXIT_GRACE_MS) <= 0 || read_console(vm);
    if (is_open)
        set_fault(vm, xstrdup("its guest hung up"));
    /* One that is already exiting keeps its status. */
    kill(vm->machine->pid, SIGKILL);
    siginfo_t exit = {0};
    TEMP_FAILURE_RETRY(waitid(P_PID, (id_t)vm->machine->pid, &exit, WEXITED | WNOWAIT));
    set_fault(vm, explain_exit(vm, &exit));
    shutdown(vm->relay_fd, SHUT_RDWR);
}

static bool open_channel(struct vm *vm)
{
    int ends[2] = {-1, -1};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
    vm->relay_fd = ends[1];
    vm->channel_fd = ends[0];
    return vm->relay_fd >= 0;
}

/* Each of these moves what it can without waiting. False at the end of the socket. */
static bool gather(int fd, struct buffer *waiting, char *scratch)
{
    ssize_t size = recv(fd, scratch, RELAY_BYTES, MSG_DONTWAIT);
    if (size > 0)
        buffer_append(waiting, scratch, (size_t)size);
    return size > 0 || (size < 0 && errno == EAGAIN);
}

static bool deliver(int fd, struct buffer *waiting, size_t *size)
{
    ssize_t sent = *size ? send(fd, waiting->data, *size, MSG_DONTWAIT | MSG_NOSIGNAL) : 0;
    if (sent < 0)
        return errno == EAGAIN;
    *size -= (size_t)sent;
    if ((size_t)sent == waiting->length)
        buffer_free(waiting);
    else
        buffer_consume(waiting, (size_t)sent);
    return true;
}

static bool pass_to_server(struct vm *vm, char *scratch)
{
    if (!vm->to_server.length && !gather(vm->stream_fd, &vm->to_server, scratch))
        return false;
    /* The server's last requests are still to be read, up to the channel's end. */
    if (!deliver(vm->relay_fd, &vm->to_server, &(size_t){vm->to_server.length}))
        buffer_free(&vm->to_server);
    return true;
}

static void tell_alone(struct vm *vm)
{
    close_fd(&vm->relay_fd);
    buffer_free(&vm->to_server);
    buffer_clear(&vm->to_guest);
    arc4random_buf(vm->token, sizeof vm->token);
    size_t frame = wire_begin(&vm->to_guest, WIRE_ALONE, 0);
    buffer_append(&vm->to_guest, vm->token, sizeof vm->token);
    wire_end(&vm->to_guest, frame);
}

static bool await_token(struct vm *vm, char *scratch)
{
    struct buffer *tail = &vm->to_server;
    if (!gather(vm->stream_fd, tail, scratch))
        return false;
    if (tail->length < TOKEN_BYTES)
        return true;
    buffer_consume(tail, tail->length - TOKEN_BYTES);
    if (memcmp(tail->data, vm->token, TOKEN_BYTES) != 0)
        return true;
    buffer_free(tail);
    return open_channel(vm);
}

static bool pass_to_guest(struct vm *vm, char *scratch)
{
    if (!vm->whole_bytes && vm->relay_fd >= 0) {
        if (!gather(vm->relay_fd, &vm->to_guest, scratch))
            tell_alone(vm);
        struct wire_reader in = {.next = vm->to_guest.data, .left = vm->to_guest.length};
        while (wire_get_frame(&in, SIZE_MAX, &(struct wire_frame){0}) > 0)
            vm->whole_bytes = vm->to_guest.length - in.left;
    }
    return deliver(vm->stream_fd, &vm->to_guest, &vm->whole_bytes);
}

static struct pollfd interest(int fd, bool has_from_it, bool has_for_it)
{
    short events = (short)((has_from_it ? 0 : POLLIN) | (has_for_it ? POLLOUT : 0));
    return (struct pollfd){events ? fd : -1, events, 0};
}

static void serve(struct vm *vm)
{
    char scratch[RELAY_BYTES];
    for (bool alive = true; alive;) {
        struct pollfd polled[4] = {{vm->console_fd, POLLIN, 0}, {vm->wake_fd, POLLIN, 0}};
        nfds_t count = 2;
        pthread_mutex_lock(&vm->lock);
        if (!vm->is_borrowed) {
            alive =
                (vm->relay_fd < 0 ? await_token : pass_to_server)(vm, scratch) && pass_to_guest(vm, scratch);
            bool has_for_server = vm->relay_fd >= 0 && vm->to_server.length;
            polled[count++] = interest(vm->stream_fd, has_for_server, vm->whole_bytes);
            polled[count++] = interest(vm->relay_fd, vm->whole_bytes, has_for_server);
        }
        pthread_mutex_unlock(&vm->lock);
        if (!alive || poll(polled, count, -1) < 0)
            continue;
        if (polled[1].revents)
            eventfd_read(vm->wake_fd, &(eventfd_t){0});
        if (polled[0].revents)
            alive = read_console(vm);
    }
}

static void *attend(void *argument)
{
    struct vm *vm = argument;
    pthread_setname_np(pthread_self(), "machine");
    if (vm->driver->start(vm->machine, &vm->start_failure) == 0)
        vm->start_failure.code = 0;
    close_fd(&vm->machine->console_fd);
    bool failed = vm->start_failure.code;
    sem_post(&vm->started);
    if (!failed)
        serve(vm);
    if (vm->machine->pid > 0)
        see_out(vm);
    return NULL;
}

static void join(struct vm *vm)
{
    if (vm->has_thread)
        pthread_join(vm->thread, NULL);
    vm->has_thread = false;
}

static int await(int fd, short event, int64_t deadline_us, struct error *err)
{
    if (await_ready(fd, event, deadline_us))
        return 0;
    return error_set(err, ETIMEDOUT, "its guest did not answer in time");
}

static int exchange(struct vm *vm, struct buffer *request, int64_t deadline_us, struct error *err)
{
    char answer = 0;
    for (ssize_t size = 0; request->length && size >= 0;) {
        if (await(vm->stream_fd, POLLOUT, deadline_us, err) < 0)
            return error_result(err);
        if ((size = send(vm->stream_fd, request->data, request->length, MSG_DONTWAIT | MSG_NOSIGNAL)) > 0)
            buffer_consume(request, (size_t)size);
    }
    if (await(vm->stream_fd, POLLIN, deadline_us, err) < 0)
        return error_result(err);
    if (recv(vm->stream_fd, &answer, 1, MSG_DONTWAIT) != 1 || answer != GUEST_DONE)
        return error_set(err, EIO, "its guest did not answer");
    return 0;
}

static int ask_until(struct vm *vm, enum guest_request type, int64_t deadline_us, struct error *err)
{
    scoped_buffer struct buffer request = {0};
    size_t frame = wire_begin(&request, (enum wire_type)type, 0);
    wire_put_number(&request, (uint64_t)clock_ns(CLOCK_REALTIME));
    wire_end(&request, frame);
    return exchange(vm, &request, deadline_us, err);
}

int vm_ask(struct vm *vm, enum guest_request type, struct error *err)
{
    return ask_until(vm, type, monotonic_us() + (int64_t)ANSWER_DEADLINE_S * 1000000, err);
}

static int connect_until(struct vm *vm, int64_t deadline_us, struct error *err)
{
    close_fd(&vm->stream_fd);
    int fd = vm->driver->connect(vm->machine, deadline_us, err);
    vm->stream_fd = fd < 0 ? -1 : fd;
    return fd < 0 ? fd : 0;
}

int vm_reconnect(struct vm *vm, struct error *err)
{
    return connect_until(vm, monotonic_us() + (int64_t)MONITOR_DEADLINE_MS * 1000, err);
}

static int start_thread(struct vm *vm, struct error *err)
{
    int console[2] = {-1, -1};
    bool made = open_channel(vm) && pipe2(console, O_CLOEXEC) == 0 &&
                (vm->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0;
    vm->console_fd = console[0], vm->machine->console_fd = console[1];
    if (!made)
        return error_errno(err, "create the machine's descriptors");

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
    errno = pthread_create(&vm->thread, &attributes, attend, vm);
    vm->has_thread = errno == 0;
    pthread_attr_destroy(&attributes);
    if (!vm->has_thread)
        return error_errno(err, "start the machine's thread");
    TEMP_FAILURE_RETRY(sem_wait(&vm->started));
    *err = vm->start_failure;
    return -err->code;
}

int vm_start(const struct monitor_driver *driver, struct machine *machine, int64_t deadline_us,
             struct buffer *request, struct vm **ret, struct error *err)
{
    struct vm *vm = *ret = xcalloc(1, sizeof *vm);
    *vm = (struct vm){
        .driver = driver, .machine = machine, .wake_fd = -1, .stream_fd = -1, .is_borrowed = true};
    pthread_mutex_init(&vm->lock, NULL);
    sem_init(&vm->started, 0, 0);
    if (start_thread(vm, err) < 0)
        return error_wrap(err, "start %s", driver->name);

    int r = connect_until(vm, deadline_us, err);
    if (r == 0 && request)
        r = exchange(vm, request, deadline_us, err);
    /* Last, since only now is the guest known to be listening. */
    if (r == 0 && ask_until(vm, GUEST_SET_CLOCK, deadline_us, err) == 0) {
        vm_return_stream(vm);
        return 0;
    }
    if (err->code == ETIMEDOUT)
        return error_result(err);
    vm_hang_up(vm);
    vm_return_stream(vm);
    join(vm);
    return error_set(err, EIO, "%s", vm->fault);
}

bool vm_offers_channel(const struct vm *vm)
{
    return vm->channel_fd >= 0;
}

int vm_take_channel(struct vm *vm)
{
    return atomic_exchange(&vm->channel_fd, -1);
}

static void set_borrowed(struct vm *vm, bool is_borrowed)
{
    pthread_mutex_lock(&vm->lock);
    vm->is_borrowed = is_borrowed;
    pthread_mutex_unlock(&vm->lock);
    eventfd_write(vm->wake_fd, 1);
}

void vm_borrow_stream(struct vm *vm)
{
    set_borrowed(vm, true);
}

void vm_return_stream(struct vm *vm)
{
    set_borrowed(vm, false);
}

void vm_fail(struct vm *vm, const char *reason)
{
    set_fault(vm, xstrdup(reason));
    if (vm->machine->pid > 0)
        kill(vm->machine->pid, SIGKILL);
}

void vm_hang_up(struct vm *vm)
{
    close_fd(&vm->stream_fd);
}

const char *vm_fault(struct vm *vm)
{
    return vm->fault;
}

void vm_destroy(struct vm *vm)
{
    if (!vm)
        return;
    struct machine *machine = vm->machine;
    vm_fail(vm, "it was destroyed");
    join(vm);
    if (machine->pid > 0)
        TEMP_FAILURE_RETRY(waitpid(machine->pid, NULL, 0));
    vm->driver->release(machine);
    int *fds[] = {&(int){vm->channel_fd}, &vm->relay_fd,        &vm->console_fd,  &vm->wake_fd,
                  &vm->stream_fd,         &machine->console_fd, &machine->link_fd};
    for (size_t i = 0; i < ARRAY_LENGTH(fds); i++)
        close_fd(fds[i]);
    buffer_free(&vm->to_guest);
    buffer_free(&vm->to_server);
    buffer_free(&vm->console);
    pthread_mutex_destroy(&vm->lock);
    sem_destroy(&vm->started);
    free(vm->fault);
    free(vm);
}
