#include "core/sandbox/recovery.h"

#include "coppice/clock.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/snapshot/snapshot.h"

#define HOUR_MS ((int64_t)3600 * 1000)

/* The sandbox's but for the first letter, which is how such a snapshot is known. */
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
    struct snapshot *snapshot = snapshot_new(core, tree_add(core, sandbox, &fields), NULL);
    snapshot_list(snapshot);
    snapshot_release(snapshot, "deleted");
}

bool recovery_claim(struct core *core, const char *id)
{
    scoped_free char *snapshot_id = snapshot_id_for(id);
    struct tree_node *sandbox = tree_lookup(core, id), *snapshot = tree_lookup(core, snapshot_id);
    if (!core->sandboxes->recovery_hours)
        return false;
    if (snapshot)
        return !snapshot->node.ended_at_ms;
    if (!sandbox || !text_equal(sandbox->node.end_reason, CRASH_REASON))
        return false;
    add_snapshot(core, sandbox);
    return true;
}

void recovery_abandon(struct sandbox *sandbox, const char *reason)
{
    bool keeps_files = sandbox->core->sandboxes->recovery_hours;
    if (keeps_files)
        engine_sandbox_abandon(sandbox->runtime->engine);
    sandbox_end(sandbox, NODE_ENDED, reason);
    if (keeps_files)
        add_snapshot(sandbox->core, sandbox->entry);
}

/* What a stop could not pause is kept as long as what it could. */
bool recovery_has_expired(const struct core *core, const struct tree_node *entry)
{
    int64_t hours = core->sandboxes->recovery_hours;
    if (!is_recovered(&entry->node))
        return false;
    return !hours || (entry->node.created_at_ms <= unix_time_ms() - hours * HOUR_MS &&
                      text_equal(entry->parent->node.end_reason, CRASH_REASON));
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
    return is_recovered(node) ? engine_remains_store(node->parent_id, node->id, forget_processes, err) : 0;
}

void recovery_discard(const struct snapshot *snapshot)
{
    if (is_recovered(&snapshot->entry->node))
        engine_remains_discard(snapshot->info.source_id);
}
