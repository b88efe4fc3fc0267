/* Relays DNS over UDP to the host's name servers, which a sandbox could not reach itself, and learns from the
 * answers. libslirp's own relay would present a datagram from anywhere as the name server's. */
#include "coppice/clock.h"
#include "host/egress/gateway.h"

#include <ctype.h>
#include <string.h>

/* After this much silence from a server, a new query tries the next. */
#define PATIENCE_US 1000000
/* Until then, a query keeps its place however many others come. */
#define QUERY_LIFE_US 5000000
#define MAX_ANSWER_BYTES 4096

void resolver_open(struct resolver *resolver)
{
    struct __res_state state = {0};
    if (res_ninit(&state) == 0) {
        for (int i = 0; i < state.nscount; i++)
            if (state.nsaddr_list[i].sin_family == AF_INET)
                resolver->servers[resolver->server_count++] = ntohl(state.nsaddr_list[i].sin_addr.s_addr);
        res_nclose(&state);
    }
    for (size_t i = 0; i < GATEWAY_MAX_QUERIES; i++)
        resolver->queries[i].fd = -1;
}

bool resolver_uses(const struct resolver *resolver, uint32_t address)
{
    for (unsigned i = 0; i < resolver->server_count; i++)
        if (resolver->servers[i] == address)
            return true;
    return false;
}

/* A name that needs escapes is refused: a dot inside a label could pass for a domain's boundary. */
static bool read_question(const uint8_t *bytes, size_t size, ns_msg *message, char name[NAME_MAX_LENGTH + 1])
{
    ns_rr question;
    if (ns_initparse(bytes, (int)size, message) < 0 || ns_msg_count(*message, ns_s_qd) != 1 ||
        ns_msg_getflag(*message, ns_f_opcode) != ns_o_query ||
        ns_parserr(message, ns_s_qd, 0, &question) < 0 || strlen(question.name) > NAME_MAX_LENGTH ||
        strchr(question.name, '\\'))
        return false;
    for (size_t i = 0; (name[i] = (char)tolower((unsigned char)question.name[i])); i++)
        continue;
    return true;
}

static void answer(const struct gateway *gateway, const struct query *query, const uint8_t *bytes,
                   size_t size)
{
    static uint8_t frame[FRAME_MAX_BYTES];
    gateway_send(gateway, frame, packet_make_datagram(frame, &query->resolver, &query->client, bytes, size));
}

static void answer_with_error(const struct gateway *gateway, const struct query *query,
                              const struct packet *packet, ns_rcode code)
{
    uint8_t bytes[MAX_ANSWER_BYTES];
    HEADER header;
    memcpy(&header, packet->payload, sizeof header);
    header.qr = header.ra = 1;
    header.rcode = code;
    memcpy(bytes, packet->payload, packet->payload_size);
    memcpy(bytes, &header, sizeof header);
    answer(gateway, query, bytes, packet->payload_size);
}

static void give_up_on(struct resolver *resolver, unsigned server)
{
    if (resolver->current == server)
        resolver->current = (server + 1) % resolver->server_count;
}

/* NULL if too many are waiting. */
static struct query *make_room(struct resolver *resolver, const struct query *next)
{
    struct query *room = NULL;
    for (struct query *query = resolver->queries; query < resolver->queries + GATEWAY_MAX_QUERIES; query++) {
        int64_t age_us = next->sent_us - query->sent_us;
        bool is_retried = query->fd >= 0 && age_us > PATIENCE_US && strcmp(query->name, next->name) == 0;
        if (is_retried)
            give_up_on(resolver, query->server);
        if (is_retried || age_us > QUERY_LIFE_US)
            close_fd(&query->fd);
        if (query->fd < 0)
            room = query;
    }
    return room;
}

void resolver_ask(struct gateway *gateway, const struct packet *packet)
{
    struct resolver *resolver = &gateway->resolver;
    struct query query = {.sent_us = monotonic_us(), .client = packet->from, .resolver = packet->to};
    ns_msg message;
    if (packet->payload_size < sizeof(HEADER) || packet->payload_size > MAX_ANSWER_BYTES)
        return;
    if (!read_question(packet->payload, packet->payload_size, &message, query.name) ||
        !policy_allows_lookup(&gateway->policy, query.name)) {
        answer_with_error(gateway, &query, packet, ns_r_refused);
        return;
    }
    struct query *room = make_room(resolver, &query);
    if (!room)
        return;

    query.id = ns_msg_id(message);
    query.server = resolver->current;
    struct sockaddr_in server = {.sin_family = AF_INET,
                                 .sin_port = htons(NAMESERVER_PORT),
                                 .sin_addr.s_addr = htonl(resolver->servers[query.server])};
    query.fd = resolver->server_count ? socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0) : -1;
    if (query.fd < 0 || connect(query.fd, (struct sockaddr *)&server, sizeof server) < 0 ||
        send(query.fd, packet->payload, packet->payload_size, 0) < 0) {
        if (query.fd >= 0)
            give_up_on(resolver, query.server);
        close_fd(&query.fd);
        answer_with_error(gateway, &query, packet, ns_r_servfail);
    }
    *room = query;
}

/* The addresses at the end of a chain of aliases count for the name that was asked. */
static void learn(struct gateway *gateway, const struct query *query, const uint8_t *bytes, size_t size)
{
    ns_msg message;
    ns_rr record;
    char name[NAME_MAX_LENGTH + 1];
    if (!read_question(bytes, size, &message, name) || ns_msg_id(message) != query->id ||
        strcmp(name, query->name) != 0)
        return;
    for (int i = 0; ns_parserr(&message, ns_s_an, i, &record) == 0; i++)
        if (ns_rr_type(record) == ns_t_a && ns_rr_rdlen(record) == NS_INADDRSZ)
            names_learn(gateway->names, &gateway->policy.allow, name, (uint32_t)ns_get32(ns_rr_rdata(record)),
                        unix_time_ms() / 1000);
    memset(gateway->verdicts, 0, sizeof gateway->verdicts);
}

void resolver_poll(struct gateway *gateway)
{
    for (size_t i = 0; i < GATEWAY_MAX_QUERIES; i++)
        if (gateway->resolver.queries[i].fd >= 0)
            gateway_poll(gateway, gateway->resolver.queries[i].fd, POLLIN);
}

void resolver_collect(struct gateway *gateway, const struct pollfd *polled)
{
    struct resolver *resolver = &gateway->resolver;
    for (struct query *query = resolver->queries; query < resolver->queries + GATEWAY_MAX_QUERIES; query++) {
        if (query->fd < 0 || !(polled++)->revents)
            continue;
        uint8_t bytes[MAX_ANSWER_BYTES];
        ssize_t size = recv(query->fd, bytes, sizeof bytes, 0);
        if (size < 0) {
            give_up_on(resolver, query->server);
        } else {
            learn(gateway, query, bytes, (size_t)size);
            answer(gateway, query, bytes, (size_t)size);
        }
        close_fd(&query->fd);
    }
}
