#include "cli/client/transport.h"
#include "cli/client/client.h"
#include "coppice/fs.h"
#include "coppice/list.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <arpa/inet.h>
#include <libwebsockets.h>
#include <stdatomic.h>

#define CHUNK_BYTES (64 * KIB)
#define REPLY_TIMEOUT_SECONDS 600
#define MAX_TARGET_BYTES 2000 /* libwebsockets cuts a longer request line short */

struct address {
    char *text; /* which the others point into */
    const char *host;
    const char *prefix; /* without its first slash */
    int port;
    bool secure;
};

struct message {
    struct list link;
    struct buffer text;
};

/* One request, or the WebSocket. */
struct link {
    struct transport *transport;
    struct lws *wsi; /* NULL once it has closed */
    bool established, complete;
    int status;
    char problem[128];
    const struct buffer *body;
    size_t body_sent;
    const int *source_fd, *sink_fd; /* instead of `body` and `received` */
    struct error file_failure;
    struct buffer received;
    struct list inbox, outbox;
};

struct transport {
    struct lws_context *lws;
    struct address address;
    char *url;
    char *authorization;
    struct link socket;
    atomic_bool woken;
};

static void address_free(struct address *address)
{
    free(address->text);
}

static bool address_parse(const char *url, struct address *address)
{
    const char *scheme;
    address->text = xstrdup(url);
    address->secure = text_after(url, "https://") != NULL;
    for (const char *c = url; *c; c++)
        if (*c <= ' ' || strchr("?#@", *c))
            return false;
    if ((!address->secure && !text_after(url, "http://")) ||
        lws_parse_uri(address->text, &scheme, &address->host, &address->port, &address->prefix))
        return false;
    if (text_equal(address->prefix, "/"))
        address->prefix = "";
    return *address->host && address->port > 0 && address->port <= UINT16_MAX;
}

int url_check(const char *url, struct error *err)
{
    scoped(address_free) struct address address = {0};
    if (!address_parse(url, &address))
        return error_set(err, ERROR_USAGE, "the server's URL must be like http://HOST:PORT, not \"%.*s\"",
                         (int)strcspn(url, "#"), url);
    return 0;
}

bool url_is_loopback(const char *url)
{
    scoped(address_free) struct address address = {0};
    unsigned char ipv4[4];
    return address_parse(url, &address) &&
           (text_equal(address.host, "localhost") || text_equal(address.host, "::1") ||
            (inet_pton(AF_INET, address.host, ipv4) == 1 && ipv4[0] == 127));
}

static int add_header(struct lws *wsi, const char *name, const char *value, unsigned char **at,
                      unsigned char *end)
{
    return lws_add_http_header_by_name(wsi, (const unsigned char *)name, (const unsigned char *)value,
                                       (int)strlen(value), at, end);
}

static int add_headers(struct link *link, struct lws *wsi, unsigned char **at, size_t room)
{
    unsigned char *end = *at + room;
    const char *authorization = link->transport->authorization;
    /* Templates are built through E2B's routes, which take the key their own way. */
    if (add_header(wsi, "Authorization:", authorization, at, end) ||
        add_header(wsi, "X-API-Key:", strchr(authorization, ' ') + 1, at, end))
        return -1;
    if (!link->source_fd && (!link->body || !link->body->length))
        return 0;
    lws_client_http_body_pending(wsi, 1);
    lws_callback_on_writable(wsi);
    if (link->source_fd)
        return add_header(wsi, "Transfer-Encoding:", "chunked", at, end);
    scoped_free char *length = xasprintf("%zu", link->body->length);
    return add_header(wsi, "Content-Type:", "application/json", at, end) ||
           add_header(wsi, "Content-Length:", length, at, end);
}

/* libwebsockets writes its framing in front of the bytes. */
static int write_padded(struct lws *wsi, const char *bytes, size_t length, enum lws_write_protocol kind)
{
    scoped_free unsigned char *padded = xcalloc(1, LWS_PRE + length);
    memcpy(padded + LWS_PRE, bytes, length);
    return lws_write(wsi, padded + LWS_PRE, length, kind) < 0 ? -1 : 0;
}

static int write_body(struct link *link, struct lws *wsi)
{
    size_t left = link->body->length - link->body_sent, size = left < CHUNK_BYTES ? left : CHUNK_BYTES;
    if (!size) {
        lws_client_http_body_pending(wsi, 0);
        return 0;
    }
    link->body_sent += size;
    lws_callback_on_writable(wsi);
    return write_padded(wsi, link->body->data + link->body_sent - size, size, LWS_WRITE_HTTP);
}

static int write_chunk(struct link *link, struct lws *wsi)
{
    char bytes[CHUNK_BYTES];
    ssize_t size = read(*link->source_fd, bytes, sizeof bytes);
    if (size < 0)
        return error_errno(&link->file_failure, "read the archive");
    scoped_buffer struct buffer chunk = {0};
    buffer_printf(&chunk, "%zx\r\n", (size_t)size);
    buffer_append(&chunk, bytes, (size_t)size);
    buffer_append_text(&chunk, "\r\n");
    static const struct buffer nothing_more;
    link->body = size ? NULL : &nothing_more;
    lws_set_timeout(wsi, PENDING_TIMEOUT_CLIENT_ISSUE_PAYLOAD, REPLY_TIMEOUT_SECONDS);
    lws_callback_on_writable(wsi);
    return write_padded(wsi, chunk.data, chunk.length, LWS_WRITE_HTTP);
}

