#include "api/common/tree.h"
#include "api/dialects.h"
#include "api/native/native.h"
#include "coppice/version.h"

static int get_liveness(struct call *call, struct error *err)
{
    (void)err;
    cJSON *json = cJSON_CreateObject();
    cJSON_AddTrueToObject(json, "ok");
    call_reply(call, 200, json);
    return 0;
}

static int get_readiness(struct call *call, struct error *err)
{
    return call_check_ready(call, err) < 0 ? error_result(err) : get_liveness(call, err);
}

static int get_version(struct call *call, struct error *err)
{
    (void)err;
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "version", COPPICE_VERSION);
    json_add_text(json, "api", "v1");
    call_reply(call, 200, json);
    return 0;
}

static int get_tree(struct call *call, struct error *err)
{
    (void)err;
    call_reply(call, 200, tree_json(call->api->core, NULL));
    return 0;
}

static void on_pruned(void *context, const struct error *failure)
{
    if (call_settle(context, failure))
        call_reply(context, 204, NULL);
}

static int prune(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    return call_await(
        call, fields_close(&fields) < 0 ? NULL : core_prune(call->api->core, on_pruned, call, err), err);
}

static int authenticate(struct call *call, struct error *err)
{
    return call_check_key(call, call_authorization(call, "Bearer"), "as \"Authorization: Bearer KEY\"", err);
}

void native_send_error(struct call *call, int status, const struct error *failure)
{
    if (call->http->streaming) {
        call_abort(call);
        return;
    }
    if (status == 401)
        http_add_header(call->http, "WWW-Authenticate", "Bearer");
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "error", failure->message);
    /* Here a user is an argument, and not a credential. */
    call_reply(call, failure->code == ERROR_UNKNOWN_USER ? 400 : status, json);
}

static const struct route routes[] = {
    {"POST", "/v1/sandboxes/*/eval", native_eval, BODY_LARGE_JSON, WAKING},
    {"POST", "/v1/sandboxes/*/exec", native_exec, BODY_JSON, WAKING},
    {"POST", "/v1/sandboxes/*/fork", native_fork, BODY_JSON, GUARDED},
    {"POST", "/v1/sandboxes/*/branch", native_branch, BODY_JSON, GUARDED},
    {"POST", "/v1/sandboxes/*/pause", native_pause, BODY_JSON, GUARDED},
    {"POST", "/v1/sandboxes/*/resume", native_resume, BODY_JSON, GUARDED},
    {"POST", "/v1/sandboxes/*/rollback", native_roll_back, BODY_JSON, GUARDED},
    {"POST", "/v1/sandboxes/*/ping", native_ping, BODY_JSON, GUARDED},
    {"GET", "/v1/sandboxes/*/diff", native_diff, BODY_NONE, VIEWING},
    {"GET", "/v1/sandboxes/*/usage", native_usage, BODY_NONE, VIEWING},
    {"GET", "/v1/sandboxes/*", native_get, BODY_NONE, GUARDED},
    {"DELETE", "/v1/sandboxes/*", route_kill_sandbox, BODY_NONE, GUARDED},
    {"GET", "/v1/sandboxes", native_list, BODY_NONE, GUARDED},
    {"POST", "/v1/sandboxes", native_create, BODY_JSON, GUARDED},
    {"GET", "/v1/snapshots", native_list_snapshots, BODY_NONE, GUARDED},
    {"POST", "/v1/snapshots", route_not_implemented, BODY_NONE, GUARDED},
    {"GET", "/v1/snapshots/*/info", native_describe_snapshot, BODY_NONE, GUARDED},
    {"GET", "/v1/snapshots/*/export", native_export, BODY_NONE, GUARDED},
    {"POST", "/v1/snapshots/import", native_import, BODY_NONE, GUARDED},
    {"POST", "/v1/snapshots/*/compact", route_not_implemented, BODY_NONE, GUARDED},
    {"DELETE", "/v1/snapshots/*", native_delete_snapshot, BODY_NONE, GUARDED},
    {"GET", "/v1/workspaces", native_list_workspaces, BODY_NONE, GUARDED},
    {"POST", "/v1/workspaces", native_create_workspace, BODY_JSON, GUARDED},
    {"GET", "/v1/workspaces/*", native_get_workspace, BODY_NONE, GUARDED},
    {"DELETE", "/v1/workspaces/*", native_delete_workspace, BODY_NONE, GUARDED},
    {"POST", "/v1/workspaces/*/suspend", native_suspend_workspace, BODY_JSON, GUARDED},
    {"POST", "/v1/workspaces/*/resume", native_resume_workspace, BODY_JSON, GUARDED},
    {"GET", "/v1/tree", get_tree, BODY_NONE, VIEWING},
    {"POST", "/v1/sql", native_query, BODY_JSON, VIEWING},
    {"POST", "/v1/audit", native_query_audit, BODY_JSON, GUARDED},
    {"PATCH", "/v1/nodes/*", native_update_node, BODY_JSON, GUARDED},
    {"POST", "/v1/demo", native_start_demo, BODY_JSON, GUARDED},
    {"POST", "/v1/prune", prune, BODY_JSON, GUARDED},
    {"GET", "/metrics", native_metrics, BODY_NONE, VIEWING},
    {"GET", "/version", get_version, BODY_NONE, GUARDED},
    {"GET", "/healthz", get_liveness, BODY_NONE, PUBLIC},
    {"GET", "/health", get_readiness, BODY_NONE, PUBLIC},
    {0},
};

const struct dialect native_dialect = {
    .routes = routes, .authenticate = authenticate, .send_error = native_send_error};
