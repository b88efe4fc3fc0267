#include "store/trail.h"

#include "coppice/clock.h"
#include "coppice/embed.h"
#include "coppice/json_text.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "coppice/workers.h"
#include "store/database.h"

#include <string.h>
#include <sys/stat.h>

#define BATCH_MS 250
#define PRUNE_EVERY_MS ((uint64_t)3600 * 1000)
#define DAY_MS ((int64_t)24 * 3600 * 1000)
#define LOCK_WAIT_MS 1000
#define MAX_WAITING_BYTES (16 * MIB)
#define MAX_STORED_BYTES (256 * MIB)
/* So that no flood of refusals can push out what was done with a credential. */
#define MAX_STRANGER_ROWS 10000

EMBED_FILE(audit_migration_001, "db/audit/001_requests.sql");

enum column {
    ADDRESS,
    CREDENTIAL,
    PROTOCOL,
    ACTION,
    TARGET,
    OUTCOME,
    MADE,
    TEXT_COLUMNS
};

static const char *const column_names[] = {"address", "credential", "protocol", "action",
                                           "target",  "outcome",    "made"};

struct row {
    struct list link;
    int64_t at_ms;
    int status;
    bool is_logged;
    size_t size_bytes;
    const char *texts[TEXT_COLUMNS];
    char bytes[];
};

struct waiter {
    struct list link;
    done_callback *done;
    void *context;
};

struct batch {
    struct list rows, waiters;
};

struct trail {
    char *path;
    int64_t retention_days;
    sqlite3 *connection;
    struct workers *worker;
    uv_timer_t timer;
    struct batch waiting;
    struct batch running; /* the worker's while busy; otherwise it holds the rows of a failed write */
    struct error failure;
    size_t unwritten_bytes, dropped;
    bool busy, failing, draining;
};

static void log_row(const struct row *row)
{
    scoped_buffer struct buffer members = {0};
    buffer_printf(&members, row->status ? "\"status\":%d" : "\"status\":null", row->status);
    for (enum column column = 0; column < TEXT_COLUMNS; column++) {
        const char *text = row->texts[column];
        buffer_printf(&members, ",\"%s\":", column_names[column]);
        if (text && column != MADE)
            json_quote(&members, text, strlen(text));
        else
            buffer_append_text(&members, text ? text : "null");
    }
    log_members("audit", row->at_ms, members.data);
}

static int insert_rows(struct trail *trail, struct error *err)
{
    static const char sql[] =
        "INSERT INTO request (address, credential, protocol, action, target, outcome, made, at_ms, status, "
        "stranger) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, nullif(?9, 0), CASE ?2 WHEN '" AUDIT_NO_CREDENTIAL
        "' THEN (SELECT coalesce(max(stranger), 0) + 1 FROM request WHERE stranger IS NOT NULL) END)";
    sqlite3_stmt *insert = NULL;
    bool works = sqlite3_prepare_v2(trail->connection, sql, -1, &insert, NULL) == SQLITE_OK;
    list_for_each (struct row, row, &trail->running.rows, link) {
        for (int column = 0; works && column < TEXT_COLUMNS; column++)
            sqlite3_bind_text(insert, column + 1, row->texts[column], -1, SQLITE_STATIC);
        works = works && sqlite3_bind_int64(insert, TEXT_COLUMNS + 1, row->at_ms) == SQLITE_OK &&
                sqlite3_bind_int(insert, TEXT_COLUMNS + 2, row->status) == SQLITE_OK &&
                sqlite3_step(insert) == SQLITE_DONE && sqlite3_reset(insert) == SQLITE_OK;
    }
    int r = works ? 0 : sql_failure(trail->connection, err);
    sqlite3_finalize(insert);
    return r;
}

/* Keys follow time, so each of these looks only at what it removes. */
static int prune(struct trail *trail, struct error *err)
{
    scoped_free char *by_age_and_share = xasprintf(
        "DELETE FROM request WHERE key < coalesce((SELECT key FROM request WHERE at_ms >= %lld ORDER BY key "
        "LIMIT 1), 1 << 62);"
        "DELETE FROM request WHERE stranger <= (SELECT max(stranger) FROM request WHERE stranger IS NOT "
        "NULL) - %d",
        (long long)(unix_time_ms() - trail->retention_days * DAY_MS), MAX_STRANGER_ROWS);
    scoped_free char *by_size = xasprintf(
        "DELETE FROM request WHERE key IN (SELECT key FROM request ORDER BY key LIMIT (SELECT 1000 * "
        "((page_count - freelist_count) * page_size > %zu) FROM pragma_page_count, pragma_freelist_count, "
        "pragma_page_size))",
        MAX_STORED_BYTES);
    int r = sql_run(trail->connection, by_age_and_share, err);
    while (r == 0 && (r = sql_run(trail->connection, by_size, err)) == 0 &&
           sqlite3_changes(trail->connection))
        continue;
    return r;
}

static void write_batch(void *job)
{
    struct trail *trail = job;
    list_for_each (struct row, row, &trail->running.rows, link) {
        if (!row->is_logged && log_is_json())
            log_row(row);
        row->is_logged = true;
    }
    struct error *err = &trail->failure;
    err->code = 0;
    if (trail->retention_days &&
        (sql_run(trail->connection, "BEGIN IMMEDIATE", err) < 0 || insert_rows(trail, err) < 0 ||
         prune(trail, err) < 0 || sql_run(trail->connection, "COMMIT", err) < 0))
        sqlite3_exec(trail->connection, "ROLLBACK", NULL, NULL, NULL);
}

static void on_timer(uv_timer_t *timer);

