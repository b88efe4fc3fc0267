/* Traffic that runs through every branch, and in which anything lost or repeated shows. */
#include "sockets.h"

#include <stdatomic.h>

#define CLIENTS 4

static atomic_bool stopping;
static pthread_t threads[4 * CLIENTS];
static size_t thread_count;

static void start(void *(*run)(void *), void *argument)
{
    CHECK(pthread_create(&threads[thread_count++], NULL, run, argument) == 0);
}

static void run_across_the_fork(void)
{
    fork_point();
    stopping = true;
    while (thread_count)
        CHECK(pthread_join(threads[--thread_count], NULL) == 0);
}

struct flow {
    int from, to;
    unsigned reader_pause_us;
    uint64_t written, taken;
};

static void *write_flow(void *opaque)
{
    struct flow *flow = opaque;
    for (unsigned seed = 1; !stopping;)
        CHECK(write_stream(flow->from, &flow->written, 1 + rand_r(&seed) % (1 << 16), 0) > 0);
    CHECK(shutdown(flow->from, SHUT_WR) == 0);
    return NULL;
}

static void *read_flow(void *opaque)
{
    struct flow *flow = opaque;
    ssize_t got;
    while ((got = read_stream(flow->to, &flow->taken, 1 << 16)) > 0)
        if (flow->reader_pause_us && !stopping)
            usleep(flow->reader_pause_us);
    CHECK(got == 0);
    return NULL;
}

static void stream_both_ways(int type, struct address address)
{
    int listener = listening(bound(type, address), 1);
    int client = connected(type, address), server = accepted(listener);
    struct flow flows[] = {{.from = client, .to = server},
                           {.from = server, .to = client, .reader_pause_us = 300}};
    for (size_t i = 0; i < COUNT(flows); i++) {
        start(write_flow, &flows[i]);
        start(read_flow, &flows[i]);
    }
    run_across_the_fork();
    for (size_t i = 0; i < COUNT(flows); i++)
        CHECK(flows[i].taken == flows[i].written);
}

static void tcp_streams(void)
{
    stream_both_ways(SOCK_STREAM, ip("127.0.0.1", 8000));
}

static void unix_streams(void)
{
    stream_both_ways(SOCK_STREAM, named("server"));
}

static void unix_packets(void)
{
    stream_both_ways(SOCK_SEQPACKET, named("@server"));
}

static struct address service;
static atomic_uint clients_left;
static uint64_t asked[CLIENTS], served[CLIENTS];

struct request {
    uint64_t client, number;
};

static size_t reply_size(uint64_t number)
{
    return number % 8 ? 100 : 300000;
}

static void *ask(void *opaque)
{
    uint64_t *count = opaque;
    for (; !stopping; ++*count) {
        int fd = connected(SOCK_STREAM, service);
        struct request request = {count - asked, *count};
        CHECK(write(fd, &request, sizeof request) == sizeof request);
        CHECK(read_to_end(fd) == reply_size(*count) && close(fd) == 0);
    }
    if (--clients_left == 0)
        close(connected(SOCK_STREAM, service));
    return NULL;
}

static void *serve(void *opaque)
{
    struct request request;
    for (int fd; read(fd = accepted(*(int *)opaque), &request, sizeof request) == sizeof request; close(fd)) {
        CHECK(request.client < CLIENTS && request.number == served[request.client]++);
        for (uint64_t at = 0, size = reply_size(request.number); at < size;)
            CHECK(write_stream(fd, &at, size - at < 1 << 16 ? size - at : 1 << 16, 0) > 0);
    }
    CHECK(clients_left == 0);
    return NULL;
}

static void connection_for_each_request(struct address address, unsigned clients)
{
    int listener = listening(bound(SOCK_STREAM, service = address), 64);
    clients_left = clients;
    start(serve, &listener);
    for (unsigned i = 0; i < clients; i++)
        start(ask, &asked[i]);
    run_across_the_fork();
    CHECK(memcmp(asked, served, sizeof asked) == 0);
}

/* The server is slower than its clients, so requests always wait in its queue. */
static void tcp_requests(void)
{
    connection_for_each_request(ip("::1", 8000), CLIENTS);
}

static void unix_requests(void)
{
    connection_for_each_request(named("server"), 1);
}

static void *send_bursts(void *opaque)
{
    struct flow *flow = opaque;
    while (!stopping) {
        for (int i = 0; i < 8; i++)
            CHECK(write_stream(flow->from, &flow->written, 500, 0) == 500);
        CHECK(gives(flow->from, "more"));
    }
    put(flow->from, "");
    return NULL;
}

static void *take_bursts(void *opaque)
{
    struct flow *flow = opaque;
    for (int count = 1; read_stream(flow->to, &flow->taken, 1000) == 500; count++)
        if (count % 8 == 0)
            put(flow->to, "more");
    return NULL;
}

static void udp_bursts(void)
{
    struct flow flow = {.from = bound(SOCK_DGRAM, ip("127.0.0.1", 5000)),
                        .to = connected(SOCK_DGRAM, ip("127.0.0.1", 5000))};
    CHECK(connects(flow.from, own_address(flow.to)));
    start(send_bursts, &flow);
    start(take_bursts, &flow);
    run_across_the_fork();
    CHECK(flow.taken == flow.written);
}

SCENARIOS(SCENARIO(tcp_streams), SCENARIO(unix_streams), SCENARIO(unix_packets), SCENARIO(tcp_requests),
          SCENARIO(unix_requests), SCENARIO(udp_bursts))
