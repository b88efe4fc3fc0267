/* Describing templates and their builds. A ready build is a snapshot; the others are known until a restart.
 */
#include "api/e2b/control/paging.h"
#include "api/e2b/e2b.h"
#include "coppice/memory.h"
#include "coppice/snapshot.h"
#include "coppice/template.h"
#include "coppice/text.h"

#include <string.h>

#define MAX_UNPAGED_TEMPLATES (SNAPSHOT_MAX_KEPT + BUILD_MAX_REMEMBERED + BUILD_MAX_RUNNING)

/* Only the template, the status, the serial and the time of each are filled in. */
struct build_list {
    TABLE(struct build_info) all; /* by template, then oldest first */
};

/* A run of those, of one template. */
struct family {
    const struct build_info *first, *end;
};

static void build_list_free(struct build_list *list)
{
    free(list->all.rows);
}

static int compare_builds(const void *left, const void *right)
{
    const struct build_info *a = left, *b = right;
    int order = strcmp(a->template.id, b->template.id);
    return order ? order : (a->serial > b->serial) - (a->serial < b->serial);
}

static void offer_build(struct build_list *list, const char *name_or_id, struct build_info build)
{
    if (!name_or_id || text_equal(build.template.name, name_or_id) ||
        text_equal(build.template.id, name_or_id))
        *table_add(list->all) = build;
}

/* Those of the template that the call names, or else all. */
static int list_builds(struct call *call, struct build_list *list, struct error *err)
{
    if (call_check_ready(call, err) < 0)
        return error_result(err);
    struct core *core = call->api->core;
    for (struct snapshot *each = snapshot_first(core); each; each = snapshot_next(each)) {
        const struct snapshot_info *info = snapshot_info(each);
        if (info->template && info->template->tags.count)
            offer_build(list, call->id,
                        (struct build_info){.template = *info->template,
                                            .status = BUILD_READY,
                                            .serial = info->serial,
                                            .created_at_ms = info->created_at_ms});
    }
    for (struct build *each = NULL; (each = build_next(core, each));) {
        const struct build_info *info = build_info(each);
        scoped_free char *reference = xasprintf("%s:%s", info->template.id, info->template.build_id);
        /* One that is being committed is both. */
        if (info->status != BUILD_READY && !snapshot_find(core, reference))
            offer_build(list, call->id, *info);
    }
    if (!list->all.count)
        return error_set(err, ENOENT, "template \"%.200s\" was not found", call->id);
    qsort(list->all.rows, list->all.count, sizeof *list->all.rows, compare_builds);
    return 0;
}

static struct family family_from(const struct build_list *list, const struct build_info *first)
{
    struct family family = {first, first};
    while (family.end < list->all.rows + list->all.count &&
           text_equal(family.end->template.id, first->template.id))
        family.end++;
    return family;
}

/* NULL if there is none. A NULL tag stands for any. */
static const struct build_info *newest_of(struct family family, const char *tag, bool must_be_ready)
{
    for (const struct build_info *build = family.end; build-- > family.first;)
        if ((!tag || pairs_get(&build->template.tags, tag)) &&
            (!must_be_ready || build->status == BUILD_READY))
            return build;
    return NULL;
}

static void add_sizes(cJSON *json, const struct api *api, const struct template_info *template)
{
    e2b_add_size(json, api, template->engine, template->size);
    struct sandbox_size max = api_granted_size(api, template->engine, template->max_size);
    json_add_integer(json, "maxCpuCount", max.cpus);
    json_add_integer(json, "maxMemoryMB", max.memory_mib);
    json_add_text(json, "envdVersion", ENVD_VERSION);
}

static void add_tags(cJSON *tags, const struct build_info *build)
{
    for (size_t i = 0; build->status == BUILD_READY && i < build->template.tags.count; i++)
        cJSON_AddItemToArray(tags, cJSON_CreateString(build->template.tags.items[i].key));
}

static cJSON *build_json(struct call *call, const void *info)
{
    const struct build_info *build = info;
    int64_t updated_at_ms =
        build->line_count ? build->lines[build->line_count - 1].time_ms : build->created_at_ms;
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "buildID", build->template.build_id);
    json_add_text(json, "status", e2b_build_status_name(build->status));
    json_add_text(json, "createdAt", timestamp_format(build->created_at_ms).text);
    json_add_text(json, "updatedAt", timestamp_format(updated_at_ms).text);
    if (build->status == BUILD_READY || build->status == BUILD_FAILED)
        json_add_text(json, "finishedAt", timestamp_format(updated_at_ms).text);
    add_sizes(json, call->api, &build->template);
    add_tags(cJSON_AddArrayToObject(json, "tags"), build);
    return json;
}

