/* Turns stored rows back into events, a page at a time, for feeds that are catching up. */
#include "coppice/json_text.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "store/database.h"

#include <string.h>

#define PAGE_EVENTS 1024
#define PAGE_BYTES (256 * KIB)

/* The statements share their parameters: ?1 a root, ?2 a JSON array of sandboxes, ?3 after, ?4 until. */
#define IN_SUBTREE "IN (SELECT ?1 UNION ALL SELECT descendant_id FROM ancestry WHERE ancestor_id = ?1)"
#define IN_LIST "IN (SELECT value FROM json_each(?2))"

#define scoped_statement scoped(finalize)

static void finalize(sqlite3_stmt **statement)
{
    sqlite3_finalize(*statement);
}

struct page {
    sqlite3 *connection;
    sqlite3_stmt *find_node; /* prepared when it is first needed */
    struct history_read *read;
    size_t size_bytes;
};

typedef int row_reader(struct page *page, sqlite3_stmt *row, struct error *err);

static const char *text_at(sqlite3_stmt *row, int column)
{
    return (const char *)sqlite3_column_text(row, column);
}

static void add(struct page *page, const struct event *event)
{
    struct event_copy *copy = event_copy(event);
    list_append(&page->read->events, &copy->link);
    if (event->sequence > page->read->after)
        page->size_bytes += copy->size_bytes;
}

static int read_chunk(struct page *page, sqlite3_stmt *row, struct error *err)
{
    (void)err;
    struct event event = {
        .sequence = (uint64_t)sqlite3_column_int64(row, 0),
        .node_id = text_at(row, 1),
        .kind = sqlite3_column_type(row, 2) == SQLITE_NULL ? EVENT_OUTPUT_TRUNCATED : EVENT_OUTPUT,
        .time_ms = sqlite3_column_int64(row, 3),
        .command = {.id = (uint64_t)sqlite3_column_int64(row, 4), .pid = sqlite3_column_int(row, 5)},
        .output.stream = (enum output_stream)sqlite3_column_int(row, 6),
    };
    event.output.bytes = sqlite3_column_blob(row, 2);
    event.output.length = (size_t)sqlite3_column_bytes(row, 2);
    add(page, &event);
    return 0;
}

static int prepare(struct page *page, const char *sql, sqlite3_stmt **ret, struct error *err)
{
    return sqlite3_prepare_v2(page->connection, sql, -1, ret, NULL) == SQLITE_OK
               ? 0
               : sql_failure(page->connection, err);
}

static int add_node_event(struct page *page, struct event event, const char *state_then, struct error *err)
{
    scoped_free char *sql = page->find_node ? NULL : xasprintf("%s WHERE id = ?", sql_select_nodes);
    if (sql && prepare(page, sql, &page->find_node, err) < 0)
        return error_result(err);
    sqlite3_bind_text(page->find_node, 1, event.node_id, -1, SQLITE_STATIC);
    if (sqlite3_step(page->find_node) == SQLITE_ROW) {
        struct node node = sql_read_node(page->find_node);
        node.last_line = NULL;
        for (enum node_state state = NODE_READY; state <= NODE_FAILED; state++) {
            if (state == node.state || !text_equal(state_then, node_state_name(state)))
                continue;
            node.state = state;
            node.ended_at_ms = 0;
            node.end_reason = NULL;
        }
        event.node = &node;
        add(page, &event);
    }
    return sqlite3_reset(page->find_node) == SQLITE_OK ? 0 : sql_failure(page->connection, err);
}

static int read_event(struct page *page, sqlite3_stmt *row, struct error *err)
{
    struct event event = {
        .sequence = (uint64_t)sqlite3_column_int64(row, 0),
        .node_id = text_at(row, 1),
        .time_ms = sqlite3_column_int64(row, 3),
        .command = {.id = (uint64_t)sqlite3_column_int64(row, 5),
                    .pid = sqlite3_column_int(row, 6),
                    .argv = text_at(row, 7),
                    .user = text_at(row, 8),
                    .inherited = sqlite3_column_int(row, 9),
                    .started_at_ms = sqlite3_column_int64(row, 10),
                    .cut_off = sqlite3_column_type(row, 11) == SQLITE_NULL},
    };
    event.command.exit_code = sqlite3_column_int(row, 11);
    event.command.signal = sqlite3_column_int(row, 12);
    while (event.kind < EVENT_COMMAND_ENDED && !text_equal(text_at(row, 2), event_kind_name(event.kind)))
        event.kind++;
    if (event.kind == EVENT_NODE_ADDED || event.kind == EVENT_NODE_CHANGED)
        return add_node_event(page, event, text_at(row, 4), err);
    if (event.command.argv)
        add(page, &event);
    return 0;
}

static void bind_parameters(sqlite3_stmt *statement, const struct history_read *read)
{
    scoped_buffer struct buffer ids = {0};
    buffer_append_text(&ids, "[");
    for (size_t i = 0; i < read->scope->sandbox_count; i++) {
        buffer_append_text(&ids, i ? "," : "");
        json_quote(&ids, read->scope->sandbox_ids[i], strlen(read->scope->sandbox_ids[i]));
    }
    buffer_append_text(&ids, "]");
    sqlite3_bind_text(statement, 1, read->scope->root_id, -1, SQLITE_STATIC);
    sqlite3_bind_text(statement, 2, ids.data, -1, SQLITE_TRANSIENT);
    sqlite3_bind_int64(statement, 3, (int64_t)read->after);
    sqlite3_bind_int64(statement, 4, (int64_t)read->until);
}

