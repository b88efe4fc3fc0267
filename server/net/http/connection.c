/* An HTTP/1.1 connection serves one request at a time. The next is read only once the reply to the last has
 * been sent, so pipelined requests stay in order and a client that does not read cannot pile up replies. */
#include "coppice/memory.h"
#include "net/internal.h"
#include "net/socket.h"

#include <assert.h>
#include <netdb.h>
#include <string.h>

/* Longer than the 300 seconds for which the Python SDK keeps an idle connection. */
#define IDLE_SECONDS 640
#define HEAD_SECONDS 30
/* A body has this long for each step, so that a trickle does not hold a connection for ever. */
#define STALLED_BODY_SECONDS 120
#define BODY_STEP_BYTES KIB
/* After so many, a connection without a request gives way to a new one. */
#define EXPENDABLE_SECONDS 2
#define MAX_UNREAD_BYTES (128 * KIB)

struct connection {
    struct list link; /* in net->waiting */
    struct net *net;
    struct socket *socket; /* NULL once hijacked */
    struct connection_owner owner;
    struct peer peer;
    struct parser *parser;
    struct http_request *request;
    struct buffer unread;
    unsigned waiting_seconds;
    size_t step_bytes; /* of the body, since waiting_seconds was 0 */
    bool in_head;
    bool is_new; /* it has yet to make a request */
    bool advancing;
    bool refused;
};

static void restart_wait(struct connection *connection)
{
    connection->waiting_seconds = 0;
    connection->step_bytes = 0;
    list_remove(&connection->link);
    if (!connection->request && !connection->refused)
        list_append(&connection->net->waiting, &connection->link);
}

static void drop_request(struct connection *connection)
{
    struct http_request *request = take_pointer(&connection->request);
    if (request)
        request_detach(request);
    restart_wait(connection);
}

static void connection_free(void *owner)
{
    struct connection *connection = owner;
    drop_request(connection);
    list_remove(&connection->link);
    parser_free(connection->parser);
    buffer_free(&connection->unread);
    if (connection->owner.on_closed)
        connection->owner.on_closed(connection->owner.context);
    free(connection);
}

static void refuse(struct connection *connection, int status, const char *message)
{
    const struct http_request *request = connection->request;
    if (request && (request->streaming || request->finished))
        socket_finish(connection->socket);
    else
        response_refuse(connection->socket, status, message);
    connection->refused = true;
    drop_request(connection);
}

static void start_request(struct connection *connection, struct http_head *head)
{
    struct http_request *request = request_new(connection, head);
    request->peer = connection->peer;
    connection->request = request;
    connection->in_head = connection->is_new = false;
    restart_wait(connection);

    const char *query = strchr(request->head.target, '?');
    struct error err;
    if (query && query_parse(query + 1, &request->query, &err) < 0)
        request->query_problem = xstrdup(err.message);
    connection->owner.handle(request, connection->owner.context);
}

static void deliver(struct connection *connection, const struct parser_event *event)
{
    struct http_request *request = connection->request;
    assert(request); /* a head came first */
    connection->step_bytes += event->body_length;
    if (connection->step_bytes >= BODY_STEP_BYTES)
        restart_wait(connection);
    if (event->type == PARSER_END) {
        request->received = true;
        if (request->events->body_end)
            request->events->body_end(request->context);
    } else if (request->events->body) {
        request->events->body(request->context, event->body, event->body_length);
    }
}

static bool wants_input(struct connection *connection)
{
    if (!connection->socket || connection->refused)
        return false;
    const struct http_request *request = connection->request;
    if (!request)
        return true;
    if (!request->finished)
        return !request->received && request->wants_body;
    if (request->close_after)
        return false;
    if (!request->received) /* it has no body, but the parser has yet to say so */
        return true;
    if (socket_queued_bytes(connection->socket))
        return false;
    drop_request(connection);
    return true;
}

static void advance(struct connection *connection)
{
    struct buffer *unread = &connection->unread;
    connection->advancing = true;
    while (wants_input(connection) && unread->length) {
        connection->in_head = !connection->request;
        struct parser_event event = parser_next(connection->parser, unread->data, unread->length);
        if (event.type == PARSER_BODY || event.type == PARSER_END)
            deliver(connection, &event);
        buffer_consume(unread, event.consumed);
        if (event.type == PARSER_HEAD)
            start_request(connection, &event.head);
        else if (event.type == PARSER_ERROR)
            refuse(connection, event.status, event.message);
    }
    connection->advancing = false;

    if (connection->socket)
        socket_set_reading(connection->socket, unread->length < MAX_UNREAD_BYTES);
    else
        connection_free(connection);
}

