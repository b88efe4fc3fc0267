/* libwebsockets does the handshake and the framing, but only on a connection whose HTTP it has parsed itself.
 * So it gets one end of a socket pair, a minimal head is replayed into the other, and the client's bytes are
 * relayed. This also works when the client's socket carries TLS.
 *
 * Outgoing messages are framed here, because libwebsockets would make a system call for each. */
#include "net/http/websocket.h"

#include "coppice/memory.h"
#include "coppice/text.h"
#include "net/internal.h"
#include "net/proxy/relay.h"

#include <libwebsockets.h>
#include <string.h>
#include <strings.h>

#define KEY_LENGTH 24
#define FINAL_FRAME 0x80
#define TEXT_FRAME 0x01
#define CLOSE_FRAME 0x08
#define TWO_BYTE_LENGTH 126
#define MAX_REASON_LENGTH 123
#define CLOSE_SECONDS 5
#define GATHER_MS 3
#define KEPT_END_BYTES ((size_t)512)
/* Small enough that a writable socket pair takes all of it. */
#define FRAGMENT_BYTES (32 * KIB)

struct websocket {
    struct net *net;
    struct lws *wsi;
    struct websocket_events events;
    void *context;
    struct buffer incoming;
    bool is_oversized;   /* the message that is arriving */
    struct buffer queue; /* whole frames */
    enum websocket_close_code close_code;
    const char *close_reason;
    bool is_open;
    bool is_flushing;
    uv_timer_t gathering;
};

static void queue_frame(struct buffer *queue, unsigned char kind, const char *bytes, size_t length)
{
    bool is_short = length < TWO_BYTE_LENGTH;
    unsigned char header[] = {kind, is_short ? length : TWO_BYTE_LENGTH, length >> 8, length & 0xff};
    buffer_append(queue, header, is_short ? 2 : 4);
    buffer_append(queue, bytes, length);
}

static size_t frame_size(const unsigned char *frame)
{
    return frame[1] < TWO_BYTE_LENGTH ? 2 + frame[1] : 4 + (frame[2] << 8 | frame[3]);
}

/* Stops between frames, where libwebsockets may put a pong. */
static int send_frames(struct websocket *websocket)
{
    unsigned char *frames = (unsigned char *)websocket->queue.data;
    size_t length = 0;
    while (length < websocket->queue.length && length + frame_size(frames + length) <= SOCKET_CHUNK_BYTES)
        length += frame_size(frames + length);
    int r = lws_write(websocket->wsi, frames, length, LWS_WRITE_RAW);
    buffer_consume(&websocket->queue, length);
    return r;
}

/* On libuv, libwebsockets 4.1 closes before it has sent the frame of lws_close_reason. So the frame is
 * written here, and the client's answer or the deadline ends the connection. */
static int send_close_frame(struct websocket *websocket)
{
    size_t length = strnlen(websocket->close_reason, MAX_REASON_LENGTH);
    unsigned char frame[4 + MAX_REASON_LENGTH] = {FINAL_FRAME | CLOSE_FRAME, 2 + length,
                                                  websocket->close_code >> 8, websocket->close_code & 0xff};
    memcpy(frame + 4, websocket->close_reason, length);
    websocket->is_open = false;
    lws_set_timeout(websocket->wsi, PENDING_TIMEOUT_CLOSE_ACK, CLOSE_SECONDS);
    return lws_write(websocket->wsi, frame, 4 + length, LWS_WRITE_RAW) < 0 ? -1 : 0;
}

static int on_writable(struct websocket *websocket)
{
    if (websocket->close_reason)
        return websocket->is_open ? send_close_frame(websocket) : 0;
    while (websocket->queue.length) {
        if (send_frames(websocket) < 0)
            return -1;
        if (websocket->queue.length && lws_send_pipe_choked(websocket->wsi)) {
            lws_callback_on_writable(websocket->wsi);
            return 0;
        }
    }
    websocket->is_flushing = false;
    websocket->events.drained(websocket->context);
    return 0;
}

static void keep_ends(struct buffer *message)
{
    if (message->length <= 2 * KEPT_END_BYTES)
        return;
    memmove(message->data + KEPT_END_BYTES, message->data + message->length - KEPT_END_BYTES,
            KEPT_END_BYTES + 1);
    message->length = 2 * KEPT_END_BYTES;
}

static void on_fragment(struct websocket *websocket, const char *bytes, size_t length)
{
    struct buffer *incoming = &websocket->incoming;
    if (websocket->close_reason)
        return;
    const struct websocket_events *events = &websocket->events;
    bool is_binary = lws_frame_is_binary(websocket->wsi);
    if (!is_binary)
        buffer_append(incoming, bytes, length);
    websocket->is_oversized |= incoming->length > events->max_message_mib * MIB;
    if (websocket->is_oversized)
        keep_ends(incoming);
    if (!lws_is_final_fragment(websocket->wsi))
        return;

    if (is_binary) {
        events->unusable(websocket->context, "messages must be text, not binary", "");
    } else if (websocket->is_oversized) {
        scoped_free char *cause =
            xasprintf("the message is larger than the limit of %zu MiB", events->max_message_mib);
        events->unusable(websocket->context, cause, incoming->data);
    } else {
        events->message(websocket->context, incoming->data, incoming->length);
    }
    websocket->is_oversized = false;
    buffer_free(incoming);
}

static void free_websocket(uv_handle_t *timer)
{
    free(timer->data);
}

