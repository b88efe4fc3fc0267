/* A tunnel is a socket pair with an ordinary connection on one end, so every limit and deadline of the port
 * holds here too. It is freed when both of its sockets have closed. */
#include "net/tunnel.h"

#include "coppice/memory.h"
#include "net/internal.h"
#include "net/socket.h"

#include <sys/param.h>
#include <sys/socket.h>

#define MAX_TUNNELS 1024
/* At two sockets each, they leave three quarters to the port's clients. */
#define SOCKETS_PER_TUNNEL 8

struct tunnel {
    struct net *net;
    const struct tunnel_stream *stream; /* NULL once the caller is done with it */
    void *context;
    struct socket *socket;         /* the stream's end of the pair */
    struct connection *connection; /* on the other */
};

static void free_if_closed(struct tunnel *tunnel)
{
    if (tunnel->socket || tunnel->connection)
        return;
    tunnel->net->tunnel_count--;
    free(tunnel);
}

static void on_request(struct http_request *request, void *context)
{
    struct tunnel *tunnel = context;
    if (tunnel->stream)
        tunnel->stream->handle(request, tunnel->context);
    else
        http_abort(request);
}

/* The end of its reply may still be in the pair. */
static void on_connection_closed(void *context)
{
    struct tunnel *tunnel = context;
    tunnel->connection = NULL;
    free_if_closed(tunnel);
}

static void on_received(void *owner, const char *bytes, size_t length)
{
    struct tunnel *tunnel = owner;
    if (!tunnel->stream->send(tunnel->context, bytes, length))
        socket_set_reading(tunnel->socket, false);
}

static void on_drained(void *owner)
{
    struct tunnel *tunnel = owner;
    tunnel->stream->set_reading(tunnel->context, true);
}

static void on_socket_closed(void *owner)
{
    struct tunnel *tunnel = owner;
    const struct tunnel_stream *stream = tunnel->stream;
    tunnel->socket = NULL;
    tunnel->stream = NULL;
    if (stream)
        stream->on_closed(tunnel->context);
    free_if_closed(tunnel);
}

struct tunnel *tunnel_open(struct net *net, const struct tunnel_stream *stream, void *context)
{
    static const struct socket_events events = {on_received, on_drained, NULL, on_socket_closed};
    int ends[2];
    if (net->tunnel_count >= MIN(MAX_TUNNELS, net->max_sockets / SOCKETS_PER_TUNNEL) ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
        return NULL;
    struct tunnel *tunnel = xcalloc(1, sizeof *tunnel);
    *tunnel = (struct tunnel){net, stream, context, socket_adopt(net, ends[0], &events, tunnel), NULL};
    if (!tunnel->socket) {
        close(ends[1]);
        free(tunnel);
        return NULL;
    }
    net->tunnel_count++;
    /* If this fails, the socket finds its peer closed. */
    tunnel->connection =
        connection_open(net, ends[1], (struct connection_owner){on_request, on_connection_closed, tunnel});
    return tunnel;
}

void tunnel_received(struct tunnel *tunnel, const char *bytes, size_t length)
{
    socket_write(tunnel->socket, bytes, length);
    if (socket_queued_bytes(tunnel->socket) >= SOCKET_HIGH_WATER_BYTES)
        tunnel->stream->set_reading(tunnel->context, false);
}

void tunnel_drained(struct tunnel *tunnel)
{
    socket_set_reading(tunnel->socket, true);
}

void tunnel_close(struct tunnel *tunnel)
{
    tunnel->stream = NULL;
    socket_abort(tunnel->socket);
    if (tunnel->connection)
        socket_abort(connection_socket(tunnel->connection));
}
