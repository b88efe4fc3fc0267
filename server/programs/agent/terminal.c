/* Pseudo-terminals for commands. */
#include "programs/agent/agent.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>

int terminal_set_size(int master_fd, uint64_t size, struct error *err)
{
    struct winsize window = {.ws_col = size / WIRE_SIZE_BASE, .ws_row = size % WIRE_SIZE_BASE};
    return ioctl(master_fd, TIOCSWINSZ, &window) < 0 ? error_errno(err, "size a terminal") : 0;
}

int terminal_open(uid_t owner, uint64_t size, int *ret_master_fd, int *ret_slave_fd, struct error *err)
{
    scoped_fd int master_fd = open("/dev/ptmx", O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
    if (master_fd < 0 || unlockpt(master_fd) < 0)
        return error_errno(err, "open a terminal");
    scoped_fd int slave_fd = ioctl(master_fd, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC);
    struct termios modes;
    if (slave_fd < 0 || fchown(slave_fd, owner, (gid_t)-1) < 0 || tcgetattr(slave_fd, &modes) < 0)
        return error_errno(err, "set up a terminal");
    modes.c_iflag |= IUTF8; /* so that erasing takes a whole character */
    if (tcsetattr(slave_fd, TCSANOW, &modes) < 0)
        return error_errno(err, "set a terminal's modes");
    if (terminal_set_size(master_fd, size, err) < 0)
        return error_result(err);
    *ret_master_fd = take_fd(&master_fd);
    *ret_slave_fd = take_fd(&slave_fd);
    return 0;
}
