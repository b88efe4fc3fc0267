/* Building a template: announce it, start it, and poll its status and log. */
#include "api/common/route.h"
#include "api/e2b/e2b.h"
#include "coppice/memory.h"
#include "coppice/snapshot.h"
#include "coppice/template.h"
#include "coppice/text.h"

#define MAX_PAGE_LINES 1000

int e2b_request_build(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *alias = fields_text(&fields, "alias", OPTIONAL);
    const char *name = fields_text(&fields, "name", alias ? OPTIONAL : REQUIRED);
    size_t count = 0;
    scoped_free const char **tags = fields_texts(&fields, "tags", 0, &count);
    struct sandbox_size size = e2b_read_size(&fields, "cpuCount", "memoryMB");
    struct sandbox_size max_size = e2b_read_size(&fields, "maxCpuCount", "maxMemoryMB");
    if (max_size.cpus && max_size.cpus < size.cpus)
        fields_reject(&fields, "maxCpuCount", "must be at least \"cpuCount\"");
    if (max_size.memory_mib && max_size.memory_mib < size.memory_mib)
        fields_reject(&fields, "maxMemoryMB", "must be at least \"memoryMB\"");
    int64_t disk = fields_integer(&fields, "minFreeDiskMb", 0, INT32_MAX, 0);
    if (fields_close(&fields) < 0 || call_check_ready(call, err) < 0)
        return error_result(err);
    struct build *build =
        build_request(call->api->core, name ? name : alias, tags, count, size, max_size, err);
    if (!build)
        return error_result(err);
    if (size.cpus > call->api->cpu_count || size.memory_mib > call->api->memory_mib ||
        (!engine_can_shrink(build_info(build)->template.engine) && (size.cpus || size.memory_mib)))
        build_warn(build, "The server's own limits on CPU and memory take the place of those asked for");
    if (disk)
        build_warn(build, "A disk size for one template is not supported: the server's limit applies");

    const struct template_info *template = &build_info(build)->template;
    cJSON *json = e2b_template_json(template), *given = cJSON_AddArrayToObject(json, "tags");
    for (size_t i = 0; i < template->tags.count; i++)
        cJSON_AddItemToArray(given, cJSON_CreateString(template->tags.items[i].key));
    call_reply(call, 202, json);
    return 0;
}

char *e2b_template_in_path(const struct call *call)
{
    char *id = NULL;
    if (!route_matches("/templates/*/+", call->http->path, &id))
        route_matches("/v2/templates/*/+", call->http->path, &id);
    if (id)
        url_decode(id, false);
    return id;
}

static struct build *find_build(struct call *call, struct error *err)
{
    scoped_free char *template_id = e2b_template_in_path(call);
    struct build *build = build_find(call->api->core, call->id);
    if (build && text_equal(template_id, build_info(build)->template.id))
        return build;
    error_describe(err, ENOENT, "build \"%.100s\" was not found", call->id);
    return NULL;
}

static int read_step(const cJSON *json, struct build_step *step, struct error *err)
{
    struct fields fields = fields_open(json, "a step", err);
    fields.ignores_unknown = true;
    const char *type = fields_text(&fields, "type", REQUIRED);
    while (step->kind < STEP_KINDS && !text_equal(type, step_kind_name(step->kind)))
        step->kind++;
    if (step->kind == STEP_KINDS)
        fields_reject(&fields, "type", "must be RUN, COPY, ENV, WORKDIR or USER");
    step->args = fields_texts(&fields, "args", 0, &step->arg_count);
    step->files_hash = fields_text(&fields, "filesHash", OPTIONAL);
    step->force = fields_boolean(&fields, "force", false);
    return fields_close(&fields);
}

static void free_steps(struct build_recipe *recipe)
{
    for (size_t i = 0; i < recipe->step_count; i++)
        free((void *)recipe->steps[i].args);
    free(recipe->steps);
}

static void read_registry(struct fields *parent, struct build_recipe *recipe)
{
    struct fields fields = fields_object(parent, "fromImageRegistry", OPTIONAL);
    if (!fields.object)
        return;
    if (!text_equal(fields_text(&fields, "type", REQUIRED), "registry"))
        fields_reject(&fields, "type",
                      "is not supported unless it is \"registry\": give a user name and a password");
    recipe->username = fields_text(&fields, "username", REQUIRED);
    recipe->password = fields_text(&fields, "password", REQUIRED);
    fields_close(&fields);
}

static const char *read_unless_empty(struct fields *fields, const char *name)
{
    const char *text = fields_text(fields, name, OPTIONAL);
    return text && *text ? text : NULL;
}

int e2b_start_build(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    scoped(free_steps) struct build_recipe recipe = {.force = fields_boolean(&fields, "force", false)};
    recipe.from_image = read_unless_empty(&fields, "fromImage");
    recipe.from_template = read_unless_empty(&fields, "fromTemplate");
    recipe.start_command = read_unless_empty(&fields, "startCmd");
    recipe.ready_command = read_unless_empty(&fields, "readyCmd");
    recipe.pack = fields_text(&fields, "pack", OPTIONAL);
    read_registry(&fields, &recipe);
    const cJSON *steps = fields_value(&fields, "steps"), *step;
    if (steps && !cJSON_IsArray(steps))
        fields_reject(&fields, "steps", "must be an array");
    if (fields_close(&fields) < 0)
        return error_result(err);
    recipe.steps = xcalloc((size_t)cJSON_GetArraySize(steps), sizeof *recipe.steps);
    cJSON_ArrayForEach (step, steps)
        if (read_step(step, &recipe.steps[recipe.step_count++], err) < 0)
            return error_wrap(err, "step %zu", recipe.step_count);

    struct build *build = find_build(call, err);
    if (!build || build_start(build, &recipe, err) < 0)
        return error_result(err);
    call_reply(call, 202, NULL);
    return 0;
}

