#include "engine/process/network.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/egress/tap.h"
#include "engine/process/shared/holder_protocol.h"

#include <fcntl.h>
#include <net/if.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define FOUNDER_STACK_BYTES (32 * KIB)

struct founding {
    pid_t server;
    struct tap *tap; /* may be NULL */
};

/* The first process in the new namespaces. It borrows the server's memory and descriptors, and stops once it
 * has done what only a process inside can. Its status is otherwise an errno. */
__attribute__((no_sanitize("address"))) static int found(void *opaque)
{
    const struct founding *founding = opaque;
    if (syscall(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL) < 0 || syscall(SYS_getppid) != founding->server)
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

/* Returns the network namespace. */
static int adopt_namespaces(pid_t founder, struct error *err)
{
    char map[48], path[48];
    int length = snprintf(map, sizeof map, "0 %u %u", engine_first_id(), SANDBOX_ID_COUNT);
    static const char *const files[] = {"uid_map", "gid_map"};
    for (size_t i = 0; i < ARRAY_LENGTH(files); i++) {
        snprintf(path, sizeof path, "/proc/%d/%s", founder, files[i]);
        int r = write_file_at(AT_FDCWD, path, map, (size_t)length, 0, err);
        if (r < 0)
            return r;
    }
    snprintf(path, sizeof path, "/proc/%d/ns/net", founder);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? error_errno(err, "open the network namespace") : fd;
}

static int make_namespaces(struct tap *tap, struct error *err)
{
    scoped_free char *stack = xreallocarray(NULL, 1, FOUNDER_STACK_BYTES);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    struct founding founding = {getpid(), tap};
    pid_t founder = clone(found, stack + FOUNDER_STACK_BYTES,
                          CLONE_VM | CLONE_FILES | CLONE_NEWUSER | CLONE_NEWNET, &founding);
    int r = founder < 0 ? error_errno(err, "create the namespaces") : 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (r < 0)
        return r;

    siginfo_t info = {0};
    TEMP_FAILURE_RETRY(waitid(P_PID, (id_t)founder, &info, WSTOPPED | WEXITED | WNOWAIT | __WALL));
    errno = info.si_code == CLD_EXITED ? info.si_status : ECHILD;
    r = info.si_code == CLD_STOPPED ? adopt_namespaces(founder, err)
                                    : error_errno(err, "set up the network namespace");
    kill(founder, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(founder, NULL, __WALL));
    return r;
}

int network_make(bool with_link, struct network *ret, struct error *err)
{
    scoped(tap_close) struct tap tap = TAP_CLOSED;
    scoped_fd int network_fd = make_namespaces(with_link ? &tap : NULL, err);
    if (network_fd < 0 || (with_link && tap_create(&tap, err) < 0))
        return error_result(err);
    *ret = (struct network){take_fd(&network_fd), take_fd(&tap.frames_fd)};
    return 0;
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
static void *read_inside(void *opaque)
{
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
            return NULL;
    }
    if (read_file_at(folder_fd, "sockstat", 16 * KIB, &text, &ignored) < 0 || !text.length)
        return NULL;
    /* The kernel counts a tap as a socket. */
    visit->result =
        !text_after(text.data, visit->network->link_fd < 0 ? "sockets: used 0\n" : "sockets: used 1\n");
    return NULL;
}

int network_read_traces(const struct network *network, struct buffer *out)
{
    struct visit visit = {network, out, -1};
    pthread_t thread;
    if (pthread_create(&thread, NULL, read_inside, &visit) == 0)
        pthread_join(thread, NULL);
    return visit.result;
}
