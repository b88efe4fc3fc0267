/* HTTP/1.1 messages, one event at a time. The only user of llhttp, whose header clashes with that of
 * libwebsockets. */
#pragma once

#include "coppice/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HTTP_MAX_HEAD_BYTES (32 * 1024)
#define HTTP_MAX_HEADERS 100

struct http_field {
    char *name;
    char *value;
};

struct http_head {
    int status; /* of a reply, which has no method or target */
    const char *method;
    char *target; /* as sent, undecoded */
    struct http_field *headers;
    size_t header_count;
    uint64_t content_length; /* 0 when chunked */
    bool has_body;
    bool keep_alive;
    bool is_http_1_0;
};

enum parser_event_type {
    PARSER_NEEDS_INPUT,
    PARSER_HEAD,
    PARSER_BODY,
    PARSER_END,
    PARSER_ERROR, /* final */
};

struct parser_event {
    enum parser_event_type type;
    size_t consumed;
    struct http_head head; /* HEAD: the caller owns it */
    const char *body;      /* BODY: points into the input */
    size_t body_length;
    int status; /* ERROR */
    const char *message;
};

struct parser *parser_new(void);
/* `answers_head`: the request was HEAD. */
struct parser *parser_new_for_reply(bool answers_head);
void parser_free(struct parser *parser);
/* Reads up to the next event. The caller drops `consumed` bytes and offers the rest again. */
struct parser_event parser_next(struct parser *parser, const char *input, size_t length);
/* Whether the end of input, coming now, is what ends a reply's body. */
bool parser_accepts_end(struct parser *parser);

/* The first header of that name, in any case, or NULL. */
const char *http_head_get(const struct http_head *head, const char *name);
void http_head_free(struct http_head *head);
const char *http_status_reason(int status);
