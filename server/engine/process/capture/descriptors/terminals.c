/* Saves pseudo-terminals. A file first records the terminal's number; once every descriptor has been seen,
 * the queues are saved and the numbers become rows. */
#include "engine/process/capture/capture.h"
#include "engine/process/shared/terminal.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>

#define TERMINAL_MAJOR 5
#define MASTER_MINOR 2
#define SLAVE_MAJOR 136
/* From here on, more input may be waiting behind the read buffer, not yet processed. */
#define NEARLY_FULL_BYTES 4000

bool is_terminal_device(dev_t device)
{
    return major(device) == TERMINAL_MAJOR || major(device) == SLAVE_MAJOR;
}

int terminal_save(const struct descriptor *descriptor, struct saved_file *file, struct error *err)
{
    bool master = descriptor->status.st_rdev == makedev(TERMINAL_MAJOR, MASTER_MINOR);
    file->kind = master ? FILE_TERMINAL_MASTER : FILE_TERMINAL;
    /* This also tells which terminal /dev/tty stood for. */
    unsigned device;
    if (ioctl(descriptor->fd, TIOCGDEV, &device) == 0)
        file->object = minor(device);
    else if (errno == EIO && !master)
        file->object = NO_ROW; /* hung up */
    else
        return error_errno(err, "identify the terminal");
    return 0;
}

static short readiness(int fd)
{
    struct pollfd poller = {.fd = fd, .events = POLLIN | POLLOUT};
    poll(&poller, 1, 0);
    return poller.revents;
}

static void drain(int fd, bool canonical, const struct termios2 *modes, struct buffer *out)
{
    while (readiness(fd) & POLLIN) {
        ssize_t size = read(fd, buffer_reserve(out, 4 * KIB), 4 * KIB);
        if (size < 0 || (size == 0 && !canonical))
            return;
        buffer_commit(out, (size_t)size);
        cc_t last = size ? (cc_t)out->data[out->length - 1] : 0;
        if (canonical && last != '\n' && (!last || last != modes->c_cc[VEOL]))
            buffer_append(out, "", 1);
    }
}

static int check_queues(const struct termios2 *modes, int master_fd, int slave_fd, struct error *err)
{
    int input = 0, output = 0, discipline = 0;
    short ready = readiness(slave_fd);
    readiness(master_fd); /* waits until what was written has arrived */
    if (ioctl(slave_fd, FIONREAD, &input) < 0 || ioctl(master_fd, FIONREAD, &output) < 0 ||
        ioctl(slave_fd, TIOCGETD, &discipline) < 0)
        return error_errno(err, "measure its queues");
    if (discipline != 0)
        return refuse(err, "a line discipline cannot be captured");
    if (input >= NEARLY_FULL_BYTES && modes->c_lflag & (ICANON | ECHO))
        return error_set(err, EAGAIN, "more unread input than its line buffer holds cannot be captured");
    if (!(ready & POLLOUT) && output < NEARLY_FULL_BYTES)
        return error_set(err, EAGAIN, "output that is suspended, as by Ctrl-S, cannot be captured");
    return 0;
}

static int save_queues(struct state *state, struct saved_terminal *terminal, int master_fd, int slave_fd,
                       struct error *err)
{
    struct termios2 modes;
    if (ioctl(slave_fd, TCGETS2, &modes) < 0)
        return error_errno(err, "read its modes");
    terminal->modes = state_keep(state, &modes, sizeof modes);
    int r = check_queues(&modes, master_fd, slave_fd, err);
    if (r < 0)
        return r;

    /* Finished lines first. Only outside canonical mode can an unfinished one be read. */
    scoped_buffer struct buffer input = {0}, output = {0};
    if (modes.c_lflag & ICANON)
        drain(slave_fd, true, &modes, &input);
    struct termios2 bytewise = modes;
    bytewise.c_lflag &= ~(tcflag_t)ICANON;
    bytewise.c_cc[VMIN] = 1;
    ioctl(slave_fd, TCSETS2, &bytewise);
    drain(slave_fd, false, &bytewise, &input);

