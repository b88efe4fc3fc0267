/* Requests for a sandbox's own servers. */
#include "api/dialects.h"
#include "api/e2b/e2b.h"
#include "coppice/memory.h"
#include "coppice/ports.h"
#include "coppice/text.h"
#include "net/proxy/forward.h"

#include <string.h>
#include <strings.h>

#define TRAFFIC_TOKEN_HEADER "E2B-Traffic-Access-Token"
#define PORT_PLACEHOLDER "${PORT}"

struct proxy {
    uint16_t port;
    bool uses_tls;
    char *host;
    char access_token[SANDBOX_TOKEN_LENGTH + 1];
    struct forward *forward; /* once the connection is open; it frees itself */
};

static void proxy_free(void *state)
{
    struct proxy *proxy = state;
    free(proxy->host);
    free(proxy);
}

/* The server in the sandbox may have credentials of its own under the same names, so values decide. */
static bool withholds(void *context, const struct http_field *header)
{
    const struct call *call = context;
    const struct proxy *proxy = call->state;
    const char *space = strrchr(header->value, ' '), *last_word = space ? space + 1 : header->value;
    if (strcasecmp(header->name, "Authorization") == 0 || strcasecmp(header->name, "X-API-Key") == 0)
        return secret_equal(last_word, call->api->key) || secret_equal(last_word, call->api->view_key);
    if (strcasecmp(header->name, "X-Access-Token") == 0)
        return secret_equal(header->value, proxy->access_token);
    return strcasecmp(header->name, TRAFFIC_TOKEN_HEADER) == 0 ||
           strncasecmp(header->name, "E2b-Sandbox-", strlen("E2b-Sandbox-")) == 0;
}

static bool send_bytes(void *context, const void *bytes, size_t length)
{
    struct call *call = context;
    return port_send(call->operation, bytes, length);
}

static void set_reading(void *context, bool reading)
{
    struct call *call = context;
    (reading ? operation_resume : operation_pause)(call->operation);
}

static void on_done(void *context, bool delivers_rest)
{
    struct call *call = context;
    if (delivers_rest)
        port_close(take_pointer(&call->operation));
    call_hand_over(call);
}

static void on_failed(void *context, const struct error *failure)
{
    struct call *call = context;
    const struct proxy *proxy = call->state;
    struct error reported = *failure;
    if (failure->code == ECONNREFUSED) /* the SDKs look for these words */
        error_describe(&reported, ECONNREFUSED, "The sandbox is running but port is not open");
    else if (failure->code != ERROR_SANDBOX_ENDED && failure->code != EAGAIN)
        error_describe(&reported, EPROTO, "The server on port %u gave no valid HTTP reply: %s", proxy->port,
                       failure->message);
    call->dialect->send_error(call, reported.code == EAGAIN ? 429 : 502, &reported);
}

static void on_open(void *context)
{
    static const struct forward_stream stream = {withholds, send_bytes, set_reading, on_done, on_failed};
    struct call *call = context;
    struct proxy *proxy = call->state;
    proxy->forward = forward_start(call->http, proxy->host, proxy->uses_tls, &stream, call);
}

static struct forward *forward_of(const struct call *call)
{
    const struct proxy *proxy = call->state;
    return proxy->forward;
}

static void on_data(void *context, const char *bytes, size_t length)
{
    forward_received(forward_of(context), bytes, length);
}

static void on_drain(void *context)
{
    forward_drained(forward_of(context));
}

static void on_end(void *context, const struct error *failure)
{
    struct call *call = context;
    call->operation = NULL;
    if (forward_of(call))
        forward_ended(forward_of(call), failure);
    else
        on_failed(call, failure);
}

static char *host_for_server(const struct call *call, const char *mask, uint16_t port)
{
    const char *given = http_header(call->http, "Host");
    if (!*mask && given)
        return xstrdup(given);
    struct buffer host = {0};
    const char *rest = *mask ? mask : "localhost:" PORT_PLACEHOLDER;
    for (const char *next; (next = strstr(rest, PORT_PLACEHOLDER)); rest = next + strlen(PORT_PLACEHOLDER))
        buffer_printf(&host, "%.*s%u", (int)(next - rest), rest, port);
    buffer_append_text(&host, rest);
    return host.data;
}

static int start_proxy(struct call *call, struct error *err)
{
    static const struct port_handler handler = {on_open, on_data, on_drain, on_end};
    struct sandbox *sandbox = call_sandbox(call, err);
    if (!sandbox)
        return error_result(err);

    const struct sandbox_info *info = sandbox_info(sandbox);
    struct proxy *proxy = call->state = xcalloc(1, sizeof *proxy);
    call->free_state = proxy_free;
    proxy->port = e2b_addressed_port(call->api, call->http);
    proxy->host = host_for_server(call, info->spec.ingress.host_mask, proxy->port);
    for (size_t i = 0; i < info->spec.ingress.tls_port_count; i++)
        proxy->uses_tls |= info->spec.ingress.tls_ports[i] == proxy->port;
    memcpy(proxy->access_token, info->access_token, sizeof proxy->access_token);
    return call_await(call, port_connect(sandbox, proxy->port, &handler, call, err), err);
}

/* Runs before the sandbox is woken. */
static int admit(struct call *call, struct error *err)
{
    if (!e2b_addressed_port(call->api, call->http))
        return error_set(err, EINVAL, "the sandbox's port must be a number from 1 to 65535");
    struct sandbox *sandbox = call_any_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    const struct sandbox_info *info = sandbox_info(sandbox);
    if (info->spec.ingress.needs_token &&
        !secret_equal(http_header(call->http, TRAFFIC_TOKEN_HEADER), info->traffic_token))
        return error_set(err, EACCES, TRAFFIC_TOKEN_HEADER " is missing or not this sandbox's");
    return forward_check(call->http, err);
}

static void send_error(struct call *call, int status, const struct error *failure)
{
    if (e2b_report_missing_sandbox(call, failure))
        return;
    cJSON *json = e2b_error_json(status, failure);
    json_add_text(json, "sandboxId", call->id);
    json_add_integer(json, "port", e2b_addressed_port(call->api, call->http));
    call_reply(call, status, json);
}

static const struct route routes[] = {
    {NULL, "+", start_proxy, BODY_NONE, WAKING},
    {0},
};

const struct dialect e2b_proxy_dialect = {.routes = routes, .authenticate = admit, .send_error = send_error};
