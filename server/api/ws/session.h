/* One client of /v1/ws, which speaks JSON-RPC 2.0. Each request is a call without HTTP, so most methods are
 * the handlers of the native REST API. */
#pragma once

#include "api/call.h"
#include "coppice/list.h"
#include "net/websocket.h"

struct session {
    struct api *api;
    struct websocket *websocket;
    bool view_only;
    struct list requests; /* not yet answered */
    size_t request_count;
    struct list flows;
    size_t flow_count;
    int64_t last_flow_number;
    bool held_back; /* its flows are paused until the client has caught up */
};

/* methods.c */

struct method {
    struct route route;   /* whose pattern is the method's name */
    const char *id_param; /* what stands for the ID in a REST path; may be NULL */
};

const struct method *method_find(const char *name);

/* rpc.c */

void rpc_receive(struct session *session, const char *text, size_t length);
void rpc_refuse_message(struct session *session, const char *cause);
void rpc_send(struct session *session, const struct buffer *text, enum websocket_haste haste);
void rpc_notify(struct session *session, const char *method, cJSON *params); /* takes the params */
void rpc_drop_requests(struct session *session);
struct session *call_session(struct call *call);

/* flows.c */

/* Something that goes on sending notifications: a subscription, or a command's output. It is the first member
 * of its owner, which it frees. */
struct flow {
    struct list link;
    struct session *session;
    struct operation *operation; /* cancelled when the flow ends; clear it in its last callback */
    int64_t number;
    char *name;       /* no two of a session's flows follow the same thing; may be NULL */
    char *awaited_id; /* the sandbox whose end is also the flow's; may be NULL */
};

/* Allocates a zeroed owner of this size, or gives NULL. */
void *flow_new(size_t size, struct session *session, const char *name, struct error *err);
struct flow *flow_find(struct session *session, const char *name);
/* Follows each notification: pauses all the session's flows if the client has fallen behind. */
void flow_sent(struct flow *flow);
void flow_end(struct flow *flow); /* accepts NULL */
void flows_resume(struct session *session);
void flows_end(struct session *session);

/* commands.c */
call_handler ws_start_command, ws_open_terminal, ws_attach, ws_detach, ws_list_commands;
call_handler ws_send_input, ws_send_signal, ws_resize_terminal;

/* subscriptions.c */
call_handler ws_subscribe_tree, ws_unsubscribe_tree, ws_subscribe_output, ws_unsubscribe_output;
