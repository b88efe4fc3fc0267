/* A sandbox that dies with the server leaves its files, which become a files-only snapshot below it. That is
 * listed at once but stored on first use, so that a start has nothing to copy or sync. Its ID is the
 * sandbox's but for the first letter, which is how it is known. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/state.h"

#define HOUR_MS ((int64_t)3600 * 1000)

static char *snapshot_id_for(const char *sandbox_id)
{
    return xasprintf("s%s", sandbox_id + 1);
}

static bool is_recovered(const struct node *node)
{
    return node->kind == NODE_SNAPSHOT && node->parent_id && text_equal(node->id + 1, node->parent_id + 1);
}

/* In the turn of the loop that ends the sandbox, so that one transaction records both. */
static void add_snapshot(struct core *core, struct tree_node *sandbox)
{
    scoped_free char *id = snapshot_id_for(sandbox->node.id),
                     *name = xasprintf("recovered-%s", sandbox->node.id);
    struct node fields = {.id = id, .name = name, .kind = NODE_SNAPSHOT, .state = NODE_READY, .kept = true};
    tree_release(core, tree_add(core, sandbox, &fields));
}

static bool claim(void *context, const char *id)
{
    struct core *core = context;
    scoped_free char *snapshot_id = snapshot_id_for(id);
    struct tree_node *sandbox = tree_lookup(core, id), *snapshot = tree_lookup(core, snapshot_id);
    if (!core->recovery_hours)
        return false;
    if (snapshot)
        return !snapshot->node.ended_at_ms;
    if (!sandbox || !text_equal(sandbox->node.end_reason, CRASH_REASON))
        return false;
    add_snapshot(core, sandbox);
    return true;
}

void recovery_load(struct core *core)
{
    list_for_each (struct tree_node, entry, &core->tree.nodes, link) {
        if (core->recovery_hours || !is_recovered(&entry->node) || entry->node.ended_at_ms)
            continue;
        tree_hold(core, entry);
        tree_end(core, entry, NODE_DELETED, "expired");
        tree_release(core, entry);
    }
    engine_remains_keep_only(core->engine, claim, core);
}

void recovery_abandon(struct sandbox *sandbox, const char *reason)
{
    bool keeps_files = sandbox->core->recovery_hours;
    if (keeps_files)
        engine_sandbox_abandon(sandbox->engine);
    sandbox_end(sandbox, NODE_ENDED, reason);
    if (keeps_files)
        add_snapshot(sandbox->core, sandbox->entry);
}

void recovery_expire(struct core *core)
{
    int64_t cutoff_ms = unix_time_ms() - core->recovery_hours * HOUR_MS;
    list_for_each (struct snapshot, snapshot, &core->snapshots, link) {
        /* What a stop could not pause is kept as long as what it could. */
        if (snapshot->info.created_at_ms > cutoff_ms || !is_recovered(&snapshot->entry->node) ||
            !text_equal(snapshot->entry->parent->node.end_reason, CRASH_REASON))
            continue;
        tree_end(core, snapshot->entry, NODE_DELETED, "expired");
        snapshot_delete(snapshot, &(struct error){0});
    }
}

static int forget_processes(const void *table, size_t size, struct buffer *out, struct error *err)
{
    struct manifest manifest;
    if (manifest_decode(table, size, &manifest, err) < 0)
        return error_result(err);
    scoped_pairs struct pairs env = {0};
    pairs_decode(&manifest.env, &env);
    manifest_encode(out, &env, manifest.defaults, manifest.prelude, (struct wire_reader){0},
                    manifest_empty_table());
    return 0;
}

int recovery_store(const struct snapshot *snapshot, struct error *err)
{
    const struct node *node = &snapshot->entry->node;
    return is_recovered(node) ? engine_remains_store(snapshot->core->engine, node->parent_id, node->id,
                                                     forget_processes, err)
                              : 0;
}

void recovery_discard(const struct snapshot *snapshot)
{
    if (is_recovered(&snapshot->entry->node))
        engine_remains_discard(snapshot->core->engine, snapshot->info.source_id);
}
