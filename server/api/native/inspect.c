/* A sandbox's changed files, and what it uses. */
#include "api/native/native.h"
#include "coppice/lineage.h"

#include <limits.h>
#include <string.h>

static const char *const change_names[] = {
    [CHANGE_NONE] = "unchanged",
    [CHANGE_ADDED] = "added",
    [CHANGE_MODIFIED] = "modified",
    [CHANGE_DELETED] = "deleted",
};

static const char *const type_names[] = {
    [FILE_REGULAR] = "file",
    [FILE_DIRECTORY] = "directory",
    [FILE_SYMLINK] = "symlink",
    [FILE_OTHER] = "other",
};

/* Like call_settle, but asks again if a pause, a resume or a rollback got in between. */
static bool settle(struct call *call, const struct error *failure)
{
    if (!failure || failure->code != ERROR_SANDBOX_ENDED)
        return call_settle(call, failure);
    struct error err;
    call->operation = NULL;
    if (call->route->handler(call, &err) < 0)
        call_fail(call, &err);
    return false;
}

static void on_changes(void *context, const struct diff *diff, const struct error *failure)
{
    if (!settle(context, failure))
        return;
    cJSON *json = cJSON_CreateObject(), *changes = cJSON_AddArrayToObject(json, "changes");
    for (size_t i = 0; i < diff->count; i++) {
        const struct file_change *change = &diff->changes[i];
        cJSON *item = cJSON_CreateObject();
        json_add_text(item, "path", change->path);
        json_add_text(item, "change", change_names[change->kind]);
        json_add_text(item, "type", type_names[change->type]);
        json_add_integer(item, "size", (int64_t)change->size_bytes);
        cJSON_AddItemToArray(changes, item);
    }
    cJSON_AddBoolToObject(json, "truncated", diff->truncated);
    call_reply(context, 200, json);
}

static void on_file_diff(void *context, const struct diff *diff, const struct error *failure)
{
    struct call *call = context;
    if (!settle(call, failure))
        return;
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "path", query_get(&call->http->query, "path"));
    json_add_text(json, "change", change_names[diff->kind]);
    cJSON_AddBoolToObject(json, "binary", diff->binary);
    cJSON_AddBoolToObject(json, "truncated", diff->truncated);
    json_add_bytes(json, "diff", diff->text.data, diff->text.length);
    call_reply(call, 200, json);
}

int native_diff(struct call *call, struct error *err)
{
    const struct query *query = &call->http->query;
    const char *path = query_get(query, "path");
    if (query->count > (path ? 1 : 0))
        return error_set(err, EINVAL, "the only query argument is \"path\"");
    if (path && strlen(path) >= PATH_MAX)
        return error_set(err, EINVAL, "the path is longer than %d bytes", PATH_MAX - 1);
    struct sandbox *sandbox = call_any_sandbox(call, err);
    diff_callback *done = path ? on_file_diff : on_changes;
    return call_await(call, sandbox ? sandbox_diff(sandbox, path, done, call, err) : NULL, err);
}

static void on_usage(void *context, const struct usage *usage, const struct error *failure)
{
    if (!settle(context, failure))
        return;
    cJSON *json = cJSON_CreateObject();
    json_add_integer(json, "private_bytes", (int64_t)usage->private_bytes);
    json_add_integer(json, "shared_bytes", (int64_t)usage->shared_bytes);
    json_add_integer(json, "cpu_ms", (int64_t)usage->cpu_ms);
    json_add_integer(json, "disk_bytes", (int64_t)usage->disk_bytes);
    json_add_integer(json, "processes", (int64_t)usage->processes);
    call_reply(context, 200, json);
}

int native_usage(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call_sandbox(call, err);
    return call_await(call, sandbox ? sandbox_measure(sandbox, on_usage, call, err) : NULL, err);
}
