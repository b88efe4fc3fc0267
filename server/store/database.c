#include "store/database.h"

#include "coppice/memory.h"
#include "coppice/scope.h"

#include <string.h>
#include <sys/stat.h>

#define LOCK_WAIT_MS 2000

#define NODE_COLUMNS \
    "id, kind, parent_id, root_id, depth, name, state, kept, created_at_ms, ended_at_ms, end_reason, " \
    "metadata, fork_us, pause_us, memory_bytes, stored_bytes, resumption, branch_sequence"

#define SELECT_NODES \
    "SELECT " NODE_COLUMNS ", (SELECT min(sequence) FROM event WHERE node_id = node.id)," \
    " (SELECT group_concat(tail, '') FROM (SELECT tail FROM (SELECT sequence, substr(bytes, -512) AS tail" \
    "  FROM chunk WHERE sandbox_id = node.id ORDER BY sequence DESC LIMIT 3) ORDER BY sequence)) FROM node"

const char sql_select_nodes[] = SELECT_NODES;

enum statement {
    PUT_NODE,
    ADD_EVENT,
    ADD_COMMAND,
    END_COMMAND,
    ADD_CHUNK,
    GET_NODES,
    GET_LAST_SEQUENCE,
    GET_PROGRESS,
    GET_OPEN_COMMANDS,
    STATEMENT_COUNT,
};

static const char *const sources[STATEMENT_COUNT] = {
    [PUT_NODE] =
        "INSERT INTO node (" NODE_COLUMNS ") VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, nullif(?, 0), ?, ?,"
        " nullif(?, 0), nullif(?, 0), ?, ?, ?, nullif(?, 0)) "
        "ON CONFLICT (id) DO UPDATE SET name = ?6, state = ?7, kept = ?8, ended_at_ms = nullif(?10, 0),"
        " end_reason = ?11, pause_us = nullif(?14, 0), memory_bytes = ?15, stored_bytes = ?16,"
        " metadata = ?12, resumption = ?17",
    [ADD_EVENT] = "INSERT INTO event VALUES (?, ?, ?, ?, ?, nullif(?, 0), ?)",
    [ADD_COMMAND] = "INSERT INTO command VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL, NULL)",
    [END_COMMAND] = "UPDATE command SET ended_at_ms = ?, exit_code = ?, signal = nullif(?, 0) WHERE id = ?",
    [ADD_CHUNK] = "INSERT INTO chunk VALUES (?, ?, nullif(?, 0), ?, ?, ?, ?, ?)",
    [GET_NODES] = "WITH RECURSIVE wanted (key) AS ("
                  " SELECT key FROM node WHERE ended_at_ms IS NULL"
                  " UNION SELECT key FROM (SELECT key FROM node ORDER BY key DESC LIMIT ?)"
                  " UNION SELECT parent.key FROM wanted JOIN node AS child USING (key)"
                  "  JOIN node AS parent ON parent.id = child.parent_id) " SELECT_NODES
                  " WHERE key IN wanted ORDER BY key",
    [GET_LAST_SEQUENCE] = "SELECT max(coalesce((SELECT max(sequence) FROM event), 0),"
                          " coalesce((SELECT max(sequence) FROM chunk), 0), (SELECT sequence FROM pruned))",
    [GET_PROGRESS] =
        "SELECT max(coalesce(max(ordinal), 0),"
        " (SELECT ordinal FROM event WHERE node_id = ?1 ORDER BY sequence DESC LIMIT 1)),"
        " sum(max(length(bytes), ?2)), max(length(bytes) IS NULL) FROM chunk WHERE sandbox_id = ?1",
    [GET_OPEN_COMMANDS] = "SELECT id, pid, argv, user, inherited, started_at_ms FROM command"
                          " WHERE sandbox_id = ? AND ended_at_ms IS NULL ORDER BY id",
};

struct database {
    sqlite3 *connection;
    sqlite3_stmt *statements[STATEMENT_COUNT];
};

/* A parameter. A zeroed one is NULL. */
struct value {
    int type;
    int64_t number;
    const char *bytes;
    size_t length;
};

static struct value number(int64_t value)
{
    return (struct value){.type = SQLITE_INTEGER, .number = value};
}

static struct value text(const char *value)
{
    return (struct value){.type = value ? SQLITE_TEXT : 0, .bytes = value};
}

#define VALUES(...) (struct value[]){__VA_ARGS__}, ARRAY_LENGTH(((struct value[]){__VA_ARGS__}))

static sqlite3_stmt *bind_values(struct database *database, enum statement which, const struct value *values,
                                 size_t count)
{
    sqlite3_stmt *statement = database->statements[which];
    for (int i = 0; i < (int)count; i++) {
        if (values[i].type == SQLITE_INTEGER)
            sqlite3_bind_int64(statement, i + 1, values[i].number);
        else if (values[i].type == SQLITE_TEXT)
            sqlite3_bind_text(statement, i + 1, values[i].bytes, -1, SQLITE_STATIC);
        else if (values[i].type == SQLITE_BLOB)
            sqlite3_bind_blob64(statement, i + 1, values[i].bytes, values[i].length, SQLITE_STATIC);
        else
            sqlite3_bind_null(statement, i + 1);
    }
    return statement;
}

