#include "coppice/text.h"
#include "net/internal.h"
#include "net/socket.h"

#include <stdio.h>
#include <string.h>

static void append_status_line(struct buffer *out, int status, bool is_ours)
{
    buffer_printf(out, "HTTP/1.1 %d %s\r\n%s", status, http_status_reason(status),
                  is_ours ? "X-Content-Type-Options: nosniff\r\n" : "");
}

void response_refuse(struct socket *socket, int status, const char *message)
{
    /* No route is known yet, so the body suits the clients of every dialect. The message is a constant. */
    scoped_buffer struct buffer body = {0}, reply = {0};
    buffer_printf(&body, "{\"code\":%d,\"message\":\"%s\",\"error\":\"%s\"}", status, message, message);
    append_status_line(&reply, status, true);
    buffer_printf(&reply,
                  "Content-Type: application/json\r\nContent-Length: %zu\r\nConnection: close\r\n\r\n%s",
                  body.length, body.data);
    socket_write(socket, reply.data, reply.length);
    socket_finish(socket);
}

void http_add_header(struct http_request *request, const char *name, const char *value)
{
    struct buffer *headers = &request->reply_headers;
    buffer_printf(headers, "%s: ", name);
    size_t start = headers->length;
    buffer_append_text(headers, value);
    for (char *c = headers->data + start; *c; c++)
        if ((unsigned char)*c < ' ' || *c == '\x7f')
            *c = ' ';
    buffer_append_text(headers, "\r\n");
}

static void send_bytes(struct http_request *request, const void *bytes, size_t length)
{
    if (request->connection && length)
        socket_write(connection_socket(request->connection), bytes, length);
}

static void send_head(struct http_request *request, int status, const char *content_type)
{
    request->close_after = !request->head.keep_alive || (request->head.has_body && !request->received);
    if (content_type)
        http_add_header(request, "Content-Type", content_type);
    if (request->close_after)
        http_add_header(request, "Connection", "close");

    scoped_buffer struct buffer head = {0};
    append_status_line(&head, status, !request->is_forwarded);
    buffer_append(&head, request->reply_headers.data, request->reply_headers.length);
    buffer_append_text(&head, "\r\n");
    send_bytes(request, head.data, head.length);
}

static bool reply_has_body(const struct http_request *request)
{
    return !text_equal(request->head.method, "HEAD");
}

static void finish(struct http_request *request)
{
    request->finished = true;
    http_watch(request, NULL, NULL);
    if (request->connection && request->close_after)
        socket_finish(connection_socket(request->connection));
    else if (request->connection)
        connection_resume(request->connection);
    request_release(request);
}

void http_respond(struct http_request *request, int status, const char *content_type, const void *body,
                  size_t length)
{
    if (status != 204)
        buffer_printf(&request->reply_headers, "Content-Length: %zu\r\n", length);
    send_head(request, status, content_type);
    if (reply_has_body(request))
        send_bytes(request, body, length);
    finish(request);
}

void http_refuse(struct http_request *request, int status, const char *message)
{
    if (request->connection)
        response_refuse(connection_socket(request->connection), status, message);
    request->close_after = true;
    finish(request);
}

void http_begin(struct http_request *request, int status, const char *content_type)
{
    request->streaming = true;
    request->is_chunked = !request->head.is_http_1_0;
    if (request->is_chunked)
        http_add_header(request, "Transfer-Encoding", "chunked");
    send_head(request, status, content_type);
}

void http_begin_sized(struct http_request *request, int status, const char *content_type, uint64_t length)
{
    request->streaming = true;
    buffer_printf(&request->reply_headers, "Content-Length: %llu\r\n", (unsigned long long)length);
    send_head(request, status, content_type);
}

void response_begin_forwarded(struct http_request *request, const struct http_head *reply)
{
    request->is_forwarded = request->streaming = true;
    if (reply->status == 204 || reply->status == 304)
        send_head(request, reply->status, NULL);
    else if (http_head_get(reply, "Content-Length"))
        http_begin_sized(request, reply->status, NULL, reply->content_length);
    else
        http_begin(request, reply->status, NULL);
}

static void send_chunk(struct http_request *request, const void *bytes, size_t length)
{
    if (!reply_has_body(request))
        return;
    if (!request->is_chunked) {
        send_bytes(request, bytes, length);
        return;
    }
    char size[24];
    send_bytes(request, size, (size_t)snprintf(size, sizeof size, "%zx\r\n", length));
    send_bytes(request, bytes, length);
    send_bytes(request, "\r\n", 2);
}

void http_write(struct http_request *request, const void *bytes, size_t length)
{
    request->quiet_seconds = 0;
    if (length)
        send_chunk(request, bytes, length);
}

bool http_is_congested(const struct http_request *request)
{
    return request->connection &&
           socket_queued_bytes(connection_socket(request->connection)) >= SOCKET_HIGH_WATER_BYTES;
}

void http_keep_alive(struct http_request *request, unsigned seconds, const void *bytes, size_t length)
{
    request->keepalive_seconds = seconds;
    buffer_clear(&request->keepalive);
    buffer_append(&request->keepalive, bytes, length);
}

void response_tick(struct http_request *request)
{
    if (request->keepalive_seconds && ++request->quiet_seconds >= request->keepalive_seconds &&
        !http_is_congested(request))
        http_write(request, request->keepalive.data, request->keepalive.length);
}

void http_end(struct http_request *request)
{
    send_chunk(request, NULL, 0);
    finish(request);
}

void http_abort(struct http_request *request)
{
    if (request->connection)
        socket_abort(connection_socket(request->connection));
    request->close_after = true;
    finish(request);
}
