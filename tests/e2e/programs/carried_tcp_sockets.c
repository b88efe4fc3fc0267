#include "sockets.h"

struct connection {
    int client, server;
};

static struct connection connection_through(int listener, struct address address)
{
    int client = connected(SOCK_STREAM, address);
    return (struct connection){client, accepted(listener)};
}

static struct connection new_connection(void)
{
    int listener = listening(bound(SOCK_STREAM, ip("127.0.0.1", 0)), 1);
    struct connection connection = connection_through(listener, own_address(listener));
    close(listener);
    return connection;
}

static void abort_connection(int fd)
{
    CHECK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)) == 0);
    close(fd);
}

static unsigned backlog_of(int listener)
{
    struct tcp_info info;
    CHECK(getsockopt(listener, SOL_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0);
    return info.tcpi_sacked;
}

static void listeners_keep_their_addresses_and_backlogs(void)
{
    int v4 = listening(bound(SOCK_STREAM, ip("0.0.0.0", 8000)), 7);
    int v6 = with_option(socket(AF_INET6, SOCK_STREAM, 0), SOL_IPV6, IPV6_V6ONLY, 1);
    listening(bind_to(v6, ip("::", 8000)), 8);
    int both = listening(bound(SOCK_STREAM, ip("::", 8001)), 9);
    int narrow = listening(bound(SOCK_STREAM, ip("127.0.0.2", 8002)), 1);
    int sharing[2];
    for (int i = 0; i < 2; i++) {
        sharing[i] = with_option(socket(AF_INET, SOCK_STREAM, 0), SOL_SOCKET, SO_REUSEPORT, 1);
        listening(bind_to(sharing[i], ip("127.0.0.1", 8003)), 64);
    }
    fork_point();
    CHECK(backlog_of(v4) == 7 && backlog_of(v6) == 8 && backlog_of(both) == 9);
    check_serves(v4, ip("127.0.0.1", 8000));
    check_serves(v6, ip("::1", 8000));
    check_serves(both, ip("127.0.0.1", 8001));
    check_serves(both, ip("::1", 8001));
    check_serves(narrow, ip("127.0.0.2", 8002));
    CHECK(!connects(socket(AF_INET, SOCK_STREAM, 0), ip("127.0.0.1", 8002)) && errno == ECONNREFUSED);
    for (int i = 0; i < 40; i++)
        connected(SOCK_STREAM, ip("127.0.0.1", 8003));
    CHECK(events_of(sharing[0]) == POLLIN && events_of(sharing[1]) == POLLIN);
    bind_to(with_option(socket(AF_INET, SOCK_STREAM, 0), SOL_SOCKET, SO_REUSEPORT, 1), ip("127.0.0.1", 8003));
}

static void unbound_and_bound_sockets_can_still_be_used(void)
{
    int fresh = socket(AF_INET6, SOCK_STREAM, 0), server = bound(SOCK_STREAM, ip("::1", 0));
    struct address address = own_address(server);
    fork_point();
    CHECK(same(own_address(fresh), ip("::", 0)) && same(own_address(server), address));
    CHECK(bind(socket(AF_INET6, SOCK_STREAM, 0), &address.any, address.size) < 0 && errno == EADDRINUSE);
    CHECK(listen(server, 1) == 0 && connects(fresh, address));
    check_talk(fresh, accepted(server));
}

static void connections_keep_their_addresses_and_data(void)
{
    int listener = listening(bound(SOCK_STREAM, ip("::", 8000)), 4);
    const char *targets[] = {"127.0.0.1", "127.0.0.9", "::1", "::ffff:127.0.0.1"};
    struct connection connections[COUNT(targets)];
    struct address before[COUNT(targets)][3];
    for (size_t i = 0; i < COUNT(targets); i++) {
        struct connection ends = connections[i] = connection_through(listener, ip(targets[i], 8000));
        before[i][0] = own_address(ends.client);
        before[i][1] = own_address(ends.server);
        before[i][2] = peer_address(ends.server);
        put(ends.client, "skip question");
        CHECK(read(ends.server, (char[5]){0}, 5) == 5);
        put(ends.server, targets[i]);
    }
    int lonely = bound(SOCK_STREAM, ip("127.0.0.1", 8001));
    CHECK(connects(lonely, ip("127.0.0.1", 8001)));
    put(lonely, "to itself");
    fork_point();
    for (size_t i = 0; i < COUNT(targets); i++) {
        struct connection ends = connections[i];
        CHECK(same(own_address(ends.client), before[i][0]) && same(own_address(ends.server), before[i][1]));
        CHECK(same(peer_address(ends.server), before[i][2]));
        CHECK(same(peer_address(ends.client), ip(targets[i], 8000)));
        CHECK(gives(ends.server, "question") && gives(ends.client, targets[i]));
        check_talk(ends.client, ends.server);
    }
    CHECK(gives(lonely, "to itself") && !events_of(listener));
}

static void options_stay_as_they_were_set(void)
{
    static const int settings[][3] = {
        {SOL_SOCKET, SO_REUSEADDR, 1},
        {SOL_SOCKET, SO_KEEPALIVE, 1},
        {SOL_SOCKET, SO_RCVBUF, 50000},
        {SOL_SOCKET, SO_SNDBUF, 60000},
        {SOL_TCP, TCP_NODELAY, 1},
        {SOL_TCP, TCP_KEEPIDLE, 30},
        {SOL_TCP, TCP_KEEPINTVL, 5},
        {SOL_TCP, TCP_USER_TIMEOUT, 90000},
        {SOL_TCP, TCP_KEEPCNT, 3},
        {SOL_IP, IP_TOS, 0x10},
        {SOL_IP, IP_TTL, 9},
    };
    int listener = socket(AF_INET, SOCK_STREAM, 0), before[COUNT(settings)];
    for (size_t i = 0; i < COUNT(settings); i++) {
        with_option(listener, settings[i][0], settings[i][1], settings[i][2]);
        before[i] = option(listener, settings[i][0], settings[i][1]);
    }
    struct timeval timeout = {3, 0};
    CHECK(setsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0);
    listening(bind_to(listener, ip("127.0.0.1", 8000)), 4);
    struct connection ends = connection_through(listener, ip("127.0.0.1", 8000));
    /* Unsent data has a capture use repair mode, which clears SO_REUSEADDR. */
    fill(ends.server);
    fill(ends.client);
    connected(SOCK_STREAM, ip("127.0.0.1", 8000));
    fork_point();
    int fds[] = {listener, ends.server, accepted(listener)};
    for (size_t j = 0; j < COUNT(fds); j++) {
        for (size_t i = 0; i < COUNT(settings); i++)
            CHECK(option(fds[j], settings[i][0], settings[i][1]) == before[i]);
        CHECK(getsockopt(fds[j], SOL_SOCKET, SO_RCVTIMEO, &timeout, &(socklen_t){sizeof timeout}) == 0);
        CHECK(timeout.tv_sec == 3);
    }
    CHECK(!option(ends.client, SOL_SOCKET, SO_REUSEADDR) && !option(ends.client, SOL_SOCKET, SO_BUF_LOCK));
    CHECK(!(fcntl(ends.client, F_GETFL) & O_NONBLOCK));
}

static void full_queues_lose_nothing_in_either_direction(void)
{
    struct connection ends = new_connection();
    /* Traffic makes the kernel grow the buffers. */
    for (uint64_t written = 0, taken = 0; written < 32 << 20;) {
        write_stream(ends.client, &written, 1 << 16, 0);
        while (taken < written)
            CHECK(read_stream(ends.server, &taken, 1 << 16) > 0);
    }
    uint64_t there = fill(ends.client), back = fill(ends.server);
    CHECK(shutdown(ends.client, SHUT_WR) == 0);
    fork_point();
    CHECK(shutdown(ends.server, SHUT_WR) == 0);
    CHECK(read_to_end(ends.server) == there && read_to_end(ends.client) == back);
}

static void corked_data_is_not_lost(void)
{
    struct connection ends = new_connection();
    put(with_option(ends.client, SOL_TCP, TCP_CORK, 1), "held back");
    fork_point();
    CHECK(option(ends.client, SOL_TCP, TCP_CORK) && close(ends.client) == 0);
    CHECK(gives(ends.server, "held back") && gives(ends.server, ""));
}

static void shutdowns_stay(void)
{
    struct connection half = new_connection(), deaf = new_connection(), whole = new_connection();
    put(half.client, "request");
    put(whole.client, "one");
    put(whole.server, "other");
    CHECK(shutdown(half.client, SHUT_WR) == 0 && shutdown(deaf.client, SHUT_RD) == 0);
    CHECK(shutdown(whole.client, SHUT_WR) == 0 && shutdown(whole.server, SHUT_WR) == 0);
    fork_point();
    CHECK(gives(half.server, "request") && gives(half.server, ""));
    CHECK(send(half.client, "x", 1, MSG_NOSIGNAL) < 0 && errno == EPIPE);
    put(half.server, "reply");
    CHECK(gives(half.client, "reply") && gives(deaf.client, "") && fails_with(deaf.server, EAGAIN));
    CHECK(gives(whole.server, "one") && gives(whole.server, ""));
    CHECK(gives(whole.client, "other") && gives(whole.client, ""));
}

static void what_a_closed_peer_wrote_still_arrives(void)
{
    struct connection little = new_connection(), much = new_connection(), narrow = new_connection();
    put(little.server, "farewell");
    with_option(narrow.client, SOL_SOCKET, SO_RCVBUF, 65536);
    uint64_t size = fill(much.server), narrow_size = fill(narrow.server);
    CHECK(close(little.server) == 0 && close(much.server) == 0 && close(narrow.server) == 0);
    fork_point();
    CHECK(gives(little.client, "farewell") && gives(little.client, ""));
    CHECK(option(narrow.client, SOL_SOCKET, SO_RCVBUF) == 2 * 65536);
    CHECK(read_to_end(much.client) == size && read_to_end(narrow.client) == narrow_size);
}

static void errors_wait_to_be_fetched_once(void)
{
    struct connection reset = new_connection(), told = new_connection();
    struct connection ended[] = {new_connection(), new_connection()};
    put(reset.server, "before");
    abort_connection(reset.server);
    abort_connection(told.server);
    await_event(told.client, POLLERR);
    CHECK(fails_with(told.client, ECONNRESET));
    put(ended[1].server, "unread");
    for (int i = 0; i < 2; i++) {
        close(ended[i].server);
        put(ended[i].client, "too late");
        await_event(ended[i].client, POLLERR);
    }
    int refused = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    CHECK(!connects(refused, ip("127.0.0.1", 8000)) && errno == EINPROGRESS);
    await_event(refused, POLLERR);
    listening(bound(SOCK_STREAM, ip("127.0.0.1", 8000)), 1);
    fork_point();
    CHECK(gives(reset.client, "before") && fails_with(reset.client, ECONNRESET) && gives(told.client, ""));
    CHECK(gives(ended[1].client, "unread"));
    for (int i = 0; i < 2; i++)
        CHECK(gives(ended[i].client, "") && option(ended[i].client, SOL_SOCKET, SO_ERROR) == EPIPE);
    CHECK(option(refused, SOL_SOCKET, SO_ERROR) == ECONNREFUSED);
}

/* As for a blocking connect that the capture interrupts. */
static void a_repeated_connect_succeeds(void)
{
    int listener = listening(bound(SOCK_STREAM, ip("127.0.0.1", 8000)), 4), clients[2];
    for (int i = 0; i < 2; i++) {
        clients[i] = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
        CHECK(!connects(clients[i], ip("127.0.0.1", 8000)) && errno == EINPROGRESS);
    }
    put(accepted(listener), "greeting");
    fork_point();
    CHECK(connects(clients[0], ip("127.0.0.1", 8000)) && connects(clients[1], ip("127.0.0.1", 8000)));
    CHECK(gives(clients[0], "greeting"));
}

static void silent_clients_wait_to_be_accepted(void)
{
    int listener = listening(bound(SOCK_STREAM, ip("0.0.0.0", 8000)), 2);
    close(connected(SOCK_STREAM, ip("127.0.0.1", 8000)));
    int first = connected(SOCK_STREAM, ip("127.0.0.1", 8000));
    usleep(30000);
    int second = connected(SOCK_STREAM, ip("127.0.0.1", 8000));
    /* The queue is full, so this one is not answered yet. */
    int knocking = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    CHECK(!connects(knocking, ip("127.0.0.1", 8000)) && errno == EINPROGRESS);
    fork_point();
    CHECK(gives(accepted(listener), ""));
    check_talk(first, accepted(listener));
    check_talk(second, accepted(listener));
    CHECK(same(peer_address(accepted(listener)), own_address(knocking)));
}

static void requests_wait_to_be_accepted(void)
{
    int listener = listening(bound(SOCK_STREAM, ip("::", 8000)), 3);
    int clients[] = {connected(SOCK_STREAM, ip("127.0.0.1", 8000)), connected(SOCK_STREAM, ip("::1", 8000)),
                     connected(SOCK_STREAM, ip("127.0.0.1", 8000)), connected(SOCK_STREAM, ip("::1", 8000))};
    struct address first = own_address(clients[0]), last = own_address(clients[3]);
    uint64_t size = 0;
    put(clients[0], "request");
    CHECK(write_stream(clients[1], &size, 60000, 0) > 0 && shutdown(clients[1], SHUT_WR) == 0);
    put(clients[3], "parting words");
    close(clients[3]);
    fork_point();
    int servers[] = {accepted(listener), accepted(listener), accepted(listener), accepted(listener)};
    CHECK(same(own_address(clients[0]), first) && same(peer_address(servers[3]), last));
    CHECK(gives(servers[0], "request") && read_to_end(servers[1]) == size);
    CHECK(gives(servers[3], "parting words") && gives(servers[3], ""));
    check_talk(clients[0], servers[0]);
    check_talk(clients[2], servers[2]);
    put(servers[1], "reply");
    CHECK(gives(clients[1], "reply") && !events_of(listener) && backlog_of(listener) == 3);
    CHECK(!(fcntl(clients[0], F_GETFL) & O_NONBLOCK) && !option(clients[0], SOL_SOCKET, SO_BUF_LOCK));
}

static void deferred_clients_are_accepted_once_they_speak(void)
{
    int listener = with_option(bound(SOCK_STREAM, ip("127.0.0.1", 8000)), SOL_TCP, TCP_DEFER_ACCEPT, 600);
    listening(listener, 4);
    int client = connected(SOCK_STREAM, ip("127.0.0.1", 8000));
    fork_point();
    CHECK(!events_of(listener));
    put(client, "at last");
    CHECK(gives(accepted(listener), "at last"));
}

SCENARIOS(SCENARIO(listeners_keep_their_addresses_and_backlogs),
          SCENARIO(unbound_and_bound_sockets_can_still_be_used),
          SCENARIO(connections_keep_their_addresses_and_data), SCENARIO(options_stay_as_they_were_set),
          SCENARIO(full_queues_lose_nothing_in_either_direction), SCENARIO(corked_data_is_not_lost),
          SCENARIO(shutdowns_stay), SCENARIO(what_a_closed_peer_wrote_still_arrives),
          SCENARIO(errors_wait_to_be_fetched_once), SCENARIO(a_repeated_connect_succeeds),
          SCENARIO(silent_clients_wait_to_be_accepted), SCENARIO(requests_wait_to_be_accepted),
          SCENARIO(deferred_clients_are_accepted_once_they_speak))