/* Readies a statement for its next use, and reports whether its last step failed. */
static int finish(sqlite3_stmt *statement, struct error *err)
{
    return sqlite3_reset(statement) == SQLITE_OK ? 0 : sql_failure(sqlite3_db_handle(statement), err);
}

static int execute(struct database *database, enum statement which, const struct value *values, size_t count,
                   struct error *err)
{
    sqlite3_stmt *statement = bind_values(database, which, values, count);
    sqlite3_step(statement);
    return finish(statement, err);
}

static int connect_and_prepare(struct database *database, const char *path, struct error *err)
{
    /* It holds every command and its output, and SQLite would let everyone read it. Its journals follow. */
    (void)mknod(path, S_IFREG | 0600, 0);
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX;
    if (sqlite3_open_v2(path, &database->connection, flags, NULL) != SQLITE_OK)
        return sql_failure(database->connection, err);
    sqlite3_busy_timeout(database->connection, LOCK_WAIT_MS);
    if (sql_migrate(database->connection, err) < 0)
        return error_result(err);
    for (int i = 0; i < STATEMENT_COUNT; i++)
        if (sqlite3_prepare_v2(database->connection, sources[i], -1, &database->statements[i], NULL) !=
            SQLITE_OK)
            return sql_failure(database->connection, err);
    return 0;
}

int database_open(const char *path, struct database **ret, struct error *err)
{
    struct database *database = xcalloc(1, sizeof *database);
    if (connect_and_prepare(database, path, err) < 0) {
        database_close(database);
        return error_wrap(err, "open %s", path);
    }
    *ret = database;
    return 0;
}

void database_close(struct database *database)
{
    for (int i = 0; i < STATEMENT_COUNT; i++)
        sqlite3_finalize(database->statements[i]);
    sqlite3_close(database->connection);
    free(database);
}

sqlite3 *database_connection(const struct database *database)
{
    return database->connection;
}

static int write_node(struct database *database, const struct node *node, struct error *err)
{
    bool captured = node->kind != NODE_SANDBOX;
    return execute(database, PUT_NODE,
                   VALUES(text(node->id), text(node_kind_name(node->kind)), text(node->parent_id),
                          text(node->root_id), number(node->depth), text(node->name),
                          text(node_state_name(node->state)), number(node->kept), number(node->created_at_ms),
                          number(node->ended_at_ms), text(node->end_reason), text(node->metadata),
                          number(node->fork_us), number(node->pause_us),
                          captured ? number((int64_t)node->memory_bytes) : text(NULL),
                          captured ? number((int64_t)node->stored_bytes) : text(NULL), text(node->resumption),
                          number((int64_t)node->branch_sequence)),
                   err);
}

static int write_chunk(struct database *database, const struct event *event, struct error *err)
{
    struct value bytes = {.type = SQLITE_BLOB, .bytes = event->output.bytes, .length = event->output.length};
    return execute(database, ADD_CHUNK,
                   VALUES(number((int64_t)event->sequence), text(event->node_id),
                          number((int64_t)event->command.id), number(event->command.pid),
                          number(event->output.stream), number(event->time_ms),
                          event->kind == EVENT_OUTPUT ? bytes : text(NULL), number((int64_t)event->ordinal)),
                   err);
}

static int write_event(struct database *database, const struct event *event, struct error *err)
{
    struct value command_id = number((int64_t)event->command.id);
    int result = 0;
    switch (event->kind) {
    case EVENT_OUTPUT:
    case EVENT_OUTPUT_TRUNCATED:
        return write_chunk(database, event, err);
    case EVENT_NODE_ADDED:
    case EVENT_NODE_CHANGED:
        result = write_node(database, event->node, err);
        break;
    case EVENT_COMMAND_STARTED:
        result = execute(database, ADD_COMMAND,
                         VALUES(command_id, text(event->node_id), number(event->command.pid),
                                text(event->command.argv), text(event->command.user),
                                number(event->command.inherited), number(event->time_ms)),
                         err);
        break;
    case EVENT_COMMAND_ENDED:
        result = execute(database, END_COMMAND,
                         VALUES(number(event->time_ms),
                                event->command.cut_off ? text(NULL) : number(event->command.exit_code),
                                number(event->command.signal), command_id),
                         err);
        break;
    }
    if (result < 0 || !event->sequence)
        return result;
    return execute(database, ADD_EVENT,
                   VALUES(number((int64_t)event->sequence), number(event->time_ms),
                          text(event_kind_name(event->kind)), text(event->node_id),
                          text(event->node ? node_state_name(event->node->state) : NULL), command_id,
                          number((int64_t)event->ordinal)),
                   err);
}

