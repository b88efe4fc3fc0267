/* Describing a template's tags. Only a tag's present build is kept, so each has one assignment. */
#include "api/e2b/control/paging.h"
#include "api/e2b/e2b.h"
#include "coppice/memory.h"
#include "coppice/snapshot.h"
#include "coppice/template.h"
#include "coppice/text.h"

#include <inttypes.h>
#include <string.h>

#define USUAL_GROUPS 25

struct tag {
    const char *name, *assigned_at;
    const struct snapshot_info *build;
};

struct tags {
    TABLE(struct tag) list;
};

#define scoped_tags scoped(tags_free)

static void tags_free(struct tags *tags)
{
    free(tags->list.rows);
}

static int find_tags(struct call *call, const char *name_or_id, struct tags *tags, struct error *err)
{
    if (call_check_ready(call, err) < 0)
        return error_result(err);
    struct core *core = call->api->core;
    /* It may come with a tag, or be a build's own ID. */
    const struct snapshot *named = snapshot_find(core, name_or_id);
    const struct template_info *template = named ? snapshot_info(named)->template : NULL;
    if (named && !template)
        return error_set(err, EINVAL, "%s is a snapshot, not a template", snapshot_info(named)->id);
    for (struct snapshot *each = NULL;
         (each = template_next_build(core, template ? template->id : name_or_id, each));) {
        const struct snapshot_info *build = snapshot_info(each);
        const struct pairs *given = &build->template->tags;
        for (size_t i = 0; i < given->count; i++)
            *table_add(tags->list) = (struct tag){given->items[i].key, given->items[i].value, build};
    }
    return tags->list.count ? 0 : error_set(err, ENOENT, "template \"%.200s\" was not found", name_or_id);
}

static const struct tag *tag_named(const struct tags *tags, const char *name)
{
    table_for_each (tag, tags->list)
        if (text_equal(tag->name, name))
            return tag;
    return NULL;
}

static cJSON *assignments_json(const struct tag *tag)
{
    cJSON *list = cJSON_CreateArray();
    if (!tag)
        return list;
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "assignmentId", tag->build->template->build_id);
    json_add_text(json, "buildId", tag->build->template->build_id);
    json_add_text(json, "assignedAt", tag->assigned_at);
    json_add_text(json, "buildCreatedAt", timestamp_format(tag->build->created_at_ms).text);
    json_add_text(json, "buildFinishedAt", timestamp_format(tag->build->created_at_ms).text);
    cJSON_AddItemToArray(list, json);
    return list;
}

int e2b_list_tags(struct call *call, struct error *err)
{
    scoped_tags struct tags tags = {0};
    if (find_tags(call, call->id, &tags, err) < 0)
        return error_result(err);
    cJSON *list = cJSON_CreateArray();
    table_for_each (tag, tags.list) {
        cJSON *json = cJSON_CreateObject();
        json_add_text(json, "tag", tag->name);
        json_add_text(json, "buildID", tag->build->template->build_id);
        json_add_text(json, "createdAt", tag->assigned_at);
        cJSON_AddItemToArray(list, json);
    }
    call_reply(call, 200, list);
    return 0;
}

int e2b_count_tags(struct call *call, struct error *err)
{
    scoped_tags struct tags tags = {0};
    if (find_tags(call, call->id, &tags, err) < 0)
        return error_result(err);
    cJSON *json = cJSON_CreateObject();
    json_add_integer(json, "total", tags.list.count);
    call_reply(call, 200, json);
    return 0;
}

int e2b_check_tag(struct call *call, struct error *err)
{
    const char *name = query_get(&call->http->query, "tag");
    scoped_tags struct tags tags = {0};
    if (!name)
        return error_set(err, EINVAL, "the query argument \"tag\" is required");
    if (find_tags(call, call->id, &tags, err) < 0)
        return error_result(err);
    cJSON *json = cJSON_CreateObject();
    cJSON_AddBoolToObject(json, "exists", tag_named(&tags, name) != NULL);
    json_add_text(json, "normalizedTag", name);
    call_reply(call, 200, json);
    return 0;
}

int e2b_list_assignments(struct call *call, struct error *err)
{
    scoped_free char *template = e2b_template_in_path(call);
    scoped_tags struct tags tags = {0};
    if (find_tags(call, template, &tags, err) < 0)
        return error_result(err);
    cJSON *json = cJSON_CreateObject();
    cJSON_AddItemToObject(json, "data", assignments_json(tag_named(&tags, call->id)));
    cJSON_AddNullToObject(json, "nextCursor");
    call_reply(call, 200, json);
    return 0;
}

static int compare_tags(const void *left, const void *right, void *sort)
{
    const struct tag *a = left, *b = right;
    int order = text_after(sort, "latest") ? strcmp(a->assigned_at, b->assigned_at) : 0;
    order = order ? order : strcmp(a->name, b->name);
    return strstr(sort, "desc") ? -order : order;
}

/* The cursor is the number of matching tags before the page. */
int e2b_group_tags(struct call *call, struct error *err)
{
    const struct query *query = &call->http->query;
    const char *search = query_get(query, "search"), *sort = query_get(query, "sort");
    sort = sort ? sort : "latest_desc";
    if (!text_equal(sort, "latest_desc") && !text_equal(sort, "latest_asc") &&
        !text_equal(sort, "name_desc") && !text_equal(sort, "name_asc"))
        return error_set(err, EINVAL, "\"sort\" must be latest_desc, latest_asc, name_desc or name_asc");
    int64_t limit = USUAL_GROUPS, skipped = 0, matches = 0;
    scoped_tags struct tags tags = {0};
    if (e2b_query_integer(call, "tagsLimit", 1, MAX_PAGE_ITEMS, &limit, err) < 0 ||
        e2b_query_integer(call, "tagsCursor", 0, INT32_MAX, &skipped, err) < 0 ||
        find_tags(call, call->id, &tags, err) < 0)
        return error_result(err);
    qsort_r(tags.list.rows, tags.list.count, sizeof *tags.list.rows, compare_tags, (void *)sort);

    cJSON *json = cJSON_CreateObject(), *groups = cJSON_AddArrayToObject(json, "tags");
    table_for_each (tag, tags.list) {
        if ((search && !strcasestr(tag->name, search)) || ++matches <= skipped || matches > skipped + limit)
            continue;
        cJSON *group = cJSON_CreateObject();
        json_add_text(group, "tag", tag->name);
        cJSON_AddItemToObject(group, "assignments", assignments_json(tag));
        cJSON_AddFalseToObject(group, "hasMore");
        cJSON_AddItemToArray(groups, group);
    }
    scoped_free char *cursor = xasprintf("%" PRId64, skipped + limit);
    json_add_text(json, "nextCursor", matches > skipped + limit ? cursor : NULL);
    call_reply(call, 200, json);
    return 0;
}