static void message_free(struct message *message)
{
    buffer_free(&message->text);
    free(message);
}

static int write_message(struct link *link, struct lws *wsi)
{
    struct message *message = list_pop(&link->outbox, struct message, link);
    if (!message)
        return 0;
    int r = write_padded(wsi, message->text.data, message->text.length, LWS_WRITE_TEXT);
    message_free(message);
    lws_callback_on_writable(wsi);
    return r;
}

static int keep_received(struct link *link, const void *bytes, size_t length)
{
    if (link->received.length + length > CLIENT_MAX_REPLY_BYTES) {
        snprintf(link->problem, sizeof link->problem, "its reply is over %zu MiB",
                 CLIENT_MAX_REPLY_BYTES / MIB);
        return -1;
    }
    buffer_append(&link->received, bytes, length);
    return 0;
}

static int take_reply(struct link *link, const void *bytes, size_t length)
{
    if (!link->sink_fd || link->status != 200)
        return keep_received(link, bytes, length);
    return write_all(*link->sink_fd, bytes, length) < 0
               ? error_errno(&link->file_failure, "write the archive")
               : 0;
}

static int read_fragment(struct link *link, struct lws *wsi, const void *bytes, size_t length)
{
    int r = keep_received(link, bytes, length);
    if (r == 0 && lws_is_final_fragment(wsi) && link->received.length) {
        struct message *message = xcalloc(1, sizeof *message);
        message->text = link->received;
        link->received = (struct buffer){0};
        list_append(&link->inbox, &message->link);
    }
    return r;
}

static int read_body(struct lws *wsi)
{
    char room[LWS_PRE + CHUNK_BYTES], *start = room + LWS_PRE;
    int size = CHUNK_BYTES;
    return lws_http_client_read(wsi, &start, &size) < 0 ? -1 : 0;
}

static int on_event(struct lws *wsi, enum lws_callback_reasons reason, void *user, void *in, size_t length)
{
    struct link *link = user;
    if (!link)
        return 0;
    switch (reason) {
    case LWS_CALLBACK_CLIENT_APPEND_HANDSHAKE_HEADER:
        return add_headers(link, wsi, in, length);
    case LWS_CALLBACK_CLIENT_HTTP_WRITEABLE:
        if (link->body)
            return write_body(link, wsi);
        return link->source_fd ? write_chunk(link, wsi) : 0;
    case LWS_CALLBACK_ESTABLISHED_CLIENT_HTTP:
        link->status = (int)lws_http_client_http_response(wsi);
        link->complete = link->status == 204;
        return link->complete ? -1 : 0;
    case LWS_CALLBACK_RECEIVE_CLIENT_HTTP:
        return read_body(wsi);
    case LWS_CALLBACK_RECEIVE_CLIENT_HTTP_READ:
        return take_reply(link, in, length);
    case LWS_CALLBACK_COMPLETED_CLIENT_HTTP:
        link->complete = true;
        return -1;
    case LWS_CALLBACK_CLIENT_ESTABLISHED:
        link->established = true;
        return 0;
    case LWS_CALLBACK_CLIENT_WRITEABLE:
        return write_message(link, wsi);
    case LWS_CALLBACK_CLIENT_RECEIVE:
        return read_fragment(link, wsi, in, length);
    case LWS_CALLBACK_CLIENT_CONNECTION_ERROR:
        if (in && !link->complete && !*link->problem)
            snprintf(link->problem, sizeof link->problem, "%s", (const char *)in);
        return 0;
    case LWS_CALLBACK_WSI_DESTROY:
        link->wsi = NULL;
        lws_cancel_service(link->transport->lws); /* or the loop could go back to sleep before it returns */
        return 0;
    default:
        return 0;
    }
}

int transport_open(const char *url, const char *key, struct transport **ret, struct error *err)
{
    static const struct lws_protocols protocols[] = {
        {.name = "coppice", .callback = on_event, .rx_buffer_size = CHUNK_BYTES, .tx_packet_size = 2 * MIB},
        {0},
    };
    /* libwebsockets would send even loopback traffic, and the key, through it. */
    unsetenv("http_proxy");
    lws_set_log_level(0, NULL);
    struct lws_context_creation_info info = {
        .options = text_after(url, "https:") ? LWS_SERVER_OPTION_DO_SSL_GLOBAL_INIT : 0,
        .port = CONTEXT_PORT_NO_LISTEN,
        .protocols = protocols,
        .pt_serv_buf_size = CHUNK_BYTES,
        .max_http_header_data = 16 * KIB,
        .fd_limit_per_thread = 16,
        .timeout_secs = REPLY_TIMEOUT_SECONDS,
        .uid = -1,
        .gid = -1,
    };
    struct lws_context *lws = lws_create_context(&info);
    if (!lws)
        return error_set(err, ENOMEM, "libwebsockets cannot start");

    struct transport *transport = xcalloc(1, sizeof *transport);
    transport->lws = lws;
    transport->url = xstrdup(url);
    transport->authorization = xasprintf("Bearer %s", key);
    address_parse(url, &transport->address);
    transport->socket.transport = transport;
    list_init(&transport->socket.inbox);
    list_init(&transport->socket.outbox);
    *ret = transport;
    return 0;
}

