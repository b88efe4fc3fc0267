/* Passes one request to a server at the end of a byte stream, and its reply back, streaming both ways. The
 * heads and the framing are written anew, so that neither side can slip a second message past the other.
 * After a WebSocket's handshake, bytes are relayed as they are. */
#pragma once

#include "net/http/http.h"

struct forward;

struct forward_stream {
    /* Whether a header of the request is kept from the server. */
    bool (*withholds)(void *context, const struct http_field *header);
    /* Takes the bytes. After false, little more comes until forward_drained. */
    bool (*send)(void *context, const void *bytes, size_t length);
    void (*set_reading)(void *context, bool reading);
    /* One of these two is last, and may come from inside forward_received or forward_ended. */
    void (*on_done)(void *context, bool delivers_rest);            /* the request has been finished */
    void (*on_failed)(void *context, const struct error *failure); /* it has not, and nothing was sent */
};

/* Refuses the requests that cannot be forwarded. */
int forward_check(const struct http_request *request, struct error *err);
/* Takes over the request's events, once the stream is open. `host` is for the Host header. */
struct forward *forward_start(struct http_request *request, const char *host, bool uses_tls,
                              const struct forward_stream *stream, void *context);

/* The stream's events. A reply that is not HTTP, or is cut short, fails with EPROTO. */
void forward_received(struct forward *forward, const char *bytes, size_t length);
void forward_drained(struct forward *forward);
void forward_ended(struct forward *forward, const struct error *failure);
