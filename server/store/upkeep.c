/* Changes to the lineage that are not events: measurements, and the pruning of old history. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "store/database.h"

/* Pruning goes in slices, so that events never wait long. */
#define SLICE_US 20000

struct measured {
    char *id;
    struct usage usage;
    int64_t time_ms;
};

static int run_formatted(sqlite3 *connection, char *statements, struct error *err)
{
    if (!statements)
        abort(); /* out of memory */
    int r = sql_run(connection, statements, err);
    sqlite3_free(statements);
    return r;
}

static int write_usage(sqlite3 *connection, void *context, struct error *err)
{
    const struct measured *measured = context;
    const struct usage *usage = &measured->usage;
    return run_formatted(
        connection,
        sqlite3_mprintf("PRAGMA synchronous = NORMAL; UPDATE node SET private_bytes = %llu,"
                        " shared_bytes = %llu, cpu_ms = %llu, measured_at_ms = %lld WHERE id = %Q",
                        usage->private_bytes, usage->shared_bytes, usage->cpu_ms, measured->time_ms,
                        measured->id),
        err);
}

/* After a failure, the next measurement will do. */
static void free_measured(void *context, const struct error *failure)
{
    (void)failure;
    struct measured *measured = context;
    free(measured->id);
    free(measured);
}

void store_record_usage(struct store *store, const char *sandbox_id, const struct usage *usage)
{
    struct measured *measured = xcalloc(1, sizeof *measured);
    *measured = (struct measured){xstrdup(sandbox_id), *usage, unix_time_ms()};
    store_run(store, write_usage, free_measured, measured);
}

/* One pass over the nodes, newest first, so that a node's children are gone before its own turn. */
struct pruning {
    struct store *store;
    int64_t cutoff_ms;
    int64_t below_key; /* where it goes on; 0 at the end */
    done_callback *done;
    void *context;
};

static const char find_next[] =
    "SELECT key, ended_at_ms < ?2 AND NOT EXISTS (SELECT 1 FROM node WHERE parent_id = old.id) "
    "FROM node AS old WHERE key < ?1 ORDER BY key DESC LIMIT 1";

static int prune_nodes(sqlite3_stmt *next, sqlite3_stmt *removal, struct pruning *pruning, struct error *err)
{
    sqlite3_bind_int64(next, 2, pruning->cutoff_ms);
    for (int64_t end_us = monotonic_us() + SLICE_US; pruning->below_key && monotonic_us() < end_us;) {
        sqlite3_bind_int64(next, 1, pruning->below_key);
        bool found = sqlite3_step(next) == SQLITE_ROW, expired = found && sqlite3_column_int(next, 1);
        pruning->below_key = found ? sqlite3_column_int64(next, 0) : 0;
        if (sqlite3_reset(next) != SQLITE_OK)
            return sql_failure(sqlite3_db_handle(next), err);
        if (!expired)
            continue;
        sqlite3_bind_int64(removal, 1, pruning->below_key);
        sqlite3_step(removal);
        if (sqlite3_reset(removal) != SQLITE_OK)
            return sql_failure(sqlite3_db_handle(removal), err);
    }
    return 0;
}

static int prune_slice(sqlite3 *connection, void *context, struct error *err)
{
    sqlite3_stmt *next = NULL, *removal = NULL;
    int r = sql_run(connection, "PRAGMA synchronous = NORMAL; BEGIN IMMEDIATE", err);
    if (r == 0 &&
        (sqlite3_prepare_v2(connection, find_next, -1, &next, NULL) != SQLITE_OK ||
         sqlite3_prepare_v2(connection, "DELETE FROM node WHERE key = ?", -1, &removal, NULL) != SQLITE_OK))
        r = sql_failure(connection, err);
    if (r == 0 && (r = prune_nodes(next, removal, context, err)) == 0)
        r = sql_run(connection, "COMMIT", err);
    sqlite3_finalize(next);
    sqlite3_finalize(removal);
    if (!sqlite3_get_autocommit(connection))
        sqlite3_exec(connection, "ROLLBACK", NULL, NULL, NULL);
    return r;
}