/* Spares a large body a copy. Returns how many of the bytes it has dealt with; `advance` must follow. */
static size_t deliver_in_place(struct connection *connection, const char *bytes, size_t length)
{
    size_t taken = 0;
    connection->advancing = true;
    while (taken < length && !connection->unread.length && connection->request &&
           !connection->request->finished && wants_input(connection)) {
        struct parser_event event = parser_next(connection->parser, bytes + taken, length - taken);
        taken += event.consumed;
        if (event.type == PARSER_BODY || event.type == PARSER_END)
            deliver(connection, &event);
        else if (event.type == PARSER_ERROR)
            refuse(connection, event.status, event.message);
    }
    return taken;
}

static void on_received(void *owner, const char *bytes, size_t length)
{
    struct connection *connection = owner;
    if (!connection->request && !connection->in_head)
        restart_wait(connection);
    size_t taken = deliver_in_place(connection, bytes, length);
    buffer_append(&connection->unread, bytes + taken, length - taken);
    advance(connection);
}

static void on_drained(void *owner)
{
    struct connection *connection = owner;
    const struct http_request *request = connection->request;
    if (request && request->events->drained)
        request->events->drained(request->context);
    advance(connection);
}

static void on_tick(void *owner)
{
    struct connection *connection = owner;
    struct http_request *request = connection->request;
    if (request && request->finished)
        return;
    if (request)
        response_tick(request);
    if (request && (request->received || !request->wants_body || request->body_may_pause))
        return;

    unsigned waited = ++connection->waiting_seconds;
    if (request && waited > STALLED_BODY_SECONDS)
        refuse(connection, 408, "the request's body stalled: less than 1 KiB came in 120 seconds");
    else if (connection->in_head && waited > HEAD_SECONDS)
        refuse(connection, 408, "the request's head took more than 30 seconds");
    else if (waited > (connection->is_new ? HEAD_SECONDS : IDLE_SECONDS))
        socket_finish(connection->socket);
}

static struct peer peer_of(int fd)
{
    struct peer peer = {""};
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    if (getpeername(fd, (struct sockaddr *)&address, &size) == 0)
        getnameinfo((struct sockaddr *)&address, size, peer.text, sizeof peer.text, NULL, 0, NI_NUMERICHOST);
    return peer;
}

struct connection *connection_open(struct net *net, int fd, struct connection_owner owner)
{
    static const struct socket_events events = {on_received, on_drained, on_tick, connection_free};
    struct connection *connection = xcalloc(1, sizeof *connection);
    connection->net = net;
    connection->is_new = true;
    connection->peer = peer_of(fd);
    connection->parser = parser_new();
    restart_wait(connection);
    connection->socket = socket_adopt(net, fd, &events, connection);
    if (!connection->socket) {
        connection_free(connection);
        return NULL;
    }
    connection->owner = owner;
    return connection;
}

bool connection_close_idlest(struct net *net)
{
    struct connection *idlest = list_first(&net->waiting, struct connection, link);
    if (!idlest || idlest->waiting_seconds < EXPENDABLE_SECONDS)
        return false;
    list_remove(&idlest->link);
    socket_abort(idlest->socket);
    return true;
}

void connection_resume(struct connection *connection)
{
    if (!connection->advancing)
        socket_wake(connection->socket);
}

struct socket *connection_socket(const struct connection *connection)
{
    return connection->socket;
}

struct net *connection_net(const struct connection *connection)
{
    return connection->net;
}

struct socket *connection_hijack(struct connection *connection, struct buffer *ret_unread)
{
    /* The parser stops one byte short of the head's end. */
    struct buffer *unread = &connection->unread;
    buffer_consume(unread, parser_next(connection->parser, unread->data, unread->length).consumed);
    buffer_append(ret_unread, unread->data, unread->length);
    struct socket *socket = take_pointer(&connection->socket);
    if (!connection->advancing)
        connection_free(connection);
    return socket;
}