/* Takes the SQL, whose first column is the sequence. Stops when the page is full. */
static int read_rows(struct page *page, char *sql, row_reader *read_row, struct error *err)
{
    scoped_free char *source = sql;
    scoped_statement sqlite3_stmt *rows = NULL;
    if (prepare(page, source, &rows, err) < 0)
        return error_result(err);
    bind_parameters(rows, page->read);
    for (size_t count = 0; sqlite3_step(rows) == SQLITE_ROW;) {
        uint64_t sequence = (uint64_t)sqlite3_column_int64(rows, 0);
        if (read_row(page, rows, err) < 0)
            return error_result(err);
        count += sequence > page->read->after;
        if (count == PAGE_EVENTS || page->size_bytes >= PAGE_BYTES) {
            page->read->reached = sequence;
            break;
        }
    }
    return sqlite3_reset(rows) == SQLITE_OK ? 0 : sql_failure(page->connection, err);
}

static const char *scope_test(const struct feed_scope *scope)
{
    if (scope->sandbox_count)
        return IN_LIST;
    return scope->root_id ? IN_SUBTREE : "IS NOT NULL";
}

/* A marker for each sandbox whose output had already stopped being stored, and that lived on. */
static int read_open_gaps(struct page *page, struct error *err)
{
    char *sql = xasprintf(
        "SELECT ?3, id, NULL, 0, 0, 0, 1 FROM node WHERE id %s"
        " AND (SELECT bytes IS NULL FROM chunk WHERE sandbox_id = node.id AND sequence <= ?3"
        "  ORDER BY sequence DESC LIMIT 1)"
        " AND (state = 'running' OR EXISTS (SELECT 1 FROM event WHERE node_id = node.id AND sequence > ?3))",
        scope_test(page->read->scope));
    return read_rows(page, sql, read_chunk, err);
}

/* The inner query sorts an index, and leaves the bytes where they are. */
static int read_output(struct page *page, struct error *err)
{
    if (page->read->is_first && page->read->after && read_open_gaps(page, err) < 0)
        return error_result(err);
    char *sql =
        xasprintf("SELECT sequence, sandbox_id, bytes, written_at_ms, command_id, pid, stream FROM chunk "
                  "WHERE sequence IN"
                  " (SELECT sequence FROM chunk WHERE sandbox_id %s AND sequence > ?3 AND sequence <= ?4"
                  "  ORDER BY sequence LIMIT %d) ORDER BY sequence",
                  scope_test(page->read->scope), PAGE_EVENTS);
    return read_rows(page, sql, read_chunk, err);
}

static int read_changes(struct page *page, struct error *err)
{
    char *sql = xasprintf(
        "SELECT sequence, node_id, kind, time_ms, state, command_id, pid, argv, user, inherited, "
        "started_at_ms,"
        " exit_code, signal FROM event LEFT JOIN command ON command.id = command_id WHERE sequence IN"
        " (SELECT sequence FROM event WHERE node_id %s AND sequence > ?3 AND sequence <= ?4"
        "  ORDER BY sequence LIMIT %d) ORDER BY sequence",
        scope_test(page->read->scope), PAGE_EVENTS);
    return read_rows(page, sql, read_event, err);
}

static int report_missing(struct page *page, sqlite3_stmt *row, struct error *err)
{
    return error_set(err, ENOENT, "%s \"%s\" was not found", page->read->scope->root_id ? "node" : "sandbox",
                     text_at(row, 1));
}

static int check_scope(struct page *page, struct error *err)
{
    char *sql = xstrdup(
        "SELECT 0, value FROM json_each(?2)"
        " WHERE NOT EXISTS (SELECT 1 FROM node WHERE id = value AND kind = 'sandbox') "
        "UNION ALL SELECT 0, ?1 WHERE ?1 IS NOT NULL AND NOT EXISTS (SELECT 1 FROM node WHERE id = ?1)");
    return read_rows(page, sql, report_missing, err);
}

static int note_hole(struct page *page, sqlite3_stmt *row, struct error *err)
{
    (void)row, (void)err;
    page->read->has_holes = true;
    return 0;
}

/* Nodes are pruned whole, so a sandbox that is still there has lost nothing. Nor has a reader that is new. */
static int check_pruning(struct page *page, struct error *err)
{
    const struct history_read *read = page->read;
    if (!read->is_first || !read->after || read->scope->sandbox_count)
        return 0;
    return read_rows(page, xstrdup("SELECT 0 FROM pruned WHERE sequence > ?3"), note_hole, err);
}

int history_read_page(sqlite3 *connection, void *context, struct error *err)
{
    struct history_read *read = context;
    struct page page = {.connection = connection, .read = read};
    read->reached = read->until;
    if (read->only_checks)
        return check_scope(&page, err);
    int r = check_pruning(&page, err);
    if (r == 0)
        r = read->scope->output ? read_output(&page, err) : read_changes(&page, err);
    sqlite3_finalize(page.find_node);
    return r;
}