static void on_slice_pruned(void *context, const struct error *failure)
{
    struct pruning *pruning = context;
    if (!failure && pruning->below_key && !store_is_draining(pruning->store)) {
        store_run(pruning->store, prune_slice, on_slice_pruned, pruning);
        return;
    }
    pruning->done(pruning->context, failure);
    free(pruning);
}

void store_prune(struct store *store, int64_t cutoff_ms, done_callback *done, void *context)
{
    struct pruning *pruning = xcalloc(1, sizeof *pruning);
    *pruning = (struct pruning){store, cutoff_ms, INT64_MAX, done, context};
    store_run(store, prune_slice, on_slice_pruned, pruning);
}

struct limiting {
    struct store *store;
    int64_t max_bytes;
    int64_t after_sequence; /* where it goes on; -1 at the end */
};

static const char find_oldest_output[] =
    "SELECT sequence, sandbox_id FROM chunk CROSS JOIN node ON node.id = sandbox_id"
    " WHERE sequence > ?1 AND length(bytes) IS NOT NULL AND ended_at_ms IS NOT NULL ORDER BY sequence"
    " LIMIT (SELECT (page_count - freelist_count) * page_size > ?2"
    "  FROM pragma_page_count, pragma_freelist_count, pragma_page_size)";

/* Its last chunk becomes the marker, so that no sequence number is given out again. */
static const char drop_output[] =
    "PRAGMA synchronous = NORMAL; UPDATE chunk SET bytes = NULL WHERE sandbox_id = %Q"
    " AND sequence = (SELECT max(sequence) FROM chunk WHERE sandbox_id = %Q);"
    "UPDATE pruned SET sequence = max(sequence, (SELECT max(sequence) FROM chunk WHERE sandbox_id = %Q));"
    "DELETE FROM chunk WHERE sandbox_id = %Q AND length(bytes) IS NOT NULL";

static int limit_slice(sqlite3 *connection, void *context, struct error *err)
{
    struct limiting *limiting = context;
    sqlite3_stmt *oldest = NULL;
    if (sqlite3_prepare_v2(connection, find_oldest_output, -1, &oldest, NULL) != SQLITE_OK)
        return sql_failure(connection, err);
    sqlite3_bind_int64(oldest, 2, limiting->max_bytes);
    int r = 0;
    for (int64_t end_us = monotonic_us() + SLICE_US;
         r == 0 && limiting->after_sequence >= 0 && monotonic_us() < end_us;) {
        sqlite3_bind_int64(oldest, 1, limiting->after_sequence);
        bool found = sqlite3_step(oldest) == SQLITE_ROW;
        limiting->after_sequence = found ? sqlite3_column_int64(oldest, 0) : -1;
        scoped_free char *id = found ? xstrdup((const char *)sqlite3_column_text(oldest, 1)) : NULL;
        if (sqlite3_reset(oldest) != SQLITE_OK)
            r = sql_failure(connection, err);
        else if (id)
            r = run_formatted(connection, sqlite3_mprintf(drop_output, id, id, id, id), err);
    }
    sqlite3_finalize(oldest);
    return r;
}

/* After a failure, the next call tries again. */
static void on_slice_limited(void *context, const struct error *failure)
{
    struct limiting *limiting = context;
    if (!failure && limiting->after_sequence >= 0 && !store_is_draining(limiting->store))
        store_run(limiting->store, limit_slice, on_slice_limited, limiting);
    else
        free(limiting);
}

void store_limit(struct store *store, uint64_t max_bytes)
{
    struct limiting *limiting = xcalloc(1, sizeof *limiting);
    *limiting = (struct limiting){store, (int64_t)max_bytes, 0};
    store_run(store, limit_slice, on_slice_limited, limiting);
}
