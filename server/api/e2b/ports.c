/* Requests addressed to a port of a sandbox. E2B runs a daemon behind each of two ports; here the server
 * answers for both, so that no token ever enters a sandbox. */
#include "api/dialects.h"
#include "api/e2b/e2b.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>

#define INTERPRETER_PORT 49999

/* The SDKs look for the status and for these words. */
bool e2b_report_missing_sandbox(struct call *call, const struct error *failure)
{
    bool paused = failure->code == ERROR_SANDBOX_PAUSED;
    if ((!paused && failure->code != ERROR_SANDBOX_ENDED) || call->http->streaming)
        return false;
    struct error missing;
    error_describe(&missing, failure->code, "The sandbox was not found%s", paused ? ": it is paused" : "");
    cJSON *json = e2b_error_json(502, &missing);
    json_add_text(json, "sandboxId", call->id);
    call_reply(call, 502, json);
    return true;
}

static int check_access_token(struct call *call, struct error *err)
{
    if (files_is_signed(call->http))
        return files_check_signature(call, err);
    struct sandbox *sandbox = call_any_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    if (!secret_equal(http_header(call->http, "X-Access-Token"), sandbox_info(sandbox)->access_token))
        return error_set(err, ERROR_UNAUTHENTICATED, "X-Access-Token is missing or not this sandbox's");
    return 0;
}

/* The SDKs send only the traffic token with some of the interpreter's calls, and those of 1.x no token. */
static int check_any_secret(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call_any_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    const struct sandbox_info *info = sandbox_info(sandbox);
    bool is_known = secret_equal(http_header(call->http, "E2B-Traffic-Access-Token"), info->traffic_token) ||
                    e2b_host_has_client_id(call->http, INTERPRETER_PORT, info);
    return is_known ? 0 : check_access_token(call, err);
}

static int get_environment(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    scoped_pairs struct pairs env = {0};
    sandbox_full_env(sandbox, &env);
    scoped_json cJSON *json = cJSON_CreateObject();
    json_add_pairs(json, "env", &env);
    call_reply(call, 200, cJSON_DetachItemFromObject(json, "env"));
    return 0;
}

static int get_health(struct call *call, struct error *err)
{
    if (!call_sandbox(call, err))
        return error_result(err);
    call_reply(call, 204, NULL);
    return 0;
}

/* The SDKs' wait_for_url takes no status but 200. */
static int get_interpreter_health(struct call *call, struct error *err)
{
    if (!call_sandbox(call, err))
        return error_result(err);
    call_reply_bytes(call, 200, "application/json", "\"OK\"", strlen("\"OK\""));
    return 0;
}

static void send_envd_error(struct call *call, int status, const struct error *failure)
{
    if (e2b_report_missing_sandbox(call, failure))
        return;
    if (text_after(call->http->path, "/process.") || text_after(call->http->path, "/filesystem."))
        connect_send_error(call, failure);
    else if (call->http->streaming)
        call_abort(call);
    else
        e2b_send_error(call, status, failure);
}

