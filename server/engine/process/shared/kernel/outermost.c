#include "engine/process/shared/kernel/outermost.h"

#include "coppice/scope.h"

#include <fcntl.h>
#include <linux/nsfs.h>
#include <sys/ioctl.h>

/* The kernel shows no PID namespace above the caller's own, so the sandbox's is the last that has a parent.
 */
int sandbox_user_namespace_open(int pid_namespace_fd)
{
    scoped_fd int below = -1, here = fcntl(pid_namespace_fd, F_DUPFD_CLOEXEC, 0);
    for (int above; (above = ioctl(here, NS_GET_PARENT)) >= 0; here = above) {
        close_fd(&below);
        below = here;
    }
    return errno == EPERM ? ioctl(below, NS_GET_USERNS) : -1;
}
