#include "coppice/memory.h"
#include "net/http/websocket.h"
#include "net/internal.h"
#include "net/socket.h"

#include <libwebsockets.h>

#define MAX_SOCKETS 16384
/* Beyond the limit, for telling clients so. */
#define SURPLUS_SOCKETS 128
#define ACCEPTS_PER_TURN 64

static void refuse_surplus(struct http_request *request, void *context)
{
    (void)context;
    http_refuse(request, 503, "the server is at its limit of connections, which follows `ulimit -n`");
}

static void admit(struct net *net, int fd)
{
    bool is_surplus = net->socket_count >= net->max_sockets && !connection_close_idlest(net);
    struct connection_owner owner = {.handle = is_surplus ? refuse_surplus : net->handler,
                                     .context = net->context};
    struct connection *connection = connection_open(net, fd, owner);
    if (connection)
        socket_offer_tls(connection_socket(connection), net->tls);
}

static void on_acceptable(uv_poll_t *listener, int status, int events)
{
    (void)status, (void)events;
    struct net *net = listener->data;
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        bool full = net->socket_count >= net->max_sockets + SURPLUS_SOCKETS;
        int fd = full ? -1 : accept4(net->listen_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0) {
            /* Clients wait in the kernel's backlog until the next tick. */
            if (full ? !connection_close_idlest(net) : errno != EAGAIN && errno != ECONNABORTED)
                uv_poll_stop(listener);
            return;
        }
        admit(net, fd);
    }
}

static void on_tick(uv_timer_t *ticker)
{
    struct net *net = ticker->data;
    sockets_tick(net);
    if (!uv_is_active((uv_handle_t *)&net->listener))
        uv_poll_start(&net->listener, UV_READABLE, on_acceptable);
}

static struct lws_vhost *create_vhost(struct net *net, const struct lws_protocols *protocols)
{
    /* A ping waits behind all that a slow client has yet to read, so the usual ten seconds would drop it. */
    static const lws_retry_bo_t patience = {.secs_since_valid_ping = 300,
                                            .secs_since_valid_hangup = UINT16_MAX};
    struct lws_context_creation_info info = {
        .retry_and_idle_policy = &patience,
        .port = CONTEXT_PORT_NO_LISTEN_SERVER,
        .vhost_name = protocols->name,
        .protocols = protocols,
    };
    return lws_create_vhost(net->lws, &info);
}

static int start_libwebsockets(struct net *net, struct error *err)
{
    lws_set_log_level(0, NULL);
    struct lws_context_creation_info info = {
        .options = LWS_SERVER_OPTION_LIBUV | LWS_SERVER_OPTION_EXPLICIT_VHOSTS,
        .foreign_loops = net->loops,
        .pcontext = &net->lws,
        .pt_serv_buf_size = SOCKET_CHUNK_BYTES,
        .uid = -1,
        .gid = -1,
    };
    net->lws = lws_create_context(&info);
    if (!net->lws)
        return error_set(err, ENOTSUP, "libwebsockets cannot use libuv: install libwebsockets-evlib-uv");

    net->raw_vhost = create_vhost(net, socket_protocols());
    net->websocket_vhost = create_vhost(net, websocket_protocols());
    if (!net->raw_vhost || !net->websocket_vhost)
        return error_set(err, ENOMEM, "libwebsockets cannot create a virtual host");
    return 0;
}

int net_open(uv_loop_t *loop, const char *address, http_handler *handler, void *context, struct net **ret,
             struct error *err)
{
    scoped_fd int fd = -1;
    scoped_free char *authority = NULL;
    int r = listen_on(address, &fd, &authority, err);
    if (r < 0)
        return r;

    /* Half of the descriptors are left to the sandboxes. */
    size_t share = (size_t)getdtablesize() / 2;
    struct net *net = xcalloc(1, sizeof *net);
    *net = (struct net){
        .loops = {loop},
        .max_sockets = share < MAX_SOCKETS ? share : MAX_SOCKETS,
        .listen_fd = take_fd(&fd),
        .authority = take_pointer(&authority),
        .handler = handler,
        .context = context,
    };
    list_init(&net->sockets);
    list_init(&net->waiting);
    uv_poll_init(loop, &net->listener, net->listen_fd);
    uv_timer_init(loop, &net->ticker);
    net->listener.data = net->ticker.data = net;

    r = start_libwebsockets(net, err);
    if (r < 0) {
        net_close(net);
        net_free(net);
        return r;
    }
    uv_poll_start(&net->listener, UV_READABLE, on_acceptable);
    uv_timer_start(&net->ticker, on_tick, 1000, 1000);
    *ret = net;
    return 0;
}

void net_offer_tls(struct net *net, struct tls_identity *identity)
{
    net->tls = identity;
}

const char *net_authority(const struct net *net)
{
    return net->authority;
}

void net_close(struct net *net)
{
    uv_close((uv_handle_t *)&net->listener, NULL);
    uv_close((uv_handle_t *)&net->ticker, NULL);
    close_fd(&net->listen_fd);
    while (net->socket_count) {
        sockets_abort(net);
        uv_run(net->loops[0], UV_RUN_ONCE);
    }
}

void net_free(struct net *net)
{
    /* On a foreign loop, destruction takes two calls with a run of the loop between them. */
    if (net->lws)
        lws_context_destroy(net->lws);
    uv_run(net->loops[0], UV_RUN_NOWAIT);
    uv_run(net->loops[0], UV_RUN_NOWAIT);
    if (net->lws)
        lws_context_destroy(net->lws);
    free(net->authority);
    free(net);
}
