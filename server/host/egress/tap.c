#include "host/egress/tap.h"

#include "coppice/egress.h"
#include "coppice/scope.h"

#include <fcntl.h>
#include <linux/if_tun.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <net/route.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#define TAP_DEVICE "/dev/net/tun"
#define TAP_NAME "eth0"
#define REOPEN_ATTEMPTS 500
#define REOPEN_INTERVAL_US 2000

int egress_check_host(struct error *err)
{
    scoped_fd int fd = open(TAP_DEVICE, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return error_set(err, errno,
                         "open " TAP_DEVICE ": %m; load the module tun and give the device mode 666 (in a "
                         "container: --device " TAP_DEVICE "), or use --egress off");
    return 0;
}

__attribute__((no_sanitize("address"))) int tap_open(struct tap *tap)
{
    if ((tap->frames_fd = (int)syscall(SYS_openat, AT_FDCWD, TAP_DEVICE, O_RDWR | O_CLOEXEC)) < 0 ||
        (tap->socket_fd = (int)syscall(SYS_socket, AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)) < 0 ||
        (tap->netlink_fd = (int)syscall(SYS_socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE)) < 0)
        return errno;
    return 0;
}

void tap_close(struct tap *tap)
{
    close_fd(&tap->frames_fd);
    close_fd(&tap->socket_fd);
    close_fd(&tap->netlink_fd);
}

/* Not through /proc/sys/net, where a lookup takes longer with each namespace that has made one. */
int tap_silence_ipv6(const struct tap *tap, const char *name)
{
    struct {
        struct nlmsghdr header;
        struct ifinfomsg link;
        struct rtattr name_head;
        char name[IFNAMSIZ];
        struct rtattr families, ipv6, mode_head;
        uint8_t mode, padding[3];
    } request = {
        .header = {.nlmsg_len = sizeof request,
                   .nlmsg_type = RTM_SETLINK,
                   .nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK},
        .name_head = {RTA_LENGTH(IFNAMSIZ), IFLA_IFNAME},
        .families = {RTA_LENGTH(RTA_SPACE(RTA_SPACE(1))), IFLA_AF_SPEC},
        .ipv6 = {RTA_LENGTH(RTA_SPACE(1)), AF_INET6},
        .mode_head = {RTA_LENGTH(1), IFLA_INET6_ADDR_GEN_MODE},
        .mode = IN6_ADDR_GEN_MODE_NONE,
    };
    snprintf(request.name, sizeof request.name, "%s", name);
    struct {
        struct nlmsghdr header;
        struct nlmsgerr outcome;
    } reply;
    if (send(tap->netlink_fd, &request, sizeof request, 0) < 0 ||
        recv(tap->netlink_fd, &reply, sizeof reply, 0) < 0)
        return -1;
    errno = -reply.outcome.error;
    return !errno || errno == EAFNOSUPPORT ? 0 : -1;
}

static struct sockaddr socket_address(uint32_t address)
{
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(address)};
    struct sockaddr any;
    memcpy(&any, &v4, sizeof any);
    return any;
}

#define SET(fd, request, ...) ioctl(fd, request, &(struct ifreq){.ifr_name = TAP_NAME, __VA_ARGS__})

int tap_create(const struct tap *tap, struct error *err)
{
    /* A persistent tap goes with its namespace, in the background. Any other makes close() wait. */
    if (SET(tap->frames_fd, TUNSETIFF, .ifr_flags = IFF_TAP | IFF_NO_PI) < 0 ||
        ioctl(tap->frames_fd, TUNSETPERSIST, 1) < 0 || tap_silence_ipv6(tap, TAP_NAME) < 0)
        return error_errno(err, "create " TAP_NAME);

    int fd = tap->socket_fd;
    struct rtentry route = {.rt_dst = socket_address(0),
                            .rt_genmask = socket_address(0),
                            .rt_gateway = socket_address(EGRESS_GATEWAY),
                            .rt_flags = RTF_UP | RTF_GATEWAY};
    if (SET(fd, SIOCSIFMTU, .ifr_mtu = EGRESS_MTU) < 0 ||
        SET(fd, SIOCSIFADDR, .ifr_addr = socket_address(EGRESS_GUEST)) < 0 ||
        SET(fd, SIOCSIFNETMASK, .ifr_netmask = socket_address(EGRESS_NETMASK)) < 0 ||
        SET(fd, SIOCSIFFLAGS, .ifr_flags = IFF_UP) < 0 || ioctl(fd, SIOCADDRT, &route) < 0)
        return error_errno(err, "configure " TAP_NAME);
    return 0;
}

int tap_reopen(void)
{
    scoped_fd int fd = if_nametoindex(TAP_NAME) ? open(TAP_DEVICE, O_RDWR | O_CLOEXEC) : -1;
    /* The last server's gateway may have it for a moment longer. */
    for (int attempts = 0; fd >= 0 && attempts < REOPEN_ATTEMPTS; attempts++) {
        if (SET(fd, TUNSETIFF, .ifr_flags = IFF_TAP | IFF_NO_PI) == 0)
            return take_fd(&fd);
        if (errno != EBUSY)
            break;
        usleep(REOPEN_INTERVAL_US);
    }
    return -1;
}