void transport_close(struct transport *transport)
{
    lws_context_destroy(transport->lws);
    list_for_each (struct message, message, &transport->socket.inbox, link)
        message_free(message);
    list_for_each (struct message, message, &transport->socket.outbox, link)
        message_free(message);
    buffer_free(&transport->socket.received);
    address_free(&transport->address);
    free(transport->authorization);
    free(transport->url);
    free(transport);
}

/* Without a method it asks for a WebSocket. */
static void dial(struct link *link, const char *method, const char *path)
{
    const struct address *address = &link->transport->address;
    const char *authority = strstr(link->transport->url, "//") + 2;
    scoped_free char *host = xstrndup(authority, strcspn(authority, "/"));
    scoped_free char *target = xasprintf("%s%s%s", *address->prefix ? "/" : "", address->prefix, path);
    struct lws_client_connect_info info = {
        .context = link->transport->lws,
        .address = address->host,
        .port = address->port,
        .ssl_connection = LCCSCF_HTTP_NO_FOLLOW_REDIRECT | (address->secure ? LCCSCF_USE_SSL : 0),
        .host = host,
        .path = target,
        .method = method,
        .alpn = "http/1.1",
        .local_protocol_name = "coppice",
        .userdata = link,
    };
    link->wsi = lws_client_connect_via_info(&info);
}

static int unreachable(const struct link *link, struct error *err)
{
    const char *url = link->transport->url;
    if (link->established || link->status)
        return error_set(err, ERROR_UNREACHABLE, "lost the connection to %s%s%s", url,
                         *link->problem ? ": " : "", link->problem);
    return error_set(err, ERROR_UNREACHABLE, "no answer from %s (%s): is `coppice serve` running?", url,
                     *link->problem ? link->problem : "closed");
}

static int exchange(struct link link, const char *method, const char *path, struct buffer *reply,
                    struct error *err)
{
    const struct transport *transport = link.transport;
    if (strlen(transport->address.prefix) + strlen(path) > MAX_TARGET_BYTES)
        return error_set(err, E2BIG, "a name or a path is over %d bytes once it is escaped",
                         MAX_TARGET_BYTES);
    dial(&link, method, path);
    while (link.wsi)
        lws_service(transport->lws, 0);
    buffer_free(reply);
    *reply = link.received;
    if (link.file_failure.code)
        return error_set(err, link.file_failure.code, "%s", link.file_failure.message);
    return link.complete ? link.status : unreachable(&link, err);
}

int transport_request(struct transport *transport, const char *method, const char *path,
                      const struct buffer *body, struct buffer *reply, struct error *err)
{
    return exchange((struct link){.transport = transport, .body = body}, method, path, reply, err);
}

int transport_download(struct transport *transport, const char *path, int fd, struct buffer *reply,
                       struct error *err)
{
    return exchange((struct link){.transport = transport, .sink_fd = &fd}, "GET", path, reply, err);
}

int transport_upload(struct transport *transport, const char *path, int fd, struct buffer *reply,
                     struct error *err)
{
    return exchange((struct link){.transport = transport, .source_fd = &fd}, "POST", path, reply, err);
}

int transport_connect(struct transport *transport, const char *path, struct error *err)
{
    struct link *socket = &transport->socket;
    dial(socket, NULL, path);
    while (socket->wsi && !socket->established)
        lws_service(transport->lws, 0);
    return socket->established ? 0 : unreachable(socket, err);
}

int transport_send(struct transport *transport, const struct buffer *text, struct error *err)
{
    struct link *socket = &transport->socket;
    if (!socket->wsi)
        return unreachable(socket, err);
    struct message *message = xcalloc(1, sizeof *message);
    buffer_append(&message->text, text->data, text->length);
    list_append(&socket->outbox, &message->link);
    lws_callback_on_writable(socket->wsi);
    return 0;
}

int transport_receive(struct transport *transport, bool wakes, struct buffer *text, struct error *err)
{
    struct link *socket = &transport->socket;
    while (list_is_empty(&socket->inbox)) {
        if (wakes && atomic_exchange(&transport->woken, false))
            return 0;
        if (!socket->wsi)
            return unreachable(socket, err);
        lws_service(transport->lws, 0);
    }
    struct message *message = list_pop(&socket->inbox, struct message, link);
    *text = message->text;
    free(message);
    return 0;
}

void transport_wake(struct transport *transport)
{
    transport->woken = true;
    lws_cancel_service(transport->lws);
}
