/* coppice sql */
#include "cli/client/client.h"
#include "cli/client/display.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/text.h"

#include <string.h>

#define MAX_QUERY_BYTES MIB
#define NUMBER_CHARACTERS "0123456789+-.eE"

/* What JSON would take for a number is one. "007" is text. */
static cJSON *parameter(const char *text)
{
    const char *digits = text + (*text == '-');
    size_t whole = strspn(digits, "0123456789");
    size_t fraction = digits[whole] == '.' ? strspn(digits + whole + 1, "0123456789") : 0;
    bool is_number =
        whole && (whole == 1 || *digits != '0') && !digits[whole + (fraction ? 1 + fraction : 0)];
    return is_number ? cJSON_CreateRaw(text) : json_string(text, strlen(text));
}

static int read_stdin(struct buffer *text, struct error *err)
{
    for (size_t size; (size = fread(buffer_reserve(text, 4 * KIB), 1, 4 * KIB, stdin));) {
        buffer_commit(text, size);
        if (text->length > MAX_QUERY_BYTES)
            return error_set(err, E2BIG, "the query is over %zu MiB", MAX_QUERY_BYTES / MIB);
    }
    return ferror(stdin) ? error_errno(err, "read the query from stdin") : 0;
}

/* cJSON reads numbers as doubles, which would change the last digits of a large integer. */
static void quote_numbers(const char *json, struct buffer *out)
{
    for (size_t size; *json; json += size) {
        bool is_number = *json == '-' || (*json >= '0' && *json <= '9');
        size = is_number ? strspn(json, NUMBER_CHARACTERS) : 1;
        if (*json == '"') {
            while (json[size] && json[size] != '"')
                size += json[size] == '\\' && json[size + 1] ? 2 : 1;
            size += json[size] == '"';
        }
        buffer_append_text(out, is_number ? "\"" : "");
        buffer_append(out, json, size);
        buffer_append_text(out, is_number ? "\"" : "");
    }
}

static void add_cells(struct table *table, const cJSON *row)
{
    const cJSON *cell;
    cJSON_ArrayForEach (cell, row)
        table_add(table, "%s", cJSON_IsString(cell) ? cell->valuestring : "NULL");
}

static int print_rows(const struct buffer *reply, struct error *err)
{
    scoped_buffer struct buffer quoted = {0};
    scoped_json cJSON *result = NULL;
    quote_numbers(reply->length ? reply->data : "", &quoted);
    if (parse_reply(&quoted, &result, err) < 0)
        return error_result(err);

    const cJSON *columns = member(result, "columns"), *rows = member(result, "rows"), *row;
    struct table table = {.columns = (size_t)cJSON_GetArraySize(columns)};
    if (!table.columns)
        return 0;
    add_cells(&table, columns);
    cJSON_ArrayForEach (row, rows)
        add_cells(&table, row);
    table_print(&table);
    if (flush_output(err) < 0)
        return error_result(err);
    if (cJSON_IsTrue(member(result, "truncated")))
        log_info("the result was cut short after %d rows", cJSON_GetArraySize(rows));
    return 0;
}

int cli_sql(const struct settings *settings, struct client *client, struct error *err)
{
    scoped_buffer struct buffer query = {0}, reply = {0};
    if (!text_equal(settings->operands[0], "-"))
        buffer_append_text(&query, settings->operands[0]);
    else if (read_stdin(&query, err) < 0)
        return error_result(err);

    cJSON *body = cJSON_CreateObject();
    json_add_bytes(body, "sql", query.data, query.length);
    cJSON *params = cJSON_AddArrayToObject(body, "params");
    for (size_t i = 1; i < settings->operand_count; i++)
        cJSON_AddItemToArray(params, parameter(settings->operands[i]));
    if (client_request_text(client, "POST", settings->audit ? "/v1/audit" : "/v1/sql", body, &reply, err) < 0)
        return error_result(err);
    if (!settings->json)
        return print_rows(&reply, err);
    print_json_text(reply.length ? reply.data : "null");
    return 0;
}
