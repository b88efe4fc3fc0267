/* A DNS message, first as a sandbox's query and then as the answer to one. The resolver is given no name
 * server, so nothing is sent. */
#include "../support/input.h"
#include "host/egress/gateway.h"

#define ALLOWED_NAME "www.example.com"

static struct name_record own_names, shared_names;
static struct gateway fuzzed = {.names = {&own_names, &shared_names}};

void gateway_send(const struct gateway *gateway, const uint8_t *frame, size_t size)
{
    (void)gateway;
    assert(packet_parse(frame, size).kind == PACKET_UDP);
}

int gateway_poll(struct gateway *gateway, int fd, short events)
{
    (void)gateway, (void)fd, (void)events;
    return 0;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    for (size_t i = 0; i < GATEWAY_MAX_QUERIES; i++)
        fuzzed.resolver.queries[i].fd = -1;
    fuzzed.policy.no_internet = true;
    return rule_list_parse(&fuzzed.policy.allow, "*.example.com", true, &(struct error){0});
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    resolver_ask(&fuzzed, &(struct packet){.kind = PACKET_UDP, .payload = data, .payload_size = size});

    int ends[2];
    if (socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) < 0 || send(ends[1], data, size, 0) < 0)
        abort();
    close(ends[1]);
    fuzzed.resolver.queries[0] = (struct query){.fd = ends[0], .id = 1, .name = ALLOWED_NAME};
    unsigned known = own_names.count;
    resolver_collect(&fuzzed, &(struct pollfd){.revents = POLLIN});
    assert(own_names.count == known || (size > 2 && data[0] == 0 && data[1] == 1));
    return 0;
}
