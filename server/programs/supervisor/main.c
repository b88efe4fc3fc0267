/* Answers the few calls that a filter cannot judge by their registers. One process serves every sandbox, so
 * it never reads a caller's memory or follows its paths: for that it forks a deputy.
 *
 *   a new file system       a deputy mounts it, if its type is allowed
 *   a route socket          goes ahead, except in a nested network namespace: see supervisor/network.c
 *   Landlock                goes ahead, once the process is marked
 *
 * It lasts until its server and the last process under any of its filters have gone. */
#include "coppice/descriptors.h"
#include "coppice/memory.h"
#include "engine/process/shared/kernel/landlock.h"
#include "engine/process/shared/kernel/outermost.h"
#include "engine/process/shared/kernel/procfs.h"
#include "programs/supervisor/deputy.h"

#include <linux/nsfs.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static int epoll_fd;
static size_t watch_count;

/* A listener, or a deputy at work for one. */
struct watch {
    int listener_fd;
    int deputy_fd; /* a pidfd, or -1 */
    uint64_t call_id;
};

static int watched_fd(const struct watch *watch)
{
    return watch->deputy_fd >= 0 ? watch->deputy_fd : watch->listener_fd;
}

/* Fails harmlessly if the call was answered already, or its task was killed. */
static void answer(int listener_fd, uint64_t call_id, int failure)
{
    ioctl(listener_fd, SECCOMP_IOCTL_NOTIF_SEND,
          &(struct seccomp_notif_resp){
              .id = call_id, .error = -failure, .flags = failure ? 0 : SECCOMP_USER_NOTIF_FLAG_CONTINUE});
}

static void end_watch(struct watch *watch)
{
    epoll_ctl(epoll_fd, EPOLL_CTL_DEL, watched_fd(watch), NULL);
    siginfo_t end = {0};
    if (watch->deputy_fd >= 0) {
        TEMP_FAILURE_RETRY(waitid(P_PIDFD, (id_t)watch->deputy_fd, &end, WEXITED));
        answer(watch->listener_fd, watch->call_id,
               end.si_code == CLD_EXITED && end.si_status ? end.si_status : EIO);
    }
    close_fd(&watch->deputy_fd);
    close_fd(&watch->listener_fd);
    watch_count--;
    free(watch);
}

/* Takes the descriptors. Returns like epoll_ctl. */
static int add_watch(struct watch fields)
{
    struct watch *watch = xcalloc(1, sizeof *watch);
    *watch = fields;
    watch_count++;
    if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, watched_fd(&fields),
                  &(struct epoll_event){EPOLLIN, {.ptr = watch}}) == 0)
        return 0;
    int failure = errno;
    end_watch(watch);
    errno = failure;
    return -1;
}

static void delegate(int listener_fd, const struct seccomp_notif *call)
{
    scoped_fd int copy_fd = fcntl(listener_fd, F_DUPFD_CLOEXEC, 0);
    pid_t pid = copy_fd < 0 ? -1 : fork();
    if (pid == 0)
        _exit(deputy_main(listener_fd, call));
    int pidfd = pid < 0 ? -1 : pidfd_open(pid, 0);
    if (pidfd >= 0) {
        add_watch((struct watch){.listener_fd = take_fd(&copy_fd), .deputy_fd = pidfd, .call_id = call->id});
        return;
    }
    if (pid > 0)
        TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0));
    answer(listener_fd, call->id, ENOMEM);
}

/* Nobody in a sandbox may configure that. Only the task itself could move it to another, and it is waiting.
 */
static bool is_in_sandboxs_own_network(pid_t tid)
{
    scoped_fd int network_fd = procfs_open(tid, "ns/net", O_RDONLY),
                  pids_fd = procfs_open(tid, "ns/pid", O_RDONLY);
    scoped_fd int owner_fd = ioctl(network_fd, NS_GET_USERNS),
                  sandbox_fd = sandbox_user_namespace_open(pids_fd);
    struct stat owner, sandbox;
    return fstat(owner_fd, &owner) == 0 && fstat(sandbox_fd, &sandbox) == 0 && owner.st_ino == sandbox.st_ino;
}

static void take_call(int listener_fd)
{
    struct seccomp_notif call = {0};
    if (ioctl(listener_fd, SECCOMP_IOCTL_NOTIF_RECV, &call) < 0)
        return;
    if (call.data.nr == SYS_landlock_restrict_self)
        answer(listener_fd, call.id, landlock_mark((pid_t)call.pid) < 0 ? errno : 0);
    else if (call.data.nr != SYS_mount && is_in_sandboxs_own_network((pid_t)call.pid))
        answer(listener_fd, call.id, 0);
    else
        delegate(listener_fd, &call);
}

/* False once the server has gone. */
static bool take_listener(void)
{
    int fds[MESSAGE_MAX_FDS];
    if (message_receive(SUPERVISOR_SERVER_FD, &(char){0}, 1, fds) <= 0) {
        epoll_ctl(epoll_fd, EPOLL_CTL_DEL, SUPERVISOR_SERVER_FD, NULL);
        return false;
    }
    add_watch((struct watch){.listener_fd = fds[0], .deputy_fd = -1});
    return true;
}

int main(void)
{
    close(SUPERVISOR_PROGRAM_FD);
    prctl(PR_SET_NAME, "coppice-seccomp");
    prctl(PR_SET_DUMPABLE, 0);
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, SUPERVISOR_SERVER_FD, &(struct epoll_event){.events = EPOLLIN}) <
        0)
        return errno;
    /* A server that restarts in place would not know to reap it. */
    pid_t pid = fork();
    if (pid)
        return pid < 0 ? errno : 0;

    for (bool has_server = true; has_server || watch_count;) {
        struct epoll_event event;
        if (epoll_wait(epoll_fd, &event, 1, -1) < 1)
            continue;
        struct watch *watch = event.data.ptr;
        if (!watch)
            has_server = take_listener();
        else if (watch->deputy_fd >= 0 || event.events & EPOLLHUP)
            end_watch(watch);
        else if (event.events & EPOLLIN)
            take_call(watch->listener_fd);
    }
    return 0;
}
