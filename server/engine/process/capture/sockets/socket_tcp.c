/* TCP sockets: their states, and where the other end of each connection is. */
#include "engine/process/capture/sockets/sockets.h"

#include <linux/tcp.h>
#include <poll.h>

static void save_closed(int fd, const struct tcp_info *info, struct saved_socket *socket)
{
    int events = socket_events(fd);
    if (!socket->peer_address.size || !(events & POLLRDHUP)) {
        socket->state = SOCKET_IDLE;
        return;
    }
    /* To a program, a connection that both ends have shut down is like one whose reset it knows of. */
    bool was_up = info->tcpi_rtt || info->tcpi_bytes_acked || info->tcpi_bytes_received;
    socket->state = was_up ? SOCKET_RESET : SOCKET_REFUSED;
    if (!(events & POLLERR))
        socket->flags |= SOCKET_ERROR_FETCHED;
    else if (was_up && tcp_closed_after_end(fd))
        socket->flags |= SOCKET_END_RECEIVED;
}

int tcp_save(struct state *state, int fd, struct saved_socket *socket, struct socket_note *note,
             struct error *err)
{
    /* In this order, an end of the stream that arrives in between is not taken for a shutdown. */
    int events = socket_events(fd);
    struct tcp_info info = tcp_info_of(fd);
    struct address own = address_load(state, socket->address);
    struct address peer = address_load(state, socket->peer_address);
    *note = (struct socket_note){
        .local = endpoint_of(&own), .remote = endpoint_of(&peer), .tcp_state = info.tcpi_state};
    note->holds_written = info.tcpi_unacked || info.tcpi_notsent_bytes;
    socket->send_buffer_bytes = (uint32_t)int_option(fd, SOL_SOCKET, SO_SNDBUF);
    /* Only the end that connected has had a byte acknowledged, its SYN, without sending any. */
    if (info.tcpi_bytes_acked == 1 && !info.tcpi_bytes_sent && !tcp_state_sent_end(info.tcpi_state))
        socket->flags |= SOCKET_JUST_OPENED;

    switch (info.tcpi_state) {
    case STATE_LISTENING:
        socket->state = SOCKET_LISTENING;
        socket->backlog = info.tcpi_sacked;
        note->waiting = info.tcpi_unacked;
        return 0;
    case STATE_CLOSED:
        save_closed(fd, &info, socket);
        return 0;
    case STATE_SYN_SENT:
    case STATE_SYN_RECEIVED:
        socket->state = SOCKET_CONNECTING;
        if (info.tcpi_state == STATE_SYN_RECEIVED || info.tcpi_bytes_sent || info.tcpi_notsent_bytes)
            return refuse_for_now(err, "a TCP handshake that carries data cannot be captured");
        return 0;
    default:
        socket->state = SOCKET_CONNECTED;
        if (tcp_state_sent_end(info.tcpi_state))
            socket->shutdown |= SHUT_FOR_WRITING;
        if (tcp_state_received_end(info.tcpi_state))
            socket->flags |= SOCKET_END_RECEIVED;
        else if (events & POLLRDHUP)
            socket->shutdown |= SHUT_FOR_READING;
        return events & POLLERR ? refuse_for_now(err, "a TCP socket's error queue cannot be captured") : 0;
    }
}

static uint64_t ports_key(const struct endpoint *local, const struct endpoint *remote)
{
    return (uint64_t)local->port << 16 | remote->port;
}

uint32_t tcp_find(const struct capture *capture, const struct endpoint *local, const struct endpoint *remote)
{
    index_for_each (entry, &capture->survey->by_address, ports_key(local, remote)) {
        const struct socket_note *note = &capture->socket_notes.rows[entry->row];
        if (socket_is_tcp_here(capture, entry->row) && endpoints_equal(&note->local, local) &&
            endpoints_equal(&note->remote, remote) &&
            capture->state.sockets.rows[entry->row].state == SOCKET_CONNECTED)
            return entry->row;
    }
    return NO_ROW;
}

