/* The parts of a gateway, and how the server reaches one. Both ends are one build, so this has no version. */
#pragma once

#include "coppice/buffer.h"
#include "host/egress/names.h"
#include "host/egress/packet.h"

#include <poll.h>
#include <resolv.h>

/* The starter gets requests here: a byte with two descriptors, the link's frames and its control socket. */
#define STARTER_REQUESTS_FD 3

/* A control socket carries rules to the gateway: '0' or '1' for no_internet and for a hold, then each list
 * with its NUL. The first are there before it starts. When either end closes, the other lets go. */
#define RULES_MAX_BYTES (2 + 2 * (EGRESS_MAX_LIST_BYTES + 1))

#define GATEWAY_MAX_DESCRIPTORS 2048
#define GATEWAY_MAX_QUERIES 128
#define VERDICT_CACHE_SIZE 64

struct query {
    int fd; /* connected to a name server, or -1 */
    unsigned server;
    int64_t sent_us;
    struct packet_end client, resolver;
    uint16_t id;
    char name[NAME_MAX_LENGTH + 1];
};

struct resolver {
    uint32_t servers[MAXNS];
    unsigned server_count, current;
    struct query queries[GATEWAY_MAX_QUERIES];
};

struct gateway {
    int frames_fd, control_fd;
    int routes_fd;
    bool is_held;
    bool may_ping;       /* the host gives its user ICMP datagram sockets */
    size_t waiting_size; /* of a frame that was read as a hold began; or 0 */
    struct policy policy;
    struct names names;
    struct resolver resolver;
    struct verdict {
        uint32_t address;
        bool allowed;
        int64_t until_us;
    } verdicts[VERDICT_CACHE_SIZE];
    /* For each of the guest's ports, the name server that its TCP connection to the gateway really has. */
    uint32_t *resolver_streams;
    struct pollfd polled[GATEWAY_MAX_DESCRIPTORS];
    nfds_t polled_count;
};

/* gateway.c */
/* Serves until the server hangs up. The descriptors, the operator's lists and the names are filled in. */
int gateway_run(struct gateway *gateway, uid_t user, const struct buffer *filter, struct error *err);
/* A frame that the guest has no room for is lost, as on a wire. */
void gateway_send(const struct gateway *gateway, const uint8_t *frame, size_t size);
int gateway_poll(struct gateway *gateway, int fd, short events);

/* judge.c */
bool gateway_allows(struct gateway *gateway, uint32_t address);
/* Applies the rules that are waiting, if any. -EPIPE once the server has hung up. */
int gateway_take_rules(struct gateway *gateway, struct error *err);

/* resolver.c */
void resolver_open(struct resolver *resolver);
bool resolver_uses(const struct resolver *resolver, uint32_t address);
void resolver_ask(struct gateway *gateway, const struct packet *packet);
void resolver_poll(struct gateway *gateway);
/* `polled` is where resolver_poll began. No query may have been asked since. */
void resolver_collect(struct gateway *gateway, const struct pollfd *polled);

/* confine.c */
int confinement_compile(struct buffer *filter, struct error *err);
int confinement_drop_privilege(uid_t user, struct error *err);
int confinement_apply(const struct buffer *filter, struct error *err);
