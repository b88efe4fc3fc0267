#include "api/native/native.h"
#include "coppice/memory.h"
#include "coppice/snapshot.h"

static cJSON *sandbox_json(const struct api *api, const struct sandbox_info *sandbox)
{
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "id", sandbox->id);
    json_add_text(json, "snapshot_tag",
                  sandbox->spec.template_name ? sandbox->spec.template_name : sandbox->spec.template_id);
    json_add_integer(json, "created_at_unix", sandbox->created_at_ms / 1000);
    if (sandbox_is_paused(sandbox))
        cJSON_AddNullToObject(json, "pid");
    else
        json_add_integer(json, "pid", sandbox->host_pid);
    /* forkd's clients expect these. A namespace has no name here but its path. */
    scoped_free char *netns =
        sandbox_is_paused(sandbox) ? NULL : xasprintf("/proc/%d/ns/net", sandbox->host_pid);
    scoped_free char *host = xasprintf("%s.%s", sandbox->id, api->domain);
    json_add_text(json, "netns", netns);
    json_add_text(json, "guest_addr", host);
    if (sandbox->spec.size.memory_mib)
        json_add_integer(json, "memory_limit_mib", sandbox->spec.size.memory_mib);
    else
        cJSON_AddNullToObject(json, "memory_limit_mib");

    json_add_text(json, "state", sandbox_is_paused(sandbox) ? "paused" : "running");
    json_add_text(json, "engine", engine_name(sandbox->engine));
    json_add_text(json, "pause_error", sandbox->pause_error);
    json_add_text(json, "parent_id", sandbox->parent_id);
    json_add_pairs(json, "metadata", &sandbox->metadata);
    json_add_milliseconds(json, "fork_ms", sandbox->fork_us);
    cJSON_AddBoolToObject(json, "from_pool", sandbox->from_pool);
    if (sandbox->ends_at_ms && !sandbox_is_paused(sandbox))
        json_add_integer(json, "ends_at_unix", sandbox->ends_at_ms / 1000);
    else
        cJSON_AddNullToObject(json, "ends_at_unix");
    return json;
}

static cJSON *child_json(const struct api *api, const struct child_result *child, int64_t pause_us)
{
    cJSON *json = child->sandbox ? sandbox_json(api, child->sandbox) : cJSON_CreateObject();
    if (child->failure)
        json_add_text(json, "error", child->failure->message);
    else if (pause_us)
        json_add_milliseconds(json, "pause_ms", pause_us);
    return json;
}

static void stream_child(void *context, const struct child_result *child, int64_t pause_us)
{
    struct call *call = context;
    call_send_part(call, 201, child_json(call->api, child, pause_us));
}

static void on_children(void *context, const struct batch_result *result, const struct error *failure)
{
    struct call *call = context;
    if (!call_settle_engine(call, failure))
        return;
    if (!result->count) {
        call_end_parts(call);
        return;
    }
    cJSON *list = cJSON_CreateArray();
    for (size_t i = 0; i < result->count; i++)
        cJSON_AddItemToArray(list, child_json(call->api, &result->children[i], result->pause_us));
    call_reply(call, 201, list);
}

static int read_options(struct fields *fields, struct sandbox_options *options)
{
    options->count = (size_t)fields_integer(fields, "n", 1, SANDBOX_MAX_BATCH, 1);
    options->spec.timeout_ms = 1000 * fields_integer(fields, "timeout_secs", 1, MAX_TIMEOUT_SECONDS, 0);
    fields_pairs(fields, "metadata", &options->metadata);
    fields_pairs(fields, "env", &options->env);
    options->on_child = fields_boolean(fields, "stream", false) ? stream_child : NULL;
    return fields_close(fields);
}

struct sandbox_size native_read_size(struct fields *fields)
{
    return (struct sandbox_size){.memory_mib =
                                     (uint32_t)fields_integer(fields, "memory_limit_mib",
                                                              LIMIT_MIN_MEMORY_MIB, LIMIT_MAX_MEMORY_MIB, 0)};
}

int native_check_size(const struct snapshot *from, struct sandbox_size size, struct error *err)
{
    if (size.memory_mib && !engine_can_shrink(snapshot_info(from)->engine))
        return error_set(err, EINVAL, "\"memory_limit_mib\" is not supported");
    return 0;
}

int native_create(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *tag = fields_text(&fields, "snapshot_tag", REQUIRED);
    /* Every sandbox has a network namespace of its own, and can be branched live. */
    fields_boolean(&fields, "per_child_netns", true);
    fields_boolean(&fields, "live_fork", true);
    /* Hints about speed, in matters that the engine decides for itself. */
    fields_boolean(&fields, "prewarm", true);
    fields_boolean(&fields, "hugepages", true);
    const char *engine = fields_text(&fields, "engine", OPTIONAL);
    if (engine && engine_named(engine) == ENGINE_KINDS)
        fields_reject(&fields, "engine", "must be \"process\" or \"microvm\"");
    scoped_options struct sandbox_options options = {.spec.size = native_read_size(&fields)};
    if (read_options(&fields, &options) < 0)
        return error_result(err);

    struct snapshot *from = call_snapshot(call, tag, err);
    if (from && engine)
        from = snapshot_for_engine(from, engine_named(engine), err);
    if (!from || native_check_size(from, options.spec.size, err) < 0)
        return error_result(err);
    return call_await(call, sandbox_create(from, &options, on_children, call, err), err);
}

int native_fork(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    scoped_options struct sandbox_options options = {0};
    if (read_options(&fields, &options) < 0)
        return error_result(err);

    struct sandbox *source = call_sandbox(call, err);
    return call_await(call, source ? sandbox_fork(source, &options, on_children, call, err) : NULL, err);
}

int native_list(struct call *call, struct error *err)
{
    (void)err;
    cJSON *list = cJSON_CreateArray();
    for (struct sandbox *sandbox = sandbox_first(call->api->core); sandbox; sandbox = sandbox_next(sandbox))
        cJSON_AddItemToArray(list, sandbox_json(call->api, sandbox_info(sandbox)));
    call_reply(call, 200, list);
    return 0;
}

int native_get(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call_any_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    call_reply(call, 200, sandbox_json(call->api, sandbox_info(sandbox)));
    return 0;
}

static void on_changed(void *context, const struct error *failure)
{
    struct call *call = context;
    struct error err;
    if (call_settle_engine(call, failure) && native_get(call, &err) < 0)
        call_fail(call, &err);
}

int native_pause(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    bool files_only = !fields_boolean(&fields, "memory", true);
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : call_any_sandbox(call, err);
    return call_await(call, sandbox ? sandbox_pause(sandbox, files_only, on_changed, call, err) : NULL, err);
}

int native_resume(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    struct resume_options options = {.files_only = !fields_boolean(&fields, "memory", true)};
    options.timeout_ms = 1000 * fields_integer(&fields, "timeout_secs", 1, MAX_TIMEOUT_SECONDS, 0);
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : call_any_sandbox(call, err);
    return call_await(call, sandbox ? sandbox_resume(sandbox, &options, on_changed, call, err) : NULL, err);
}

int native_roll_back(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *tag = fields_text(&fields, "snapshot_tag", REQUIRED);
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : call_any_sandbox(call, err);
    struct snapshot *to = sandbox ? call_snapshot(call, tag, err) : NULL;
    return call_await(call, to ? sandbox_roll_back(sandbox, to, on_changed, call, err) : NULL, err);
}
