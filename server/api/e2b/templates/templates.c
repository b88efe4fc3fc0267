/* Changing templates' names and tags. There is one team, so every template is its own and none is public. */
#include "api/e2b/e2b.h"
#include "coppice/memory.h"
#include "coppice/snapshot.h"
#include "coppice/template.h"
#include "coppice/text.h"

#include <string.h>

cJSON *e2b_template_json(const struct template_info *template)
{
    const char *name = template->name;
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "templateID", template->id);
    json_add_text(json, "buildID", template->build_id);
    cJSON_AddFalseToObject(json, "public");
    cJSON_AddItemToObject(json, "names", cJSON_CreateStringArray(&name, 1));
    cJSON_AddItemToObject(json, "aliases", cJSON_CreateStringArray(&name, 1));
    return json;
}

/* A name with no tag stands for any of its builds. */
static const struct snapshot_info *find_template(struct call *call, struct error *err)
{
    struct snapshot *found = template_next_build(call->api->core, call->id, NULL);
    found = found ? found : call_snapshot(call, call->id, err);
    return found ? snapshot_info(found) : NULL;
}

int e2b_find_alias(struct call *call, struct error *err)
{
    const struct snapshot_info *found = find_template(call, err);
    if (!found)
        return error_result(err);
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "templateID", found->template ? found->template->id : found->id);
    cJSON_AddFalseToObject(json, "public");
    call_reply(call, 200, json);
    return 0;
}

static void free_reply(void *reply)
{
    cJSON_Delete(reply);
}

static void on_changed(void *context, const struct error *failure)
{
    struct call *call = context;
    if (!call_settle(call, failure))
        return;
    cJSON *reply = take_pointer(&call->state);
    call_reply(call, reply ? 201 : 204, reply);
}

int e2b_add_tags(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *target = fields_text(&fields, "target", REQUIRED);
    size_t count = 0;
    scoped_free const char **tags = fields_texts(&fields, "tags", 0, &count);
    struct snapshot *build = fields_close(&fields) < 0 ? NULL : call_snapshot(call, target, err);
    if (!build || call_await(call, template_add_tags(build, tags, count, on_changed, call, err), err) < 0)
        return error_result(err);

    call->state = cJSON_CreateObject();
    call->free_state = free_reply;
    json_add_text(call->state, "buildID", snapshot_info(build)->template->build_id);
    cJSON *given = cJSON_AddArrayToObject(call->state, "tags");
    for (size_t i = 0; i < count; i++) {
        const char *colon = strchr(tags[i], ':');
        cJSON_AddItemToArray(given, cJSON_CreateString(colon ? colon + 1 : tags[i]));
    }
    return 0;
}

int e2b_remove_tags(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *name = fields_text(&fields, "name", REQUIRED);
    size_t count = 0;
    scoped_free const char **tags = fields_texts(&fields, "tags", 0, &count);
    if (!count)
        fields_reject(&fields, "tags", "must name at least one tag");
    if (fields_close(&fields) < 0)
        return error_result(err);
    return call_await(call, template_remove_tags(call->api->core, name, tags, count, on_changed, call, err),
                      err);
}

/* NAME removes a template, and NAME:TAG one of its tags. */
int e2b_delete_template(struct call *call, struct error *err)
{
    const struct snapshot_info *found = find_template(call, err);
    if (!found)
        return error_result(err);
    const char *colon = strchr(call->id, ':'), *tag = colon ? colon + 1 : NULL;
    if (!found->template || text_equal(call->id, found->id) || text_equal(tag, found->template->build_id))
        return e2b_delete_snapshot(call, err);
    return call_await(
        call,
        template_remove_tags(call->api->core, found->template->id, &tag, tag ? 1 : 0, on_changed, call, err),
        err);
}

int e2b_update_template(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    fields_unsupported(&fields, "public");
    const struct snapshot_info *found = fields_close(&fields) < 0 ? NULL : find_template(call, err);
    if (!found)
        return error_result(err);
    if (!found->template)
        return error_set(err, EINVAL, "%s is a snapshot, not a template", found->id);
    call_reply(call, 200, e2b_template_json(found->template));
    return 0;
}
