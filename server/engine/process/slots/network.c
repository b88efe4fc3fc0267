#include "engine/process/slots/network.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/parallel.h"
#include "coppice/text.h"
#include "engine/process/shared/kernel/procfs.h"
#include "engine/process/shared/zygote_protocol.h"
#include "engine/process/slots/namespace_limits.h"
#include "host/egress/tap.h"

#include <fcntl.h>
#include <net/if.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define SETTLER_STACK_BYTES (64 * KIB)

struct founding {
    pid_t parent;
    struct tap *tap; /* may be NULL */
};

__attribute__((no_sanitize("address"))) static bool ends_with(pid_t parent)
{
    return syscall(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL) == 0 && syscall(SYS_getppid) == parent;
}

/* The first process in the new namespaces. It borrows the server's memory and descriptors, and stops once it
 * has done what only a process inside can. Its status is otherwise an errno. */
__attribute__((no_sanitize("address"))) static int found(void *opaque)
{
    const struct founding *founding = opaque;
    if (!ends_with(founding->parent))
        return ESRCH;
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
    long fd = syscall(SYS_socket, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    int failure = fd < 0 || syscall(SYS_ioctl, fd, SIOCSIFFLAGS, &loopback) < 0 ? errno : 0;
    syscall(SYS_close, fd);
    if (!failure && founding->tap)
        failure = tap_open(founding->tap);
    if (!failure)
        syscall(SYS_kill, syscall(SYS_getpid), SIGSTOP);
    return failure;
}

static int write_maps(pid_t pid, const char *uids, const char *gids, struct error *err)
{
    const char *const files[][2] = {{"uid_map", uids}, {"gid_map", gids}};
    for (size_t i = 0; i < ARRAY_LENGTH(files); i++) {
        char path[48];
        snprintf(path, sizeof path, "/proc/%d/%s", pid, files[i][0]);
        if (write_file_at(AT_FDCWD, path, files[i][1], strlen(files[i][1]), 0, err) < 0)
            return error_result(err);
    }
    return 0;
}

/* Returns the network namespace. */
static int adopt_namespaces(pid_t founder, struct error *err)
{
    char map[48], path[48];
    snprintf(map, sizeof map, "0 %u %u", engine_first_id(), SANDBOX_ID_COUNT);
    if (write_maps(founder, map, map, err) < 0)
        return error_result(err);
    snprintf(path, sizeof path, "/proc/%d/ns/net", founder);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? error_errno(err, "open the network namespace") : fd;
}

/* A process in a new user namespace, which shares the caller's memory and descriptors. */
struct settler {
    char *stack;
    pid_t pid;
};

static void settler_end(struct settler *settler)
{
    if (settler->pid > 0 && kill(settler->pid, SIGKILL) == 0)
        TEMP_FAILURE_RETRY(waitpid(settler->pid, NULL, __WALL));
    free(settler->stack);
}

/* Returns once it has stopped itself. */
static int settler_start(struct settler *settler, int (*run)(void *), void *argument, int flags,
                         struct error *err)
{
    settler->stack = xreallocarray(NULL, 1, SETTLER_STACK_BYTES);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    settler->pid = clone(run, settler->stack + SETTLER_STACK_BYTES,
                         CLONE_VM | CLONE_FILES | CLONE_NEWUSER | flags, argument);
    int r = settler->pid < 0 ? error_errno(err, "create the namespaces") : 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (r < 0)
        return r;

    siginfo_t info = {0};
    TEMP_FAILURE_RETRY(waitid(P_PID, (id_t)settler->pid, &info, WSTOPPED | WEXITED | WNOWAIT | __WALL));
    errno = info.si_code == CLD_EXITED ? info.si_status : ECHILD;
    return info.si_code == CLD_STOPPED ? 0 : error_errno(err, "set up the network namespace");
}

static int make_namespaces(struct tap *tap, struct error *err)
{
    struct founding founding = {getpid(), tap};
    scoped(settler_end) struct settler founder = {0};
    int r = settler_start(&founder, found, &founding, CLONE_NEWNET, err);
    return r < 0 ? r : adopt_namespaces(founder.pid, err);
}

struct capping {
    struct founding founding;
    rlim_t max_tasks;
    int settings_fd;
    struct error *err;
    int result;
};

/* It stops until it has IDs. The server's thread then only waits, so this may use that one's C library. */
__attribute__((no_sanitize("address"))) static int make_under_cap(void *opaque)
{
    struct capping *capping = opaque;
    struct rlimit limit;
    if (!ends_with(capping->founding.parent) || getrlimit(RLIMIT_NPROC, &limit) < 0)
        return ESRCH;
    syscall(SYS_kill, syscall(SYS_getpid), SIGSTOP);
    if ((capping->result = namespaces_limit(capping->settings_fd, capping->err)) < 0)
        return 0;
    limit.rlim_cur = capping->max_tasks ? MIN(capping->max_tasks, limit.rlim_max) : limit.rlim_max;
    capping->result = setrlimit(RLIMIT_NPROC, &limit) < 0
                          ? error_errno(capping->err, "limit its processes")
                          : make_namespaces(capping->founding.tap, capping->err);
    return 0;
}

/* All the tasks and namespaces in a user namespace count against the limits that its maker had, whatever
 * their own users and limits. But they count together with the maker's others, so the maker gets a namespace
 * to itself. */
static int make_capped_namespaces(struct tap *tap, uint64_t max_tasks, struct error *err)
{
    scoped_fd int settings_fd = namespace_settings_open(err);
    if (settings_fd < 0)
        return settings_fd;
    struct capping capping = {{getpid(), tap},
                              max_tasks,
                              settings_fd,
                              err,
                              error_set(err, ECHILD, "create the namespaces: their maker was killed")};
    uid_t first = engine_first_id();
    scoped_free char *uids = xasprintf("0 %u 1\n%u %u %u", geteuid(), first, first, SANDBOX_ID_COUNT);
    scoped_free char *gids = xasprintf("0 %u 1\n%u %u %u", getegid(), first, first, SANDBOX_ID_COUNT);
    scoped(settler_end) struct settler maker = {0};
    if (settler_start(&maker, make_under_cap, &capping, 0, err) < 0 ||
        write_maps(maker.pid, uids, gids, err) < 0)
        return error_result(err);
    kill(maker.pid, SIGCONT);
    TEMP_FAILURE_RETRY(waitid(P_PID, (id_t)maker.pid, &(siginfo_t){0}, WEXITED | WNOWAIT | __WALL));
    return capping.result;
}

int network_make(bool with_link, uint64_t max_tasks, struct network *ret, struct error *err)
{
    scoped(tap_close) struct tap tap = TAP_CLOSED;
    scoped_fd int network_fd = make_capped_namespaces(with_link ? &tap : NULL, max_tasks, err);
    if (network_fd < 0 || (with_link && tap_create(&tap, err) < 0))
        return error_result(err);
    *ret = (struct network){take_fd(&network_fd), take_fd(&tap.frames_fd)};
    return 0;
}

struct network network_of(pid_t agent)
{
    return (struct network){procfs_open(agent, "ns/net", O_RDONLY), -1};
}

int network_reopen_link(struct network *network, struct error *err)
{
    bool is_open = setns(network->namespace_fd, CLONE_NEWNET) == 0 && (network->link_fd = tap_reopen()) >= 0;
    return is_open || errno == ENODEV ? 0 : error_errno(err, "open its link");
}

void network_close(struct network *network)
{
    close_fd(&network->namespace_fd);
    close_fd(&network->link_fd);
}

struct visit {
    const struct network *network;
    struct buffer *traces;
    int result;
};

/* On a thread of its own, since a server without root could not leave the namespace again. */
static void read_inside(void *opaque, size_t index)
{
    (void)index;
    static const char *const files[] = {"dev", "snmp", "ip6_flowlabel"};
    struct visit *visit = opaque;
    scoped_fd int folder_fd = setns(visit->network->namespace_fd, CLONE_NEWNET) < 0
                                  ? -1
                                  : open("/proc/thread-self/net", O_PATH | O_DIRECTORY | O_CLOEXEC);
    scoped_buffer struct buffer text = {0};
    struct error ignored;
    for (size_t i = 0; i < ARRAY_LENGTH(files); i++) {
        int r = read_file_at(folder_fd, files[i], 16 * KIB, &text, &ignored);
        if (r == 0)
            buffer_append(visit->traces, text.data, text.length);
        else if (r != -ENOENT || i + 1 < ARRAY_LENGTH(files)) /* a kernel without IPv6 lacks the last */
            return;
    }
    if (read_file_at(folder_fd, "sockstat", 16 * KIB, &text, &ignored) < 0 || !text.length)
        return;
    /* The kernel counts a tap as a socket. */
    visit->result =
        !text_after(text.data, visit->network->link_fd < 0 ? "sockets: used 0\n" : "sockets: used 1\n");
}

int network_read_traces(const struct network *network, struct buffer *out)
{
    struct visit visit = {network, out, -1};
    parallel_for(1, read_inside, &visit, &(struct error){0});
    return visit.result;
}
