/* Connections that a sandbox's own programs make to envd's port and to the interpreter's. The connection
 * alone decides the sandbox and the dialect: these requests never pass through api_handle, which reads
 * addresses. */
#include "api/common/callers.h"
#include "api/e2b/e2b.h"
#include "coppice/memory.h"
#include "net/tunnel.h"

struct local_connection {
    struct api *api;
    struct port_client client;
    struct operation *operation;
    struct tunnel *tunnel;
};

/* A browser in the sandbox may be showing anyone's page, and here no address holds a secret. */
static void handle(struct http_request *request, void *context)
{
    const struct local_connection *local = context;
    struct error err;
    if (callers_check_host(local->api, request, &err) < 0 || callers_check_origin(request, &err) < 0)
        http_refuse(request, error_status(&err), err.message);
    else if (request->query_problem)
        http_refuse(request, 400, request->query_problem);
    else
        call_start_local(local->api, e2b_local_dialect(local->client.port), request, &local->client);
}

static bool send_bytes(void *context, const void *bytes, size_t length)
{
    struct local_connection *local = context;
    return port_send(local->operation, bytes, length);
}

static void set_reading(void *context, bool reading)
{
    struct local_connection *local = context;
    (reading ? operation_resume : operation_pause)(local->operation);
}

static void on_tunnel_closed(void *context)
{
    struct local_connection *local = context;
    port_close(local->operation);
    free(local);
}

static void *on_accepted(void *context, const struct port_client *client, struct operation *connection)
{
    static const struct tunnel_stream stream = {handle, send_bytes, set_reading, on_tunnel_closed};
    struct api *api = context;
    scoped_free struct local_connection *local = xcalloc(1, sizeof *local);
    *local = (struct local_connection){api, *client, connection, tunnel_open(api->net, &stream, local)};
    return local->tunnel ? take_pointer(&local) : NULL;
}

static void on_data(void *context, const char *bytes, size_t length)
{
    struct local_connection *local = context;
    tunnel_received(local->tunnel, bytes, length);
}

static void on_drain(void *context)
{
    struct local_connection *local = context;
    tunnel_drained(local->tunnel);
}

static void on_end(void *context, const struct error *failure)
{
    (void)failure;
    struct local_connection *local = context;
    tunnel_close(local->tunnel);
    free(local);
}

void api_serve_sandboxes(struct api *api, struct net *net)
{
    static const struct port_server server = {on_accepted, {NULL, on_data, on_drain, on_end}};
    api->net = net;
    ports_serve(api->core, net ? &server : NULL, api);
}
