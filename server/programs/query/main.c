#include "store/query_protocol.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/json_text.h"

#include <cjson/cJSON.h>
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#define NICENESS 10
#define MAX_REQUEST_BYTES (8 * MIB)
#define READ_ONLY_RULE "a query can only read the views nodes, ancestry, commands, output and events"

static int describe_failure(sqlite3 *connection, struct error *err)
{
    const char *message = sqlite3_errmsg(connection);
    switch (sqlite3_errcode(connection)) {
    case SQLITE_AUTH:
        return error_set(err, EINVAL, "%s: " READ_ONLY_RULE, message);
    case SQLITE_NOMEM:
        return error_set(err, EINVAL, "the query needs more than the memory limit of %zu MiB",
                         QUERY_MAX_MEMORY_BYTES / MIB);
    case SQLITE_BUSY:
    case SQLITE_IOERR:
    case SQLITE_CORRUPT:
        return error_set(err, EIO, "%s", message);
    default:
        return error_set(err, EINVAL, "%s", message);
    }
}

static int prepare(sqlite3 *connection, const char *sql, sqlite3_stmt **ret, struct error *err)
{
    const char *rest = NULL;
    if (sqlite3_prepare_v2(connection, sql, -1, ret, &rest) != SQLITE_OK)
        return describe_failure(connection, err);
    if (!*ret)
        return error_set(err, EINVAL, "\"sql\" holds no statement");
    sqlite3_stmt *second = NULL;
    bool has_more = sqlite3_prepare_v2(connection, rest, -1, &second, NULL) != SQLITE_OK || second;
    sqlite3_finalize(second);
    if (has_more)
        return error_set(err, EINVAL, "\"sql\" holds more than one statement");
    /* VACUUM asks the authorizer nothing until it runs. */
    if (!sqlite3_stmt_readonly(*ret) || !sqlite3_column_count(*ret))
        return error_set(err, EINVAL, "not authorized: " READ_ONLY_RULE);
    return 0;
}

/* Its time is not the query's, so it moves the start on. */
static int check_columns(sqlite3_stmt *statement, int64_t *start_us, struct error *err)
{
    int64_t before_us = monotonic_us();
    bool allowed = query_keeps_to_the_views(statement);
    *start_us += monotonic_us() - before_us;
    return allowed ? 0 : error_set(err, EINVAL, "not authorized: " READ_ONLY_RULE);
}

static int bind_value(sqlite3_stmt *statement, int index, const cJSON *value)
{
    double number = value->valuedouble;
    if (cJSON_IsNull(value))
        return sqlite3_bind_null(statement, index);
    if (cJSON_IsBool(value))
        return sqlite3_bind_int(statement, index, cJSON_IsTrue(value));
    if (cJSON_IsString(value))
        return sqlite3_bind_text(statement, index, value->valuestring, -1, SQLITE_STATIC);
    if (cJSON_IsNumber(value) && fabs(number) <= 0x1p53 && number == (double)(int64_t)number)
        return sqlite3_bind_int64(statement, index, (int64_t)number);
    if (cJSON_IsNumber(value))
        return sqlite3_bind_double(statement, index, number);
    scoped_buffer struct buffer json = {0};
    json_write(&json, value);
    return sqlite3_bind_text(statement, index, json.data, -1, SQLITE_TRANSIENT);
}

/* The name may be given with its sign or without. */
static const cJSON *find_named(const cJSON *params, const char *name)
{
    const cJSON *value = name ? cJSON_GetObjectItemCaseSensitive(params, name + 1) : NULL;
    return value ? value : cJSON_GetObjectItemCaseSensitive(params, name);
}

static int bind_params(sqlite3_stmt *statement, const cJSON *params, struct error *err)
{
    int count = sqlite3_bind_parameter_count(statement);
    bool in_order = cJSON_IsArray(params);
    if (in_order && cJSON_GetArraySize(params) != count)
        return error_set(err, EINVAL, "the query takes %d parameters, and \"params\" has %d", count,
                         cJSON_GetArraySize(params));
    const cJSON *value = NULL;
    for (int index = 1; index <= count; index++) {
        const char *name = sqlite3_bind_parameter_name(statement, index);
        value = !in_order ? find_named(params, name) : value ? value->next : params->child;
        if (!value)
            return error_set(err, EINVAL, "\"params\" has no value for %.100s", name ? name : "?");
        if (bind_value(statement, index, value) != SQLITE_OK)
            return describe_failure(sqlite3_db_handle(statement), err);
    }
    return 0;
}

static void write_hex(struct buffer *out, const char *bytes, size_t length)
{
    buffer_append_text(out, "\"");
    for (size_t i = 0; i < length; i++)
        buffer_printf(out, "%02X", (unsigned char)bytes[i]);
    buffer_append_text(out, "\"");
}

