/* Puts the policy to work: gathers the facts that it needs, and applies a change to open connections. */
#include "coppice/clock.h"
#include "host/egress/gateway.h"

#include <linux/rtnetlink.h>
#include <string.h>

/* The host may gain an address at any time. */
#define VERDICT_LIFE_US 100000

/* Broadcast addresses count too, and so does any address that the kernel will not give a route for. */
static bool is_host(const struct gateway *gateway, uint32_t address)
{
    struct {
        struct nlmsghdr header;
        struct rtmsg route;
        struct rtattr attribute;
        uint32_t address;
    } message = {{.nlmsg_len = sizeof message, .nlmsg_type = RTM_GETROUTE, .nlmsg_flags = NLM_F_REQUEST},
                 {.rtm_family = AF_INET, .rtm_dst_len = 32},
                 {.rta_len = RTA_LENGTH(sizeof address), .rta_type = RTA_DST},
                 htonl(address)};
    return send(gateway->routes_fd, &message, sizeof message, 0) < 0 ||
           recv(gateway->routes_fd, &message, sizeof message, MSG_DONTWAIT) != sizeof message ||
           message.header.nlmsg_type != RTM_NEWROUTE || message.route.rtm_type != RTN_UNICAST;
}

bool gateway_allows(struct gateway *gateway, uint32_t address)
{
    struct verdict *verdict = &gateway->verdicts[address % VERDICT_CACHE_SIZE];
    int64_t now_us = monotonic_us();
    if (verdict->address == address && now_us < verdict->until_us)
        return verdict->allowed;
    struct destination destination = {address, is_host(gateway, address), false};
    bool allowed = policy_allows(&gateway->policy, destination);
    if (!allowed && names_cover(gateway->names, &gateway->policy.allow, address, unix_time_ms() / 1000)) {
        destination.has_allowed_name = true;
        allowed = policy_allows(&gateway->policy, destination);
    }
    *verdict = (struct verdict){address, allowed, now_us + VERDICT_LIFE_US};
    return allowed;
}

/* libslirp has no call that ends a connection, but it passes on a reset of the socket outside. Datagrams need
 * nothing, since each is judged. */
static void reset_forbidden_connections(struct gateway *gateway)
{
    for (int fd = 0; fd < GATEWAY_MAX_DESCRIPTORS; fd++) {
        int protocol = 0;
        struct sockaddr_in peer;
        /* Unlike getpeername, SO_PEERNAME answers during the handshake too. */
        if (getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol}) < 0 ||
            protocol != IPPROTO_TCP ||
            getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &peer, &(socklen_t){sizeof peer}) < 0)
            continue;
        uint32_t address = ntohl(peer.sin_addr.s_addr);
        bool is_lookup =
            ntohs(peer.sin_port) == NAMESERVER_PORT && resolver_uses(&gateway->resolver, address);
        if (!gateway_allows(gateway, address) && !(is_lookup && !policy_limits_names(&gateway->policy)))
            (void)!connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    }
}

int gateway_take_rules(struct gateway *gateway, struct error *err)
{
    static char message[RULES_MAX_BYTES];
    struct policy *policy = &gateway->policy;
    for (;;) {
        ssize_t size = recv(gateway->control_fd, message, sizeof message, MSG_DONTWAIT);
        if (size < 0 && errno == EAGAIN)
            return 0;
        if (size <= 0)
            return error_set(err, EPIPE, "the server hung up");

        const char *allow = message + 2, *deny = allow + strlen(allow) + 1;
        rule_list_free(&policy->allow);
        rule_list_free(&policy->deny);
        policy->no_internet = message[0] == '1';
        gateway->is_held = message[1] == '1';
        if (rule_list_parse(&policy->allow, allow, true, err) < 0 ||
            rule_list_parse(&policy->deny, deny, false, err) < 0)
            return error_wrap(err, "read the rules");
        memset(gateway->verdicts, 0, sizeof gateway->verdicts);
        /* It has no connection before it first waits. */
        if (gateway->polled_count)
            reset_forbidden_connections(gateway);
    }
}