static const struct route envd_routes[] = {
    {"POST", "/process.Process/Start", process_start, BODY_ENVELOPE, WAKING},
    {"POST", "/process.Process/Connect", process_connect, BODY_ENVELOPE, WAKING},
    {"POST", "/process.Process/List", process_list, BODY_JSON, WAKING},
    {"POST", "/process.Process/SendSignal", process_send_signal, BODY_JSON, WAKING},
    {"POST", "/process.Process/Update", process_update, BODY_JSON, WAKING},
    {"POST", "/process.Process/SendInput", process_send_input, BODY_LARGE_JSON, WAKING},
    {"POST", "/process.Process/StreamInput", process_stream_input, BODY_NONE, WAKING},
    {"POST", "/process.Process/CloseStdin", process_close_stdin, BODY_JSON, WAKING},
    {"POST", "/filesystem.Filesystem/Stat", filesystem_stat, BODY_JSON, WAKING},
    {"POST", "/filesystem.Filesystem/ListDir", filesystem_list_dir, BODY_JSON, WAKING},
    {"POST", "/filesystem.Filesystem/MakeDir", filesystem_make_dir, BODY_JSON, WAKING},
    {"POST", "/filesystem.Filesystem/Move", filesystem_move, BODY_JSON, WAKING},
    {"POST", "/filesystem.Filesystem/Remove", filesystem_remove, BODY_JSON, WAKING},
    {"POST", "/filesystem.Filesystem/WatchDir", filesystem_watch_dir, BODY_ENVELOPE, WAKING},
    {"POST", "/filesystem.Filesystem/CreateWatcher", filesystem_create_watcher, BODY_JSON, WAKING},
    {"POST", "/filesystem.Filesystem/GetWatcherEvents", filesystem_get_watcher_events, BODY_JSON, WAKING},
    {"POST", "/filesystem.Filesystem/RemoveWatcher", filesystem_remove_watcher, BODY_JSON, WAKING},
    {"OPTIONS", "/files", files_preflight, BODY_NONE, PUBLIC},
    {"GET", "/files", files_download, BODY_NONE, WAKING},
    {"POST", "/files", files_upload, BODY_NONE, WAKING},
    {"POST", "/files/compose", files_compose, BODY_JSON, WAKING},
    {"GET", "/envs", get_environment, BODY_NONE, WAKING},
    {"GET", "/metrics", envd_get_metrics, BODY_NONE, WAKING},
    {"GET", "/health", get_health, BODY_NONE, PUBLIC},
    {NULL, "/process.Process/+", route_not_implemented, BODY_NONE, GUARDED},
    {NULL, "/filesystem.Filesystem/+", route_not_implemented, BODY_NONE, GUARDED},
    {0},
};

const struct dialect e2b_signed_dialect = {envd_routes, files_check_signature, send_envd_error,
                                           .ignores_unknown_fields = true};

static void send_interpreter_error(struct call *call, int status, const struct error *failure)
{
    if (!e2b_report_missing_sandbox(call, failure))
        call_reply_bytes(call, status, "text/plain; charset=utf-8", failure->message,
                         strlen(failure->message));
}

static const struct route interpreter_routes[] = {
    {"POST", "/execute", interpreter_execute, BODY_LARGE_JSON, WAKING},
    {"GET", "/health", get_interpreter_health, BODY_NONE, PUBLIC},
    {"POST", "/contexts", interpreter_create_context, BODY_JSON, WAKING},
    {"GET", "/contexts", interpreter_list_contexts, BODY_NONE, WAKING},
    {"POST", "/contexts/?/restart", interpreter_restart_context, BODY_JSON, WAKING},
    {"DELETE", "/contexts/?", interpreter_remove_context, BODY_NONE, WAKING},
    {0},
};

const struct dialect *e2b_dialect_of_port(uint16_t port)
{
    static const struct dialect envd = {envd_routes, check_access_token, send_envd_error,
                                        .ignores_unknown_fields = true};
    static const struct dialect interpreter = {interpreter_routes, check_any_secret, send_interpreter_error,
                                               .ignores_unknown_fields = true};
    if (port == E2B_LEGACY_PORT)
        return &legacy_dialect;
    if (port == E2B_ENVD_PORT)
        return &envd;
    return port == INTERPRETER_PORT ? &interpreter : &e2b_proxy_dialect;
}

/* From inside, a client needs no token for what it could do anyway. envd acts as any user that it is told to,
 * so for most of it that is root alone. */
static int check_local_envd_client(struct call *call, struct error *err)
{
    bool only_describes = call->route->handler == get_environment || call->route->handler == envd_get_metrics;
    enum wire_client least = only_describes ? WIRE_CLIENT_DEFAULT_USER : WIRE_CLIENT_ROOT;
    return call->local.user >= least ? 0 : check_access_token(call, err);
}

/* As on E2B, the default user may run code even where cells are root's. */
static int check_local_interpreter_client(struct call *call, struct error *err)
{
    return call->local.user >= WIRE_CLIENT_DEFAULT_USER ? 0 : check_any_secret(call, err);
}

const struct dialect *e2b_local_dialect(uint16_t port)
{
    static const struct dialect envd = {envd_routes, check_local_envd_client, send_envd_error,
                                        .ignores_unknown_fields = true};
    static const struct dialect interpreter = {interpreter_routes, check_local_interpreter_client,
                                               send_interpreter_error, .ignores_unknown_fields = true};
    return port == INTERPRETER_PORT ? &interpreter : &envd;
}