static int write_transaction(struct database *database, const struct list *events, bool durably,
                             struct error *err)
{
    /* NORMAL survives a crash of the server, and only FULL one of the host. */
    const char *begin = durably ? "PRAGMA synchronous = FULL; BEGIN IMMEDIATE"
                                : "PRAGMA synchronous = NORMAL; BEGIN IMMEDIATE";
    if (sql_run(database->connection, begin, err) < 0)
        return error_result(err);
    list_for_each (struct event_copy, copy, events, link)
        if (write_event(database, &copy->event, err) < 0)
            return error_result(err);
    return sql_run(database->connection, "COMMIT", err);
}

int database_write(struct database *database, const struct list *events, bool durably, struct error *err)
{
    if (write_transaction(database, events, durably, err) == 0)
        return 0;
    if (!sqlite3_get_autocommit(database->connection))
        sqlite3_exec(database->connection, "ROLLBACK", NULL, NULL, NULL);
    return error_wrap(err, "write the lineage");
}

static const char *column_text(sqlite3_stmt *row, int column)
{
    return (const char *)sqlite3_column_text(row, column);
}

static bool column_is(sqlite3_stmt *row, int column, const char *expected)
{
    const char *value = column_text(row, column);
    return value && strcmp(value, expected) == 0;
}

struct node sql_read_node(sqlite3_stmt *row)
{
    struct node node = {
        .id = column_text(row, 0),
        .parent_id = column_text(row, 2),
        .root_id = column_text(row, 3),
        .depth = sqlite3_column_int(row, 4),
        .name = column_text(row, 5),
        .kept = sqlite3_column_int(row, 7),
        .created_at_ms = sqlite3_column_int64(row, 8),
        .ended_at_ms = sqlite3_column_int64(row, 9),
        .end_reason = column_text(row, 10),
        .metadata = column_text(row, 11),
        .fork_us = sqlite3_column_int64(row, 12),
        .pause_us = sqlite3_column_int64(row, 13),
        .memory_bytes = (uint64_t)sqlite3_column_int64(row, 14),
        .stored_bytes = (uint64_t)sqlite3_column_int64(row, 15),
        .resumption = column_text(row, 16),
        .branch_sequence = (uint64_t)sqlite3_column_int64(row, 17),
        .sequence = (uint64_t)sqlite3_column_int64(row, 18),
        .last_line = column_text(row, 19),
    };
    while (node.kind < NODE_SNAPSHOT && !column_is(row, 1, node_kind_name(node.kind)))
        node.kind++;
    while (node.state < NODE_FAILED && !column_is(row, 6, node_state_name(node.state)))
        node.state++;
    return node;
}

int database_load(struct database *database, size_t recent, node_visitor *visit, void *context,
                  uint64_t *ret_last_sequence, struct error *err)
{
    sqlite3_stmt *rows = bind_values(database, GET_NODES, VALUES(number((int64_t)recent)));
    while (sqlite3_step(rows) == SQLITE_ROW) {
        struct node node = sql_read_node(rows);
        visit(context, &node);
    }
    sqlite3_stmt *last = database->statements[GET_LAST_SEQUENCE];
    if (finish(rows, err) == 0 && sqlite3_step(last) == SQLITE_ROW) {
        *ret_last_sequence = (uint64_t)sqlite3_column_int64(last, 0);
        return finish(last, err);
    }
    finish(last, err);
    return error_wrap(err, "read the lineage");
}

int database_load_progress(struct database *database, const char *sandbox_id, struct progress *ret,
                           struct error *err)
{
    sqlite3_stmt *row =
        bind_values(database, GET_PROGRESS, VALUES(text(sandbox_id), number(OUTPUT_MIN_CHUNK_BYTES)));
    if (sqlite3_step(row) == SQLITE_ROW)
        *ret = (struct progress){(uint64_t)sqlite3_column_int64(row, 0), (size_t)sqlite3_column_int64(row, 1),
                                 sqlite3_column_int(row, 2)};
    return finish(row, err) < 0 ? error_wrap(err, "read the lineage") : 0;
}

int database_load_open_commands(struct database *database, const char *sandbox_id, struct list *out,
                                struct error *err)
{
    sqlite3_stmt *row = bind_values(database, GET_OPEN_COMMANDS, VALUES(text(sandbox_id)));
    while (sqlite3_step(row) == SQLITE_ROW) {
        struct event start = {.kind = EVENT_COMMAND_STARTED,
                              .node_id = sandbox_id,
                              .command = {.id = (uint64_t)sqlite3_column_int64(row, 0),
                                          .pid = sqlite3_column_int(row, 1),
                                          .argv = column_text(row, 2),
                                          .user = column_text(row, 3),
                                          .inherited = sqlite3_column_int(row, 4),
                                          .started_at_ms = sqlite3_column_int64(row, 5)}};
        list_append(out, &event_copy(&start)->link);
    }
    return finish(row, err) < 0 ? error_wrap(err, "read the lineage") : 0;
}
