/* One client of /v1/ws, which speaks JSON-RPC 2.0. */
#pragma once

#include "api/call.h"
#include "coppice/list.h"
#include "net/websocket.h"

struct session {
    struct core *core;
    struct websocket *websocket;
    struct operation *tree; /* NULL until subscribed */
    struct list outputs;
    size_t output_count;
};

/* Gives the result in *ret, or leaves that NULL for {}. It must close the params before it acts. */
typedef int rpc_method(struct session *session, struct fields *params, cJSON **ret);

/* rpc.c */
void rpc_receive(struct session *session, const char *text, size_t length);
void rpc_notify(struct session *session, const char *method, cJSON *params); /* takes the params */

/* subscriptions.c */
rpc_method tree_subscribe, output_subscribe, output_unsubscribe;
/* The client has caught up, so output may flow again. */
void subscriptions_resume(struct session *session);
void subscriptions_end(struct session *session);
