/* TCP connections that wait to be accepted.
 *
 * What a client has sent to one can be read only by accepting it, and nothing puts an accepted connection
 * back. So where such data waits, each connection in the queue is accepted, copied, and made again from the
 * same client socket, on the same port and with the same data. The server has not seen it yet and the client
 * has had no answer, so neither can tell. All that could stand in the way is checked first. */
#include "engine/process/capture/sockets/sockets.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/tcp.h>
#include <poll.h>

/* What a client's buffer takes in one go on any host. */
#define MAX_REQUEUED_BYTES (128 * KIB)

static struct span keep_endpoint(struct state *state, const struct endpoint *endpoint)
{
    struct address address = {.size = sizeof address.v6,
                              .v6 = {.sin6_family = AF_INET6, .sin6_port = endpoint->port}};
    address.v6.sin6_addr = endpoint->ip;
    if (IN6_IS_ADDR_V4MAPPED(&endpoint->ip))
        address = (struct address){.size = sizeof address.v4,
                                   .v4 = {AF_INET, endpoint->port, {endpoint->ip.s6_addr32[3]}, {0}}};
    return address_keep(state, &address);
}

static uint32_t add_end(struct capture *capture, const struct endpoint *local, const struct endpoint *remote,
                        uint32_t client, struct range unread)
{
    struct saved_socket end = {.family = IN6_IS_ADDR_V4MAPPED(&local->ip) ? AF_INET : AF_INET6,
                               .type = SOCK_STREAM,
                               .protocol = IPPROTO_TCP,
                               .listener = NO_ROW,
                               .unread = unread};
    end.address = keep_endpoint(&capture->state, local);
    end.peer_address = keep_endpoint(&capture->state, remote);
    return socket_add_unaccepted(capture, end, client);
}

static bool listens_on(const struct capture *capture, uint32_t row, in_port_t port)
{
    const struct socket_note *note = &capture->socket_notes.rows[row];
    return socket_is_tcp_here(capture, row) && note->tcp_state == STATE_LISTENING && note->local.port == port;
}

/* Connects a socket as `saved` was connected, from the same port unless another socket has taken it. */
static int connect_again(const struct state *state, int fd, const struct saved_socket *saved)
{
    struct address own = address_load(state, saved->address);
    struct address server = address_load(state, saved->peer_address);
    int flags = fcntl(fd, F_GETFL);
    if (connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr)) < 0 ||
        fcntl(fd, F_SETFL, flags | O_NONBLOCK) < 0)
        return -1;
    (void)!bind(fd, &own.any, own.size);
    bool started = connect(fd, &server.any, server.size) == 0 || errno == EINPROGRESS;
    return fcntl(fd, F_SETFL, flags) < 0 || !started ? -1 : socket_await(fd, POLLOUT);
}

static int send_again(const struct state *state, int fd, struct range messages)
{
    struct buffer_size size = buffer_size_widen(fd, SO_SNDBUF);
    int low_water = int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT);
    int r = set_int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 0);
    range_for_each (message, state->messages, messages)
        if (r == 0)
            r = socket_send_whole(fd, state_bytes(state, message->bytes), message->bytes.size);
    set_int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, low_water);
    buffer_size_set(fd, size);
    return r;
}

