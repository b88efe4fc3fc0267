#include "engine/process/shared/kernel/procfs.h"

#include "coppice/fs.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/pidfd.h>

/* smaps takes about a kilobyte a mapping. */
#define MAX_FILE_BYTES (256 * MIB)
#define PIDFD_OF_THREAD O_EXCL

int procfs_open(pid_t pid, const char *name, int flags)
{
    char path[96];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return open(path, flags | O_CLOEXEC);
}

int procfs_read(pid_t pid, const char *name, struct buffer *out, struct error *err)
{
    char path[96];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return read_file_at(AT_FDCWD, path, MAX_FILE_BYTES, out, err);
}

int task_open_pidfd(pid_t tid)
{
    int pidfd = pidfd_open(tid, 0);
    return pidfd < 0 && errno != ESRCH ? pidfd_open(tid, PIDFD_OF_THREAD) : pidfd;
}

int task_borrow_fd(pid_t tid, int fd)
{
    scoped_fd int pidfd = task_open_pidfd(tid);
    return pidfd < 0 ? -1 : pidfd_getfd(pidfd, fd, 0);
}

const char *procfs_field(const char *text, const char *key)
{
    size_t length = strlen(key);
    for (const char *line = text; line; line = strchr(line, '\n'), line = line ? line + 1 : NULL)
        if (strncmp(line, key, length) == 0 && line[length] == ':')
            return line + length + 1 + strspn(line + length + 1, " \t");
    return "";
}

uint64_t procfs_number(const char *text, const char *key, int base)
{
    return strtoull(procfs_field(text, key), NULL, base);
}

int32_t procfs_nested_id(const char *status, const char *key, unsigned depth)
{
    /* The first number is the server's. */
    const char *next = procfs_field(status, key);
    for (unsigned level = 0; level <= depth; level++) {
        next += strcspn(next, "\t\n");
        if (*next++ != '\t')
            return 0;
    }
    return (int32_t)strtol(next, NULL, 10);
}

uint64_t procfs_stat_field(const char *stat, unsigned number)
{
    /* The second field is the name, which may hold anything. */
    const char *field = strrchr(stat, ')');
    for (unsigned i = 2; field && i < number; i++)
        field = strchr(field + 1, ' ');
    return field ? strtoull(field, NULL, 10) : 0;
}

int procfs_read_children(pid_t pid, pid_t tid, struct buffer *out, struct error *err)
{
    char name[48];
    snprintf(name, sizeof name, "task/%d/children", tid);
    return procfs_read(pid, name, out, err);
}

int procfs_read_fdinfo(pid_t pid, int fd, struct buffer *out, struct error *err)
{
    char name[32];
    snprintf(name, sizeof name, "fdinfo/%d", fd);
    return procfs_read(pid, name, out, err);
}

uint64_t procfs_inline_number(const char *text, const char *label, int base)
{
    const char *found = strstr(text, label);
    return found ? strtoull(found + strlen(label), NULL, base) : 0;
}

bool process_exits_within(int pidfd, int timeout_ms)
{
    return TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = pidfd, .events = POLLIN}, 1, timeout_ms)) > 0;
}
