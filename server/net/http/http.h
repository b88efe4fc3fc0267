/* One HTTP exchange, as its handler sees it.
 *
 * The handler owns the request until it finishes it, exactly once, with http_respond, http_end or http_abort.
 * Until then the request stays valid even if the client leaves; whatever is written after that is dropped.
 * Events come only from the loop, never from inside a call made here, and none follows the finish. */
#pragma once

#include "coppice/buffer.h"
#include "net/http/parser.h"
#include "net/http/url.h"

/* All are optional. */
struct http_events {
    void (*body)(void *context, const char *bytes, size_t length);
    void (*body_end)(void *context);
    void (*drained)(void *context); /* what was written has been sent */
    void (*gone)(void *context);    /* the client left or broke the protocol; the handler must still finish */
};

/* A client's IP address. */
struct peer {
    char text[46];
};

struct http_request {
    struct peer peer;
    struct http_head head;
    char *path; /* undecoded, without the query */
    struct query query;
    char *query_problem; /* why the query is incomplete, if it could not be decoded */
    bool streaming;      /* http_begin has been called */

    /* The rest belongs to this folder. */
    struct connection *connection; /* NULL once the client has gone */
    const struct http_events *events;
    void *context;
    struct buffer reply_headers;
    struct buffer keepalive;
    unsigned keepalive_seconds;
    unsigned quiet_seconds;
    unsigned references;
    bool is_forwarded; /* the reply is another server's */
    bool is_chunked;
    bool wants_body;
    bool body_may_pause;
    bool continue_sent;
    bool received; /* the whole request has been read */
    bool finished;
    bool close_after;
};

/* The first header of that name, in any case, or NULL. */
const char *http_header(const struct http_request *request, const char *name);
bool http_is_encrypted(const struct http_request *request);
/* Whether Content-Type names this media type, whatever its parameters. */
bool http_has_content_type(const struct http_request *request, const char *type);

void http_watch(struct http_request *request, const struct http_events *events, void *context);
/* The body flows only while this is on, and it starts off. Replying before its end closes the connection. */
void http_read_body(struct http_request *request, bool on);

/* Lets the body go quiet for any time, as an interactive stream does. */
void http_allow_pauses(struct http_request *request);

/* Adds to the reply that follows. Control characters in the value become spaces. */
void http_add_header(struct http_request *request, const char *name, const char *value);
/* Sends a whole reply and finishes. content_type may be NULL. */
void http_respond(struct http_request *request, int status, const char *content_type, const void *body,
                  size_t length);

/* Finishes with an error that suits every dialect, and closes. The message must need no escaping. */
void http_refuse(struct http_request *request, int status, const char *message);

/* A streamed reply: begin, write any number of times, then end or abort. */
void http_begin(struct http_request *request, int status, const char *content_type);
/* The same, for a writer that will write exactly so much or abort. */
void http_begin_sized(struct http_request *request, int status, const char *content_type, uint64_t length);
void http_write(struct http_request *request, const void *bytes, size_t length);
/* True when the writer should hold its source back until `drained`. */
bool http_is_congested(const struct http_request *request);
/* Writes these bytes whenever the stream has been quiet for so long. */
void http_keep_alive(struct http_request *request, unsigned seconds, const void *bytes, size_t length);
void http_end(struct http_request *request);
/* Finishes by cutting the connection, so that the client cannot take a partial reply for a whole one. */
void http_abort(struct http_request *request);
