#include "api/native/native.h"
#include "coppice/snapshot.h"
#include "coppice/text.h"

#include <ctype.h>
#include <string.h>

#define MAX_TAG_LENGTH 64

cJSON *native_snapshot_json(const struct snapshot_info *snapshot)
{
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "tag", snapshot->name ? snapshot->name : snapshot->id);
    json_add_text(json, "id", snapshot->id);
    json_add_integer(json, "created_at_unix", snapshot->created_at_ms / 1000);
    if (snapshot->source_id)
        json_add_text(json, "branched_from", snapshot->source_id);
    json_add_text(json, "status", "ready");
    /* These four are forkd's, with its types. The layout of the data folder is private. */
    json_add_text(json, "dir", "");
    cJSON_AddTrueToObject(json, "bootable");
    json_add_integer(json, "diff_physical_bytes", (int64_t)snapshot->stored_bytes);
    json_add_integer(json, "pause_ms", (snapshot->pause_us + 999) / 1000);
    json_add_text(json, "engine", engine_name(snapshot->engine));
    json_add_integer(json, "pause_us", snapshot->pause_us);
    json_add_integer(json, "memory_bytes", (int64_t)snapshot->memory_bytes);
    json_add_integer(json, "stored_bytes", (int64_t)snapshot->stored_bytes);
    return json;
}

bool native_is_valid_tag(const char *tag)
{
    for (const char *c = tag; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr(c == tag ? "_" : "._-", *c))
            return false;
    return *tag && strlen(tag) <= MAX_TAG_LENGTH;
}

static void on_branched(void *context, const struct snapshot_info *snapshot, const struct error *failure)
{
    struct call *call = context;
    if (call_settle_engine(call, failure))
        call_reply(call, 201, native_snapshot_json(snapshot));
}

int native_branch(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    struct branch_options options = {.name = fields_text(&fields, "tag", OPTIONAL)};
    options.files_only = !fields_boolean(&fields, "memory", true);
    if (options.name && !native_is_valid_tag(options.name))
        fields_reject(&fields, "tag", TAG_RULE);
    /* forkd's modes trade pause for set-up and give the same snapshot. There is one way here. */
    const char *mode = fields_text(&fields, "mode", OPTIONAL);
    if (mode && !text_equal(mode, "full") && !text_equal(mode, "diff") && !text_equal(mode, "live"))
        fields_reject(&fields, "mode", "must be \"full\", \"diff\" or \"live\"");
    bool diff = fields_boolean(&fields, "diff", false);
    /* Every reply has the size of the difference, in stored_bytes. */
    bool measure_diff = fields_boolean(&fields, "measure_diff", false);
    if (diff && (mode || measure_diff))
        fields_reject(&fields, "diff", "cannot be given with \"mode\" or \"measure_diff\"");
    if (fields_boolean(&fields, "live", false) && (mode || diff || measure_diff))
        fields_reject(&fields, "live", "cannot be given with \"mode\", \"diff\" or \"measure_diff\"");
    /* A branch shares what it can with its parent whether or not that is named. */
    const char *parent = fields_text(&fields, "parent_tag", OPTIONAL);
    /* A client that would poll until the snapshot is ready finds that it already is. */
    fields_boolean(&fields, "wait", true);
    if (fields_close(&fields) < 0)
        return error_result(err);

    struct sandbox *source = call_sandbox(call, err);
    const struct sandbox_info *info = source ? sandbox_info(source) : NULL;
    if (info && parent && !text_equal(parent, info->spec.template_name) &&
        !text_equal(parent, info->spec.template_id))
        return error_set(err, EINVAL, "\"parent_tag\" must be the sandbox's own \"snapshot_tag\"");
    return call_await(call, source ? sandbox_branch(source, &options, on_branched, call, err) : NULL, err);
}

int native_list_snapshots(struct call *call, struct error *err)
{
    (void)err;
    cJSON *list = cJSON_CreateArray();
    for (struct snapshot *each = snapshot_first(call->api->core); each; each = snapshot_next(each))
        cJSON_AddItemToArray(list, native_snapshot_json(snapshot_info(each)));
    call_reply(call, 200, list);
    return 0;
}

int native_describe_snapshot(struct call *call, struct error *err)
{
    struct snapshot *snapshot = call_snapshot(call, call->id, err);
    if (!snapshot)
        return error_result(err);
    const struct snapshot_info *info = snapshot_info(snapshot);
    cJSON *json = native_snapshot_json(info);
    json_add_integer(json, "memory_logical_bytes", (int64_t)info->memory_bytes);
    json_add_integer(json, "memory_physical_bytes", (int64_t)info->stored_bytes);
    json_add_integer(json, "vmstate_bytes", 0); /* no file of its own here */
    /* forkd's chains are of snapshots that break when their parent is deleted. None here does. */
    json_add_integer(json, "chain_depth", 0);
    cJSON_AddArrayToObject(json, "ancestors");
    cJSON_AddArrayToObject(json, "dependents");
    call_reply(call, 200, json);
    return 0;
}

int native_delete_snapshot(struct call *call, struct error *err)
{
    struct snapshot *snapshot = call_snapshot(call, call->id, err);
    if (!snapshot || snapshot_delete(snapshot, err) < 0)
        return error_result(err);
    call_reply_recorded(call, 204, NULL);
    return 0;
}
