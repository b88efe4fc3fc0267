#include "net/http/parser.h"

#include "coppice/buffer.h"
#include "coppice/memory.h"

#include <llhttp.h>
#include <string.h>
#include <strings.h>

#define WRONG_VERSION "only HTTP/1.0 and HTTP/1.1 are supported"
#define TOKEN_CHARACTERS "!#$%&'*+-.^_`|~0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"

struct parser {
    llhttp_t http;
    struct parser_event event;
    struct http_head head;
    struct buffer target, name, value; /* each may arrive in pieces */
    size_t framing_bytes;              /* since the last event */
    bool answers_head;
    bool follows_return;
    bool owes_byte; /* the input starts with one that llhttp has had */
    bool in_body;   /* header callbacks now carry trailers, which are dropped */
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

/* Of the statuses that the server itself gives. A reason may be empty. */
const char *http_status_reason(int status)
{
    static const struct {
        int status;
        const char *reason;
    } reasons[] = {
        {100, "Continue"},
        {101, "Switching Protocols"},
        {200, "OK"},
        {201, "Created"},
        {202, "Accepted"},
        {204, "No Content"},
        {206, "Partial Content"},
        {304, "Not Modified"},
        {400, "Bad Request"},
        {401, "Unauthorized"},
        {403, "Forbidden"},
        {404, "Not Found"},
        {405, "Method Not Allowed"},
        {409, "Conflict"},
        {413, "Payload Too Large"},
        {429, "Too Many Requests"},
        {500, "Internal Server Error"},
        {501, "Not Implemented"},
        {502, "Bad Gateway"},
        {503, "Service Unavailable"},
        {504, "Gateway Timeout"},
        {507, "Insufficient Storage"},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(reasons); i++)
        if (reasons[i].status == status)
            return reasons[i].reason;
    return "";
}

static int refuse(struct parser *parser, int status, const char *message)
{
    parser->event = (struct parser_event){.type = PARSER_ERROR, .status = status, .message = message};
    return -1;
}

static int emit(struct parser *parser, enum parser_event_type type)
{
    parser->event.type = type;
    return HPE_PAUSED;
}

static int on_header_end(llhttp_t *http)
{
    struct parser *parser = http->data;
    if (parser->in_body)
        return 0;
    struct http_head *head = &parser->head;
    if (head->header_count == HTTP_MAX_HEADERS)
        return refuse(parser, 431, "the request has more than 100 headers");
    /* llhttp 8 lets "Transfer-Encoding : chunked" through, which a proxy in front may read otherwise. */
    if (!parser->name.length || strspn(parser->name.data, TOKEN_CHARACTERS) != parser->name.length)
        return refuse(parser, 400, "invalid character in a header name");

    size_t length = parser->value.length;
    while (length && strchr(" \t", parser->value.data[length - 1]))
        length--;
    head->headers = xreallocarray(head->headers, head->header_count + 1, sizeof *head->headers);
    head->headers[head->header_count++] =
        (struct http_field){xstrdup(parser->name.data), xstrndup(length ? parser->value.data : "", length)};
    buffer_clear(&parser->name);
    buffer_clear(&parser->value);
    return 0;
}

static int on_target(llhttp_t *http, const char *text, size_t length)
{
    struct parser *parser = http->data;
    buffer_append(&parser->target, text, length);
    return 0;
}

static int on_header_name(llhttp_t *http, const char *text, size_t length)
{
    struct parser *parser = http->data;
    if (!parser->in_body)
        buffer_append(&parser->name, text, length);
    return 0;
}

static int on_header_value(llhttp_t *http, const char *text, size_t length)
{
    struct parser *parser = http->data;
    if (!parser->in_body)
        buffer_append(&parser->value, text, length);
    return 0;
}

static int on_head_end(llhttp_t *http)
{
    struct parser *parser = http->data;
    if (http->http_major != 1)
        return refuse(parser, 505, WRONG_VERSION);

    struct http_head *head = &parser->head;
    int status = head->status = (int)http->status_code;
    head->method = llhttp_method_name((llhttp_method_t)http->method);
    head->target = xstrdup(parser->target.length ? parser->target.data : "");
    head->content_length = http->flags & F_CONTENT_LENGTH ? http->content_length : 0;
    head->has_body = head->content_length || http->flags & F_CHUNKED;
    head->is_http_1_0 = http->http_minor == 0;
    head->keep_alive = !head->is_http_1_0 && llhttp_should_keep_alive(http);
    parser->event.head = *head;
    *head = (struct http_head){0};
    buffer_clear(&parser->target);
    parser->in_body = true;
    http->upgrade = false; /* whether the protocol changes is for the caller to say */
    if (http->type == HTTP_RESPONSE &&
        (parser->answers_head || status < 200 || status == 204 || status == 304))
        http->flags |= F_SKIPBODY;
    return emit(parser, PARSER_HEAD);
}

static int on_body(llhttp_t *http, const char *bytes, size_t length)
{
    struct parser *parser = http->data;
    parser->event.body = bytes;
    parser->event.body_length = length;
    return length ? emit(parser, PARSER_BODY) : 0;
}

static int on_message_end(llhttp_t *http)
{
    struct parser *parser = http->data;
    parser->in_body = false;
    return emit(parser, PARSER_END);
}

static struct parser *new_of_type(llhttp_type_t type)
{
    static const llhttp_settings_t callbacks = {
        .on_url = on_target,
        .on_header_field = on_header_name,
        .on_header_value = on_header_value,
        .on_header_value_complete = on_header_end,
        .on_headers_complete = on_head_end,
        .on_body = on_body,
        .on_message_complete = on_message_end,
    };
    struct parser *parser = xcalloc(1, sizeof *parser);
    llhttp_init(&parser->http, type, &callbacks);
    parser->http.data = parser;
    return parser;
}

struct parser *parser_new(void)
{
    return new_of_type(HTTP_REQUEST);
}

struct parser *parser_new_for_reply(bool answers_head)
{
    struct parser *parser = new_of_type(HTTP_RESPONSE);
    parser->answers_head = answers_head;
    return parser;
}

bool parser_accepts_end(struct parser *parser)
{
    parser->event.type = PARSER_NEEDS_INPUT;
    llhttp_finish(&parser->http);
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

/* llhttp has no limits. Before version 9 it also takes a lone carriage return for the end of a line, which a
 * proxy in front may not. */
static void check_framing(struct parser *parser, const char *bytes, size_t length)
{
    bool has_lone_return = false;
    for (size_t i = 0; i < length; i++) {
        has_lone_return |= parser->follows_return && bytes[i] != '\n';
        parser->follows_return = bytes[i] == '\r';
    }
    parser->framing_bytes += length;
    if (!has_lone_return && parser->framing_bytes <= (size_t)HTTP_MAX_HEAD_BYTES)
        return;
    http_head_free(&parser->event.head);
    if (has_lone_return)
        refuse(parser, 400, "a carriage return has no line feed after it; a header's value may end in one");
    else
        refuse(parser, 431, "the request's head is larger than 32 KiB");
}

struct parser_event parser_next(struct parser *parser, const char *input, size_t length)
{
    struct parser_event *event = &parser->event;
    if (event->type == PARSER_ERROR)
        return *event;
    *event = (struct parser_event){.type = PARSER_NEEDS_INPUT};
    if (!length)
        return *event;

    const char *start = input + parser->owes_byte, *end = input + length;
    llhttp_errno_t result = llhttp_execute(&parser->http, start, (size_t)(end - start));
    if (result == HPE_PAUSED) {
        end = llhttp_get_error_pos(&parser->http);
        llhttp_resume(&parser->http);
    } else if (result != HPE_OK && event->type != PARSER_ERROR) {
        refuse(parser, result == HPE_INVALID_VERSION ? 505 : 400,
               result == HPE_INVALID_VERSION ? WRONG_VERSION : llhttp_get_error_reason(&parser->http));
        const char *at = llhttp_get_error_pos(&parser->http);
        end = at >= start && at < end ? at + 1 : end;
    }
    check_framing(parser, start, (size_t)((event->body_length ? event->body : end) - start));
    if (event->type != PARSER_NEEDS_INPUT)
        parser->framing_bytes = 0;
    /* The message's end may follow without more input, so the caller is left a byte to come back with. */
    parser->owes_byte = event->type == PARSER_HEAD || event->type == PARSER_BODY;
    event->consumed = (size_t)(end - input) - parser->owes_byte;
    return *event;
}
