/* What users' SQL may do. Everything is denied unless it is named here. */
#include "store/answerer/answerer.h"

#include <stdbool.h>
#include <strings.h>

#define LOCK_WAIT_MS 2000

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
    if (!*column || IS_AMONG(table, "nodes", "ancestry", "commands", "output", "events") ||
        IS_AMONG(table, "json_each", "json_tree", "pragma_table_info", "sqlite_master"))
        return true;
    /* A WITH clause can pose as a view, so a column that no view shows is denied by its name. */
    return view && IS_AMONG(table, "node", "path", "command", "chunk", "event") &&
           !IS_AMONG(column, "resumption");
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
