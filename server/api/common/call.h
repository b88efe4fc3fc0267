/* One API request, from routing to reply: authenticate, find the route, gather the body, run the handler. */
#pragma once

#include "api/api.h"
#include "api/common/fields.h"
#include "api/common/witness.h"
#include "coppice/ports.h"
#include "net/http/http.h"

/* Failures of the API's own, in codes that the core does not use. */
#define ERROR_UNAUTHENTICATED EKEYREJECTED
#define ERROR_NOT_READY EINPROGRESS
#define ERROR_NOT_IMPLEMENTED ENOSYS
#define ERROR_WRONG_METHOD EBADRQC
#define ERROR_WRONG_MEDIA_TYPE EMEDIUMTYPE
#define ERROR_SANDBOX_PAUSED EHOSTUNREACH
#define ERROR_INTERNAL EIO

#define MAX_TIMEOUT_SECONDS (SANDBOX_MAX_TIMEOUT_MS / 1000)
#define SMALL_BODY_BYTES MIB
#define LARGE_BODY_BYTES (8 * MIB)

struct call;

/* Returns a failure for the dialect to report. Otherwise it has finished the call, or will. */
typedef int call_handler(struct call *call, struct error *err);

enum body_kind {
    BODY_NONE,       /* or one that the handler streams */
    BODY_JSON,       /* up to SMALL_BODY_BYTES; an empty body is {} */
    BODY_LARGE_JSON, /* up to LARGE_BODY_BYTES, unless it comes from inside a sandbox */
    BODY_ENVELOPE,   /* the same, in one frame of a Connect stream */
};

enum access {
    GUARDED, /* by the dialect's `authenticate` */
    WAKING, /* guarded; waits for a pause or rollback under way, and resumes a sandbox that has auto-resume */
    VIEWING, /* guarded, and open to the view-only key too */
    PUBLIC,
};

struct route {
    const char *method; /* NULL for any */
    /* "?" matches a segment, "*" one that becomes the call's ID, and a last "+" any rest. */
    const char *pattern;
    call_handler *handler;
    enum body_kind body;
    enum access access;
};

struct dialect {
    const struct route *routes; /* until one without a pattern */
    call_handler *authenticate;
    /* Finishes the call. `status` is the usual one for the failure. */
    void (*send_error)(struct call *call, int status, const struct error *failure);
    /* Stands in for the HTTP reply of calls that have no request. Takes the JSON, and finishes the call. */
    void (*send_result)(struct call *call, cJSON *json);
    /* The same for a part of the reply, which it borrows. The call goes on. */
    void (*send_part)(struct call *call, const cJSON *json);
    bool ignores_unknown_fields; /* so that a new release of its clients still works */
};

struct call {
    struct api *api;
    const struct dialect *dialect;
    const struct route *route;
    struct http_request *http; /* NULL if the call came over a WebSocket */
    bool view_only;            /* it came with the view-only key */
    char *id;                  /* of the sandbox or snapshot that the request names */
    struct port_client local;  /* if it came from inside a sandbox, which it holds and alone acts on */
    struct witness witness;
    struct buffer body;
    cJSON *json;
    /* Cancelled when the call ends. Clear it in the operation's last callback. */
    struct operation *operation;
    struct buffer output[2]; /* stdout and stderr, for handlers that hold some back */
    bool output_truncated;
    int held_status; /* and the next: a reply that waits for the lineage, or the parts sent so far */
    cJSON *held_reply;
    void *state;
    void (*free_state)(void *state);
    call_handler *around; /* `authenticate` may set one, which decides whether the route's handler runs */
    /* Told of the reply, once; the status is 0 if the call ends in any other way. May be NULL. */
    void (*on_reply)(struct call *call, int status, const void *body, size_t length);
};

/* Takes `id`, which may be NULL. */
void call_start(struct api *api, const struct dialect *dialect, struct http_request *request, char *id);
void call_start_local(struct api *api, const struct dialect *dialect, struct http_request *request,
                      const struct port_client *client);
/* Runs the handler of a call that its dialect has put together, with a route and JSON but no request. */
void call_run(struct call *call);
bool dialect_has_path(const struct dialect *dialect, const char *path);

/* Each of these finishes the call and frees it. */
void call_reply(struct call *call, int status, cJSON *json); /* takes the JSON; NULL for no body */
/* The same, once a crash can no longer undo what the call has changed. */
void call_reply_recorded(struct call *call, int status, cJSON *json);
void call_reply_bytes(struct call *call, int status, const char *type, const void *bytes, size_t length);
void call_fail(struct call *call, const struct error *failure);
void call_fail_engine(struct call *call, const struct error *failure); /* see engine_failure */
void call_end_stream(struct call *call);
void call_abort(struct call *call);
void call_hand_over(struct call *call); /* something else has finished the request */

/* The `gone` event, for a handler that watches the request itself. Its context is the call. */
void call_on_gone(void *context);

/* Makes an operation the call's own. A handler returns the result: NULL is a refusal, described in *err. */
int call_await(struct call *call, struct operation *operation, struct error *err);
/* Opens the operation's last callback. After a failure, the call is finished and the result is false. */
bool call_settle(struct call *call, const struct error *failure);
bool call_settle_engine(struct call *call, const struct error *failure); /* see engine_failure */
/* Sends one member of a list at once: over HTTP, as a line. Takes the JSON. call_end_parts finishes the call.
 */
void call_send_part(struct call *call, int status, cJSON *json);
void call_end_parts(struct call *call);
/* Writes to a streamed reply, and holds the call's operation back while the client lags. */
void call_write(struct call *call, const void *bytes, size_t length);

struct fields call_fields(struct call *call, struct error *err);
/* The running sandbox that the call names, or NULL. */
struct sandbox *call_sandbox(struct call *call, struct error *err);
/* The same, or a paused one. */
struct sandbox *call_any_sandbox(struct call *call, struct error *err);
int call_check_ready(const struct call *call, struct error *err);
/* E2B's snapshot IDs end in this, and every dialect takes them. The caller frees the result. */
#define DEFAULT_TAG ":default"
char *without_default_tag(const char *name);

/* A template or snapshot to start sandboxes from, or NULL. */
struct snapshot *call_snapshot(struct call *call, const char *name, struct error *err);

/* The token of "Authorization: SCHEME token", or NULL. */
const char *call_authorization(const struct call *call, const char *scheme);
/* Refuses the view-only key unless the route is open to it. */
int call_check_access(const struct call *call, struct error *err);
/* `where` tells a client how to send the key. */
int call_check_key(struct call *call, const char *given, const char *where, struct error *err);

call_handler route_not_implemented, route_kill_sandbox;
int refuse_content_encoding(const struct http_request *request, struct error *err);
int error_status(const struct error *failure);
/* A failure of a capture or a restore. The engine's ENOENT or EINVAL is no fault of the client's. */
struct error engine_failure(const struct error *failure);

#define scoped_options scoped(sandbox_options_free)

static inline void sandbox_options_free(struct sandbox_options *options)
{
    pairs_free(&options->metadata);
    pairs_free(&options->env);
    egress_rules_free(&options->spec.egress);
}
