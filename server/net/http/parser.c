#include "net/http/parser.h"

#include "coppice/buffer.h"
#include "coppice/memory.h"

#include <http_parser.h>
#include <string.h>
#include <strings.h>

#define TOKEN_CHARACTERS "!#$%&'*+-.^_`|~0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"

struct parser {
    http_parser http;
    struct parser_event event;
    struct http_head head;
    struct buffer target, name, value; /* each may arrive in pieces */
    bool answers_head;
    bool in_value;
    bool in_body; /* header callbacks now carry trailers, which are dropped */
};

const char *http_head_get(const struct http_head *head, const char *name)
{
    for (size_t i = 0; i < head->header_count; i++)
        if (strcasecmp(head->headers[i].name, name) == 0)
            return head->headers[i].value;
    return NULL;
}

void http_head_free(struct http_head *head)
{
    for (size_t i = 0; i < head->header_count; i++) {
        free(head->headers[i].name);
        free(head->headers[i].value);
    }
    free(head->headers);
    free(head->target);
    *head = (struct http_head){0};
}

const char *http_status_reason(int status)
{
    return http_status_str((enum http_status)status);
}

static int refuse(struct parser *parser, int status, const char *message)
{
    parser->event = (struct parser_event){.type = PARSER_ERROR, .status = status, .message = message};
    return -1;
}

static int emit(struct parser *parser, enum parser_event_type type)
{
    parser->event.type = type;
    http_parser_pause(&parser->http, 1);
    return 0;
}

static int finish_header(struct parser *parser)
{
    if (!parser->in_value)
        return 0;
    struct http_head *head = &parser->head;
    if (head->header_count == HTTP_MAX_HEADERS)
        return refuse(parser, 431, "the request has more than 100 headers");
    /* http-parser lets "Transfer-Encoding : chunked" through, which a proxy in front may read otherwise. */
    if (!parser->name.length || strspn(parser->name.data, TOKEN_CHARACTERS) != parser->name.length)
        return refuse(parser, 400, "invalid character in a header name");

    size_t length = parser->value.length;
    while (length && strchr(" \t", parser->value.data[length - 1]))
        length--;
    head->headers = xreallocarray(head->headers, head->header_count + 1, sizeof *head->headers);
    head->headers[head->header_count++] =
        (struct http_field){xstrdup(parser->name.data), xstrndup(parser->value.data, length)};
    buffer_clear(&parser->name);
    buffer_clear(&parser->value);
    parser->in_value = false;
    return 0;
}

static int on_target(http_parser *http, const char *text, size_t length)
{
    struct parser *parser = http->data;
    buffer_append(&parser->target, text, length);
    return 0;
}

static int on_header_name(http_parser *http, const char *text, size_t length)
{
    struct parser *parser = http->data;
    if (parser->in_body)
        return 0;
    int r = finish_header(parser);
    buffer_append(&parser->name, text, length);
    return r;
}

static int on_header_value(http_parser *http, const char *text, size_t length)
{
    struct parser *parser = http->data;
    if (parser->in_body)
        return 0;
    /* http-parser does not check the first byte of a value. */
    if (memchr(text, '\0', length))
        return refuse(parser, 400, "invalid character in a header value");
    parser->in_value = true;
    buffer_append(&parser->value, text, length);
    return 0;
}

static int on_head_end(http_parser *http)
{
    struct parser *parser = http->data;
    if (finish_header(parser) < 0)
        return -1;
    if (http->http_major != 1)
        return refuse(parser, 505, "only HTTP/1.0 and HTTP/1.1 are supported");

    struct http_head *head = &parser->head;
    int status = head->status = (int)http->status_code;
    head->method = http_method_str(http->method);
    head->target = xstrdup(parser->target.length ? parser->target.data : "");
    head->content_length = http->flags & F_CONTENTLENGTH ? http->content_length : 0;
    head->has_body = head->content_length || http->flags & F_CHUNKED;
    head->is_http_1_0 = http->http_minor == 0;
    head->keep_alive = !head->is_http_1_0 && http_should_keep_alive(http);
    parser->event.head = *head;
    *head = (struct http_head){0};
    buffer_clear(&parser->target);
    parser->in_body = true;
    emit(parser, PARSER_HEAD);
    /* 1 tells http-parser that no body follows, whatever the headers say. */
    return http->type == HTTP_RESPONSE &&
           (parser->answers_head || status < 200 || status == 204 || status == 304);
}

static int on_body(http_parser *http, const char *bytes, size_t length)
{
    struct parser *parser = http->data;
    parser->event.body = bytes;
    parser->event.body_length = length;
    return emit(parser, PARSER_BODY);
}

static int on_message_end(http_parser *http)
{
    struct parser *parser = http->data;
    parser->in_body = false;
    return emit(parser, PARSER_END);
}

struct parser *parser_new(void)
{
    struct parser *parser = xcalloc(1, sizeof *parser);
    http_parser_set_max_header_size(HTTP_MAX_HEAD_BYTES);
    http_parser_init(&parser->http, HTTP_REQUEST);
    parser->http.data = parser;
    return parser;
}

struct parser *parser_new_for_reply(bool answers_head)
{
    struct parser *parser = parser_new();
    http_parser_init(&parser->http, HTTP_RESPONSE);
    parser->answers_head = answers_head;
    return parser;
}

bool parser_accepts_end(struct parser *parser)
{
    static const http_parser_settings callbacks = {.on_message_complete = on_message_end};
    parser->event.type = PARSER_NEEDS_INPUT;
    http_parser_execute(&parser->http, &callbacks, NULL, 0);
    return parser->event.type == PARSER_END;
}

void parser_free(struct parser *parser)
{
    http_head_free(&parser->head);
    buffer_free(&parser->target);
    buffer_free(&parser->name);
    buffer_free(&parser->value);
    free(parser);
}

struct parser_event parser_next(struct parser *parser, const char *input, size_t length)
{
    static const http_parser_settings callbacks = {
        .on_url = on_target,
        .on_header_field = on_header_name,
        .on_header_value = on_header_value,
        .on_headers_complete = on_head_end,
        .on_body = on_body,
        .on_message_complete = on_message_end,
    };
    if (parser->event.type == PARSER_ERROR)
        return parser->event;
    parser->event = (struct parser_event){.type = PARSER_NEEDS_INPUT};
    if (!length) /* to http-parser, that would be the end of input */
        return parser->event;

    size_t consumed = http_parser_execute(&parser->http, &callbacks, input, length);
    enum http_errno result = HTTP_PARSER_ERRNO(&parser->http);
    if (result == HPE_PAUSED)
        http_parser_pause(&parser->http, 0);
    else if (result == HPE_HEADER_OVERFLOW)
        refuse(parser, 431, "the request's head is larger than 32 KiB");
    else if (result == HPE_LF_EXPECTED || result == HPE_STRICT)
        refuse(parser, 400, "a carriage return has no line feed after it; a header's value may end in one");
    else if (result != HPE_OK && parser->event.type != PARSER_ERROR)
        refuse(parser, 400, http_errno_description(result));
    parser->event.consumed = consumed;
    return parser->event;
}
