/* forkd's workspaces. Here one is a sandbox with a name, and suspending it is a pause. */
#include "api/native/native.h"
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "coppice/text.h"

static struct sandbox *sandbox_named(const struct call *call, const char *name)
{
    struct sandbox *sandbox = sandbox_first(call->api->core);
    while (sandbox && !text_equal(sandbox_name(sandbox), name))
        sandbox = sandbox_next(sandbox);
    return sandbox;
}

/* From here on the call is about that sandbox. */
static struct sandbox *find_workspace(struct call *call, struct error *err)
{
    struct sandbox *sandbox = sandbox_named(call, call->id);
    if (!sandbox) {
        error_describe(err, ENOENT, "workspace \"%.100s\" was not found", call->id);
        return NULL;
    }
    free(call->id);
    call->id = xstrdup(sandbox_info(sandbox)->id);
    return sandbox;
}

static int check_name_is_free(const struct call *call, const char *name, struct error *err)
{
    return sandbox_named(call, name) ? error_set(err, EEXIST, "workspace \"%s\" already exists", name) : 0;
}

static cJSON *workspace_json(const struct sandbox *sandbox)
{
    const struct sandbox_info *info = sandbox_info(sandbox);
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "id", info->id);
    json_add_text(json, "name", sandbox_name(sandbox));
    json_add_text(json, "source_snapshot_tag",
                  info->spec.template_name ? info->spec.template_name : info->spec.template_id);
    json_add_text(json, "status", sandbox_is_paused(info) ? "suspended" : "running");
    json_add_text(json, "live_sandbox_id", sandbox_is_paused(info) ? NULL : info->id);
    cJSON_AddNullToObject(json, "current_state_tag"); /* a pause is no snapshot to start from */
    json_add_integer(json, "created_at_unix", info->created_at_ms / 1000);
    json_add_integer(json, "last_active_unix",
                     (sandbox_is_paused(info) ? info->ends_at_ms : unix_time_ms()) / 1000);
    return json;
}

static void on_created(void *context, const struct batch_result *result, const struct error *failure)
{
    struct call *call = context;
    if (!call_settle_engine(call, failure ? failure : result->children[0].failure))
        return;
    struct sandbox *sandbox = sandbox_find(call->api->core, result->children[0].sandbox->id);
    struct error err;
    /* Another request may have taken the name meanwhile. */
    if (check_name_is_free(call, call->state, &err) < 0) {
        sandbox_kill(sandbox);
        call_fail(call, &err);
        return;
    }
    sandbox_set_name(sandbox, call->state);
    call_reply_recorded(call, 201, workspace_json(sandbox));
}

int native_create_workspace(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *name = fields_text(&fields, "name", REQUIRED),
               *tag = fields_text(&fields, "snapshot_tag", REQUIRED);
    if (!native_is_valid_tag(name))
        fields_reject(&fields, "name", TAG_RULE);
    fields_boolean(&fields, "per_child_netns", true);
    struct sandbox_options options = {.count = 1, .spec.size = native_read_size(&fields)};
    if (fields_close(&fields) < 0 || check_name_is_free(call, name, err) < 0)
        return error_result(err);
    call->state = (void *)name;
    struct snapshot *from = call_snapshot(call, tag, err);
    if (!from || native_check_size(from, options.spec.size, err) < 0)
        return error_result(err);
    return call_await(call, sandbox_create(from, &options, on_created, call, err), err);
}

int native_list_workspaces(struct call *call, struct error *err)
{
    (void)err;
    cJSON *list = cJSON_CreateArray();
    for (struct sandbox *sandbox = sandbox_first(call->api->core); sandbox; sandbox = sandbox_next(sandbox))
        if (sandbox_name(sandbox))
            cJSON_AddItemToArray(list, workspace_json(sandbox));
    call_reply(call, 200, list);
    return 0;
}

int native_get_workspace(struct call *call, struct error *err)
{
    struct sandbox *sandbox = find_workspace(call, err);
    if (!sandbox)
        return error_result(err);
    call_reply(call, 200, workspace_json(sandbox));
    return 0;
}

int native_delete_workspace(struct call *call, struct error *err)
{
    return find_workspace(call, err) ? route_kill_sandbox(call, err) : error_result(err);
}

static void on_changed(void *context, const struct error *failure)
{
    struct call *call = context;
    if (!call_settle_engine(call, failure))
        return;
    struct error err;
    struct sandbox *sandbox = call_any_sandbox(call, &err);
    if (sandbox)
        call_reply(call, 200, workspace_json(sandbox));
    else
        call_fail(call, &err);
}

int native_suspend_workspace(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    fields_boolean(&fields, "diff", true); /* every pause stores only what changed */
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : find_workspace(call, err);
    return call_await(call, sandbox ? sandbox_pause(sandbox, false, on_changed, call, err) : NULL, err);
}

int native_resume_workspace(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : find_workspace(call, err);
    return call_await(
        call, sandbox ? sandbox_resume(sandbox, &(struct resume_options){0}, on_changed, call, err) : NULL,
        err);
}
