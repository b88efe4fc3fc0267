/* The seccomp filter. What a capture could not carry, or even see, cannot be created; programs take the
 * refusal for an older kernel and fall back. The holder runs under the filter too, so mounts and the
 * namespaces that clone makes are refused by a sandbox's lack of CAP_SYS_ADMIN and of user namespaces
 * instead. */
#include "engine/process/process_engine.h"
#include "engine/process/shared/script.h"

#include <netinet/in.h>
#include <seccomp.h>
#include <sys/mman.h>
#include <sys/socket.h>

/* fchmodat2. Later calls get ENOSYS until someone has judged what state they make. */
#define LAST_KNOWN_CALL 452

static const int ABSENT_CALLS[] = {
    SYS_io_uring_setup,
    SYS_io_uring_enter,
    SYS_io_uring_register,
    SYS_io_setup,
    SYS_userfaultfd,
    SYS_bpf,
    SYS_perf_event_open,
    SYS_fanotify_init,
    SYS_add_key,
    SYS_request_key,
    SYS_keyctl,
    SYS_mq_open,
    SYS_seccomp,
    SYS_landlock_create_ruleset,
    SYS_landlock_add_rule,
    SYS_landlock_restrict_self,
    SYS_memfd_secret,
    SYS_modify_ldt,
    SYS_set_thread_area,
    SYS_remap_file_pages,
    SYS_pkey_alloc,
    SYS_pkey_free,
    SYS_pkey_mprotect,
    SYS_mbind,
    SYS_set_mempolicy,
    SYS_set_mempolicy_home_node,
    SYS_migrate_pages,
    SYS_move_pages,
    SYS_uselib,
};

/* A restore needs setns and mount. A sandbox lacks the capability for them. */
static const int FORBIDDEN_CALLS[] = {
    SYS_unshare,     SYS_open_by_handle_at, SYS_syslog,
    SYS_acct,        SYS_quotactl,          SYS_quotactl_fd,
    SYS_init_module, SYS_finit_module,      SYS_delete_module,
    SYS_kexec_load,  SYS_kexec_file_load,   SYS_reboot,
    SYS_swapon,      SYS_swapoff,           SYS_iopl,
    SYS_ioperm,
};

/* Others would load kernel modules, or reach past the network namespace as vsock does. */
static const int SOCKET_FAMILIES[] = {AF_UNIX, AF_INET, AF_INET6, AF_NETLINK};

/* PR_SET_SECCOMP, PR_SET_TSC, PR_SET_SYSCALL_USER_DISPATCH and PR_SET_MDWE would also break a capture's
 * script. */
static const int ABSENT_PRCTL_OPTIONS[] = {22, 26, 59, 65};
#define LAST_KNOWN_PRCTL_OPTION 66
#define PRCTL_GET_AUXV 0x41555856

static bool contains(const int *list, size_t count, int value)
{
    for (size_t i = 0; i < count; i++)
        if (list[i] == value)
            return true;
    return false;
}

#define listed(list, value) contains(list, ARRAY_LENGTH(list), value)

/* The kernel reads only the low half of an int. */
static int add_rule_for(scmp_filter_ctx filter, uint32_t action, int call, int first_argument)
{
    return seccomp_rule_add(filter, action, call, 1,
                            SCMP_A0(SCMP_CMP_MASKED_EQ, UINT32_MAX, (scmp_datum_t)first_argument));
}

/* SCTP, UDP-Lite and MPTCP, which Go tries first for a listener, have higher numbers than ICMP, TCP and UDP.
 */
static int add_ip_rules(scmp_filter_ctx filter, int family)
{
    struct scmp_arg_cmp is_family = SCMP_A0(SCMP_CMP_MASKED_EQ, UINT32_MAX, (scmp_datum_t)family);
    return seccomp_rule_add(filter, SCMP_ACT_ALLOW, SYS_socket, 2, is_family,
                            SCMP_A2(SCMP_CMP_LE, IPPROTO_ICMPV6)) |
           seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPROTONOSUPPORT), SYS_socket, 2, is_family,
                            SCMP_A2(SCMP_CMP_GT, IPPROTO_ICMPV6));
}

static int add_rules(scmp_filter_ctx filter)
{
    int r = seccomp_attr_set(filter, SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_ERRNO(ENOSYS)) |
            seccomp_attr_set(filter, SCMP_FLTATR_CTL_OPTIMIZE, 2) |
            seccomp_rule_add(filter, SCMP_ACT_TRACE(0), SYS_return_to_tracer, 0) |
            add_rule_for(filter, SCMP_ACT_ALLOW, SYS_prctl, PRCTL_GET_AUXV);

    for (int call = 0; call <= LAST_KNOWN_CALL; call++) {
        bool has_own_rules =
            call == SYS_return_to_tracer || call == SYS_socket || call == SYS_socketpair || call == SYS_prctl;
        bool unassigned = call > SYS_rseq && call < SYS_pidfd_send_signal;
        if (!has_own_rules && !unassigned && !listed(ABSENT_CALLS, call))
            r |= seccomp_rule_add(
                filter, listed(FORBIDDEN_CALLS, call) ? SCMP_ACT_ERRNO(EPERM) : SCMP_ACT_ALLOW, call, 0);
    }
    for (int family = 0; family < AF_MAX; family++) {
        uint32_t action = listed(SOCKET_FAMILIES, family) ? SCMP_ACT_ALLOW : SCMP_ACT_ERRNO(EAFNOSUPPORT);
        bool is_ip = family == AF_INET || family == AF_INET6;
        r |= (is_ip ? add_ip_rules(filter, family) : add_rule_for(filter, action, SYS_socket, family)) |
             add_rule_for(filter, action, SYS_socketpair, family);
    }
    for (int option = 0; option <= LAST_KNOWN_PRCTL_OPTION; option++)
        r |= add_rule_for(filter,
                          listed(ABSENT_PRCTL_OPTIONS, option) ? SCMP_ACT_ERRNO(EINVAL) : SCMP_ACT_ALLOW,
                          SYS_prctl, option);
    return r;
}

int filter_compile(struct error *err)
{
    scoped_fd int fd = memfd_create("filter", MFD_CLOEXEC);
    if (fd < 0)
        return error_errno(err, "create a memfd");
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(ENOSYS));
    bool compiled = filter && add_rules(filter) == 0 && seccomp_export_bpf(filter, fd) == 0;
    seccomp_release(filter);
    if (!compiled)
        return error_set(err, ENOTSUP, "compile the seccomp filter: the kernel needs CONFIG_SECCOMP_FILTER");
    return take_fd(&fd);
}