static void on_closed(struct websocket *websocket)
{
    lws_set_opaque_user_data(websocket->wsi, NULL);
    websocket->is_open = false;
    websocket->events.closed(websocket->context);
    websocket->net->socket_count--;
    buffer_free(&websocket->incoming);
    buffer_free(&websocket->queue);
    uv_close((uv_handle_t *)&websocket->gathering, free_websocket);
}

static int on_event(struct lws *wsi, enum lws_callback_reasons reason, void *user, void *bytes, size_t length)
{
    (void)user;
    struct websocket *websocket = wsi ? lws_get_opaque_user_data(wsi) : NULL;
    if (!websocket)
        return 0;

    switch (reason) {
    case LWS_CALLBACK_ESTABLISHED:
        websocket->is_open = true;
        lws_callback_on_writable(wsi);
        return 0;
    case LWS_CALLBACK_RECEIVE:
        on_fragment(websocket, bytes, length);
        return 0;
    case LWS_CALLBACK_SERVER_WRITEABLE:
        return on_writable(websocket);
    case LWS_CALLBACK_CLOSED:
    case LWS_CALLBACK_WSI_DESTROY:
        on_closed(websocket);
        return 0;
    default:
        return 0;
    }
}

const struct lws_protocols *websocket_protocols(void)
{
    static const struct lws_protocols protocols[] = {
        {.name = "websocket", .callback = on_event, .tx_packet_size = SOCKET_CHUNK_BYTES},
        {0},
    };
    return protocols;
}

static int write_minimal_head(const struct http_request *request, struct buffer *head, struct error *err)
{
    const char *upgrade = http_header(request, "Upgrade");
    const char *key = http_header(request, "Sec-WebSocket-Key");
    if (!upgrade || strcasecmp(upgrade, "websocket") != 0 || request->head.has_body)
        return error_set(err, EINVAL, "this route takes only WebSocket connections");
    if (!text_equal(http_header(request, "Sec-WebSocket-Version"), "13"))
        return error_set(err, EINVAL, "Sec-WebSocket-Version must be 13");
    scoped_buffer struct buffer nonce = {0};
    if (!key || strlen(key) != KEY_LENGTH || !base64_decode(&nonce, key, KEY_LENGTH))
        return error_set(err, EINVAL, "Sec-WebSocket-Key must be 16 bytes in base64");

    buffer_printf(head,
                  "GET / HTTP/1.1\r\nHost: websocket\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
                  "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: %s\r\n\r\n",
                  key);
    return 0;
}

int websocket_accept(struct http_request *request, const struct websocket_events *events, void *context,
                     struct websocket **ret, struct error *err)
{
    scoped_buffer struct buffer replay = {0};
    int r = write_minimal_head(request, &replay, err);
    if (r < 0)
        return r;

    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) < 0)
        return error_errno(err, "create a socket pair");
    scoped_fd int relay_fd = pair[0];
    struct net *net = connection_net(request->connection);
    struct lws *wsi = lws_adopt_socket_vhost(net->websocket_vhost, pair[1]);
    if (!wsi)
        return error_set(err, EMFILE, "libwebsockets cannot take another connection");

    struct websocket *websocket = xcalloc(1, sizeof *websocket);
    *websocket = (struct websocket){.net = net, .wsi = wsi, .events = *events, .context = context};
    uv_timer_init(net->loops[0], &websocket->gathering);
    websocket->gathering.data = websocket;
    lws_set_opaque_user_data(wsi, websocket);
    /* It outlasts the relay by what it has yet to read, and net_close must wait for that too. */
    net->socket_count++;

    struct socket *client = connection_hijack(request->connection, &replay);
    http_watch(request, NULL, NULL);
    request_release(request);
    relay_start(net, client, take_fd(&relay_fd), replay.data, replay.length);
    *ret = websocket;
    return 0;
}

static void flush(uv_timer_t *timer)
{
    struct websocket *websocket = timer->data;
    uv_timer_stop(timer);
    if (websocket->is_open && !websocket->is_flushing)
        lws_callback_on_writable(websocket->wsi);
    websocket->is_flushing = true;
}

void websocket_send(struct websocket *websocket, const char *text, size_t length, enum websocket_haste haste)
{
    if (websocket->close_reason)
        return;
    unsigned char kind = TEXT_FRAME;
    for (; length > FRAGMENT_BYTES; text += FRAGMENT_BYTES, length -= FRAGMENT_BYTES, kind = 0)
        queue_frame(&websocket->queue, kind, text, FRAGMENT_BYTES);
    queue_frame(&websocket->queue, FINAL_FRAME | kind, text, length);
    if (haste == WEBSOCKET_AT_ONCE || websocket->queue.length >= FRAGMENT_BYTES)
        flush(&websocket->gathering);
    else if (!websocket->is_flushing && !uv_is_active((uv_handle_t *)&websocket->gathering))
        uv_timer_start(&websocket->gathering, flush, GATHER_MS, 0);
}

size_t websocket_queued_bytes(const struct websocket *websocket)
{
    return websocket->queue.length;
}

void websocket_close(struct websocket *websocket, enum websocket_close_code code, const char *reason)
{
    if (websocket->close_reason)
        return;
    websocket->close_code = code;
    websocket->close_reason = reason;
    buffer_free(&websocket->queue);
    if (websocket->is_open)
        lws_callback_on_writable(websocket->wsi);
}
