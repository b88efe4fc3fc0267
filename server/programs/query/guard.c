/* What users' SQL may do. Everything is denied unless it is named here. */
#include "store/query_protocol.h"

#include "coppice/buffer.h"

#include <string.h>
#include <strings.h>

#define LOCK_WAIT_MS 2000
/* Of the table `node`. No view shows it. */
#define PRIVATE_COLUMN "resumption"

static bool is_among(const char *name, const char *const *names)
{
    while (name && *names && strcasecmp(name, *names) != 0)
        names++;
    return name && *names;
}

#define IS_AMONG(name, ...) is_among(name, (const char *const[]){__VA_ARGS__, NULL})

static bool may_read(const char *table, const char *column, const char *view)
{
    /* No column is named when rows are only counted. */
    if (!*column || IS_AMONG(table, "nodes", "ancestry", "commands", "output", "events", "audit") ||
        IS_AMONG(table, "json_each", "json_tree", "pragma_table_info", "sqlite_master"))
        return true;
    /* A WITH clause can pose as a view, so a column that no view shows is denied by its name. */
    return view && IS_AMONG(table, "node", "path", "command", "chunk", "event", "request") &&
           !IS_AMONG(column, PRIVATE_COLUMN);
}

static int authorize(void *context, int action, const char *first, const char *second, const char *schema,
                     const char *view)
{
    (void)context, (void)schema;
    bool allowed = action == SQLITE_SELECT || action == SQLITE_RECURSIVE ||
                   (action == SQLITE_READ && may_read(first, second, view)) ||
                   (action == SQLITE_FUNCTION && !IS_AMONG(second, "load_extension", "fts3_tokenizer")) ||
                   (action == SQLITE_PRAGMA && IS_AMONG(first, "table_info"));
    return allowed ? SQLITE_OK : SQLITE_DENY;
}

/* Each row of EXPLAIN is an instruction: its address, its name and its operands. */
static bool reads_column(sqlite3_stmt *listing, int root_page, int column)
{
    /* For each cursor. Those of a huge statement share places, which errs towards refusing it. */
    bool is_on_table[1 << 16] = {0};
    int code = SQLITE_DONE;
    /* A cursor may be opened further down than it is read. */
    for (int pass = 0; pass < 2 && code == SQLITE_DONE; pass++, sqlite3_reset(listing))
        while ((code = sqlite3_step(listing)) == SQLITE_ROW) {
            const char *name = (const char *)sqlite3_column_text(listing, 1);
            size_t cursor = (size_t)sqlite3_column_int(listing, 2) % sizeof is_on_table;
            int operand = sqlite3_column_int(listing, 3);
            if (IS_AMONG(name, "OpenRead") && operand == root_page)
                is_on_table[cursor] = true;
            if (!name || (IS_AMONG(name, "Column") && operand == column && is_on_table[cursor]))
                return true;
        }
    return code != SQLITE_DONE;
}

/* SQLite never asks the authorizer about the columns that a NATURAL join or USING matches, and a FULL JOIN
 * even returns them. So this looks at what the compiled statement reads. */
bool query_keeps_to_the_views(sqlite3_stmt *statement)
{
    static const char locate[] =
        "SELECT rootpage, cid FROM sqlite_master AS t, pragma_table_info('node') AS c"
        " WHERE t.name = 'node' AND c.name = '" PRIVATE_COLUMN "'";
    if (sqlite3_stmt_isexplain(statement))
        return true;
    sqlite3 *connection = sqlite3_db_handle(statement);
    const char *source = sqlite3_sql(statement);
    scoped_buffer struct buffer sql = {0};
    buffer_printf(&sql, "EXPLAIN %s", source + strspn(source, "; \t\r\n"));
    sqlite3_stmt *place = NULL, *listing = NULL;
    int found = sqlite3_prepare_v2(connection, locate, -1, &place, NULL) == SQLITE_OK ? sqlite3_step(place)
                                                                                      : SQLITE_ERROR;
    /* The audit trail's database has no such column. */
    bool keeps =
        found == SQLITE_DONE ||
        (found == SQLITE_ROW && sqlite3_prepare_v2(connection, sql.data, -1, &listing, NULL) == SQLITE_OK &&
         !reads_column(listing, sqlite3_column_int(place, 0), sqlite3_column_int(place, 1)));
    sqlite3_finalize(place);
    sqlite3_finalize(listing);
    return keeps;
}

int query_connect(const char *database_path, sqlite3 **ret)
{
    sqlite3_hard_heap_limit64(QUERY_MAX_MEMORY_BYTES);
    int code = sqlite3_open_v2(database_path, ret, SQLITE_OPEN_READONLY | SQLITE_OPEN_NOMUTEX, NULL);
    if (code != SQLITE_OK)
        return code;
    sqlite3_busy_timeout(*ret, LOCK_WAIT_MS);
    sqlite3_limit(*ret, SQLITE_LIMIT_ATTACHED, 0);
    /* Sorting stays in memory, under its limit. The first use of a table-valued function declares its table,
     * which the authorizer would take for a change of the schema. */
    code = sqlite3_exec(*ret,
                        "PRAGMA temp_store = MEMORY;"
                        "SELECT 1 FROM json_each('[]'), json_tree('[]'), pragma_table_info('') LIMIT 0",
                        NULL, NULL, NULL);
    return code != SQLITE_OK ? code : sqlite3_set_authorizer(*ret, authorize, NULL);
}
