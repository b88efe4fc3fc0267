/* Answers the few calls that a filter cannot judge by their registers. One thread serves every sandbox, so it
 * never reads a caller's memory or follows its paths: for that it starts a deputy.
 *
 *   a new file system       a deputy mounts it, if its type is allowed
 *   a route socket          goes ahead, except in a nested network namespace: see deputy/network.c
 *   Landlock                goes ahead, once the process is marked */
#include "coppice/fs.h"
#include "coppice/list.h"
#include "coppice/memory.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/landlock.h"
#include "engine/process/shared/kernel/outermost.h"
#include "engine/process/shared/kernel/procfs.h"

#include <fcntl.h>
#include <linux/nsfs.h>
#include <linux/seccomp.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

struct supervisor {
    int epoll_fd, stop_fd, deputy_program_fd;
    pthread_t thread;
    pthread_mutex_t lock;
    struct list watches;
};

/* A listener, or a deputy at work for one. */
struct watch {
    struct list link;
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

static void end_watch(struct supervisor *supervisor, struct watch *watch)
{
    epoll_ctl(supervisor->epoll_fd, EPOLL_CTL_DEL, watched_fd(watch), NULL);
    siginfo_t end = {0};
    if (watch->deputy_fd >= 0) {
        TEMP_FAILURE_RETRY(waitid(P_PIDFD, (id_t)watch->deputy_fd, &end, WEXITED));
        answer(watch->listener_fd, watch->call_id,
               end.si_code == CLD_EXITED && end.si_status ? end.si_status : EIO);
    }
    close_fd(&watch->deputy_fd);
    close_fd(&watch->listener_fd);
    pthread_mutex_lock(&supervisor->lock);
    list_remove(&watch->link);
    pthread_mutex_unlock(&supervisor->lock);
    free(watch);
}

/* Takes the descriptors. Returns like epoll_ctl. */
static int add_watch(struct supervisor *supervisor, struct watch fields)
{
    struct watch *watch = xcalloc(1, sizeof *watch);
    *watch = fields;
    pthread_mutex_lock(&supervisor->lock);
    list_append(&supervisor->watches, &watch->link);
    pthread_mutex_unlock(&supervisor->lock);
    if (epoll_ctl(supervisor->epoll_fd, EPOLL_CTL_ADD, watched_fd(&fields),
                  &(struct epoll_event){EPOLLIN, {.ptr = watch}}) == 0)
        return 0;
    int failure = errno;
    end_watch(supervisor, watch);
    errno = failure;
    return -1;
}

static void delegate(struct supervisor *supervisor, int listener_fd, const struct seccomp_notif *call)
{
    int ends[2] = {-1, -1};
    bool is_written = pipe2(ends, O_CLOEXEC) == 0 && write_all(ends[1], call, sizeof *call) == 0;
    close_fd(&ends[1]);
    scoped_fd int call_fd = ends[0], copy_fd = is_written ? fcntl(listener_fd, F_DUPFD_CLOEXEC, 0) : -1;
    const int fds[] = {listener_fd, call_fd, supervisor->deputy_program_fd};
    pid_t pid = copy_fd < 0 ? -1 : program_spawn((char *[]){"coppice-deputy", NULL}, fds, ARRAY_LENGTH(fds));
    int pidfd = pid < 0 ? -1 : pidfd_open(pid, 0);
    if (pidfd >= 0) {
        add_watch(supervisor,
                  (struct watch){.listener_fd = take_fd(&copy_fd), .deputy_fd = pidfd, .call_id = call->id});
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

static void take_call(struct supervisor *supervisor, int listener_fd)
{
    struct seccomp_notif call = {0};
    if (ioctl(listener_fd, SECCOMP_IOCTL_NOTIF_RECV, &call) < 0)
        return;
    if (call.data.nr == SYS_landlock_restrict_self)
        answer(listener_fd, call.id, landlock_mark((pid_t)call.pid) < 0 ? errno : 0);
    else if (call.data.nr != SYS_mount && is_in_sandboxs_own_network((pid_t)call.pid))
        answer(listener_fd, call.id, 0);
    else
        delegate(supervisor, listener_fd, &call);
}

static void *supervise(void *opaque)
{
    struct supervisor *supervisor = opaque;
    prctl(PR_SET_NAME, "supervisor");
    for (;;) {
        struct epoll_event event;
        if (epoll_wait(supervisor->epoll_fd, &event, 1, -1) < 1)
            continue;
        struct watch *watch = event.data.ptr;
        if (!watch)
            return NULL;
        if (watch->deputy_fd >= 0 || event.events & EPOLLHUP)
            end_watch(supervisor, watch);
        else if (event.events & EPOLLIN)
            take_call(supervisor, watch->listener_fd);
    }
}

static void supervisor_free(struct supervisor *supervisor)
{
    list_for_each (struct watch, watch, &supervisor->watches, link)
        end_watch(supervisor, watch);
    close_fd(&supervisor->epoll_fd);
    close_fd(&supervisor->stop_fd);
    close_fd(&supervisor->deputy_program_fd);
    free(supervisor);
}

int supervisor_start(struct supervisor **ret, struct error *err)
{
    struct supervisor *supervisor = xcalloc(1, sizeof *supervisor);
    *supervisor = (struct supervisor){.epoll_fd = epoll_create1(EPOLL_CLOEXEC),
                                      .stop_fd = eventfd(0, EFD_CLOEXEC),
                                      .deputy_program_fd = program_open_deputy(err),
                                      .lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&supervisor->watches);
    bool is_ready = supervisor->deputy_program_fd >= 0 &&
                    epoll_ctl(supervisor->epoll_fd, EPOLL_CTL_ADD, supervisor->stop_fd,
                              &(struct epoll_event){.events = EPOLLIN}) == 0;
    if (!is_ready || (errno = pthread_create(&supervisor->thread, NULL, supervise, supervisor))) {
        int r = error_errno(err, "start the supervisor");
        supervisor_free(supervisor);
        return r;
    }
    *ret = supervisor;
    return 0;
}

int supervisor_listen(struct supervisor *supervisor, int listener_fd, struct error *err)
{
    if (add_watch(supervisor, (struct watch){.listener_fd = listener_fd, .deputy_fd = -1}) < 0)
        return error_errno(err, "listen to the snapshot's filter");
    return 0;
}

void supervisor_stop(struct supervisor *supervisor)
{
    if (!supervisor)
        return;
    eventfd_write(supervisor->stop_fd, 1);
    pthread_join(supervisor->thread, NULL);
    supervisor_free(supervisor);
}
