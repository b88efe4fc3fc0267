/* OPEN -> FLUSHING -> LINGERING -> closed; any state -> ABORTED -> closed.
 *
 * FLUSHING: libwebsockets drops unsent data on close, so the queue is emptied first.
 * LINGERING: closing with unread input resets the peer, which may then lose our reply. Our side is shut
 * down and input is discarded until the peer closes or a few seconds pass. */
#include "net/socket.h"

#include "coppice/memory.h"
#include "net/internal.h"
#include "net/tls/tls.h"

#include <libwebsockets.h>
#include <sys/socket.h>

#define LINGER_SECONDS 5
#define STALLED_WRITE_SECONDS 640
/* While input is held back the peer's departure goes unnoticed, so that cannot last for ever either. */
#define HELD_BACK_SECONDS 640
/* With the overhead of its records, this still fits in one write. */
#define TLS_CHUNK_BYTES (SOCKET_CHUNK_BYTES - KIB)

enum socket_state {
    SOCKET_OPEN,
    SOCKET_FLUSHING,
    SOCKET_LINGERING,
    SOCKET_ABORTED,
};

struct socket {
    struct list link;
    struct net *net;
    struct lws *wsi;
    const struct socket_events *events;
    void *owner;
    struct buffer queue;
    struct tls_identity *offered_tls; /* until the first byte shows whether the peer wants it */
    struct tls_session *tls;
    struct buffer records; /* encrypted, and next to be sent */
    enum socket_state state;
    unsigned stalled_seconds;
    unsigned held_back_seconds; /* in which nothing was sent either */
    bool wants_input;
    bool reading;
};

static void update_reading(struct socket *socket)
{
    /* libwebsockets spins if input is pending while it holds part of a write. */
    bool reading =
        socket->state == SOCKET_ABORTED ||
        ((socket->wants_input || socket->state != SOCKET_OPEN) && !lws_partial_buffered(socket->wsi));
    if (reading == socket->reading)
        return;
    socket->reading = reading;
    lws_rx_flow_control(socket->wsi,
                        LWS_RXFLOW_REASON_USER_BOOL | LWS_RXFLOW_REASON_FLAG_PROCESS_NOW |
                            (reading ? LWS_RXFLOW_REASON_APPLIES_ENABLE : LWS_RXFLOW_REASON_APPLIES_DISABLE));
}

static bool has_unsent(const struct socket *socket)
{
    return socket->queue.length || socket->records.length || lws_partial_buffered(socket->wsi);
}

static bool encrypt_next_chunk(struct socket *socket)
{
    size_t length = socket->queue.length < TLS_CHUNK_BYTES ? socket->queue.length : TLS_CHUNK_BYTES;
    if (length && !tls_encrypt(socket->tls, socket->queue.data, length))
        return false;
    buffer_consume(&socket->queue, length);
    if (!socket->queue.length && socket->state == SOCKET_FLUSHING)
        tls_finish(socket->tls);
    tls_take_records(socket->tls, &socket->records);
    return true;
}

static int on_writable(struct socket *socket)
{
    if (socket->state == SOCKET_ABORTED)
        return -1;

    socket->stalled_seconds = 0;
    if (socket->tls && !encrypt_next_chunk(socket))
        return -1;
    struct buffer *out = socket->tls ? &socket->records : &socket->queue;
    size_t length = out->length < SOCKET_CHUNK_BYTES ? out->length : SOCKET_CHUNK_BYTES;
    if (length && lws_write(socket->wsi, (unsigned char *)out->data, length, LWS_WRITE_RAW) < 0)
        return -1;
    buffer_consume(out, length);
    if (length)
        socket->held_back_seconds = 0;
    update_reading(socket);

    if (has_unsent(socket)) {
        lws_callback_on_writable(socket->wsi);
    } else if (socket->state == SOCKET_FLUSHING) {
        socket->state = SOCKET_LINGERING;
        shutdown(lws_get_socket_fd(socket->wsi), SHUT_WR);
    } else if (socket->state == SOCKET_OPEN) {
        socket->events->drained(socket->owner);
    }
    return 0;
}

static void on_received(struct socket *socket, const char *bytes, size_t length)
{
    struct tls_identity *offered = take_pointer(&socket->offered_tls);
    if (offered && bytes[0] == TLS_HANDSHAKE_BYTE)
        socket->tls = tls_session_new(offered);
    if (!socket->tls) {
        socket->events->received(socket->owner, bytes, length);
        return;
    }

    scoped_buffer struct buffer plain = {0};
    bool is_open = tls_decrypt(socket->tls, bytes, length, &plain);
    tls_take_records(socket->tls, &socket->records);
    if (socket->records.length)
        lws_callback_on_writable(socket->wsi);
    if (plain.length)
        socket->events->received(socket->owner, plain.data, plain.length);
    if (!is_open)
        socket_finish(socket);
}

