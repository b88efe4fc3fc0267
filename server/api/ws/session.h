/* One client of a WebSocket that speaks JSON-RPC 2.0: /v1/ws, or that of api/legacy. Each request is a call
 * without HTTP, so most methods of /v1/ws are the handlers of the native REST API. */
#pragma once

#include "api/common/call.h"
#include "coppice/command.h"
#include "coppice/list.h"
#include "net/http/websocket.h"

#define MAX_POSITIONS 6

struct method {
    struct route route;                       /* whose pattern is the method's name */
    const char *id_param;                     /* what stands for the ID in a REST path; may be NULL */
    const char *positions[MAX_POSITIONS + 1]; /* the names of its params, where they come as an array */
};

/* What sets one JSON-RPC dialect apart from another. */
struct protocol {
    const struct method *methods; /* until one without a name */
    call_handler *prepare;        /* gives a call its ID, and makes its params what a REST body would be */
    int (*parse)(const char *text, size_t length, cJSON **ret, struct error *err);
    cJSON *(*empty_result)(void);
    bool salvages_ids; /* for the errors of requests that cannot be read */
    size_t max_message_mib;
    /* Flows are paused long before this. Replies cannot be, so their reader is dropped. */
    size_t max_queued_mib;
};

struct session {
    struct list link; /* in the list that it was opened into, if any */
    const struct protocol *protocol;
    char *sandbox_id;  /* if the connection is to one sandbox */
    size_t held_bytes; /* of files, by requests that are under way */
    struct api *api;
    struct websocket *websocket;
    bool view_only;
    struct witness witness; /* for each of its calls to start from */
    struct list requests;   /* not yet answered */
    size_t request_count;
    struct list flows;
    size_t flow_count;
    int64_t last_flow_number;
    bool held_back; /* its flows are paused until the client has caught up */
};

/* session.c */

/* Upgrades the call's request. `sessions` may be NULL. */
int session_open(struct call *call, const struct protocol *protocol, struct list *sessions,
                 struct error *err);

/* methods.c */

extern const struct protocol native_protocol;

/* rpc.c */

void rpc_receive(struct session *session, const char *text, size_t length);
void rpc_refuse_message(struct session *session, const char *cause, const char *ends);
void rpc_send(struct session *session, const struct buffer *text, enum websocket_haste haste);
void rpc_notify(struct session *session, const char *method, cJSON *params); /* takes the params */
void rpc_drop_requests(struct session *session);
struct session *call_session(struct call *call);
const struct method *call_method(const struct call *call);

/* flows.c */

/* Something that goes on sending notifications: a subscription, or a command's output. It is the first member
 * of its owner, which it frees. */
struct flow {
    struct list link;
    struct session *session;
    struct operation *operation; /* cancelled when the flow ends; clear it in its last callback */
    int64_t number;
    char *name;                         /* no two of a session's flows follow the same thing; may be NULL */
    char *awaited_id;                   /* the sandbox whose end is also the flow's; may be NULL */
    void (*release)(struct flow *flow); /* called first when it ends; may be NULL */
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
struct terminal_size ws_read_terminal_size(struct fields *fields);
call_handler ws_start_command, ws_open_terminal, ws_attach, ws_detach, ws_list_commands;
call_handler ws_send_input, ws_send_signal, ws_resize_terminal;

/* subscriptions.c */
call_handler ws_subscribe_tree, ws_unsubscribe_tree, ws_subscribe_output, ws_unsubscribe_output;
