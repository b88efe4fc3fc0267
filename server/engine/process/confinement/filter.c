/* The seccomp filters. What a capture could not carry, or even see, cannot be created; programs take the
 * refusal for an older kernel and fall back. The zygote runs under the filters too, so mounts and the
 * namespaces that clone makes are refused by a sandbox's lack of CAP_SYS_ADMIN instead. A nested user
 * namespace has that and every other capability, so a second filter then keeps most of what they would reach
 * shut. */
#include "engine/process/process_engine.h"
#include "engine/process/shared/script.h"
#include "engine/process/shared/supervisor_protocol.h"

#include <linux/netlink.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <seccomp.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/random.h>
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

static const int NESTING_CALLS[] = {SYS_seccomp, SYS_landlock_create_ruleset, SYS_landlock_add_rule,
                                    SYS_landlock_restrict_self};

/* A restore needs setns and mount. A sandbox lacks the capability for them. */
static const int FORBIDDEN_CALLS[] = {
    SYS_open_by_handle_at, SYS_syslog,        SYS_acct,
    SYS_quotactl,          SYS_quotactl_fd,   SYS_init_module,
    SYS_finit_module,      SYS_delete_module, SYS_kexec_load,
    SYS_kexec_file_load,   SYS_reboot,        SYS_swapon,
    SYS_swapoff,           SYS_iopl,          SYS_ioperm,
};

/* Others would load kernel modules, or reach past the network namespace as vsock does. */
static const int SOCKET_FAMILIES[] = {AF_UNIX, AF_INET, AF_INET6, AF_NETLINK};

/* PR_SET_TSC, PR_SET_SYSCALL_USER_DISPATCH and PR_SET_MDWE would also break a capture's
 * script. */
static const int ABSENT_PRCTL_OPTIONS[] = {26, 59, 65};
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

static int add_general_rules(scmp_filter_ctx filter, const struct engine *engine)
{
    bool nests = engine->supervisor;
    int r = seccomp_attr_set(filter, SCMP_FLTATR_CTL_OPTIMIZE, 2) |
            seccomp_rule_add(filter, SCMP_ACT_TRACE(0), SYS_return_to_tracer, 0) |
            add_rule_for(filter, SCMP_ACT_ALLOW, SYS_prctl, PRCTL_GET_AUXV);

    for (int call = 0; call <= LAST_KNOWN_CALL; call++) {
        bool has_own_rules =
            call == SYS_return_to_tracer || call == SYS_socket || call == SYS_socketpair || call == SYS_prctl;
        bool unassigned = call > SYS_rseq && call < SYS_pidfd_send_signal;
        bool is_absent = listed(ABSENT_CALLS, call) || (!nests && listed(NESTING_CALLS, call));
        bool is_forbidden = listed(FORBIDDEN_CALLS, call) || (!nests && call == SYS_unshare);
        if (!has_own_rules && !unassigned && !is_absent)
            r |= seccomp_rule_add(filter, is_forbidden ? SCMP_ACT_ERRNO(EPERM) : SCMP_ACT_ALLOW, call, 0);
    }
    for (int family = 0; family < AF_MAX; family++) {
        uint32_t action = listed(SOCKET_FAMILIES, family) ? SCMP_ACT_ALLOW : SCMP_ACT_ERRNO(EAFNOSUPPORT);
        bool is_ip = family == AF_INET || family == AF_INET6;
        r |= (is_ip ? add_ip_rules(filter, family) : add_rule_for(filter, action, SYS_socket, family)) |
             add_rule_for(filter, action, SYS_socketpair, family);
    }
    for (int option = 0; option <= LAST_KNOWN_PRCTL_OPTION; option++) {
        bool is_absent = listed(ABSENT_PRCTL_OPTIONS, option) || (!nests && option == PR_SET_SECCOMP);
        r |= add_rule_for(filter, is_absent ? SCMP_ACT_ERRNO(EINVAL) : SCMP_ACT_ALLOW, SYS_prctl, option);
    }
    return r;
}

#define MASKED(index, mask, value) SCMP_CMP(index, SCMP_CMP_MASKED_EQ, mask, (scmp_datum_t)(value))
#define INT_IS(index, value) MASKED(index, UINT32_MAX, value)

/* Netfilter, IPsec and the generic families are configured through the others. */
static const int NETLINK_PROTOCOLS[] = {NETLINK_ROUTE, NETLINK_USERSOCK, NETLINK_SOCK_DIAG, NETLINK_AUDIT,
                                        NETLINK_KOBJECT_UEVENT};

/* Each stands for the numbers that differ from it only in the ignored bits. */
static const struct {
    int level, name;
    unsigned ignored;
} FORBIDDEN_SOCKET_OPTIONS[] = {
    {SOL_IP, IP_IPSEC_POLICY, 1},
    {SOL_IP, 64, 3},     /* iptables */
    {SOL_IP, 96, 3},     /* arptables */
    {SOL_IP, 128, 3},    /* ebtables */
    {SOL_IP, 0x480, 15}, /* IPVS */
    {SOL_IPV6, IPV6_IPSEC_POLICY, 1},
    {SOL_IPV6, 64, 1}, /* ip6tables */
    {SOL_IPV6, 68, 1},
    {SOL_TCP, TCP_REPAIR, 0},
};

/* All that changes a network, except bringing its loopback up or down. */
static const int FORBIDDEN_IOCTLS[] = {
    SIOCADDRT,      SIOCDELRT,  SIOCSIFADDR, SIOCDIFADDR, SIOCSIFDSTADDR, SIOCSIFBRDADDR,
    SIOCSIFNETMASK, SIOCSIFMTU, SIOCSIFNAME, SIOCSARP,    SIOCSIFHWADDR,  SIOCSIFTXQLEN,
    SIOCGIFBR,      SIOCSIFBR,  SIOCBRADDBR, SIOCGIFVLAN, SIOCSIFVLAN,    SIOCADDMULTI,
};

