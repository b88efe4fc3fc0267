/* WebSocket text messages. As with HTTP, events come only from the loop. */
#pragma once

#include "net/http/http.h"

enum websocket_close_code {
    WEBSOCKET_POLICY_VIOLATION = 1008,
};

enum websocket_haste {
    WEBSOCKET_AT_ONCE,
    WEBSOCKET_SOON, /* waits a few milliseconds, so that many messages share a write */
};

struct websocket;
struct lws_protocols;

struct websocket_events {
    void (*message)(void *context, const char *text, size_t length); /* a NUL follows; UTF-8 is unchecked */
    /* A binary or oversized message was skipped. Of an oversized one, `ends` has the start and the end. */
    void (*unusable)(void *context, const char *cause, const char *ends);
    void (*drained)(void *context);
    void (*closed)(void *context); /* always the last; the WebSocket is freed when it returns */
    size_t max_message_mib;
};

const struct lws_protocols *websocket_protocols(void);

/* Upgrades a request, from inside the call that delivered it. Success finishes the request. After a failure,
 * which is -EINVAL for a bad handshake, the caller still owes a reply. */
int websocket_accept(struct http_request *request, const struct websocket_events *events, void *context,
                     struct websocket **ret, struct error *err);

/* Always queues: the caller bounds the queue. */
void websocket_send(struct websocket *websocket, const char *text, size_t length, enum websocket_haste haste);
size_t websocket_queued_bytes(const struct websocket *websocket);
/* Drops the queue and closes. `reason` must outlive the WebSocket. */
void websocket_close(struct websocket *websocket, enum websocket_close_code code, const char *reason);
