/* One link's gateway. libslirp turns the guest's frames into sockets, and sees only frames that the policy
 * lets through. A TCP connection is judged as it opens and when the rules change, and each datagram or echo
 * as it passes in either direction. What is forbidden is refused at once, as by a closed port. */
#include "host/egress/gateway.h"

#include "coppice/clock.h"
#include "coppice/memory.h"

#include <fcntl.h>
#include <linux/netlink.h>
#include <slirp/libslirp.h>
#include <string.h>

/* Then the sockets get their turn. */
#define FRAMES_PER_ROUND 64

/* libslirp 4.9 renamed these, and reads the new callbacks only from version 6 of its configuration. */
#if SLIRP_CHECK_VERSION(4, 9, 0)
#define CONFIG_VERSION 6
#else
#define CONFIG_VERSION 4
#define register_poll_socket register_poll_fd
#define unregister_poll_socket unregister_poll_fd
#define slirp_pollfds_fill_socket slirp_pollfds_fill
#endif

static const struct {
    int slirp;
    short poll;
} EVENTS[] = {{SLIRP_POLL_IN, POLLIN},
              {SLIRP_POLL_OUT, POLLOUT},
              {SLIRP_POLL_PRI, POLLPRI},
              {SLIRP_POLL_ERR, POLLERR},
              {SLIRP_POLL_HUP, POLLHUP}};

void gateway_send(const struct gateway *gateway, const uint8_t *frame, size_t size)
{
    (void)!write(gateway->frames_fd, frame, size);
}

/* There is room for every descriptor that the process may have. */
int gateway_poll(struct gateway *gateway, int fd, short events)
{
    gateway->polled[gateway->polled_count] = (struct pollfd){.fd = fd, .events = events};
    return (int)gateway->polled_count++;
}

static int add_poll(int fd, int events, void *gateway)
{
    int wanted = 0;
    for (size_t i = 0; i < ARRAY_LENGTH(EVENTS); i++)
        wanted |= events & EVENTS[i].slirp ? EVENTS[i].poll : 0;
    return gateway_poll(gateway, fd, (short)wanted);
}

static int get_events(int index, void *context)
{
    const struct gateway *gateway = context;
    int events = 0;
    for (size_t i = 0; i < ARRAY_LENGTH(EVENTS); i++)
        events |= gateway->polled[index].revents & EVENTS[i].poll ? EVENTS[i].slirp : 0;
    return events;
}

/* Whether a packet may pass between the guest and this address. */
static bool admit_datagram(struct gateway *gateway, const struct packet *packet, uint32_t address)
{
    if (packet->kind == PACKET_ECHO)
        return address == EGRESS_GATEWAY || (gateway->may_ping && gateway_allows(gateway, address));
    return packet->kind != PACKET_UDP || gateway_allows(gateway, address);
}

static ssize_t pass_to_guest(const void *frame, size_t size, void *context)
{
    static uint8_t copy[FRAME_MAX_BYTES];
    struct gateway *gateway = context;
    struct packet packet = packet_parse(frame, size);
    if (packet.kind == PACKET_TCP && packet.from.port == NAMESERVER_PORT && size <= sizeof copy &&
        packet.from.address == gateway->resolver_streams[packet.to.port]) {
        frame = memcpy(copy, frame, size);
        packet_readdress(copy, EGRESS_GATEWAY, packet.to.address);
    }
    if (packet.kind != PACKET_OTHER && admit_datagram(gateway, &packet, packet.from.address))
        gateway_send(gateway, frame, size);
    return (ssize_t)size;
}

/* DNS over TCP goes to a name server unread, and so only while any name may be looked up. */
static bool admit_segment(struct gateway *gateway, uint8_t *frame, const struct packet *packet)
{
    uint32_t *server = &gateway->resolver_streams[packet->from.port];
    bool is_lookup = packet->to.address == EGRESS_GATEWAY && packet->to.port == NAMESERVER_PORT;
    if (packet->opens && packet->to.port == NAMESERVER_PORT)
        *server = is_lookup && !policy_limits_names(&gateway->policy)
                      ? gateway->resolver.servers[gateway->resolver.current]
                      : 0;
    if (is_lookup && *server) {
        packet_readdress(frame, packet->from.address, *server);
        return true;
    }
    /* Only a SYN makes libslirp open a socket. */
    return !packet->opens || gateway_allows(gateway, packet->to.address);
}

static void take_from_guest(struct gateway *gateway, Slirp *stack, uint8_t *frame, size_t size)
{
    static uint8_t refusal[FRAME_MAX_BYTES];
    struct packet packet = packet_parse(frame, size);
    bool is_tcp = packet.kind == PACKET_TCP, is_udp = packet.kind == PACKET_UDP;
    if (packet.kind != PACKET_ARP &&
        !((is_tcp || is_udp || packet.kind == PACKET_ECHO) && packet.from.address == EGRESS_GUEST))
        return;
    if (is_udp && packet.to.address == EGRESS_GATEWAY && packet.to.port == NAMESERVER_PORT)
        resolver_ask(gateway, &packet);
    else if (is_tcp ? admit_segment(gateway, frame, &packet)
                    : admit_datagram(gateway, &packet, packet.to.address))
        slirp_input(stack, frame, (int)size);
    else
        gateway_send(gateway, refusal, packet_make_refusal(refusal, frame, &packet));
}