/* The other end is closed, outside, or not there yet. */
static int find_missing_peer(struct capture *capture, uint32_t row, int fd, struct error *err)
{
    struct saved_socket *socket = &capture->state.sockets.rows[row];
    struct socket_note *note = &capture->socket_notes.rows[row];
    struct tcp_diagnosis peer;
    int r = diagnose_tcp(capture, &note->remote, &note->local, &peer, err);
    if (r < 0)
        return r;
    bool gone = !peer.state || peer.state == STATE_LISTENING;

    if (socket->flags & SOCKET_END_RECEIVED) {
        bool was_inside =
            endpoint_is_loopback(&note->remote) || IN6_ARE_ADDR_EQUAL(&note->remote.ip, &note->local.ip);
        if (gone ? !was_inside : peer.is_open)
            socket->state = SOCKET_RESET;
        return 0;
    }
    if (!peer.is_open && tcp_state_sent_end(peer.state)) {
        r = tcp_pull_remainder(fd, err);
        note->tcp_state = tcp_info_of(fd).tcpi_state;
        socket->flags |= SOCKET_END_RECEIVED;
        if (r == 0 && socket_events(fd) & POLLERR)
            return refuse_for_now(err, "its TCP connection keeps changing");
        return r;
    }
    if ((gone || !peer.is_open) && (r = tcp_save_half_open(capture, row, err)) < 0)
        return r;
    socket = &capture->state.sockets.rows[row];
    if (socket->peer == NO_ROW)
        socket->state = SOCKET_RESET;
    return 0;
}

static int save_unread(struct capture *capture, uint32_t row, int fd, struct error *err)
{
    struct state *state = &capture->state;
    struct saved_socket *socket = &state->sockets.rows[row];
    const struct saved_socket *peer = table_at(state->sockets, socket->peer);
    if (peer && peer->state == SOCKET_UNACCEPTED)
        return 0;
    bool peer_holds_some = peer && capture->socket_notes.rows[socket->peer].holds_written;
    scoped_fd int peer_fd = peer_holds_some ? socket_borrow(capture, socket->peer) : -1;
    if (peer_holds_some && peer_fd < 0)
        return error_errno(err, "reach its other end");
    return tcp_save_stream(state, peer_fd, fd, &socket->unread, err);
}

/* The steps of a connection that a program can tell apart. */
static int stage_of(uint8_t state)
{
    if (state == STATE_SYN_SENT || state == STATE_CLOSED)
        return state;
    return tcp_state_received_end(state) ? STATE_CLOSE_WAIT : STATE_ESTABLISHED;
}

static int join_one(struct capture *capture, uint32_t row, struct error *err)
{
    struct saved_socket *socket = &capture->state.sockets.rows[row];
    if (socket->state != SOCKET_CONNECTED && socket->state != SOCKET_RESET)
        return 0;
    scoped_fd int fd = socket_borrow(capture, row);
    if (fd < 0)
        return error_errno(err, "reach it");

    int r = 0;
    if (socket->state == SOCKET_CONNECTED && socket->peer == NO_ROW)
        r = find_missing_peer(capture, row, fd, err);
    if (r < 0 || (r = save_unread(capture, row, fd, err)) < 0)
        return r;
    if (stage_of(tcp_info_of(fd).tcpi_state) != stage_of(capture->socket_notes.rows[row].tcp_state))
        return refuse_for_now(err, "its TCP connection keeps changing");
    return 0;
}

int tcp_join(struct capture *capture, struct error *err)
{
    table_for_each (note, capture->socket_notes)
        if (socket_is_tcp_here(capture, table_index(capture->socket_notes, note)))
            index_add(&capture->survey->by_address, ports_key(&note->local, &note->remote),
                      table_index(capture->socket_notes, note));
    table_for_each (socket, capture->state.sockets) {
        uint32_t row = table_index(capture->state.sockets, socket);
        const struct socket_note *note = &capture->socket_notes.rows[row];
        if (socket_is_tcp_here(capture, row) && socket->state == SOCKET_CONNECTED && socket->peer == NO_ROW &&
            (socket->peer = tcp_find(capture, &note->remote, &note->local)) != NO_ROW)
            capture->state.sockets.rows[socket->peer].peer = row;
    }
    int r = tcp_save_unaccepted(capture, err);
    for (uint32_t row = 0; r == 0 && row < capture->sockets.count; row++)
        if (socket_is_tcp_here(capture, row) && join_one(capture, row, err) < 0)
            r = socket_blame(capture, row, err);
    return r;
}