static void on_closed(struct socket *socket)
{
    lws_set_opaque_user_data(socket->wsi, NULL);
    socket->state = SOCKET_ABORTED;
    socket->events->closed(socket->owner);
    list_remove(&socket->link);
    socket->net->socket_count--;
    buffer_free(&socket->queue);
    buffer_free(&socket->records);
    tls_session_free(socket->tls);
    free(socket);
}

static int on_event(struct lws *wsi, enum lws_callback_reasons reason, void *user, void *bytes, size_t length)
{
    (void)user;
    if (reason != LWS_CALLBACK_RAW_RX && reason != LWS_CALLBACK_RAW_WRITEABLE &&
        reason != LWS_CALLBACK_RAW_CLOSE && reason != LWS_CALLBACK_WSI_DESTROY)
        return 0;
    struct socket *socket = lws_get_opaque_user_data(wsi);
    if (!socket)
        return 0;

    if (reason == LWS_CALLBACK_RAW_WRITEABLE)
        return on_writable(socket);
    if (reason != LWS_CALLBACK_RAW_RX)
        on_closed(socket);
    else if (socket->state == SOCKET_ABORTED)
        return -1;
    else if (socket->state == SOCKET_OPEN && length)
        on_received(socket, bytes, length);
    return 0;
}

const struct lws_protocols *socket_protocols(void)
{
    static const struct lws_protocols protocols[] = {
        {.name = "raw", .callback = on_event, .tx_packet_size = SOCKET_CHUNK_BYTES},
        {0},
    };
    return protocols;
}

struct socket *socket_adopt(struct net *net, int fd, const struct socket_events *events, void *owner)
{
    struct lws *wsi = lws_adopt_descriptor_vhost(net->raw_vhost, LWS_ADOPT_SOCKET,
                                                 (lws_sock_file_fd_type){.sockfd = fd}, "raw", NULL);
    if (!wsi)
        return NULL;

    struct socket *socket = xcalloc(1, sizeof *socket);
    *socket = (struct socket){
        .net = net, .wsi = wsi, .events = events, .owner = owner, .wants_input = true, .reading = true};
    lws_set_opaque_user_data(wsi, socket);
    list_append(&net->sockets, &socket->link);
    net->socket_count++;
    return socket;
}

void socket_set_owner(struct socket *socket, const struct socket_events *events, void *owner)
{
    socket->events = events;
    socket->owner = owner;
}

void socket_offer_tls(struct socket *socket, struct tls_identity *identity)
{
    socket->offered_tls = identity;
}

bool socket_is_encrypted(const struct socket *socket)
{
    return socket->tls != NULL;
}

void socket_write(struct socket *socket, const void *bytes, size_t length)
{
    if (socket->state != SOCKET_OPEN)
        return;
    socket_wake(socket);
    buffer_append(&socket->queue, bytes, length);
}

size_t socket_queued_bytes(const struct socket *socket)
{
    return socket->queue.length;
}

void socket_wake(struct socket *socket)
{
    if (socket->state == SOCKET_OPEN && !socket->queue.length)
        lws_callback_on_writable(socket->wsi);
}

void socket_set_reading(struct socket *socket, bool reading)
{
    socket->wants_input = reading;
    if (reading)
        socket->held_back_seconds = 0;
    if (socket->state == SOCKET_OPEN)
        update_reading(socket);
}

void socket_finish(struct socket *socket)
{
    if (socket->state != SOCKET_OPEN)
        return;
    socket_wake(socket);
    socket->state = SOCKET_FLUSHING;
    update_reading(socket);
}

void socket_abort(struct socket *socket)
{
    if (socket->state == SOCKET_ABORTED)
        return;
    socket->state = SOCKET_ABORTED;
    buffer_free(&socket->queue);
    /* The end of input makes libwebsockets close the socket from the loop, and not under our caller. */
    shutdown(lws_get_socket_fd(socket->wsi), SHUT_RDWR);
    update_reading(socket);
}

void sockets_abort(struct net *net)
{
    list_for_each (struct socket, socket, &net->sockets, link)
        socket_abort(socket);
}

void sockets_tick(struct net *net)
{
    list_for_each (struct socket, socket, &net->sockets, link) {
        if (socket->state == SOCKET_ABORTED)
            continue;
        bool lingering = socket->state == SOCKET_LINGERING;
        bool waiting = lingering || has_unsent(socket);
        if ((waiting && ++socket->stalled_seconds > (lingering ? LINGER_SECONDS : STALLED_WRITE_SECONDS)) ||
            (!socket->wants_input && ++socket->held_back_seconds > HELD_BACK_SECONDS))
            socket_abort(socket);
        else if (socket->state == SOCKET_OPEN && socket->events->tick)
            socket->events->tick(socket->owner);
    }
}
