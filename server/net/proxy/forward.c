/* AWAITING_HEAD -> RELAYING_BODY, or -> UPGRADING -> TUNNELLING
 * The request's body flows in the first two. While TUNNELLING, there is a socket instead of a request. */
#include "coppice/memory.h"
#include "coppice/text.h"
#include "net/internal.h"
#include "net/proxy/forward_head.h"
#include "net/socket.h"
#include "net/tls/tls.h"

#define MAX_INTERIM_REPLIES 16

struct forward {
    const struct forward_stream *stream;
    void *context;
    enum {
        AWAITING_HEAD,
        RELAYING_BODY,
        UPGRADING,
        TUNNELLING
    } state;
    struct http_request *request;
    struct socket *socket;
    struct parser *parser;
    unsigned interim_replies;
    struct tls_session *tls;
    struct buffer held_head; /* until the TLS handshake is over */
};

static void forward_free(struct forward *forward)
{
    parser_free(forward->parser);
    tls_session_free(forward->tls);
    buffer_free(&forward->held_head);
    free(forward);
}

static void done(struct forward *forward, bool delivers_rest)
{
    forward->stream->on_done(forward->context, delivers_rest);
    forward_free(forward);
}

static void ignore(void *owner)
{
    (void)owner;
}

/* Whatever the server sent before it ended still reaches a tunnel's client. */
static void fail(struct forward *forward, const struct error *failure)
{
    static const struct socket_events closing = {.closed = ignore};
    if (forward->state == TUNNELLING) {
        socket_set_owner(forward->socket, &closing, NULL);
        socket_finish(forward->socket);
        done(forward, false);
    } else if (forward->state == AWAITING_HEAD) {
        forward->stream->on_failed(forward->context, failure);
        forward_free(forward);
    } else {
        http_abort(forward->request);
        done(forward, false);
    }
}

/* Returns false, as the functions below do once the forward is freed. */
static bool reject(struct forward *forward, const char *problem)
{
    struct error failure;
    error_describe(&failure, EPROTO, "%s", problem);
    fail(forward, &failure);
    return false;
}

static void set_client_reading(struct forward *forward, bool reading)
{
    if (forward->state == TUNNELLING)
        socket_set_reading(forward->socket, reading);
    else if (forward->request->head.has_body)
        http_read_body(forward->request, reading);
}

static void send_raw(struct forward *forward, const void *bytes, size_t length)
{
    if (length && !forward->stream->send(forward->context, bytes, length))
        set_client_reading(forward, false);
}

static void send_records(struct forward *forward)
{
    scoped_buffer struct buffer records = {0};
    tls_take_records(forward->tls, &records);
    send_raw(forward, records.data, records.length);
}

static void send_to_server(void *context, const char *bytes, size_t length)
{
    struct forward *forward = context;
    if (!forward->tls)
        send_raw(forward, bytes, length);
    else if (length && tls_encrypt(forward->tls, bytes, length))
        send_records(forward);
}

static void send_request_head(struct forward *forward)
{
    set_client_reading(forward, true);
    send_to_server(forward, forward->held_head.data, forward->held_head.length);
    buffer_free(&forward->held_head);
}

static void on_body(void *context, const char *bytes, size_t length)
{
    struct forward *forward = context;
    if (!is_chunked(&forward->request->head)) {
        send_to_server(forward, bytes, length);
        return;
    }
    scoped_buffer struct buffer chunk = {0};
    buffer_printf(&chunk, "%zx\r\n", length);
    buffer_append(&chunk, bytes, length);
    buffer_append_text(&chunk, "\r\n");
    send_to_server(forward, chunk.data, chunk.length);
}

static void on_body_end(void *context)
{
    on_body(context, "", 0);
}

static void on_client_drained(void *context)
{
    struct forward *forward = context;
    forward->stream->set_reading(forward->context, true);
}

static void on_client_gone(void *context)
{
    struct forward *forward = context;
    http_abort(forward->request);
    done(forward, false);
}

static void on_tunnel_closed(void *owner)
{
    done(owner, true);
}

