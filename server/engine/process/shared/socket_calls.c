#include "engine/process/shared/socket_calls.h"

#include "coppice/scope.h"

#include <limits.h>
#include <linux/netlink.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <poll.h>
#include <string.h>

#define FOR_IP (FOR_TCP | FOR_UDP)
#define FOR_ALL (FOR_UNIX | FOR_NETLINK | FOR_IP)

const struct carried_option CARRIED_OPTIONS[] = {
    {SOL_SOCKET, SO_SNDBUF, FOR_ALL, 0},
    {SOL_SOCKET, SO_RCVBUF, FOR_ALL, 0},
    {SOL_SOCKET, SO_RCVLOWAT, FOR_ALL, 1},
    {SOL_SOCKET, SO_RCVTIMEO, FOR_ALL, 0},
    {SOL_SOCKET, SO_SNDTIMEO, FOR_ALL, 0},
    {SOL_SOCKET, SO_PEEK_OFF, FOR_ALL, -1},
    {SOL_SOCKET, SO_REUSEADDR, FOR_ALL, 0},
    {SOL_SOCKET, SO_REUSEPORT, FOR_IP | BEFORE_BIND, 0},
    {SOL_SOCKET, SO_KEEPALIVE, FOR_ALL, 0},
    {SOL_SOCKET, SO_LINGER, FOR_ALL, 0},
    {SOL_SOCKET, SO_OOBINLINE, FOR_ALL, 0},
    {SOL_SOCKET, SO_BROADCAST, FOR_ALL, 0},
    {SOL_SOCKET, SO_TIMESTAMP, FOR_ALL, 0},
    {SOL_SOCKET, SO_TIMESTAMPNS, FOR_ALL, 0},
    {SOL_SOCKET, SO_PASSCRED, FOR_UNIX | FOR_NETLINK, 0},
    {SOL_SOCKET, SO_LOCK_FILTER, FOR_ALL, 0},
    {SOL_SOCKET, SO_PASSSEC, FOR_UNIX, 0},
    {SOL_SOCKET, SO_DONTROUTE, FOR_IP, 0},
    {SOL_SOCKET, SO_BINDTOIFINDEX, FOR_IP, 0},
    {SOL_SOCKET, SO_ZEROCOPY, FOR_IP, 0},
    {SOL_SOCKET, SO_RXQ_OVFL, FOR_UDP, 0},
    {SOL_IP, IP_TOS, FOR_IP, 0},
    {SOL_SOCKET, SO_PRIORITY, FOR_ALL, 0}, /* after IP_TOS, which changes it */
    {SOL_IP, IP_TTL, FOR_IP, 64},
    {SOL_IP, IP_MTU_DISCOVER, FOR_IP, IP_PMTUDISC_WANT},
    {SOL_IP, IP_RECVERR, FOR_IP, 0},
    {SOL_IP, IP_FREEBIND, FOR_IP | BEFORE_BIND, 0},
    {SOL_IP, IP_BIND_ADDRESS_NO_PORT, FOR_IP | BEFORE_BIND, 0},
    {SOL_IP, IP_PKTINFO, FOR_UDP | BEFORE_BIND, 0},
    {SOL_IP, IP_RECVTOS, FOR_UDP, 0},
    {SOL_IP, IP_RECVTTL, FOR_UDP, 0},
    {SOL_IP, IP_RETOPTS, FOR_UDP, 0},
    {SOL_IP, IP_RECVORIGDSTADDR, FOR_UDP, 0},
    {SOL_IP, IP_MULTICAST_IF, FOR_UDP, 0},
    {SOL_IP, IP_MULTICAST_TTL, FOR_UDP, 1},
    {SOL_IP, IP_MULTICAST_LOOP, FOR_UDP, 1},
    {SOL_IP, IP_MULTICAST_ALL, FOR_UDP, 1},
    {SOL_IPV6, IPV6_V6ONLY, FOR_IP | BEFORE_BIND, 0},
    {SOL_IPV6, IPV6_TCLASS, FOR_IP, 0},
    {SOL_IPV6, IPV6_UNICAST_HOPS, FOR_IP, 64},
    {SOL_IPV6, IPV6_MTU_DISCOVER, FOR_IP, IPV6_PMTUDISC_WANT},
    {SOL_IPV6, IPV6_RECVERR, FOR_IP, 0},
    {SOL_IPV6, IPV6_DONTFRAG, FOR_UDP, 0},
    {SOL_IPV6, IPV6_RECVPKTINFO, FOR_UDP, 0},
    {SOL_IPV6, IPV6_RECVTCLASS, FOR_UDP, 0},
    {SOL_IPV6, IPV6_RECVHOPLIMIT, FOR_UDP, 0},
    {SOL_IPV6, IPV6_MULTICAST_IF, FOR_UDP, 0},
    {SOL_IPV6, IPV6_MULTICAST_HOPS, FOR_UDP, 1},
    {SOL_IPV6, IPV6_MULTICAST_LOOP, FOR_UDP, 1},
    {SOL_TCP, TCP_NODELAY, FOR_TCP, 0},
    {SOL_TCP, TCP_CORK, FOR_TCP, 0},
    {SOL_TCP, TCP_KEEPIDLE, FOR_TCP, 7200},
    {SOL_TCP, TCP_KEEPINTVL, FOR_TCP, 75},
    {SOL_TCP, TCP_KEEPCNT, FOR_TCP, 9},
    {SOL_TCP, TCP_SYNCNT, FOR_TCP, 6},
    {SOL_TCP, TCP_LINGER2, FOR_TCP, 60},
    {SOL_TCP, TCP_USER_TIMEOUT, FOR_TCP, 0},
    {SOL_TCP, TCP_DEFER_ACCEPT, FOR_TCP, 0},
    {SOL_TCP, TCP_NOTSENT_LOWAT, FOR_TCP, 0},
    {SOL_TCP, TCP_INQ, FOR_TCP, 0},
    {SOL_TCP, TCP_FASTOPEN, FOR_TCP | BEFORE_BIND, 0},
    {SOL_UDP, UDP_CORK, FOR_UDP, 0},
    {SOL_UDP, UDP_SEGMENT, FOR_UDP, 0},
    {SOL_UDP, UDP_GRO, FOR_UDP, 0},
    {SOL_NETLINK, NETLINK_PKTINFO, FOR_NETLINK, 0},
    {SOL_NETLINK, NETLINK_NO_ENOBUFS, FOR_NETLINK, 0},
    {SOL_NETLINK, NETLINK_CAP_ACK, FOR_NETLINK, 0},
    {SOL_NETLINK, NETLINK_EXT_ACK, FOR_NETLINK, 0},
    {SOL_NETLINK, NETLINK_GET_STRICT_CHK, FOR_NETLINK, 0},
};
const size_t CARRIED_OPTION_COUNT = ARRAY_LENGTH(CARRIED_OPTIONS);

