/* Changes to the lineage that are not events: measurements, and the pruning of old history. */
#include "coppice/clock.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "store/database.h"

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
