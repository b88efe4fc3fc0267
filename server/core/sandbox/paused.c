/* A paused sandbox is a stored snapshot, which has its environment, and its record. It has no process and
 * nothing open in the engine. */
#include "coppice/clock.h"
#include "coppice/engine.h"
#include "coppice/memory.h"
#include "coppice/store.h"
#include "core/deletions.h"
#include "core/sandbox/record.h"

struct discard {
    struct list link; /* while it is put off */
    struct core *core;
    bool has_ended, needs_tombstone;
    char sandbox_id[ID_LENGTH + 1], saved_id[ID_LENGTH + 1];
};

static void discard_in_engine(void *job)
{
    const struct discard *discard = job;
    if (discard->needs_tombstone)
        tombstone_leave(discard->core, discard->sandbox_id);
    engine_snapshot_discard(discard->saved_id);
}

/* While the row may still say "paused", a crash would bring the pause back, so its files must stay. Those of
 * a sandbox that has ended go all the same, since a full disk needs the space before it can take the row. */
static void on_recorded(void *context, const struct error *failure)
{
    struct discard *discard = context;
    discard->needs_tombstone = failure;
    if (!failure || discard->has_ended)
        deletion_submit(discard->core, discard_in_engine, free, discard);
    else
        list_append(&discard->core->sandboxes->put_off_discards, &discard->link);
}

void paused_discard(struct sandbox *sandbox, const char *saved_id)
{
    struct core *core = sandbox->core;
    struct discard *discard = xcalloc(1, sizeof *discard);
    *discard = (struct discard){.core = core, .has_ended = sandbox->end_reason};
    snprintf(discard->sandbox_id, sizeof discard->sandbox_id, "%s", sandbox->id);
    memcpy(discard->saved_id, saved_id, sizeof discard->saved_id);
    store_sync(core->store, on_recorded, discard);
}

void paused_keep_up(struct core *core)
{
    for (struct discard *discard;
         (discard = list_pop(&core->sandboxes->put_off_discards, struct discard, link));)
        store_sync(core->store, on_recorded, discard);
    int64_t now_ms = unix_time_ms();
    sandboxes_for_each (sandbox, core)
        if (sandbox->info.expires_at_ms && sandbox->info.expires_at_ms <= now_ms &&
            !sandbox_is_changing(sandbox))
            sandbox_end(sandbox, NODE_ENDED, "timed out");
}

void paused_close(struct core *core)
{
    for (struct discard *discard;
         (discard = list_pop(&core->sandboxes->put_off_discards, struct discard, link));)
        free(discard);
}
