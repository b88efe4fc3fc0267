/* The lineage says what should exist, and the engine what does.
 *
 *   In the lineage      On the host           Outcome
 *   running             running               adopted
 *   running             gone                  it ends; its files are recovered
 *   paused or ended     running               killed: its pause, or its kill, was cut short
 *   paused, or kept     stored                listed
 *   any other snapshot                        it ends
 *   nothing             anything              removed */
#include "core/reconcile.h"

#include "coppice/clock.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "core/agent/ports.h"
#include "core/build/builds.h"
#include "core/inspect/usage.h"
#include "core/lineage/journal.h"
#include "core/sandbox/adoption.h"
#include "core/sandbox/recovery.h"

#include <malloc.h>

#define PERIOD_MS 2000
#define PRUNING_PERIOD_MS ((uint64_t)3600 * 1000)
#define DAY_MS ((int64_t)24 * 3600 * 1000)

struct reconciler {
    uv_timer_t timer;
    struct core *core;
    struct usage_rounds rounds;
    int64_t retention_days;
    uint64_t lineage_bytes;
    uint64_t limited_sequence; /* the last when the lineage was last held to that */
    uint64_t prune_at_ms;      /* on the loop's clock */
    uint64_t seen_sequence;    /* at the last look */
    bool has_trimmed;          /* since then */
};

static void end_node(struct core *core, struct tree_node *entry, enum node_state state, const char *reason)
{
    tree_hold(core, entry);
    tree_end(core, entry, state, reason);
    tree_release(core, entry);
}

static void load_sandbox(struct core *core, struct tree_node *entry)
{
    if (sandbox_load(core, entry))
        return;
    if (entry->node.state == NODE_PAUSED) {
        end_node(core, entry, NODE_FAILED, "the record of its pause is damaged");
        return;
    }
    /* The last release kept no record of one that ran. */
    events_publish_gap(core, entry);
    end_node(core, entry, NODE_ENDED, CRASH_REASON);
}

static void load_snapshot(struct core *core, struct tree_node *entry)
{
    if (recovery_has_expired(core, entry)) {
        end_node(core, entry, NODE_DELETED, "expired");
    } else if (entry->node.kept) {
        tree_hold(core, entry);
        struct snapshot *snapshot = snapshot_new(core, entry, NULL);
        snapshot_list(snapshot);
        snapshot_release(snapshot, "deleted");
    } else if (entry->node.kind == NODE_SNAPSHOT) {
        end_node(core, entry, NODE_DELETED, CRASH_REASON);
    }
}

static void load_records(struct core *core)
{
    tombstones_apply(core);
    list_for_each (struct tree_node, entry, &core->tree->nodes, link)
        if (!entry->node.ended_at_ms)
            (entry->node.kind == NODE_SANDBOX ? load_sandbox : load_snapshot)(core, entry);
}

static void settle_running(struct core *core)
{
    size_t adopted = 0;
    for (struct started_sandbox found = {0};
         (found.engine = engine_take_survivor(found.id, sizeof found.id, &found.channel_fd));) {
        struct sandbox *sandbox = sandbox_find_any(core, found.id);
        bool is_wanted = sandbox && sandbox->info.state == SANDBOX_STARTING;
        if (is_wanted)
            sandbox_adopt(sandbox, &found);
        else
            started_discard(core, &found);
        adopted += is_wanted;
    }
    if (adopted)
        log_info("running sandboxes adopted: %zu", adopted);
    sandboxes_for_each (sandbox, core) {
        if (sandbox->info.state != SANDBOX_STARTING)
            continue;
        events_publish_gap(core, sandbox->entry);
        sandbox_end(sandbox, NODE_ENDED, CRASH_REASON);
    }
}

static bool claim_remains(void *context, const char *id)
{
    return recovery_claim(context, id);
}

static bool claim_baseline(void *context, const char *id)
{
    struct sandbox *sandbox = sandbox_find_any(context, id);
    if (sandbox)
        sandbox->has_baseline = true;
    return sandbox;
}

