/* A forkserver cannot enter a slot, since it could never leave. So a short-lived trampoline enters, and
 * clones PID 1 there. Both share the forkserver's memory, which saves copies of the page tables that they
 * would only throw away.
 */
#include "engine/process/shared/kernel/processor.h"
#include "programs/zygote/zygote.h"

#include <linux/nsfs.h>
#include <linux/sched.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <sys/ioctl.h>

#define OTHER_NAMESPACES (CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP)

/* The trampoline is past its last call by the time that the forkserver goes on, and PID 1 by the next
 * request. */
static alignas(16) char trampoline_stack[32 * KIB], init_stack[MIB];

struct errand {
    const int *task_fds, *task_fds_end;
    int network_fd;
    struct init_arguments *arguments;

    pid_t *init_pid;
    int init_pidfd;
    struct error *err;
};

static int run_errand(void *opaque)
{
    struct errand *errand = opaque;
    for (const int *fd = errand->task_fds; fd < errand->task_fds_end; fd++)
        if (*fd >= 0 && write(*fd, "0", 1) < 0)
            return error_errno(errand->err, "enter the cgroup");
    scoped_fd int user_fd = ioctl(errand->network_fd, NS_GET_USERNS);
    if (user_fd < 0 || setns(BARE_MOUNTS_FD, CLONE_NEWNS) < 0 || setns(user_fd, CLONE_NEWUSER) < 0 ||
        setns(errand->network_fd, CLONE_NEWNET) < 0)
        return error_errno(errand->err, "enter the namespaces");
    /* The kernel notes PID 1 down itself, so that it is not lost if the trampoline is killed. */
    struct clone_args init = {.flags = OTHER_NAMESPACES | CLONE_VM | CLONE_PARENT | CLONE_PIDFD |
                                       CLONE_PARENT_SETTID,
                              .pidfd = (uintptr_t)&errand->init_pidfd,
                              .parent_tid = (uintptr_t)errand->init_pid,
                              .stack = (uintptr_t)init_stack,
                              .stack_size = sizeof init_stack};
    long r = processor_clone(&init, sizeof init, init_main, errand->arguments);
    if (r >= 0)
        return 0;
    errno = (int)-r;
    return error_errno(errand->err, "create the namespaces");
}

int trampoline_start_init(const struct zygote_request *request, const int fds[MESSAGE_MAX_FDS],
                          struct init_arguments *arguments, struct zygote_reply *reply)
{
    struct errand errand = {.task_fds = fds + REQUEST_CGROUP_FDS + request->has_unified_cgroup,
                            .task_fds_end = fds + MESSAGE_MAX_FDS,
                            .network_fd = fds[REQUEST_NETWORK_FD],
                            .arguments = arguments,
                            .init_pid = &reply->pids[0],
                            .err = &reply->error};
    struct clone_args trampoline = {.flags = CLONE_VM | CLONE_FILES | CLONE_VFORK | CLONE_PARENT,
                                    .stack = (uintptr_t)trampoline_stack,
                                    .stack_size = sizeof trampoline_stack};
    if (request->has_unified_cgroup) {
        trampoline.flags |= CLONE_INTO_CGROUP;
        trampoline.cgroup = (uint64_t)fds[REQUEST_CGROUP_FDS];
    }
    long pid = processor_clone(&trampoline, sizeof trampoline, run_errand, &errand);
    if (pid < 0) {
        errno = (int)-pid;
        return error_errno(&reply->error, "enter the cgroup");
    }
    reply->pids[1] = (pid_t)pid;
    if (reply->pids[0])
        return errand.init_pidfd;
    return reply->error.code ? error_result(&reply->error)
                             : error_set(&reply->error, ECHILD, "PID 1 was not started");
}
