/* The control plane's routes. */
#include "api/dialects.h"
#include "api/e2b/e2b.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <inttypes.h>
#include <string.h>

cJSON *e2b_error_json(int status, const struct error *failure)
{
    cJSON *json = cJSON_CreateObject();
    json_add_integer(json, "code", status);
    json_add_text(json, "message", failure->message);
    return json;
}

void e2b_send_error(struct call *call, int status, const struct error *failure)
{
    call_reply(call, status, e2b_error_json(status, failure));
}

int e2b_check_query(const struct call *call, const char *names, struct error *err)
{
    const struct query *query = &call->http->query;
    scoped_free char *known = xasprintf(" %s,", names);
    for (size_t i = 0; i < query->count; i++) {
        const char *name = query->arguments[i].name;
        scoped_free char *word = xasprintf(" %s,", name);
        if (strchr(name, ',') || !strstr(known, word))
            return error_set(err, EINVAL, "the query argument \"%.100s\" is not supported; there are: %s",
                             name, names);
    }
    return 0;
}

int e2b_query_integer(const struct call *call, const char *name, int64_t min, int64_t max, int64_t *ret,
                      struct error *err)
{
    const char *text = query_get(&call->http->query, name);
    if (text && !parse_integer(text, min, max, ret))
        return error_set(err, EINVAL, "\"%s\" must be an integer from %" PRId64 " to %" PRId64, name, min,
                         max);
    return 0;
}

static int authenticate(struct call *call, struct error *err)
{
    /* Older SDKs show a sandbox's ID as ID-CLIENTID. */
    if (call->id && strstr(call->route->pattern, "/sandboxes/*"))
        call->id[strcspn(call->id, "-")] = '\0';
    if (http_header(call->http, "Idempotency-Key") && !text_equal(call->http->head.method, "GET"))
        call->around = e2b_run_once;
    return call_check_key(call, http_header(call->http, "X-API-Key"), "in the X-API-Key header", err);
}

static int refuse_volumes(struct call *call, struct error *err)
{
    (void)call;
    return error_set(err, ERROR_NOT_IMPLEMENTED, "volumes are not supported");
}

static int refuse_secrets(struct call *call, struct error *err)
{
    (void)call;
    return error_set(err, ERROR_NOT_IMPLEMENTED, "secrets are not supported");
}

static const struct route routes[] = {
    {"POST", "/v2/sandboxes", e2b_create_v2, BODY_JSON, GUARDED},
    {"POST", "/sandboxes", e2b_create_v1, BODY_JSON, GUARDED},
    {"GET", "/v2/sandboxes", e2b_list_v2, BODY_NONE, GUARDED},
    {"GET", "/sandboxes", e2b_list_v1, BODY_NONE, GUARDED},
    {"GET", "/sandboxes/metrics", e2b_list_metrics, BODY_NONE, GUARDED},
    {"GET", "/sandboxes/*/metrics", e2b_get_metrics, BODY_NONE, GUARDED},
    {"GET", "/sandboxes/*/logs", e2b_get_logs, BODY_NONE, GUARDED},
    {"GET", "/v2/sandboxes/*/logs", e2b_get_logs, BODY_NONE, GUARDED},
    {"GET", "/sandboxes/*", e2b_get, BODY_NONE, GUARDED},
    {"DELETE", "/sandboxes/*", route_kill_sandbox, BODY_NONE, GUARDED},
    {"POST", "/sandboxes/*/fork", e2b_fork, BODY_JSON, GUARDED},
    {"POST", "/sandboxes/*/timeout", e2b_set_timeout, BODY_JSON, GUARDED},
    {"POST", "/sandboxes/*/refreshes", e2b_refresh, BODY_JSON, GUARDED},
    {"POST", "/sandboxes/*/connect", e2b_connect, BODY_JSON, GUARDED},
    {"POST", "/v2/sandboxes/*/connect", e2b_connect, BODY_JSON, GUARDED},
    {"POST", "/sandboxes/*/pause", e2b_pause, BODY_JSON, GUARDED},
    {"POST", "/sandboxes/*/resume", e2b_resume, BODY_JSON, GUARDED},
    {"POST", "/sandboxes/*/snapshots", e2b_snapshot, BODY_JSON, GUARDED},
    {"PUT", "/sandboxes/*/network", e2b_update_network, BODY_JSON, GUARDED},
    {"PUT", "/sandboxes/*/paused-retention", e2b_set_retention, BODY_JSON, GUARDED},
    {"GET", "/unstable/sandboxes/*/record", e2b_get_record, BODY_NONE, GUARDED},
    {"GET", "/snapshots", e2b_list_snapshots, BODY_NONE, GUARDED},
    {"POST", "/v3/templates", e2b_request_build, BODY_JSON, GUARDED},
    {"POST", "/v2/templates/*/builds/*", e2b_start_build, BODY_LARGE_JSON, GUARDED},
    {"GET", "/templates/*/builds/*/status", e2b_build_status, BODY_NONE, GUARDED},
    {"GET", "/templates/*/builds/*/logs", e2b_build_logs, BODY_NONE, GUARDED},
    {"GET", "/templates/*/files/*", e2b_offer_upload, BODY_NONE, GUARDED},
    {"PUT", "/templates/uploads/*", e2b_receive_upload, BODY_NONE, PUBLIC},
    {"GET", "/templates", e2b_list_templates, BODY_NONE, GUARDED},
    {"GET", "/v2/templates", e2b_page_templates, BODY_NONE, GUARDED},
    {"GET", "/default-templates", e2b_list_stock_templates, BODY_NONE, GUARDED},
    {"GET", "/templates/aliases/*", e2b_find_alias, BODY_NONE, GUARDED},
    {"GET", "/templates/*/builds", e2b_list_builds, BODY_NONE, GUARDED},
    {"GET", "/templates/*/tags/count", e2b_count_tags, BODY_NONE, GUARDED},
    {"GET", "/templates/*/tags/exists", e2b_check_tag, BODY_NONE, GUARDED},
    {"GET", "/templates/*/tags/groups", e2b_group_tags, BODY_NONE, GUARDED},
    {"GET", "/templates/*/tags/*/assignments", e2b_list_assignments, BODY_NONE, GUARDED},
    {"GET", "/templates/*/tags", e2b_list_tags, BODY_NONE, GUARDED},
    {"POST", "/templates/tags", e2b_add_tags, BODY_JSON, GUARDED},
    {"DELETE", "/templates/tags", e2b_remove_tags, BODY_JSON, GUARDED},
    {"DELETE", "/templates/*", e2b_delete_template, BODY_NONE, GUARDED},
    {"GET", "/templates/*", e2b_get_template, BODY_NONE, GUARDED},
    {"GET", "/v2/templates/*", e2b_get_template, BODY_NONE, GUARDED},
    {"PATCH", "/templates/*", e2b_update_template, BODY_JSON, GUARDED},
    {"PATCH", "/v2/templates/*", e2b_update_template, BODY_JSON, GUARDED},

    /* The SDKs would read a 404 here as "no such thing". */
    {NULL, "/unstable/teams+", route_not_implemented, BODY_NONE, GUARDED},
    {NULL, "/teams+", route_not_implemented, BODY_NONE, GUARDED},
    {NULL, "/volumes+", refuse_volumes, BODY_NONE, GUARDED},
    {NULL, "/secrets+", refuse_secrets, BODY_NONE, GUARDED},
    {NULL, "/volumecontent/+", refuse_volumes, BODY_NONE, PUBLIC},
    {0},
};

const struct dialect e2b_control_dialect = {routes, authenticate, e2b_send_error,
                                            .ignores_unknown_fields = true};
