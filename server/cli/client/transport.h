/* HTTP requests and one WebSocket to a server, as blocking calls over libwebsockets' own loop. */
#pragma once

#include "coppice/buffer.h"

#include <stdbool.h>

struct transport;

/* http://HOST[:PORT][/PREFIX], or the same with https for a server behind a proxy. */
int url_check(const char *url, struct error *err);
bool url_is_loopback(const char *url);

int transport_open(const char *url, const char *key, struct transport **ret, struct error *err);
void transport_close(struct transport *transport);

/* Returns the status. */
int transport_request(struct transport *transport, const char *method, const char *path,
                      const struct buffer *body, struct buffer *reply, struct error *err);
/* The same for a GET whose reply, if it is a success, goes to `fd`, and for a POST of all that `fd` holds. */
int transport_download(struct transport *transport, const char *path, int fd, struct buffer *reply,
                       struct error *err);
int transport_upload(struct transport *transport, const char *path, int fd, struct buffer *reply,
                     struct error *err);

int transport_connect(struct transport *transport, const char *path, struct error *err);
/* Queues a message, which leaves during later calls. */
int transport_send(struct transport *transport, const struct buffer *text, struct error *err);
/* Fills an empty buffer with the next message. If `wakes` is set, transport_wake leaves it empty. */
int transport_receive(struct transport *transport, bool wakes, struct buffer *text, struct error *err);
void transport_wake(struct transport *transport);
