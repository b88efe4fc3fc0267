/* A thread reads stdin, since polling would not work on a file, and would leave a shared pipe or terminal
 * non-blocking. */
#include "cli/client/console.h"

#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <termios.h>

#define INPUT_BYTES (256 * KIB)
#define END_REPEAT_MS 100

static const int kept_signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGWINCH};

static struct {
    struct client *client;
    struct sigaction usual_actions[ARRAY_LENGTH(kept_signals)];
    atomic_bool arrived[NSIG];

    bool is_raw;
    struct termios usual_mode;

    bool has_reader;
    pthread_t reader;
    sem_t input_wanted;
    atomic_bool input_ready;
    struct buffer input;
} console;

static void on_signal(int number)
{
    int saved = errno;
    console.arrived[number] = true;
    client_wake(console.client); /* NOLINT(bugprone-signal-handler): it only writes to a descriptor */
    errno = saved;
}

void console_open(struct client *client)
{
    console.client = client;
    for (size_t i = 0; i < ARRAY_LENGTH(kept_signals); i++) {
        sigaction(kept_signals[i], NULL, &console.usual_actions[i]);
        if (console.usual_actions[i].sa_handler != SIG_IGN) /* as under nohup */
            sigaction(kept_signals[i], &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART},
                      NULL);
    }
}

void console_close(void)
{
    if (console.has_reader) {
        pthread_cancel(console.reader);
        pthread_join(console.reader, NULL);
        buffer_free(&console.input);
    }
    if (console.is_raw)
        tcsetattr(STDIN_FILENO, TCSADRAIN, &console.usual_mode);
    for (size_t i = 0; i < ARRAY_LENGTH(kept_signals); i++)
        sigaction(kept_signals[i], &console.usual_actions[i], NULL);
    console.has_reader = console.is_raw = false;
}

int console_take_signal(void)
{
    for (size_t i = 0; i < ARRAY_LENGTH(kept_signals); i++)
        if (atomic_exchange(&console.arrived[kept_signals[i]], false))
            return kept_signals[i];
    return 0;
}

void console_make_raw(void)
{
    if (tcgetattr(STDIN_FILENO, &console.usual_mode) < 0)
        return;
    struct termios raw = console.usual_mode;
    cfmakeraw(&raw);
    console.is_raw = tcsetattr(STDIN_FILENO, TCSADRAIN, &raw) == 0;
}

struct winsize console_size(void)
{
    struct winsize size;
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (ioctl(fd, TIOCGWINSZ, &size) == 0 && size.ws_col && size.ws_row)
            return size;
    return (struct winsize){.ws_row = 24, .ws_col = 80};
}

static void *read_input(void *unused)
{
    /* Not on the stack, which AddressSanitizer leaves poisoned when a thread is cancelled. */
    static struct pollfd readable = {.fd = STDIN_FILENO, .events = POLLIN};
    for (bool ended = false;;) {
        if (sem_wait(&console.input_wanted) < 0)
            continue;
        if (ended)
            poll(NULL, 0, END_REPEAT_MS);
        buffer_clear(&console.input);
        char *room = buffer_reserve(&console.input, INPUT_BYTES);
        ssize_t size;
        while ((size = read(STDIN_FILENO, room, INPUT_BYTES)) < 0 && (errno == EAGAIN || errno == EINTR))
            poll(&readable, 1, -1);
        ended = size <= 0;
        buffer_commit(&console.input, ended ? 0 : (size_t)size);
        console.input_ready = true;
        client_wake(console.client);
    }
    return unused;
}

int console_request_input(struct error *err)
{
    if (!console.has_reader) {
        sem_init(&console.input_wanted, 0, 0);
        int code = pthread_create(&console.reader, NULL, read_input, NULL);
        if (code)
            return error_set(err, code, "start a thread for stdin: %s", strerror(code));
        console.has_reader = true;
    }
    sem_post(&console.input_wanted);
    return 0;
}

const struct buffer *console_take_input(void)
{
    return atomic_exchange(&console.input_ready, false) ? &console.input : NULL;
}
