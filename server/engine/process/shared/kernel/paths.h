#pragma once

#include <fcntl.h>
#include <limits.h>
#include <linux/openat2.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Opens a sandbox's canonical path from outside. It follows no link, so the path cannot lead anywhere else.
 */
static inline int open_in_root(int root_fd, const char *path, int flags)
{
    struct open_how how = {.flags = (unsigned)flags | O_CLOEXEC,
                           .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_SYMLINKS};
    return (int)syscall(SYS_openat2, root_fd, path, &how, sizeof how);
}

struct fd_path {
    char text[40];
};

/* The link in /proc that leads to one of this thread's descriptors. */
struct fd_path fd_path(int fd);

/* Where that link points. Returns like readlink, and fails where it would cut the text short. */
ssize_t fd_link(int fd, char link[PATH_MAX]);

/* A new open file description of the same file. */
static inline int reopen(int fd, int flags)
{
    return open(fd_path(fd).text, flags | O_CLOEXEC);
}