static void schedule(struct trail *trail)
{
    if (trail->busy)
        return;
    bool is_urgent = !list_is_empty(&trail->waiting.waiters) || (trail->draining && trail->unwritten_bytes);
    uint64_t delay_ms = trail->unwritten_bytes ? BATCH_MS : PRUNE_EVERY_MS;
    if (is_urgent || !uv_is_active((uv_handle_t *)&trail->timer) ||
        uv_timer_get_due_in(&trail->timer) > delay_ms)
        uv_timer_start(&trail->timer, on_timer, is_urgent ? 0 : delay_ms, 0);
}

static void on_written(void *job)
{
    struct trail *trail = job;
    bool retry = trail->failure.code == EAGAIN && !trail->draining;
    if (trail->failure.code && !(retry && trail->failing))
        log_error("write the audit trail: %s; %s", trail->failure.message,
                  retry ? "trying again" : "some of it is lost");
    trail->failing = retry;
    for (struct row *row; !retry && (row = list_pop(&trail->running.rows, struct row, link)); free(row))
        trail->unwritten_bytes -= row->size_bytes;
    if (!retry && trail->dropped) {
        log_error("the audit trail fell behind, and lacks %zu requests", trail->dropped);
        trail->dropped = 0;
    }
    for (struct waiter *waiter; (waiter = list_pop(&trail->running.waiters, struct waiter, link));
         free(waiter))
        waiter->done(waiter->context, trail->failure.code ? &trail->failure : NULL);
    trail->busy = false;
    schedule(trail);
}

static void on_timer(uv_timer_t *timer)
{
    struct trail *trail = timer->data;
    while (!list_is_empty(&trail->waiting.rows))
        list_append(&trail->running.rows, list_take_first(&trail->waiting.rows));
    while (!list_is_empty(&trail->waiting.waiters))
        list_append(&trail->running.waiters, list_take_first(&trail->waiting.waiters));
    trail->busy = true;
    workers_submit(trail->worker, write_batch, on_written, trail);
}

void trail_add(struct trail *trail, const struct audit_entry *entry)
{
    if (!trail->retention_days)
        return;
    bool is_stranger = text_equal(entry->credential, AUDIT_NO_CREDENTIAL);
    if (trail->unwritten_bytes > (is_stranger ? MAX_WAITING_BYTES / 2 : MAX_WAITING_BYTES)) {
        trail->dropped++;
        return;
    }
    const char *texts[] = {entry->address, entry->credential, entry->protocol, entry->action,
                           entry->target,  entry->outcome,    entry->made};
    size_t size = sizeof(struct row);
    for (enum column column = 0; column < TEXT_COLUMNS; column++)
        size += texts[column] ? strlen(texts[column]) + 1 : 0;
    struct row *row = xcalloc(1, size);
    *row = (struct row){.at_ms = unix_time_ms(), .status = entry->status, .size_bytes = size};
    char *next = row->bytes;
    for (enum column column = 0; column < TEXT_COLUMNS; column++)
        if (texts[column]) {
            row->texts[column] = next;
            next = stpcpy(next, texts[column]) + 1;
        }
    list_append(&trail->waiting.rows, &row->link);
    trail->unwritten_bytes += size;
    schedule(trail);
}

void trail_catch_up(struct trail *trail, done_callback *done, void *context)
{
    struct waiter *waiter = xcalloc(1, sizeof *waiter);
    *waiter = (struct waiter){.done = done, .context = context};
    list_append(&trail->waiting.waiters, &waiter->link);
    schedule(trail);
}

const char *trail_path(const struct trail *trail)
{
    return trail->path;
}

static int connect_to(const char *path, sqlite3 **connection, struct error *err)
{
    static const struct migration migrations[] = {{1, audit_migration_001}};
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX;
    (void)mknod(path, S_IFREG | 0600, 0); /* SQLite would let everybody read it */
    if (sqlite3_open_v2(path, connection, flags, NULL) != SQLITE_OK)
        return sql_failure(*connection, err);
    sqlite3_busy_timeout(*connection, LOCK_WAIT_MS);
    /* It only appends, so a small cache will do. */
    if (sql_run(*connection, "PRAGMA synchronous = NORMAL; PRAGMA cache_size = 32", err) < 0)
        return error_result(err);
    return sql_apply_migrations(*connection, migrations, ARRAY_LENGTH(migrations), err);
}

int trail_open(uv_loop_t *loop, const char *data_dir, int64_t retention_days, struct trail **ret,
               struct error *err)
{
    scoped_free char *path = xasprintf("%s/audit.db", data_dir);
    sqlite3 *connection = NULL;
    if (connect_to(path, &connection, err) < 0) {
        sqlite3_close(connection);
        return error_wrap(err, "open %s", path);
    }
    struct trail *trail = xcalloc(1, sizeof *trail);
    *trail = (struct trail){.path = take_pointer(&path),
                            .retention_days = retention_days,
                            .connection = connection,
                            .worker = workers_open(loop, "audit", 1)};
    list_init(&trail->waiting.rows);
    list_init(&trail->waiting.waiters);
    list_init(&trail->running.rows);
    list_init(&trail->running.waiters);
    uv_timer_init(loop, &trail->timer);
    trail->timer.data = trail;
    schedule(trail);
    *ret = trail;
    return 0;
}

bool trail_drain(struct trail *trail)
{
    trail->draining = true;
    schedule(trail);
    return !trail->busy && !trail->unwritten_bytes && list_is_empty(&trail->waiting.waiters);
}

static void free_trail(uv_handle_t *timer)
{
    free(timer->data);
}

void trail_close(struct trail *trail)
{
    if (!trail)
        return;
    workers_close(trail->worker);
    sqlite3_close(trail->connection);
    free(trail->path);
    uv_close((uv_handle_t *)&trail->timer, free_trail);
}