static void remove_unclaimed(struct core *core)
{
    engine_remains_keep_only(claim_remains, core);
    engine_baselines_keep_only(claim_baseline, core);
    scoped_buffer struct buffer ids = {0};
    buffer_reserve(&ids, sizeof(char *));
    builds_list_cached(core, &ids);
    snapshots_for_each (snapshot, core)
        buffer_append(&ids, &snapshot->info.id, sizeof(char *));
    sandboxes_for_each (sandbox, core)
        buffer_append(&ids, &(const char *){sandbox->saved_id}, sizeof(char *));
    engine_snapshots_keep_only((void *)ids.data, ids.length / sizeof(char *));
    templates_delete_untagged(core);
}

static void on_pruned(void *context, const struct error *failure)
{
    (void)context;
    if (failure)
        log_error("prune the lineage: %s; trying again in an hour", failure->message);
}

/* Forgets nodes that ended long ago, unless something that is kept descends from them. */
static void apply_retention(struct reconciler *reconciler)
{
    struct core *core = reconciler->core;
    if (!reconciler->retention_days || uv_now(core->loop) < reconciler->prune_at_ms)
        return;
    reconciler->prune_at_ms = uv_now(core->loop) + PRUNING_PERIOD_MS;
    int64_t cutoff_ms = unix_time_ms() - reconciler->retention_days * DAY_MS;
    /* From memory first: a node that lingered there could be written again, without its parent. */
    tree_forget_ended_before(core, cutoff_ms);
    store_prune(core->store, cutoff_ms, on_pruned, NULL);
}

static void limit_lineage(struct reconciler *reconciler)
{
    struct core *core = reconciler->core;
    if (reconciler->lineage_bytes && reconciler->limited_sequence != core->journal->last_sequence)
        store_limit(core->store, reconciler->lineage_bytes);
    reconciler->limited_sequence = core->journal->last_sequence;
}

static void expire_recovered(struct core *core)
{
    snapshots_for_each (snapshot, core) {
        if (!recovery_has_expired(core, snapshot->entry))
            continue;
        tree_end(core, snapshot->entry, NODE_DELETED, "expired");
        snapshot_delete(snapshot, &(struct error){0});
    }
}

static void trim_heap(void *unused)
{
    (void)unused;
    malloc_trim(0);
}

/* The C library keeps what a burst has freed. It is given back once a whole period has had no event. */
static void return_memory(struct reconciler *reconciler)
{
    struct core *core = reconciler->core;
    bool is_quiet =
        reconciler->seen_sequence == events_last_sequence(core) && !workers_pending(core->teardowns);
    if (is_quiet && !reconciler->has_trimmed)
        workers_submit(core->teardowns, trim_heap, NULL, NULL);
    reconciler->has_trimmed = is_quiet;
    reconciler->seen_sequence = events_last_sequence(core);
}

static void keep_up(uv_timer_t *timer)
{
    struct reconciler *reconciler = (struct reconciler *)timer;
    struct core *core = reconciler->core;
    return_memory(reconciler);
    apply_retention(reconciler);
    limit_lineage(reconciler);
    expire_recovered(core);
    paused_keep_up(core);
    ports_keep_up(core);
    journals_trim(core);
    usage_start_round(&reconciler->rounds);
}

void reconciler_open(struct core *core, const struct core_config *config)
{
    struct reconciler *reconciler = core->reconciler = xcalloc(1, sizeof *reconciler);
    reconciler->core = reconciler->rounds.core = core;
    reconciler->retention_days = config->retention_days;
    reconciler->lineage_bytes = config->lineage_bytes;
    load_records(core);
    settle_running(core);
    remove_unclaimed(core);
    adoptions_await(core);
    uv_timer_init(core->loop, &reconciler->timer);
    uv_timer_start(&reconciler->timer, keep_up, 0, PERIOD_MS);
}

void reconciler_stop(struct core *core)
{
    uv_timer_stop(&core->reconciler->timer);
}

void reconciler_close(struct core *core)
{
    close_and_free(core->reconciler);
}
