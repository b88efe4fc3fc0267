/* New file systems. Binds, moves and changes of flags need no deputy. */
#include "coppice/text.h"
#include "engine/process/shared/kernel/landlock.h"
#include "programs/supervisor/deputy.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/* Below the lowest pid_max in use, and far above what a new PID namespace gives out. */
#define UNOBTRUSIVE_PID 32767

struct request {
    char source[PATH_MAX], target[PATH_MAX], type[64], options[4096];
    unsigned long flags;
};

static bool is_allowed(const char *type)
{
    static const char *const types[] = {"tmpfs", "proc", "devpts", "mqueue"};
    for (size_t i = 0; i < ARRAY_LENGTH(types); i++)
        if (strcmp(type, types[i]) == 0)
            return true;
    return false;
}

static int read_request(const struct caller *caller, struct request *request)
{
    const __u64 *arguments = caller->call.data.args;
    request->flags = arguments[3];
    if (caller_read_text(caller, arguments[0], request->source, sizeof request->source) < 0 ||
        caller_read_text(caller, arguments[1], request->target, sizeof request->target) < 0 ||
        caller_read_text(caller, arguments[2], request->type, sizeof request->type) < 0)
        return -1;
    return caller_read_text(caller, arguments[4], request->options, sizeof request->options);
}

/* Container runtimes name a target by its descriptor, and "self" would be the deputy. Returns the folder to
 * start from, and leaves the rest of the path. */
static int open_start(const struct caller *caller, char target[static PATH_MAX])
{
    const char *number = text_after(target, "/proc/self/fd/");
    number = number ? number : text_after(target, "/proc/thread-self/fd/");
    if (!number)
        return caller_open(caller, "cwd", O_PATH);
    char name[32], *rest;
    snprintf(name, sizeof name, "fd/%lu", strtoul(number, &rest, 10));
    memmove(target + 1, rest, strlen(rest) + 1);
    *target = '.';
    return caller_open(caller, name, O_PATH);
}

static int mount_here(const struct request *request)
{
    return mount(*request->source ? request->source : NULL, request->target, request->type, request->flags,
                 request->options);
}

/* proc shows the PID namespace of whoever mounts it, and only a new process can be in another. The sandbox
 * can signal that one, but not trace it. */
static int mount_from_child(const struct request *request)
{
    pid_t number = UNOBTRUSIVE_PID;
    struct clone_args arguments = {.exit_signal = SIGCHLD, .set_tid = (uintptr_t)&number, .set_tid_size = 1};
    long pid;
    while ((pid = syscall(SYS_clone3, &arguments, sizeof arguments)) < 0 && errno == EEXIST)
        number--;
    if (pid == 0)
        _exit(close_range(0, UINT_MAX, 0) < 0 || mount_here(request) < 0 ? errno : 0);
    int status;
    if (pid < 0 || waitpid((pid_t)pid, &status, WUNTRACED) < 0)
        return -1;
    if (WIFSTOPPED(status) && kill((pid_t)pid, SIGKILL) == 0)
        waitpid((pid_t)pid, &status, 0);
    errno = WIFEXITED(status) ? WEXITSTATUS(status) : EINTR;
    return errno ? -1 : 0;
}

int mount_file_system(const struct caller *caller)
{
    static struct request request;
    if (read_request(caller, &request) < 0)
        return -1;
    /* Landlock forbids mounting, but would not see who asked. */
    errno = EPERM;
    if (!is_allowed(request.type) || landlock_is_marked((pid_t)caller->call.pid))
        return -1;

    scoped_fd int root_fd = caller_open(caller, "root", O_PATH),
                  start_fd = open_start(caller, request.target);
    scoped_fd int user_fd = caller_open(caller, "ns/user", O_RDONLY);
    if (root_fd < 0 || start_fd < 0 || user_fd < 0 || caller_join(caller, "ns/pid") < 0 ||
        caller_join(caller, "ns/ipc") < 0 || caller_join(caller, "ns/mnt") < 0 || fchdir(root_fd) < 0 ||
        chroot(".") < 0 || fchdir(start_fd) < 0 || caller_impersonate(caller, user_fd) < 0 ||
        (strcmp(request.type, "proc") == 0 ? mount_from_child : mount_here)(&request) < 0)
        return -1;
    return caller_answer(caller, (struct seccomp_notif_resp){0});
}
