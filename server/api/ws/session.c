#include "api/ws/session.h"

#include "api/dialects.h"
#include "coppice/memory.h"

static void on_message(void *context, const char *text, size_t length)
{
    rpc_receive(context, text, length);
}

static void on_unusable(void *context, const char *cause, const char *ends)
{
    rpc_refuse_message(context, cause, ends);
}

static void on_drained(void *context)
{
    flows_resume(context);
}

static void on_closed(void *context)
{
    struct session *session = context;
    flows_end(session); /* first, since a flow may point to its request */
    rpc_drop_requests(session);
    list_remove(&session->link);
    free(session->sandbox_id);
    free(session);
}

int session_open(struct call *call, const struct protocol *protocol, struct list *sessions, struct error *err)
{
    struct websocket_events events = {on_message, on_unusable, on_drained, on_closed,
                                      protocol->max_message_mib};
    struct session *session = xcalloc(1, sizeof *session);
    session->protocol = protocol;
    session->api = call->api;
    session->view_only = call->view_only;
    list_init(&session->requests);
    list_init(&session->flows);
    session->witness = (struct witness){call->witness.peer, call->witness.credential, NULL, false};
    int r = websocket_accept(call->http, &events, session, &session->websocket, err);
    if (r < 0) {
        free(session);
        return r;
    }
    call->http = NULL; /* the upgrade has finished it */
    witness_outcome(call, 101, NULL);
    session->sandbox_id = take_pointer(&call->id);
    if (sessions)
        list_append(sessions, &session->link);
    call_hand_over(call);
    return 0;
}

static int open_session(struct call *call, struct error *err)
{
    return session_open(call, &native_protocol, NULL, err);
}

static int authenticate(struct call *call, struct error *err)
{
    const char *key = call_authorization(call, "Bearer");
    return call_check_key(call, key ? key : query_get(&call->http->query, "key"),
                          "as \"Authorization: Bearer KEY\" or as ?key=KEY", err);
}

static const struct route routes[] = {
    {"GET", "/v1/ws", open_session, BODY_NONE, VIEWING},
    {0},
};

const struct dialect ws_dialect = {
    .routes = routes, .authenticate = authenticate, .send_error = native_send_error};