static void start_tunnel(struct forward *forward)
{
    static const struct socket_events events = {send_to_server, on_client_drained, NULL, on_tunnel_closed};
    struct http_request *request = take_pointer(&forward->request);
    scoped_buffer struct buffer head = {0}, early = {0};
    buffer_append_text(&head,
                       "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n");
    buffer_append(&head, request->reply_headers.data, request->reply_headers.length);
    buffer_append_text(&head, "\r\n");

    http_watch(request, NULL, NULL);
    forward->socket = connection_hijack(request->connection, &early);
    request_release(request);
    forward->state = TUNNELLING;
    socket_set_owner(forward->socket, &events, forward);
    socket_set_reading(forward->socket, true);
    socket_write(forward->socket, head.data, head.length);
    send_to_server(forward, early.data, early.length);
}

static bool on_reply_head(struct forward *forward, const struct http_head *reply)
{
    bool upgrades = reply->status == 101;
    if (upgrades && !wants_websocket(forward->request))
        return reject(forward, "it switched protocols unasked");
    if (reply->status < 100 || reply->status > 599 || !has_known_coding(reply))
        return reject(forward, "its status or Transfer-Encoding is unknown");
    if (reply->status < 200 && !upgrades)
        return ++forward->interim_replies <= MAX_INTERIM_REPLIES ||
               reject(forward, "it sent more than 16 interim replies");

    copy_reply_headers(forward->request, reply);
    forward->state = upgrades ? UPGRADING : RELAYING_BODY;
    if (!upgrades)
        response_begin_forwarded(forward->request, reply);
    return true;
}

static bool on_reply_event(struct forward *forward, struct parser_event *event)
{
    scoped(http_head_free) struct http_head reply = event->head;
    if (event->type == PARSER_ERROR)
        return reject(forward,
                      event->status == 431 ? "its head is over 32 KiB or 100 headers" : event->message);
    if (event->type == PARSER_HEAD)
        return on_reply_head(forward, &reply);
    if (event->type == PARSER_BODY)
        http_write(forward->request, event->body, event->body_length);
    if (event->type == PARSER_END && forward->state == UPGRADING)
        start_tunnel(forward);
    if (event->type != PARSER_END || forward->state != RELAYING_BODY)
        return true;
    http_end(forward->request);
    done(forward, false);
    return false;
}

static bool relay_to_client(struct forward *forward, const char *bytes, size_t length)
{
    while (length && forward->state != TUNNELLING) {
        struct parser_event event = parser_next(forward->parser, bytes, length);
        if (!on_reply_event(forward, &event))
            return false;
        bytes += event.consumed;
        length -= event.consumed;
    }
    if (length)
        socket_write(forward->socket, bytes, length);
    if (forward->state == TUNNELLING ? socket_queued_bytes(forward->socket) >= SOCKET_HIGH_WATER_BYTES
                                     : http_is_congested(forward->request))
        forward->stream->set_reading(forward->context, false);
    return true;
}

void forward_received(struct forward *forward, const char *bytes, size_t length)
{
    if (!forward->tls) {
        relay_to_client(forward, bytes, length);
        return;
    }
    scoped_buffer struct buffer plain = {0};
    bool is_open = tls_decrypt(forward->tls, bytes, length, &plain);
    send_records(forward);
    if (forward->held_head.length && is_open && tls_is_established(forward->tls))
        send_request_head(forward);
    if (!relay_to_client(forward, plain.data, plain.length) || is_open)
        return;
    if (tls_was_finished(forward->tls))
        forward_ended(forward, NULL);
    else
        reject(forward, "it does not speak TLS as expected");
}

void forward_drained(struct forward *forward)
{
    if (!forward->held_head.length)
        set_client_reading(forward, true);
}

void forward_ended(struct forward *forward, const struct error *failure)
{
    if (failure) {
        fail(forward, failure);
    } else if (forward->state == RELAYING_BODY && parser_accepts_end(forward->parser)) {
        http_end(forward->request);
        done(forward, false);
    } else {
        reject(forward, "it closed the connection without a reply");
    }
}

struct forward *forward_start(struct http_request *request, const char *host, bool uses_tls,
                              const struct forward_stream *stream, void *context)
{
    static const struct http_events events = {on_body, on_body_end, on_client_drained, on_client_gone};
    struct forward *forward = xcalloc(1, sizeof *forward);
    *forward = (struct forward){
        .stream = stream,
        .context = context,
        .request = request,
        .parser = parser_new_for_reply(text_equal(request->head.method, "HEAD")),
        .tls = uses_tls ? tls_session_connect() : NULL,
    };
    write_request_head(&forward->held_head, request, host, stream, context);
    http_watch(request, &events, forward);
    http_allow_pauses(request);
    if (uses_tls)
        send_records(forward);
    else
        send_request_head(forward);
    return forward;
}
