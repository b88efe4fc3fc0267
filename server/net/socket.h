/* A libwebsockets raw socket with an output queue. No function here calls back before it returns. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Whoever feeds a socket should wait for `drained` once this much is queued. */
#define SOCKET_HIGH_WATER_BYTES ((size_t)256 * 1024)
#define SOCKET_CHUNK_BYTES 65536

struct net;
struct socket;
struct lws_protocols;
struct tls_identity;

struct socket_events {
    void (*received)(void *owner, const char *bytes, size_t length);
    void (*drained)(void *owner); /* everything queued has reached the kernel */
    void (*tick)(void *owner);    /* once a second; optional */
    void (*closed)(void *owner);  /* the socket is freed when this returns */
};

const struct lws_protocols *socket_protocols(void);

/* Takes the descriptor, even on failure, which is NULL. */
struct socket *socket_adopt(struct net *net, int fd, const struct socket_events *events, void *owner);
void socket_set_owner(struct socket *socket, const struct socket_events *events, void *owner);
/* If the peer opens with a TLS handshake, all that follows is encrypted, unseen by the owner. */
void socket_offer_tls(struct socket *socket, struct tls_identity *identity);
bool socket_is_encrypted(const struct socket *socket);

void socket_write(struct socket *socket, const void *bytes, size_t length);
size_t socket_queued_bytes(const struct socket *socket);
/* Asks for `drained`, even if nothing is queued. */
void socket_wake(struct socket *socket);
/* While reading is off, the peer's departure goes unnoticed. So a socket that sends nothing meanwhile is
 * closed in the end. */
void socket_set_reading(struct socket *socket, bool reading);

/* Sends what is queued, then closes. After either of these, `closed` is the only event. */
void socket_finish(struct socket *socket);
/* Drops what is queued and closes. */
void socket_abort(struct socket *socket);

void sockets_tick(struct net *net);
void sockets_abort(struct net *net);
