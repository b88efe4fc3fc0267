#include "net/proxy/forward_head.h"

#include "coppice/text.h"
#include "net/internal.h"
#include "net/socket.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

#define HOP_HEADERS \
    "Connection, Keep-Alive, Proxy-Authorization, Proxy-Connection, TE, Trailer, Transfer-Encoding, " \
    "Upgrade, " \
    "Content-Length, Expect, Host"

/* The list is separated by commas, and may be NULL. */
static bool is_listed(const char *list, const char *name)
{
    for (size_t length; list && *(list += strspn(list, ", \t")); list += length) {
        length = strcspn(list, ", \t");
        if (length == strlen(name) && strncasecmp(list, name, length) == 0)
            return true;
    }
    return false;
}

static bool ends_here(const struct http_head *head, const char *name)
{
    return is_listed(HOP_HEADERS, name) || is_listed(http_head_get(head, "Connection"), name);
}

bool wants_websocket(const struct http_request *request)
{
    return is_listed(http_header(request, "Upgrade"), "websocket") && !request->head.has_body &&
           !request->head.is_http_1_0;
}

bool is_chunked(const struct http_head *head)
{
    return head->has_body && !head->content_length;
}

bool has_known_coding(const struct http_head *head)
{
    const char *coding = http_head_get(head, "Transfer-Encoding");
    return !coding || strcasecmp(coding, "chunked") == 0;
}

int forward_check(const struct http_request *request, struct error *err)
{
    if (text_equal(request->head.method, "CONNECT"))
        return error_set(err, ENOSYS, "CONNECT is not supported");
    if (!has_known_coding(&request->head))
        return error_set(err, ENOSYS, "a Transfer-Encoding other than chunked is not supported");
    return 0;
}

/* A proxy in front knows better. */
static void add_unless_given(struct buffer *out, const struct http_request *request, const char *name,
                             const char *value)
{
    if (value && !http_header(request, name))
        buffer_printf(out, "%s: %s\r\n", name, value);
}

void write_request_head(struct buffer *out, const struct http_request *request, const char *host,
                        const struct forward_stream *stream, void *context)
{
    const struct http_head *head = &request->head;
    buffer_printf(out, "%s %s HTTP/1.1\r\nHost: %s\r\n", head->method, head->target, host);
    for (size_t i = 0; i < head->header_count; i++)
        if (!ends_here(head, head->headers[i].name) && !stream->withholds(context, &head->headers[i]))
            buffer_printf(out, "%s: %s\r\n", head->headers[i].name, head->headers[i].value);

    bool is_encrypted = http_is_encrypted(request);
    add_unless_given(out, request, "X-Forwarded-Host", http_header(request, "Host"));
    add_unless_given(out, request, "X-Forwarded-Proto", is_encrypted ? "https" : "http");
    if (is_chunked(head))
        buffer_append_text(out, "Transfer-Encoding: chunked\r\n");
    else if (http_header(request, "Content-Length"))
        buffer_printf(out, "Content-Length: %" PRIu64 "\r\n", head->content_length);
    buffer_append_text(out, wants_websocket(request) ? "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
                                                     : "Connection: close\r\n\r\n");
}

void copy_reply_headers(struct http_request *request, const struct http_head *reply)
{
    for (size_t i = 0; i < reply->header_count; i++)
        if (!ends_here(reply, reply->headers[i].name))
            http_add_header(request, reply->headers[i].name, reply->headers[i].value);
}
