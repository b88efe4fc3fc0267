/* What the files of this folder share. */
#pragma once

#include "coppice/buffer.h"
#include "coppice/list.h"
#include "net/http/http.h"
#include "net/net.h"

struct socket;

struct net {
    struct lws_context *lws;
    struct lws_vhost *raw_vhost;
    struct lws_vhost *websocket_vhost;
    void *loops[1]; /* libwebsockets keeps this address */
    struct list sockets;
    size_t socket_count;
    size_t max_sockets;
    size_t tunnel_count;
    struct list waiting; /* connections without a request; the first has waited longest */
    int listen_fd;
    uv_poll_t listener;
    uv_timer_t ticker;
    char *authority;
    struct tls_identity *tls;
    http_handler *handler;
    void *context;
};

/* listener.c */
int listen_on(const char *address, int *ret_fd, char **ret_authority, struct error *err);

/* connection.c */
struct connection_owner {
    http_handler *handle;
    void (*on_closed)(void *context); /* optional */
    void *context;
};
/* Takes the descriptor, even on failure, which is NULL. */
struct connection *connection_open(struct net *net, int fd, struct connection_owner owner);
/* Closes the connection that has gone longest without a request, unless that is only a moment. */
bool connection_close_idlest(struct net *net);
/* Has the connection look at its request and input again, from the loop. */
void connection_resume(struct connection *connection);
struct socket *connection_socket(const struct connection *connection);
struct net *connection_net(const struct connection *connection);
/* Leaves HTTP, during a request with no body that nobody watches any longer. The caller now owns the socket,
 * and gets whatever arrived after the head. */
struct socket *connection_hijack(struct connection *connection, struct buffer *ret_unread);

/* request.c: the connection's side of a request. */
struct http_request *request_new(struct connection *connection, struct http_head *head);
void request_release(struct http_request *request);
/* The connection is done with the request. A handler that is not is told that the client has gone. */
void request_detach(struct http_request *request);

/* response.c */
/* Like http_begin, with the status and the length of another server's reply. */
void response_begin_forwarded(struct http_request *request, const struct http_head *reply);
void response_tick(struct http_request *request);
void response_refuse(struct socket *socket, int status, const char *message);
