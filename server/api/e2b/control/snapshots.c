/* E2B calls a snapshot NAME:TAG, or ID:default when it has no name. The core keeps it without ":default". */
#include "api/e2b/e2b.h"
#include "coppice/memory.h"
#include "coppice/snapshot.h"
#include "coppice/text.h"

#include <string.h>

cJSON *e2b_snapshot_json(const struct snapshot_info *snapshot)
{
    const char *name = snapshot->name ? snapshot->name : snapshot->id;
    scoped_free char *tagged = xasprintf("%s%s", name, strchr(name, ':') ? "" : DEFAULT_TAG);
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "snapshotID", tagged);
    cJSON *names = cJSON_AddArrayToObject(json, "names");
    if (snapshot->name)
        cJSON_AddItemToArray(names, json_string(name, strcspn(name, ":")));
    return json;
}

static void on_snapshot(void *context, const struct snapshot_info *snapshot, const struct error *failure)
{
    struct call *call = context;
    if (call_settle_engine(call, failure))
        call_reply(call, 201, e2b_snapshot_json(snapshot));
}

int e2b_snapshot(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *given = fields_text(&fields, "name", OPTIONAL);
    bool files_only = !fields_boolean(&fields, "memory", true);
    if (fields_close(&fields) < 0)
        return error_result(err);

    scoped_free char *name = given ? without_default_tag(given) : NULL;
    struct branch_options options = {.name = name, .move_name = true, .files_only = files_only};
    struct sandbox *source = e2b_running_sandbox(call, err);
    return call_await(call, source ? sandbox_branch(source, &options, on_snapshot, call, err) : NULL, err);
}

int e2b_delete_snapshot(struct call *call, struct error *err)
{
    struct snapshot *snapshot = call_snapshot(call, call->id, err);
    if (!snapshot || snapshot_delete(snapshot, err) < 0)
        return error_result(err);
    call_reply_recorded(call, 204, NULL);
    return 0;
}