static int add_network_rules(scmp_filter_ctx filter)
{
    const uint32_t forbid = SCMP_ACT_ERRNO(EPERM);
    int r = seccomp_rule_add(filter, forbid, SYS_ioctl, 1, MASKED(1, UINT32_MAX - 15, SIOCDEVPRIVATE));
    for (size_t i = 0; i < ARRAY_LENGTH(FORBIDDEN_IOCTLS); i++)
        r |= seccomp_rule_add(filter, forbid, SYS_ioctl, 1, INT_IS(1, FORBIDDEN_IOCTLS[i]));
    for (size_t i = 0; i < ARRAY_LENGTH(FORBIDDEN_SOCKET_OPTIONS); i++) {
        struct scmp_arg_cmp option[] = {
            INT_IS(1, FORBIDDEN_SOCKET_OPTIONS[i].level),
            MASKED(2, UINT32_MAX - FORBIDDEN_SOCKET_OPTIONS[i].ignored, FORBIDDEN_SOCKET_OPTIONS[i].name)};
        r |= seccomp_rule_add_array(filter, forbid, SYS_setsockopt, 2, option) |
             seccomp_rule_add_array(filter, forbid, SYS_getsockopt, 2, option);
    }
    r |= seccomp_rule_add(filter, forbid, SYS_socket, 2, INT_IS(0, AF_INET), MASKED(1, 15, SOCK_PACKET)) |
         seccomp_rule_add(filter, forbid, SYS_socket, 2, INT_IS(0, AF_INET), MASKED(1, 15, SOCK_RAW)) |
         seccomp_rule_add(filter, forbid, SYS_socket, 2, INT_IS(0, AF_INET6), MASKED(1, 15, SOCK_RAW));
    for (int protocol = 0; protocol < MAX_LINKS; protocol++)
        if (!listed(NETLINK_PROTOCOLS, protocol))
            r |= seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPROTONOSUPPORT), SYS_socket, 2,
                                  INT_IS(0, AF_NETLINK), INT_IS(2, protocol));
    /* A pair is made of two sockets, and only then found to be unsupported. */
    return r | seccomp_rule_add(filter, SCMP_ACT_ERRNO(EOPNOTSUPP), SYS_socketpair, 1,
                                SCMP_A0(SCMP_CMP_NE, AF_UNIX));
}

/* What a filter cannot judge goes to the supervisor. */
static int add_nesting_rules(scmp_filter_ctx filter, const struct engine *engine)
{
    const struct scmp_arg_cmp lacks_cookie = SCMP_A5(SCMP_CMP_NE, engine->cookie);
    const unsigned of_a_mount = MS_REMOUNT | MS_BIND | MS_MOVE;
    const unsigned propagation = MS_SHARED | MS_SLAVE | MS_PRIVATE | MS_UNBINDABLE;
    int r = add_network_rules(filter) |
            seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), SYS_fsopen, 1, lacks_cookie) |
            seccomp_rule_add(filter, SCMP_ACT_NOTIFY, SYS_mount, 2, MASKED(3, of_a_mount | propagation, 0),
                             lacks_cookie) |
            /* The kernel drops this magic number, which looks like flags of propagation. */
            seccomp_rule_add(filter, SCMP_ACT_NOTIFY, SYS_mount, 2,
                             MASKED(3, of_a_mount | MS_MGC_MSK, MS_MGC_VAL), lacks_cookie) |
            seccomp_rule_add(filter, SCMP_ACT_NOTIFY, SYS_landlock_restrict_self, 0) |
            seccomp_rule_add(filter, SCMP_ACT_NOTIFY, SYS_socket, 2, INT_IS(0, AF_NETLINK),
                             INT_IS(2, NETLINK_ROUTE));
    static const size_t loopback_requests[] = {LINK_REQUEST_BYTES, ADDRESS_REQUEST_BYTES};
    for (size_t i = 0; i < ARRAY_LENGTH(loopback_requests); i++)
        r |= seccomp_rule_add(filter, SCMP_ACT_NOTIFY, SYS_sendto, 2, INT_IS(2, loopback_requests[i]),
                              INT_IS(5, sizeof(struct sockaddr_nl)));
    return r;
}

static int compile(const struct engine *engine, uint32_t otherwise,
                   int (*add_rules)(scmp_filter_ctx, const struct engine *), struct error *err)
{
    scoped_fd int fd = memfd_create("filter", MFD_CLOEXEC);
    if (fd < 0)
        return error_errno(err, "create a memfd");

    scmp_filter_ctx filter = seccomp_init(otherwise);
    bool compiled = filter &&
                    seccomp_attr_set(filter, SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_ERRNO(ENOSYS)) == 0 &&
                    add_rules(filter, engine) == 0 && seccomp_export_bpf(filter, fd) == 0;
    seccomp_release(filter);
    if (!compiled)
        return error_set(err, ENOTSUP, "compile the seccomp filter: the kernel needs CONFIG_SECCOMP_FILTER");
    return take_fd(&fd);
}

int filters_compile(struct engine *engine, struct error *err)
{
    if (getrandom(&engine->cookie, sizeof engine->cookie, 0) < 0)
        return error_errno(err, "draw a cookie");
    if ((engine->filter_fd = compile(engine, SCMP_ACT_ERRNO(ENOSYS), add_general_rules, err)) < 0 ||
        (engine->nesting_filter_fd = compile(engine, SCMP_ACT_ALLOW, add_nesting_rules, err)) < 0)
        return error_result(err);
    return 0;
}
