/* Serves HTTP to a client whose bytes come through a stream of the caller's, and not through the port. Its
 * requests go to a handler of their own, and never to the port's. */
#pragma once

#include "net/net.h"

#include <stdbool.h>

struct tunnel;

struct tunnel_stream {
    http_handler *handle;
    /* Takes the bytes. After false, little more comes until tunnel_drained. */
    bool (*send)(void *context, const void *bytes, size_t length);
    void (*set_reading)(void *context, bool reading);
    /* Last, unless the caller closes first. What has been sent is still to be delivered. */
    void (*on_closed)(void *context);
};

/* NULL if there is no room: tunnels get only a part of the server's sockets. */
struct tunnel *tunnel_open(struct net *net, const struct tunnel_stream *stream, void *context);
void tunnel_received(struct tunnel *tunnel, const char *bytes, size_t length);
void tunnel_drained(struct tunnel *tunnel);
/* No callback follows. A request that is under way finds its client gone. */
void tunnel_close(struct tunnel *tunnel);