static cJSON *template_json(struct call *call, const void *info)
{
    const struct family *family = info;
    const struct build_info *newest = family->end - 1, *ready = newest_of(*family, NULL, true);
    const struct build_info *usual = newest_of(*family, TEMPLATE_DEFAULT_TAG, true);
    const struct build_info *next_usual = newest_of(*family, TEMPLATE_DEFAULT_TAG, false);
    const struct template_info *shown = &(ready ? ready : newest)->template;
    cJSON *json = e2b_template_json(shown), *tags = cJSON_AddArrayToObject(json, "tags");
    for (const struct build_info *build = family->first; build < family->end; build++)
        add_tags(tags, build);
    if (usual)
        cJSON_AddItemToObject(json, "defaultBuild", build_json(call, usual));
    cJSON_AddBoolToObject(json, "isDefault", shown->is_stock);
    json_add_text(json, "buildStatus", e2b_build_status_name((next_usual ? next_usual : newest)->status));
    json_add_integer(json, "buildCount", family->end - family->first);
    json_add_text(json, "createdAt", timestamp_format(family->first->created_at_ms).text);
    json_add_text(json, "updatedAt", timestamp_format(newest->created_at_ms).text);
    add_sizes(json, call->api, shown);
    /* Required, and not counted. */
    json_add_integer(json, "spawnCount", 0);
    cJSON_AddNullToObject(json, "lastSpawnedAt");
    cJSON_AddNullToObject(json, "createdBy");
    return json;
}

enum which_templates {
    READY_TEMPLATES, /* all at once, oldest first */
    STOCK_TEMPLATES, /* likewise */
    PAGED_TEMPLATES,
};

static int list_templates(struct call *call, enum which_templates which, struct error *err)
{
    scoped(build_list_free) struct build_list list = {0};
    scoped(page_free) struct page page = {.limit = MAX_UNPAGED_TEMPLATES, .cursor = -1, .ascending = true};
    if ((which == PAGED_TEMPLATES && page_open(&page, &call->http->query, MAX_PAGE_ITEMS, err) < 0) ||
        list_builds(call, &list, err) < 0)
        return error_result(err);
    scoped_free struct family *families = xcalloc(list.all.count, sizeof *families);
    struct family *family = families;
    for (const struct build_info *first = list.all.rows; first < list.all.rows + list.all.count;
         first = family++->end) {
        *family = family_from(&list, first);
        if (which == PAGED_TEMPLATES ||
            (which == STOCK_TEMPLATES ? first->template.is_stock : !!newest_of(*family, NULL, true)))
            page_offer(&page, first->serial, family);
    }
    call_reply(call, 200, page_json(&page, call, template_json));
    return 0;
}

int e2b_list_templates(struct call *call, struct error *err)
{
    return list_templates(call, READY_TEMPLATES, err);
}

int e2b_list_stock_templates(struct call *call, struct error *err)
{
    return list_templates(call, STOCK_TEMPLATES, err);
}

int e2b_page_templates(struct call *call, struct error *err)
{
    return list_templates(call, PAGED_TEMPLATES, err);
}

/* Whether the argument, which may be repeated or a list with commas, is absent or has the word. */
static bool query_allows(const struct query *query, const char *name, const char *word)
{
    scoped_free char *wanted = xasprintf(",%s,", word);
    for (size_t i = 0; i < query->count; i++) {
        scoped_free char *words = xasprintf(",%s,", query->arguments[i].value);
        if (text_equal(query->arguments[i].name, name) && strstr(words, wanted))
            return true;
    }
    return !query_get(query, name);
}

static bool passes(const struct query *query, const struct build_info *build)
{
    bool has_tag = !query_get(query, "tags");
    for (size_t i = 0; build->status == BUILD_READY && i < build->template.tags.count; i++)
        has_tag |= query_allows(query, "tags", build->template.tags.items[i].key);
    return has_tag && query_allows(query, "statuses", e2b_build_status_name(build->status));
}

/* NULL after a failure. */
static cJSON *page_of_builds(struct call *call, struct build_list *list, struct error *err)
{
    scoped(page_free) struct page page = {0};
    if (e2b_check_query(call, "statuses, tags, limit, nextToken", err) < 0 ||
        page_open(&page, &call->http->query, MAX_PAGE_ITEMS, err) < 0 || list_builds(call, list, err) < 0)
        return NULL;
    table_for_each (build, list->all)
        if (passes(&call->http->query, build))
            page_offer(&page, build->serial, build);
    return page_json(&page, call, build_json);
}

int e2b_list_builds(struct call *call, struct error *err)
{
    scoped(build_list_free) struct build_list list = {0};
    cJSON *builds = page_of_builds(call, &list, err);
    if (!builds)
        return error_result(err);
    call_reply(call, 200, builds);
    return 0;
}

int e2b_get_template(struct call *call, struct error *err)
{
    scoped(build_list_free) struct build_list list = {0};
    cJSON *builds = page_of_builds(call, &list, err);
    if (!builds)
        return error_result(err);
    struct family family = family_from(&list, list.all.rows);
    cJSON *json = template_json(call, &family);
    cJSON_AddItemToObject(json, "builds", builds);
    call_reply(call, 200, json);
    return 0;
}