/* False if it is too large even to try. */
static bool write_cell(struct buffer *out, sqlite3_stmt *row, int column)
{
    int type = sqlite3_column_type(row, column);
    if (type == SQLITE_NULL) {
        buffer_append_text(out, "null");
    } else if (type == SQLITE_INTEGER) {
        buffer_printf(out, "%lld", sqlite3_column_int64(row, column));
    } else if (type == SQLITE_FLOAT) {
        json_write_number(out, sqlite3_column_double(row, column));
    } else {
        const char *bytes = sqlite3_column_blob(row, column);
        size_t length = (size_t)sqlite3_column_bytes(row, column);
        if (out->length + length > QUERY_MAX_REPLY_BYTES ||
            sqlite3_errcode(sqlite3_db_handle(row)) == SQLITE_NOMEM)
            return false;
        (type == SQLITE_BLOB ? write_hex : json_quote)(out, bytes, length);
    }
    return true;
}

/* Writes all of it, or nothing if it does not fit. */
static bool write_row(struct buffer *out, sqlite3_stmt *row, bool is_first)
{
    size_t start = out->length;
    bool fits = true;
    buffer_append_text(out, is_first ? "[" : ",[");
    for (int column = 0; fits && column < sqlite3_column_count(row); column++) {
        buffer_append_text(out, column ? "," : "");
        fits = write_cell(out, row, column) && out->length < QUERY_MAX_REPLY_BYTES;
    }
    buffer_append_text(out, "]");
    if (!fits)
        out->length = start;
    return fits;
}

static int write_columns(struct buffer *out, sqlite3_stmt *statement, struct error *err)
{
    for (int column = 0; column < sqlite3_column_count(statement); column++) {
        const char *name = sqlite3_column_name(statement, column);
        if (!name || out->length > QUERY_MAX_REPLY_BYTES)
            return error_set(err, EINVAL, "the names of the columns are too long");
        buffer_append_text(out, column ? "," : "");
        json_quote(out, name, strlen(name));
    }
    return 0;
}

static int write_result(struct buffer *out, sqlite3_stmt *statement, struct error *err)
{
    buffer_append_text(out, "\"columns\":[");
    if (write_columns(out, statement, err) < 0)
        return error_result(err);
    buffer_append_text(out, "],\"rows\":[");
    int code = sqlite3_step(statement);
    for (int count = 0; code == SQLITE_ROW && count < QUERY_MAX_ROWS && write_row(out, statement, !count);
         count++)
        code = sqlite3_step(statement);
    if (code != SQLITE_ROW && code != SQLITE_DONE)
        return describe_failure(sqlite3_db_handle(statement), err);
    buffer_printf(out, "],\"truncated\":%s", code == SQLITE_ROW ? "true" : "false");
    return 0;
}

static int answer(sqlite3 *connection, struct buffer *reply, struct error *err)
{
    scoped_buffer struct buffer text = {0};
    if (read_file_at(AT_FDCWD, "/proc/self/fd/0", MAX_REQUEST_BYTES, &text, err) < 0)
        return error_result(err);
    cJSON *request = cJSON_Parse(text.data);
    const char *sql = cJSON_GetStringValue(cJSON_GetObjectItem(request, "sql"));
    sqlite3_stmt *statement = NULL;

    int64_t start_us = monotonic_us();
    buffer_append_text(reply, "{");
    bool failed = prepare(connection, sql ? sql : "", &statement, err) < 0 ||
                  check_columns(statement, &start_us, err) < 0 ||
                  bind_params(statement, cJSON_GetObjectItem(request, "params"), err) < 0 ||
                  write_result(reply, statement, err) < 0;
    buffer_printf(reply, ",\"elapsed_ms\":%.3f}", (double)(monotonic_us() - start_us) / 1000);
    sqlite3_finalize(statement);
    cJSON_Delete(request);
    return failed ? error_result(err) : 0;
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return EXIT_FAILURE;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setpriority(PRIO_PROCESS, 0, NICENESS);

    struct error err;
    scoped_buffer struct buffer reply = {0};
    sqlite3 *connection = NULL;
    int r = query_connect(argv[1], &connection) == SQLITE_OK
                ? answer(connection, &reply, &err)
                : error_set(&err, EIO, "%s", sqlite3_errmsg(connection));
    sqlite3_close(connection);
    if (write_all(STDOUT_FILENO, r < 0 ? err.message : reply.data,
                  r < 0 ? strlen(err.message) : reply.length) < 0)
        return EXIT_FAILURE;
    return r == 0 ? QUERY_ANSWERED : r == -EINVAL ? QUERY_REFUSED : QUERY_BROKEN;
}
