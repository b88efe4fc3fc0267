/* A gateway parses hostile packets. Before the first, it gives up all but IPv4 sockets and its memory: it
 * cannot open a file, run a program, listen, or touch another process. */
#include "coppice/fs.h"
#include "host/egress/gateway.h"

#include <fcntl.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <seccomp.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#ifdef __SANITIZE_ADDRESS__
#define MAX_MEMORY_BYTES RLIM_INFINITY /* its terabytes of shadow count as data */
#else
#define MAX_MEMORY_BYTES (768 * MIB) /* libslirp keeps 256 KiB for each connection */
#endif

static const int ALLOWED_CALLS[] = {
    SYS_read,     SYS_readv,      SYS_recvfrom,   SYS_recvmsg,     SYS_write,         SYS_writev,
    SYS_sendto,   SYS_poll,       SYS_ppoll,      SYS_close,       SYS_connect,       SYS_bind,
    SYS_shutdown, SYS_getsockopt, SYS_setsockopt, SYS_getsockname, SYS_getpeername,   SYS_brk,
    SYS_mmap,     SYS_mremap,     SYS_munmap,     SYS_madvise,     SYS_clock_gettime, SYS_restart_syscall,
    SYS_futex,    SYS_exit_group,
};

static int allow_if(scmp_filter_ctx filter, int call, struct scmp_arg_cmp condition)
{
    return seccomp_rule_add(filter, SCMP_ACT_ALLOW, call, 1, condition);
}

static int add_rules(scmp_filter_ctx filter)
{
    int r = allow_if(filter, SYS_socket, SCMP_A0(SCMP_CMP_EQ, AF_INET)) |
            allow_if(filter, SYS_ioctl, SCMP_A1(SCMP_CMP_EQ, FIONREAD));
    /* F_GETFD, F_SETFD, F_GETFL and F_SETFL, but none that directs a signal. */
    r |= allow_if(filter, SYS_fcntl, SCMP_A1(SCMP_CMP_LE, F_SETFL));
    for (size_t i = 0; i < ARRAY_LENGTH(ALLOWED_CALLS); i++)
        r |= seccomp_rule_add(filter, SCMP_ACT_ALLOW, ALLOWED_CALLS[i], 0);
    return r;
}

int confinement_compile(struct buffer *filter, struct error *err)
{
    scoped_fd int fd = memfd_create("filter", MFD_CLOEXEC);
    scmp_filter_ctx context = seccomp_init(SCMP_ACT_ERRNO(EPERM));
    bool compiled = fd >= 0 && context && add_rules(context) == 0 && seccomp_export_bpf(context, fd) == 0;
    seccomp_release(context);
    size_t size = compiled ? (size_t)lseek(fd, 0, SEEK_END) : 0;
    if (!compiled || pread_all(fd, buffer_reserve(filter, size), size, 0) < 0)
        return error_set(err, ENOTSUP, "compile the gateways' seccomp filter");
    buffer_commit(filter, size);
    return 0;
}

static int limit(int resource, rlim_t most)
{
    struct rlimit now;
    if (getrlimit(resource, &now) < 0)
        return -1;
    now.rlim_cur = now.rlim_max = now.rlim_max < most ? now.rlim_max : most;
    return setrlimit(resource, &now);
}

/* A change of user clears the request for a signal, so that comes last. */
int confinement_drop_privilege(uid_t user, struct error *err)
{
    if (limit(RLIMIT_NOFILE, GATEWAY_MAX_DESCRIPTORS) < 0 || limit(RLIMIT_DATA, MAX_MEMORY_BYTES) < 0 ||
        limit(RLIMIT_CORE, 0) < 0 || setgroups(0, NULL) < 0 || setresgid(user, user, user) < 0 ||
        setresuid(user, user, user) < 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) < 0)
        return error_errno(err, "drop its privileges");
    return 0;
}

int confinement_apply(const struct buffer *filter, struct error *err)
{
    struct sock_fprog program = {(unsigned short)(filter->length / sizeof(struct sock_filter)),
                                 (struct sock_filter *)(void *)filter->data};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) < 0)
        return error_errno(err, "apply its seccomp filter");
    return 0;
}
