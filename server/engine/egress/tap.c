#include "engine/egress/tap.h"

#include "coppice/egress.h"
#include "coppice/scope.h"

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <net/route.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#define TAP_DEVICE "/dev/net/tun"
#define TAP_NAME "eth0"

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
        (tap->socket_fd = (int)syscall(SYS_socket, AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)) < 0)
        return errno;
    /* A kernel without IPv6 has no such file. */
    tap->ipv6_switch_fd = (int)syscall(SYS_openat, AT_FDCWD, "/proc/sys/net/ipv6/conf/default/disable_ipv6",
                                       O_WRONLY | O_CLOEXEC);
    return tap->ipv6_switch_fd < 0 && errno != ENOENT ? errno : 0;
}

void tap_close(struct tap *tap)
{
    close_fd(&tap->frames_fd);
    close_fd(&tap->socket_fd);
    close_fd(&tap->ipv6_switch_fd);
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
    /* IPv6 would announce itself, and so start a gateway. */
    if (tap->ipv6_switch_fd >= 0 && write(tap->ipv6_switch_fd, "1", 1) < 0)
        return error_errno(err, "turn off IPv6 for " TAP_NAME);

    /* A persistent tap goes with its namespace, in the background. Any other makes close() wait. */
    if (SET(tap->frames_fd, TUNSETIFF, .ifr_flags = IFF_TAP | IFF_NO_PI) < 0 ||
        ioctl(tap->frames_fd, TUNSETPERSIST, 1) < 0)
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