static int64_t get_time(void *context)
{
    (void)context;
    return clock_ns(CLOCK_MONOTONIC);
}

static void ignore_message(const char *message, void *context)
{
    (void)message, (void)context;
}

static void ignore_descriptor(int fd, void *context)
{
    (void)fd, (void)context;
}

static void ignore_notice(void *context)
{
    (void)context;
}

/* Without IPv6 it needs no timers. */
static Slirp *create_stack(struct gateway *gateway)
{
    static const SlirpCb callbacks = {.send_packet = pass_to_guest,
                                      .guest_error = ignore_message,
                                      .clock_get_ns = get_time,
                                      .register_poll_socket = ignore_descriptor,
                                      .unregister_poll_socket = ignore_descriptor,
                                      .notify = ignore_notice};
    SlirpConfig config = {.version = CONFIG_VERSION,
                          .in_enabled = true,
                          .vnetwork.s_addr = htonl(EGRESS_NETWORK),
                          .vnetmask.s_addr = htonl(EGRESS_NETMASK),
                          .vhost.s_addr = htonl(EGRESS_GATEWAY),
                          .vnameserver.s_addr = htonl(EGRESS_GATEWAY),
                          .if_mtu = EGRESS_MTU,
                          .if_mru = EGRESS_MTU,
                          .disable_host_loopback = true,
                          .disable_dns = true,
                          .disable_dhcp = true};
    return slirp_new(&config, &callbacks, gateway);
}

/* The rules are looked at after each read, so that no frame is judged by older ones than it was sent under.
 */
static int read_frames(struct gateway *gateway, Slirp *stack, struct error *err)
{
    static uint8_t frame[FRAME_MAX_BYTES];
    for (int i = 0; i < FRAMES_PER_ROUND && !gateway->is_held; i++) {
        ssize_t size = gateway->waiting_size ? (ssize_t)gateway->waiting_size
                                             : read(gateway->frames_fd, frame, sizeof frame);
        if (size < 0 && errno == EAGAIN)
            break;
        if (size <= 0)
            return error_set(err, EPIPE, "the link is gone");
        if (gateway_take_rules(gateway, err) < 0)
            return error_result(err);
        gateway->waiting_size = gateway->is_held ? (size_t)size : 0;
        if (!gateway->is_held)
            take_from_guest(gateway, stack, frame, (size_t)size);
    }
    return 0;
}

static int serve_one_round(struct gateway *gateway, Slirp *stack, struct error *err)
{
    gateway->polled_count = 0;
    const struct pollfd *control = &gateway->polled[gateway_poll(gateway, gateway->control_fd, POLLIN)];
    int frames_fd = gateway->is_held ? -1 : gateway->frames_fd;
    const struct pollfd *frames = &gateway->polled[gateway_poll(gateway, frames_fd, POLLIN)];
    const struct pollfd *queries = &gateway->polled[gateway->polled_count];
    resolver_poll(gateway);
    uint32_t timeout_ms = UINT32_MAX;
    slirp_pollfds_fill_socket(stack, &timeout_ms, add_poll, gateway);
    if (poll(gateway->polled, gateway->polled_count, timeout_ms > INT32_MAX ? -1 : (int)timeout_ms) < 0)
        return errno == EINTR ? 0 : error_errno(err, "wait");

    if (control->revents && gateway_take_rules(gateway, err) < 0)
        return error_result(err);
    resolver_collect(gateway, queries);
    slirp_pollfds_poll(stack, false, get_events, gateway);
    return frames->revents || gateway->waiting_size ? read_frames(gateway, stack, err) : 0;
}

/* Without such a socket, libslirp would send datagrams to the echo port instead. */
static bool can_open_ping_socket(void)
{
    scoped_fd int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, IPPROTO_ICMP);
    return fd >= 0;
}

int gateway_run(struct gateway *gateway, uid_t user, const struct buffer *filter, struct error *err)
{
    resolver_open(&gateway->resolver);
    gateway->resolver_streams = xcalloc(UINT16_MAX + 1, sizeof *gateway->resolver_streams);
    Slirp *stack = create_stack(gateway);
    if (!stack)
        return error_set(err, ENOTSUP, "libslirp %s is too old", slirp_version_string());
    if (confinement_drop_privilege(user, err) < 0)
        return error_result(err);
    gateway->may_ping = can_open_ping_socket();
    /* A netlink socket keeps the privilege of whoever opened it. */
    gateway->routes_fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);
    if (gateway->routes_fd < 0 || fcntl(gateway->frames_fd, F_SETFL, O_NONBLOCK) < 0)
        return error_errno(err, "prepare its descriptors");

    int r = confinement_apply(filter, err);
    if (r == 0)
        r = gateway_take_rules(gateway, err);
    while (r == 0)
        r = serve_one_round(gateway, stack, err);
    return r == -EPIPE ? 0 : r;
}
