/* A sandbox's lineage (its states, commands and output) as E2B's logs. */
#include "api/e2b/e2b.h"
#include "coppice/embed.h"
#include "coppice/feed.h"
#include "coppice/lineage.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>

#define MAX_ENTRIES 1000

EMBED_FILE(logs_sql, "server/api/e2b/control/logs.sql");

static const char *const levels[] = {"debug", "info", "warn", "error"};

enum column {
    COLUMN_TIME_MS,
    COLUMN_LEVEL,
    COLUMN_LOGGER,
    COLUMN_MESSAGE,
    COLUMN_PID,
};

static const char *text_in(const cJSON *row, enum column column)
{
    return cJSON_GetStringValue(cJSON_GetArrayItem(row, (int)column));
}

static int64_t integer_in(const cJSON *row, enum column column)
{
    const cJSON *value = cJSON_GetArrayItem(row, (int)column);
    return cJSON_IsNumber(value) ? (int64_t)value->valuedouble : 0;
}

static void add_summary(cJSON *json, const cJSON *row)
{
    json_add_text(json, "timestamp", timestamp_format(integer_in(row, COLUMN_TIME_MS)).text);
    json_add_text(json, "level", levels[integer_in(row, COLUMN_LEVEL)]);
    json_add_text(json, "message", text_in(row, COLUMN_MESSAGE));
}

static void add_fields(cJSON *json, const cJSON *row)
{
    json_add_text(json, "logger", text_in(row, COLUMN_LOGGER));
    scoped_free char *pid = xasprintf("%d", (int)integer_in(row, COLUMN_PID));
    if (integer_in(row, COLUMN_PID))
        json_add_text(json, "pid", pid);
}

static cJSON *entry_json(const cJSON *row)
{
    cJSON *json = cJSON_CreateObject();
    add_summary(json, row);
    add_fields(cJSON_AddObjectToObject(json, "fields"), row);
    return json;
}

/* The older form, whose line E2B's CLI parses as JSON. */
static cJSON *line_json(const cJSON *row)
{
    cJSON *flat = cJSON_CreateObject(), *json = cJSON_CreateObject();
    add_summary(flat, row);
    add_fields(flat, row);
    cJSON_AddItemToObject(json, "timestamp", cJSON_DetachItemFromObject(flat, "timestamp"));
    scoped_buffer struct buffer line = {0};
    json_print(&line, flat);
    json_add_text(json, "line", line.data);
    return json;
}

static bool is_v2(const struct call *call)
{
    return text_after(call->route->pattern, "/v2/");
}

static void on_rows(void *context, const char *text, size_t length, const struct error *failure)
{
    struct call *call = context;
    if (!call_settle(call, failure))
        return;
    /* cJSON would end a string at a NUL, so each becomes U+FFFD. */
    scoped_free char *copy = xstrndup(text, length);
    for (char *escape = copy; (escape = strchr(escape, '\\')); escape += 2)
        if (text_after(escape, "\\u0000"))
            memcpy(escape, (char[]){'\\', 'u', 'f', 'f', 'f', 'd'}, strlen("\\ufffd"));
    scoped_json cJSON *answer = cJSON_Parse(copy);

    cJSON *json = cJSON_CreateObject(), *lines = is_v2(call) ? NULL : cJSON_AddArrayToObject(json, "logs");
    cJSON *entries = cJSON_AddArrayToObject(json, lines ? "logEntries" : "logs");
    const cJSON *rows = cJSON_GetObjectItem(answer, "rows");
    for (const cJSON *row = rows ? rows->child : NULL; row; row = row->next) {
        cJSON_AddItemToArray(entries, entry_json(row));
        if (lines)
            cJSON_AddItemToArray(lines, line_json(row));
    }
    call_reply(call, 200, json);
}

static int read_parameters(struct call *call, cJSON *params, struct error *err)
{
    int64_t cursor = -1, limit = MAX_ENTRIES;
    if (e2b_check_query(call, is_v2(call) ? "cursor, limit, direction, level, search" : "start, limit", err) <
            0 ||
        e2b_query_integer(call, is_v2(call) ? "cursor" : "start", 0, EVENTS_MAX_SEQUENCE, &cursor, err) < 0 ||
        e2b_query_integer(call, "limit", 0, MAX_ENTRIES, &limit, err) < 0)
        return error_result(err);

    const struct query *query = &call->http->query;
    const char *direction = query_get(query, "direction"), *level = query_get(query, "level");
    const char *search = query_get(query, "search");
    bool backward = text_equal(direction, "backward");
    if (direction && !backward && !text_equal(direction, "forward"))
        return error_set(err, EINVAL, "\"direction\" must be forward or backward");
    size_t rank = 0;
    while (level && !text_equal(level, levels[rank]))
        if (++rank == ARRAY_LENGTH(levels))
            return error_set(err, EINVAL, "\"level\" must be debug, info, warn or error");

    cJSON_AddStringToObject(params, "id", call->id);
    cJSON_AddStringToObject(params, "search", search ? search : "");
    cJSON_AddNumberToObject(params, "cursor", (double)cursor);
    cJSON_AddNumberToObject(params, "limit", (double)limit);
    cJSON_AddNumberToObject(params, "level", (double)rank);
    cJSON_AddNumberToObject(params, "direction", backward ? -1 : 1);
    return 0;
}

static void on_found(void *context, const struct error *failure)
{
    struct call *call = context;
    if (!call_settle(call, failure))
        return;
    struct error err;
    if (call_await(call, lineage_query(call->api->core, logs_sql, call->json, on_rows, call, &err), &err) < 0)
        call_fail(call, &err);
}

int e2b_get_logs(struct call *call, struct error *err)
{
    call->json = cJSON_CreateObject();
    if (read_parameters(call, call->json, err) < 0)
        return error_result(err);
    const char *id = call->id;
    struct feed_scope scope = {.sandbox_ids = &id, .sandbox_count = 1};
    if (!feed_scope_is_in_tree(call->api->core, &scope))
        return call_await(call, feed_check_scope(call->api->core, &scope, on_found, call), err);
    on_found(call, NULL);
    return 0;
}
