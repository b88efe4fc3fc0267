/* Every method of the socket. Params come as an array, and get their names here. */
#include "api/legacy/legacy.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>

#define DATA_PARAM "data"

struct list legacy_sessions = {&legacy_sessions, &legacy_sessions};

#define METHOD(name, handler, access, ...) \
    { \
        .route = {NULL, name, handler, BODY_JSON, access}, .positions = { __VA_ARGS__ } \
    }

static const struct method methods[] = {
    METHOD("process_subscribe", legacy_process_subscribe, WAKING, "event", "id"),
    METHOD("process_unsubscribe", legacy_unsubscribe, GUARDED, "subscription"),
    METHOD("process_start", legacy_process_start, WAKING, "id", "cmd", "envVars", "cwd"),
    METHOD("process_stdin", legacy_process_stdin, WAKING, "id", DATA_PARAM),
    METHOD("process_kill", legacy_process_kill, WAKING, "id"),

    METHOD("terminal_subscribe", legacy_terminal_subscribe, WAKING, "event", "id"),
    METHOD("terminal_unsubscribe", legacy_unsubscribe, GUARDED, "subscription"),
    METHOD("terminal_start", legacy_terminal_start, WAKING, "id", "cols", "rows", "envVars", "cmd", "cwd"),
    METHOD("terminal_data", legacy_terminal_data, WAKING, "id", DATA_PARAM),
    METHOD("terminal_resize", legacy_terminal_resize, WAKING, "id", "cols", "rows"),
    METHOD("terminal_destroy", legacy_terminal_destroy, WAKING, "id"),

    METHOD("filesystem_subscribe", legacy_watch_dir, WAKING, "event", "path"),
    METHOD("filesystem_unsubscribe", legacy_unsubscribe, GUARDED, "subscription"),
    METHOD("filesystem_list", legacy_list, WAKING, "path"),
    METHOD("filesystem_read", legacy_read, WAKING, "path"),
    METHOD("filesystem_readBase64", legacy_read_base64, WAKING, "path"),
    METHOD("filesystem_write", legacy_write, WAKING, "path", DATA_PARAM),
    METHOD("filesystem_writeBase64", legacy_write_base64, WAKING, "path", "base64"),
    METHOD("filesystem_makeDir", legacy_make_dir, WAKING, "path"),
    METHOD("filesystem_remove", legacy_remove, WAKING, "path"),

    METHOD("codeSnippet_subscribe", legacy_scan_ports, GUARDED, "event"),
    METHOD("codeSnippet_unsubscribe", legacy_unsubscribe, GUARDED, "subscription"),
    {.route = {0}},
};

static bool holds_nul(const cJSON *value)
{
    for (const cJSON *member = value->child; member; member = member->next)
        if ((member->string && strstr(member->string, JSON_NUL)) || holds_nul(member))
            return true;
    return cJSON_IsString(value) && strstr(value->valuestring, JSON_NUL);
}

static int name_params(struct call *call, struct error *err)
{
    scoped_json cJSON *given = call->json;
    call->json = cJSON_CreateObject();
    call->id = xstrdup(call_session(call)->sandbox_id);
    if (given && !cJSON_IsArray(given))
        return error_set(err, EINVAL, "\"params\" must be an array");
    const char *const *names = call_method(call)->positions;
    for (size_t i = 0; given && given->child; i++) {
        if (!names[i])
            return error_set(err, EINVAL, "%s takes at most %zu params", call->route->pattern, i);
        if (!text_equal(names[i], DATA_PARAM) && holds_nul(given->child))
            return error_set(err, EINVAL, "\"%s\" cannot hold NUL", names[i]);
        cJSON_AddItemToObject(call->json, names[i], cJSON_DetachItemFromArray(given, 0));
    }
    return 0;
}

int legacy_open_session(struct call *call, struct error *err)
{
    static const struct protocol protocol = {
        .methods = methods,
        .prepare = name_params,
        .parse = json_parse_with_nul,
        .empty_result = cJSON_CreateNull,
        .salvages_ids = true,
        .max_message_mib = (size_t)2 * LEGACY_MAX_FILE_MIB,
        .max_queued_mib = 256,
    };
    return session_open(call, &protocol, &legacy_sessions, err);
}

void legacy_read_data(struct fields *fields, struct buffer *data)
{
    json_restore_nul(data, fields_text(fields, DATA_PARAM, REQUIRED));
}

void legacy_reply_empty(void *context, const struct error *failure)
{
    if (call_settle(context, failure))
        call_reply(context, 200, NULL);
}