bool socket_is_ping(const struct saved_socket *socket)
{
    return socket->protocol == (socket->family == AF_INET ? IPPROTO_ICMP : IPPROTO_ICMPV6);
}

unsigned socket_kind(const struct saved_socket *socket)
{
    switch (socket->family) {
    case AF_UNIX:
        return FOR_UNIX;
    case AF_NETLINK:
        return FOR_NETLINK;
    case AF_INET:
    case AF_INET6:
        if (socket->type == SOCK_STREAM && socket->protocol == IPPROTO_TCP)
            return FOR_TCP;
        return socket->type == SOCK_DGRAM && (socket->protocol == IPPROTO_UDP || socket_is_ping(socket))
                   ? FOR_UDP
                   : 0;
    default:
        return 0;
    }
}

struct address address_load(const struct state *state, struct span span)
{
    struct address address = {.room = {0}};
    const void *bytes = state_bytes(state, span);
    if (bytes && span.size < sizeof address.room) {
        address.size = span.size;
        memcpy(&address.room, bytes, span.size);
    }
    return address;
}

bool address_is_path(const struct address *address)
{
    return address->any.sa_family == AF_UNIX && address->local.sun_path[0];
}

struct endpoint endpoint_make(int family, const void *ip, in_port_t port)
{
    struct endpoint endpoint = {.ip.s6_addr = {[10] = 0xff, [11] = 0xff}, .port = port};
    if (family == AF_INET)
        memcpy(&endpoint.ip.s6_addr32[3], ip, sizeof(struct in_addr));
    else
        memcpy(&endpoint.ip, ip, sizeof endpoint.ip);
    return endpoint;
}

struct endpoint endpoint_of(const struct address *address)
{
    return address->any.sa_family == AF_INET
               ? endpoint_make(AF_INET, &address->v4.sin_addr, address->v4.sin_port)
               : endpoint_make(AF_INET6, &address->v6.sin6_addr, address->v6.sin6_port);
}

bool endpoints_equal(const struct endpoint *one, const struct endpoint *other)
{
    return one->port == other->port && IN6_ARE_ADDR_EQUAL(&one->ip, &other->ip);
}

bool endpoint_is_loopback(const struct endpoint *endpoint)
{
    return IN6_IS_ADDR_LOOPBACK(&endpoint->ip) ||
           (IN6_IS_ADDR_V4MAPPED(&endpoint->ip) && endpoint->ip.s6_addr[12] == IN_LOOPBACKNET);
}

int int_option(int fd, int level, int name)
{
    int value = 0;
    getsockopt(fd, level, name, &value, &(socklen_t){sizeof value});
    return value;
}

int set_int_option(int fd, int level, int name, int value)
{
    return setsockopt(fd, level, name, &value, sizeof value);
}

struct buffer_size buffer_size_get(int fd, int name)
{
    return (struct buffer_size){name, int_option(fd, SOL_SOCKET, name),
                                int_option(fd, SOL_SOCKET, SO_BUF_LOCK)};
}

int buffer_size_set(int fd, struct buffer_size size)
{
    /* The kernel doubles what it is given. */
    if (set_int_option(fd, SOL_SOCKET, size.name, size.bytes / 2) < 0)
        return -1;
    return set_int_option(fd, SOL_SOCKET, SO_BUF_LOCK, size.chosen);
}

struct buffer_size buffer_size_widen(int fd, int name)
{
    struct buffer_size size = buffer_size_get(fd, name);
    set_int_option(fd, SOL_SOCKET, name, INT_MAX);
    return size;
}

int socket_events(int fd)
{
    struct pollfd poller = {.fd = fd, .events = POLLIN | POLLPRI | POLLRDHUP};
    TEMP_FAILURE_RETRY(poll(&poller, 1, 0));
    return poller.revents;
}

int socket_await(int fd, short events)
{
    errno = ETIMEDOUT;
    struct pollfd poller = {.fd = fd, .events = events};
    return TEMP_FAILURE_RETRY(poll(&poller, 1, LOOPBACK_TIMEOUT_MS)) == 1 ? 0 : -1;
}

int socket_send_whole(int fd, const void *bytes, size_t size)
{
    return socket_sent_whole(send(fd, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL), size);
}

int socket_sent_whole(ssize_t sent, size_t size)
{
    if (sent == (ssize_t)size)
        return 0;
    if (sent >= 0 || errno == EAGAIN)
        errno = ENOBUFS;
    return -1;
}

int socket_abort_on_close(int fd)
{
    return setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
}
