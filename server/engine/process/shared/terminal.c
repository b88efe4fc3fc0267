#include "engine/process/shared/terminal.h"

#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>

#define READ_BUFFER_BYTES 4095
#define SMALL_BUFFER_BYTES 256
#define ALWAYS_FITS_BYTES 8192
#define PATIENCE_MS 1000

/* Room also appears when the kernel's worker moves bytes along, which wakes nobody. */
static int write_patiently(int fd, const char *bytes, size_t size)
{
    for (int waited_ms = 0; size;) {
        ssize_t written = write(fd, bytes, size);
        if (written <= 0)
            written = write(fd, bytes, size < SMALL_BUFFER_BYTES ? size : SMALL_BUFFER_BYTES);
        if (written > 0) {
            bytes += written;
            size -= (size_t)written;
        } else if (waited_ms++ == PATIENCE_MS || usleep(1000) < 0) {
            return -1;
        }
    }
    return 0;
}

/* How much a queue holds depends on its past: the kernel recycles small buffers without counting them against
 * its limit. Leaving as many of them as there can be makes room for whatever any terminal held. */
static void make_most_room(int writer_fd, int reader_fd, size_t needed)
{
    static const char filler[SMALL_BUFFER_BYTES] = {'\n'};
    if (needed < ALWAYS_FITS_BYTES)
        return;
    for (int i = 0; i < 1024 && write(writer_fd, filler, sizeof filler) > 0; i++)
        continue;
    ioctl(reader_fd, TCFLSH, TCIFLUSH);
}

/* What FIONREAD will say: in canonical mode, the bytes of finished lines. */
static size_t readable_bytes(const struct termios2 *modes, const char *input, size_t size)
{
    if (!(modes->c_lflag & ICANON))
        return size < READ_BUFFER_BYTES ? size : READ_BUFFER_BYTES;
    size_t counted = 0, finished = 0;
    for (size_t i = 0; i < size; i++) {
        cc_t byte = (cc_t)input[i];
        counted += byte != 0;
        if (!byte || byte == '\n' || byte == modes->c_cc[VEOL])
            finished = counted;
    }
    return finished;
}

/* The kernel takes input in on a worker, under the modes of that moment. */
static void await_input(int slave_fd, size_t expected)
{
    int readable = 0;
    for (int waited_ms = 0; waited_ms < PATIENCE_MS; waited_ms++) {
        /* With nothing to read, this waits for the worker. */
        poll(&(struct pollfd){.fd = slave_fd, .events = POLLIN}, 1, 0);
        if (ioctl(slave_fd, FIONREAD, &readable) < 0 || (size_t)readable >= expected)
            break;
        usleep(1000);
    }
    /* An unfinished last line does not show in the count. */
    usleep(expected ? 1000 : 0);
}

static int refill_input(const char *input, size_t size, const struct termios2 *plain, int master_fd,
                        int slave_fd)
{
    for (size_t at = 0; at < size;) {
        size_t run = plain->c_lflag & ICANON ? strnlen(input + at, size - at) : size - at;
        if (write_patiently(master_fd, run ? input + at : (const char *)&plain->c_cc[VEOF], run ? run : 1) <
            0)
            return -1;
        at += run ? run : 1;
    }
    await_input(slave_fd, readable_bytes(plain, input, size));
    return 0;
}

/* To stand for the end of file. The usual character may be among the input, quoted or typed in raw mode. */
static cc_t unused_byte(const struct termios2 *modes, const char *input, size_t size)
{
    cc_t byte = 1;
    while (byte < UINT8_MAX && (byte == '\n' || byte == modes->c_cc[VEOL] || memchr(input, byte, size)))
        byte++;
    return byte;
}

int terminal_refill(const struct state *state, const struct saved_terminal *terminal, int master_fd,
                    int slave_fd)
{
    const char *input = state_bytes(state, terminal->input), *output = state_bytes(state, terminal->output);
    const struct termios2 *modes = state_record(state, terminal->modes, sizeof *modes);
    errno = EBADMSG;
    if (!input || !output || !modes)
        return -1;

    /* Both queues were processed once already, so nothing may be translated, echoed or edited again. */
    struct termios2 plain = *modes;
    plain.c_iflag &= IXON | IUTF8;
    plain.c_oflag = 0;
    plain.c_lflag &= ICANON;
    memset(plain.c_cc, 0, sizeof plain.c_cc);
    plain.c_cc[VEOL] = modes->c_cc[VEOL];
    plain.c_cc[VEOF] = unused_byte(modes, input, terminal->input.size);
    plain.c_cc[VMIN] = 1;

    int r = terminal->input.size || terminal->output.size ? ioctl(slave_fd, TCSETS2, &plain) : 0;
    if (r == 0) {
        make_most_room(slave_fd, master_fd, terminal->output.size);
        make_most_room(master_fd, slave_fd, terminal->input.size);
    }
    if (r == 0)
        r = write_patiently(slave_fd, output, terminal->output.size);
    if (r == 0 && terminal->input.size)
        r = refill_input(input, terminal->input.size, &plain, master_fd, slave_fd);
    return ioctl(slave_fd, TCSETS2, modes) < 0 ? -1 : r;
}
