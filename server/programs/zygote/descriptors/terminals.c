/* Pseudo-terminals, and the sessions that they control. */
#include "engine/process/shared/terminal.h"
#include "programs/zygote/nesting/nesting.h"

#include <fcntl.h>
#include <sys/ioctl.h>

static int open_master(void)
{
    scoped_fd int fd = open_saved_path("/dev/pts/ptmx", O_RDWR | O_NOCTTY | O_NONBLOCK);
    return fd < 0 || ioctl(fd, TIOCSPTLCK, &(int){0}) < 0 ? -1 : take_fd(&fd);
}

/* No O_CLOEXEC, which this call would leave among the file's status flags. */
static int open_slave(int master_fd, int access)
{
    return ioctl(master_fd, TIOCGPTPEER, access | O_NOCTTY | O_NONBLOCK);
}

static const int *terminal_fds(const struct zygote *zygote, uint32_t row)
{
    return &zygote->terminal_fds[2 * (size_t)row];
}

static int set_up(const struct zygote *zygote, const struct saved_terminal *terminal, int master_fd)
{
    const int *fds = terminal_fds(zygote, table_index(zygote->state.terminals, terminal));
    if (move_fd(master_fd, fds[0]) < 0 || move_fd(open_slave(fds[0], O_RDWR), fds[1]) < 0 ||
        set_owner(fds[1], terminal->owner) < 0 || ioctl(fds[1], TIOCSWINSZ, terminal->size) < 0 ||
        terminal_refill(&zygote->state, terminal, fds[0], fds[1]) < 0)
        return -1;
    return ioctl(fds[0], TIOCPKT, &terminal->packet_mode);
}

/* The kernel gives out the lowest free number, so the gaps are filled for a moment. */
int terminals_create(const struct zygote *zygote, struct error *err)
{
    uint32_t missing = zygote->state.terminals.count;
    uint32_t number = 0;
    for (; missing && number < MAX_TERMINALS; number++) {
        const struct saved_terminal *wanted = NULL;
        table_for_each (terminal, zygote->state.terminals)
            if (terminal->number == number)
                wanted = terminal;
        int fd = open_master();
        if (fd < 0 ||
            (wanted ? set_up(zygote, wanted, fd) : move_fd(fd, zygote->terminal_gap_fds[number])) < 0)
            return error_errno(err, "recreate /dev/pts/%u (see the setting kernel.pty.max)", number);
        missing -= wanted != NULL;
    }
    while (number)
        close(zygote->terminal_gap_fds[--number]);
    return missing ? error_set(err, EBADMSG, "a terminal has no valid number") : 0;
}

int terminal_open(const struct zygote *zygote, const struct saved_file *file)
{
    int access = (int)file->flags & O_ACCMODE;
    const struct saved_terminal *terminal = table_at(zygote->state.terminals, file->object);
    if (!terminal) {
        scoped_fd int hung_up = open_master();
        return hung_up < 0 ? -1 : open_slave(hung_up, access);
    }
    int master_fd = terminal_fds(zygote, file->object)[0];
    return file->kind == FILE_TERMINAL_MASTER ? dup(master_fd) : open_slave(master_fd, access);
}

void terminals_bar_others(const struct zygote *zygote)
{
    table_for_each (terminal, zygote->state.terminals)
        if (terminal->exclusive)
            ioctl(terminal_fds(zygote, table_index(zygote->state.terminals, terminal))[1], TIOCEXCL);
}

/* The slave that the session of this process has, or -1. */
static int session_terminal(const struct zygote *zygote, const struct saved_process *process)
{
    const struct saved_process *leader = state_find_process(&zygote->state, process->session);
    bool has_one = leader && leader->has_terminal && leader->terminal < zygote->state.terminals.count;
    return has_one ? terminal_fds(zygote, leader->terminal)[1] : -1;
}

int terminal_take_control(const struct zygote *zygote, const struct saved_process *leader, struct error *err)
{
    int fd = leader->has_terminal ? session_terminal(zygote, leader) : -1;
    if (fd >= 0 && ioctl(fd, TIOCSCTTY, 0) < 0)
        return error_errno(err, "give session %d its terminal", leader->pid);
    return 0;
}

int terminal_settle(const struct zygote *zygote, const struct saved_process *process, struct error *err)
{
    int fd = zygote->state.terminals.count ? session_terminal(zygote, process) : -1;
    if (fd < 0)
        return 0;
    /* A group from outside its PID namespace has a member there. */
    pid_t group = local_pid(zygote, process->group);
    if (process->in_foreground && group && ioctl(fd, TIOCSPGRP, &group) < 0)
        return error_errno(err, "return to the foreground");
    if (!process->has_terminal) {
        scoped_fd int own = open_saved_path("/dev/tty", O_RDONLY | O_NOCTTY | O_NONBLOCK);
        if (own >= 0 && ioctl(own, TIOCNOTTY) < 0)
            return error_errno(err, "leave the terminal");
    }
    return 0;
}
