#include "engine/process/shared/kernel/paths.h"

#include <errno.h>
#include <stdio.h>

struct fd_path fd_path(int fd)
{
    struct fd_path path;
    snprintf(path.text, sizeof path.text, "/proc/thread-self/fd/%d", fd);
    return path;
}

ssize_t fd_link(int fd, char link[PATH_MAX])
{
    ssize_t length = readlink(fd_path(fd).text, link, PATH_MAX);
    if (length == PATH_MAX)
        errno = ENAMETOOLONG;
    if (length < 0 || length == PATH_MAX)
        return -1;
    link[length] = '\0';
    return length;
}