static int requeue_first(struct capture *capture, int listener_fd, struct error *err)
{
    struct state *state = &capture->state;
    struct address own = {.size = sizeof own.room}, peer = {.size = sizeof peer.room};
    scoped_fd int fd =
        socket_events(listener_fd) & POLLIN ? accept4(listener_fd, &peer.any, &peer.size, SOCK_CLOEXEC) : -1;
    if (fd < 0 || getsockname(fd, &own.any, &own.size) < 0)
        return error_errno(err, "take a connection from its queue");
    struct endpoint local = endpoint_of(&own), remote = endpoint_of(&peer);
    uint32_t client = tcp_find(capture, &remote, &local);
    scoped_fd int client_fd = client != NO_ROW ? socket_borrow(capture, client)
                                               : socket(IN6_IS_ADDR_V4MAPPED(&local.ip) ? AF_INET : AF_INET6,
                                                        SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (client_fd < 0)
        return error_errno(err, "reach a client");

    struct range unread;
    int r = tcp_save_stream(state, client_fd, fd, &unread, err);
    if (r < 0)
        return r;
    uint32_t end = add_end(capture, &local, &remote, client, unread);
    struct saved_socket saved = {.address = state->sockets.rows[end].peer_address,
                                 .peer_address = state->sockets.rows[end].address};
    if (client != NO_ROW)
        saved = state->sockets.rows[client];

    socket_abort_on_close(fd);
    close_fd(&fd);
    if (connect_again(state, client_fd, &saved) < 0 || send_again(state, client_fd, unread) < 0 ||
        (saved.shutdown && shutdown(client_fd, (int)saved.shutdown - 1) < 0))
        return error_errno(err, "return a connection to its queue");
    return 0;
}

static int requeue(struct capture *capture, uint32_t listener, struct error *err)
{
    /* With room to spare, a client that is still knocking cannot take the place of one that was in. */
    scoped_fd int fd = socket_borrow(capture, listener);
    if (fd < 0 || listen(fd, INT_MAX) < 0)
        return error_errno(err, "reach it");
    int r = 0;
    for (uint32_t i = 0; r == 0 && i < capture->socket_notes.rows[listener].waiting; i++)
        r = requeue_first(capture, fd, err);
    listen(fd, (int)capture->state.sockets.rows[listener].backlog);
    return r;
}

struct waiting {
    const struct tcp_diagnosis *end;
    uint32_t client; /* NO_ROW if it has closed */
    uint32_t age_ms;
};

/* The queues of all listeners on one port: the kernel does not say which of them has a connection. */
struct queue {
    TABLE(struct waiting) inside;
    uint32_t outside;
    uint64_t most_bytes;
};

static int examine(struct capture *capture, const struct tcp_diagnosis *end, struct queue *queue,
                   struct error *err)
{
    struct waiting waiting = {end, tcp_find(capture, &end->remote, &end->local), UINT32_MAX};
    uint64_t bytes = end->unread_bytes;
    if (waiting.client != NO_ROW) {
        scoped_fd int fd = socket_borrow(capture, waiting.client);
        if (fd < 0)
            return error_errno(err, "reach a client");
        struct tcp_info info = tcp_info_of(fd);
        bytes = info.tcpi_bytes_sent + info.tcpi_notsent_bytes;
        waiting.age_ms = info.tcpi_last_data_recv;
    } else {
        struct tcp_diagnosis client;
        int r = diagnose_tcp(capture, &end->remote, &end->local, &client, err);
        if (r < 0)
            return r;
        if (client.is_open || !endpoint_is_loopback(&end->remote)) {
            queue->outside++;
            return 0;
        }
        if (end->state != STATE_CLOSE_WAIT)
            return refuse_for_now(err, "a client that has closed is still sending to its queue");
    }
    queue->most_bytes = bytes > queue->most_bytes ? bytes : queue->most_bytes;
    *table_add(queue->inside) = waiting;
    return 0;
}

/* Within a tick of the clock, the order of the descriptors is the best guess. */
static int by_arrival(const void *one_address, const void *other_address)
{
    const struct waiting *one = one_address, *other = other_address;
    if (one->age_ms != other->age_ms)
        return one->age_ms > other->age_ms ? -1 : 1;
    return (one->client > other->client) - (one->client < other->client);
}

static int save_queue(struct capture *capture, in_port_t port, struct queue *queue, struct error *err)
{
    uint32_t expected = 0, count = capture->sockets.count;
    for (uint32_t row = 0; row < count; row++)
        expected += listens_on(capture, row, port) ? capture->socket_notes.rows[row].waiting : 0;
    if (queue->inside.count + queue->outside < expected)
        return refuse_for_now(err,
                              "a TCP connection that was reset before being accepted cannot be captured");

    if (!queue->most_bytes) {
        if (queue->inside.count)
            qsort(queue->inside.rows, queue->inside.count, sizeof *queue->inside.rows, by_arrival);
        table_for_each (waiting, queue->inside)
            add_end(capture, &waiting->end->local, &waiting->end->remote, waiting->client, (struct range){0});
        return 0;
    }
    if (queue->outside || queue->inside.count != expected)
        return refuse_for_now(err, "connections from inside and outside wait together to be accepted");
    if (queue->most_bytes > MAX_REQUEUED_BYTES)
        return refuse_for_now(err, "more than %zu KiB were sent to a connection that is not yet accepted",
                              MAX_REQUEUED_BYTES / KIB);
    if (capture->state.heap.length + 2 * expected * queue->most_bytes > MAX_QUEUED_BYTES)
        return refuse_queued_bytes(err);
    int r = 0;
    for (uint32_t row = 0; r == 0 && row < count; row++)
        if (listens_on(capture, row, port))
            r = requeue(capture, row, err);
    return r;
}

static int save_port(struct capture *capture, in_port_t port, const struct tcp_diagnoses *ends,
                     struct error *err)
{
    struct queue queue = {0};
    int r = 0;
    table_for_each (end, *ends)
        if (r == 0 && end->local.port == port)
            r = examine(capture, end, &queue, err);
    if (r == 0)
        r = save_queue(capture, port, &queue, err);
    free(queue.inside.rows);
    for (uint32_t row = 0; row < capture->sockets.count; row++)
        if (listens_on(capture, row, port))
            capture->socket_notes.rows[row].waiting = 0;
    return r;
}

int tcp_save_unaccepted(struct capture *capture, struct error *err)
{
    struct tcp_diagnoses ends = {0};
    bool listed = false;
    int r = 0;
    for (uint32_t row = 0; r == 0 && row < capture->sockets.count; row++) {
        struct socket_note note = capture->socket_notes.rows[row];
        if (!listens_on(capture, row, note.local.port) || !note.waiting)
            continue;
        if ((!listed && diagnose_unaccepted_tcp(capture, &ends, err) < 0) ||
            save_port(capture, note.local.port, &ends, err) < 0)
            r = socket_blame(capture, row, err);
        listed = true;
    }
    free(ends.rows);
    return r;
}

/* A listener puts off the handshake's last step while its queue is full, or under TCP_DEFER_ACCEPT. */
int tcp_save_half_open(struct capture *capture, uint32_t client, struct error *err)
{
    struct socket_note note = capture->socket_notes.rows[client];
    bool has_listener = false;
    for (uint32_t row = 0; row < capture->sockets.count; row++)
        has_listener |= listens_on(capture, row, note.remote.port);
    if (!has_listener || !endpoint_is_loopback(&note.remote))
        return 0;

    scoped_fd int fd = socket_borrow(capture, client);
    if (fd < 0)
        return error_errno(err, "reach it");
    if (tcp_info_of(fd).tcpi_bytes_received)
        return 0; /* it had a server, which closed and in the end gave up sending */
    struct range unread;
    int r = tcp_save_stream(&capture->state, fd, -1, &unread, err);
    if (r < 0)
        return r;
    if (tcp_info_of(fd).tcpi_bytes_acked != 1)
        return refuse_for_now(err, "its TCP connection keeps changing");
    add_end(capture, &note.remote, &note.local, client, unread);
    return 0;
}
