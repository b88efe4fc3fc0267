#include "coppice/memory.h"
#include "net/internal.h"
#include "net/socket.h"

#include <string.h>
#include <strings.h>

struct http_request *request_new(struct connection *connection, struct http_head *head)
{
    struct http_request *request = xcalloc(1, sizeof *request);
    request->head = *head;
    request->path = xstrndup(head->target, strcspn(head->target, "?"));
    request->connection = connection;
    request->references = 2; /* the connection's and the handler's */
    http_watch(request, NULL, NULL);
    *head = (struct http_head){0};
    return request;
}

bool http_is_encrypted(const struct http_request *request)
{
    return request->connection && socket_is_encrypted(connection_socket(request->connection));
}

void request_release(struct http_request *request)
{
    if (--request->references)
        return;
    http_head_free(&request->head);
    query_free(&request->query);
    buffer_free(&request->reply_headers);
    buffer_free(&request->keepalive);
    free(request->path);
    free(request->query_problem);
    free(request);
}

void request_detach(struct http_request *request)
{
    request->connection = NULL;
    if (request->events->gone)
        request->events->gone(request->context);
    request_release(request);
}

const char *http_header(const struct http_request *request, const char *name)
{
    return http_head_get(&request->head, name);
}

bool http_has_content_type(const struct http_request *request, const char *type)
{
    const char *value = http_header(request, "Content-Type");
    size_t length = strlen(type);
    return value && strcspn(value, "; \t") == length && strncasecmp(value, type, length) == 0;
}

void http_allow_pauses(struct http_request *request)
{
    request->body_may_pause = true;
}

void http_watch(struct http_request *request, const struct http_events *events, void *context)
{
    static const struct http_events none;
    request->events = events ? events : &none;
    request->context = context;
}

void http_read_body(struct http_request *request, bool on)
{
    bool resumed = on && !request->wants_body;
    request->wants_body = on;
    if (!resumed || !request->connection)
        return;

    const char *expect = http_header(request, "Expect");
    if (expect && strcasecmp(expect, "100-continue") == 0 && !request->head.is_http_1_0 &&
        !request->continue_sent && !request->streaming) {
        static const char line[] = "HTTP/1.1 100 Continue\r\n\r\n";
        socket_write(connection_socket(request->connection), line, sizeof line - 1);
        request->continue_sent = true;
    }
    connection_resume(request->connection);
}