/* The SDKs find the line of the user's program by it. */
static void add_step(cJSON *json, const struct build_info *build, size_t step)
{
    scoped_free char *number = xasprintf("%zu", step);
    const char *later = step > build->step_count ? "finalize" : number;
    json_add_text(json, "step", step ? later : "base");
}

const char *e2b_build_status_name(enum build_status status)
{
    static const char *const names[] = {[BUILD_WAITING] = "waiting",
                                        [BUILD_RUNNING] = "building",
                                        [BUILD_READY] = "ready",
                                        [BUILD_FAILED] = "error"};
    return names[status];
}

struct log_filter {
    int64_t offset, limit; /* in lines that pass */
    int64_t from_ms, until_ms;
    bool is_backward;
    bool wants_info, wants_warnings;
};

static int read_log_filter(const struct call *call, struct log_filter *filter, struct error *err)
{
    const char *level = query_get(&call->http->query, "level"),
               *direction = query_get(&call->http->query, "direction");
    *filter = (struct log_filter){
        .limit = MAX_PAGE_LINES, .until_ms = INT64_MAX, .is_backward = text_equal(direction, "backward")};
    filter->wants_info = !level || text_equal(level, "debug") || text_equal(level, "info");
    filter->wants_warnings = filter->wants_info || text_equal(level, "warn");
    if (!filter->wants_warnings && !text_equal(level, "error"))
        return error_set(err, EINVAL, "\"level\" must be debug, info, warn or error");
    if (direction && !filter->is_backward && !text_equal(direction, "forward"))
        return error_set(err, EINVAL, "\"direction\" must be forward or backward");
    if (e2b_query_integer(call, "logsOffset", 0, INT32_MAX, &filter->offset, err) < 0 ||
        e2b_query_integer(call, "limit", 0, MAX_PAGE_LINES, &filter->limit, err) < 0)
        return error_result(err);
    return e2b_query_integer(call, "cursor", 0, INT64_MAX,
                             filter->is_backward ? &filter->until_ms : &filter->from_ms, err);
}

static cJSON *log_json(const struct build_info *build, struct log_filter filter)
{
    cJSON *entries = cJSON_CreateArray();
    for (size_t i = 0; i < build->line_count && filter.limit; i++) {
        const struct build_line *line = &build->lines[filter.is_backward ? build->line_count - 1 - i : i];
        if (!(line->is_warning ? filter.wants_warnings : filter.wants_info) ||
            line->time_ms < filter.from_ms || line->time_ms > filter.until_ms || filter.offset-- > 0)
            continue;
        filter.limit--;
        cJSON *entry = cJSON_CreateObject();
        json_add_text(entry, "timestamp", timestamp_format(line->time_ms).text);
        json_add_text(entry, "level", line->is_warning ? "warn" : "info");
        json_add_text(entry, "message", line->text);
        add_step(entry, build, line->step);
        cJSON_AddItemToArray(entries, entry);
    }
    return entries;
}

/* A build outlasts its log. The result borrows from it. */
static int recall_build(struct call *call, struct build_info *ret, struct error *err)
{
    struct build *build = find_build(call, err);
    scoped_free char *template_id = e2b_template_in_path(call);
    scoped_free char *reference = xasprintf("%s:%s", template_id, call->id);
    struct snapshot *kept = snapshot_find(call->api->core, reference);
    const struct template_info *template = kept ? snapshot_info(kept)->template : NULL;
    if (!build && !template)
        return error_result(err);
    *ret = build ? *build_info(build) : (struct build_info){.template = *template, .status = BUILD_READY};
    return 0;
}

int e2b_build_status(struct call *call, struct error *err)
{
    struct log_filter filter;
    struct build_info build;
    if (read_log_filter(call, &filter, err) < 0 || recall_build(call, &build, err) < 0)
        return error_result(err);
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "templateID", build.template.id);
    json_add_text(json, "buildID", build.template.build_id);
    json_add_text(json, "status", e2b_build_status_name(build.status));
    if (*build.files_hash)
        json_add_text(json, "filesHash", build.files_hash);
    cJSON_AddArrayToObject(json, "logs");
    cJSON_AddItemToObject(json, "logEntries", log_json(&build, filter));
    if (build.status == BUILD_FAILED) {
        cJSON *reason = cJSON_AddObjectToObject(json, "reason");
        json_add_text(reason, "message", build.failure.message);
        add_step(reason, &build, build.step);
    }
    call_reply(call, 200, json);
    return 0;
}

int e2b_build_logs(struct call *call, struct error *err)
{
    struct log_filter filter;
    struct build_info build;
    if (read_log_filter(call, &filter, err) < 0 || recall_build(call, &build, err) < 0)
        return error_result(err);
    cJSON *json = cJSON_CreateObject();
    cJSON_AddItemToObject(json, "logs", log_json(&build, filter));
    call_reply(call, 200, json);
    return 0;
}
