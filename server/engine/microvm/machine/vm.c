/* Each machine has a thread, which starts its monitor, passes bytes between the agent's channel and the
 * guest's stream, and keeps the end of the console. So the channel outlasts a stream that a pause breaks, and
 * ends only once the reason is known.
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
    int channel_fd, relay_fd, console_fd, wake_fd;
    struct buffer to_guest, to_server, console;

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

/* Moves what it can without waiting. False once either end has gone. */
static bool relay(int from_fd, struct buffer *waiting, int to_fd, char *scratch)
{
    const char *bytes = waiting->length ? waiting->data : scratch;
    ssize_t size =
        waiting->length ? (ssize_t)waiting->length : recv(from_fd, scratch, RELAY_BYTES, MSG_DONTWAIT);
    if (size <= 0)
        return size < 0 && errno == EAGAIN;
    ssize_t sent = send(to_fd, bytes, (size_t)size, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN)
        return false;
    sent = sent < 0 ? 0 : sent;
    if (sent == size)
        buffer_free(waiting);
    else if (waiting->length)
        buffer_consume(waiting, (size_t)sent);
    else
        buffer_append(waiting, bytes + sent, (size_t)(size - sent));
    return true;
}

static struct pollfd interest(int fd, const struct buffer *from_it, const struct buffer *to_it)
{
    short events = (short)((from_it->length ? 0 : POLLIN) | (to_it->length ? POLLOUT : 0));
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
            alive = relay(vm->stream_fd, &vm->to_server, vm->relay_fd, scratch) &&
                    relay(vm->relay_fd, &vm->to_guest, vm->stream_fd, scratch);
            polled[count++] = interest(vm->stream_fd, &vm->to_server, &vm->to_guest);
            polled[count++] = interest(vm->relay_fd, &vm->to_guest, &vm->to_server);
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
    int channel[2] = {-1, -1}, console[2] = {-1, -1};
    bool made = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel) == 0 &&
                pipe2(console, O_CLOEXEC) == 0 && (vm->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0;
    vm->channel_fd = channel[0], vm->relay_fd = channel[1];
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

int vm_take_channel(struct vm *vm)
{
    return take_fd(&vm->channel_fd);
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
    int *fds[] = {&vm->channel_fd, &vm->relay_fd,        &vm->console_fd,  &vm->wake_fd,
                  &vm->stream_fd,  &machine->console_fd, &machine->link_fd};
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