    ioctl(master_fd, TIOCPKT, &(int){0});
    drain(master_fd, false, &bytewise, &output);
    /* It was both full and suspended. Losing the suspension is better than losing the bytes. */
    if (output.length && !(readiness(slave_fd) & POLLOUT) && ioctl(slave_fd, TCXONC, TCOOFF) == 0)
        ioctl(slave_fd, TCXONC, TCOON);

    terminal->input = state_keep(state, input.data, input.length);
    terminal->output = state_keep(state, output.data, output.length);
    r = terminal_refill(state, terminal, master_fd, slave_fd);
    ioctl(master_fd, TIOCPKT, &terminal->packet_mode);
    return r < 0 ? error_errno(err, "put its unread bytes back") : 0;
}

static bool slave_is_open(const struct state *state, uint32_t number)
{
    table_for_each (file, state->files)
        if (file->kind == FILE_TERMINAL && file->object == number)
            return true;
    return false;
}

static int save_terminal(struct capture *capture, const struct identity *master, uint32_t number,
                         struct error *err)
{
    scoped_fd int master_fd = task_borrow_fd(master->pid, master->fd);
    if (master_fd < 0)
        return error_errno(err, "reach it");
    /* Opening and closing the slave would make a master that still waits for one see a hang-up. */
    if (!slave_is_open(&capture->state, number) && !(readiness(master_fd) & POLLHUP))
        return error_set(err, EAGAIN, "a terminal whose slave was never opened cannot be captured");

    struct saved_terminal terminal = {.number = number};
    if (ioctl(master_fd, TIOCGPKT, &terminal.packet_mode) < 0)
        return error_errno(err, "read its settings");
    scoped_fd int slave_fd = ioctl(master_fd, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
    struct stat status;
    if (slave_fd < 0 || fstat(slave_fd, &status) < 0 || ioctl(slave_fd, TIOCGWINSZ, terminal.size) < 0 ||
        ioctl(slave_fd, TIOCGEXCL, &terminal.exclusive) < 0)
        return error_errno(err, "read its settings");
    terminal.owner = owner_of(&status);
    /* The master cannot be opened again, so the source's own flags change for a moment. */
    int flags = fcntl(master_fd, F_GETFL);
    fcntl(master_fd, F_SETFL, flags | O_NONBLOCK);
    int r = save_queues(&capture->state, &terminal, master_fd, slave_fd, err);
    fcntl(master_fd, F_SETFL, flags);
    if (r == 0)
        *table_add(capture->state.terminals) = terminal;
    return r;
}

static int number_to_row(const struct state *state, uint32_t *value, struct error *err)
{
    table_for_each (terminal, state->terminals)
        if (terminal->number == *value) {
            *value = table_index(state->terminals, terminal);
            return 0;
        }
    return *value == NO_ROW ? 0 : refuse(err, "the master of /dev/pts/%u is not in the sandbox", *value);
}

int terminals_finish(struct capture *capture, struct error *err)
{
    struct state *state = &capture->state;
    table_for_each (file, state->files) {
        const struct identity *zygote = &capture->files.rows[table_index(state->files, file)];
        if (file->kind == FILE_TERMINAL_MASTER && save_terminal(capture, zygote, file->object, err) < 0)
            return error_wrap(err, "%s: /dev/pts/%u", process_label(zygote->pid).text, file->object);
    }
    int r = 0;
    table_for_each (file, state->files)
        if (r == 0 && (file->kind == FILE_TERMINAL_MASTER || file->kind == FILE_TERMINAL))
            r = number_to_row(state, &file->object, err);
    table_for_each (process, state->processes)
        if (r == 0 && process->has_terminal)
            r = number_to_row(state, &process->terminal, err);
    return r;
}
