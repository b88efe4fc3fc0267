/* The listening port and every connection on it. Everything in this folder runs on the loop thread.
 *
 *   listener.c -> socket.c (libwebsockets, raw) -> connection.c (HTTP/1.1) -> a handler (http.h)
 *                                                                         \-> websocket.c */
#pragma once

#include "coppice/error.h"

#include <uv.h>

struct net;
struct http_request;
struct tls_identity;

/* Called once a request's head has arrived. The handler owns the request: see http.h. */
typedef void http_handler(struct http_request *request, void *context);

/* Listens on "HOST:PORT" or "[IPV6]:PORT". Port 0 picks a free one. No request arrives before the loop runs.
 */
int net_open(uv_loop_t *loop, const char *address, http_handler *handler, void *context, struct net **ret,
             struct error *err);

/* Serves TLS too, on the same port. The identity is borrowed until net_close. */
void net_offer_tls(struct net *net, struct tls_identity *identity);

/* "HOST:PORT" at which a client on this machine reaches the server. */
const char *net_authority(const struct net *net);

/* Both run the loop, so call them from outside it. This one closes the port and every connection. */
void net_close(struct net *net);
/* libwebsockets closes one of its descriptors twice here, so no other thread may be opening any. */
void net_free(struct net *net);
