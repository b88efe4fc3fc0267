/* Forgets nodes that ended long ago, unless something that is kept descends from them. */
#include "coppice/clock.h"
#include "coppice/log.h"
#include "core/state.h"

#define DAY_MS ((int64_t)24 * 3600 * 1000)
#define PERIOD_MS ((uint64_t)3600 * 1000)

static void on_pruned(void *context, const struct error *failure)
{
    (void)context;
    if (failure)
        log_error("prune the lineage: %s; trying again in an hour", failure->message);
}

void retention_apply_if_due(struct core *core)
{
    if (!core->retention_days || uv_now(core->loop) < core->prune_at_ms)
        return;
    core->prune_at_ms = uv_now(core->loop) + PERIOD_MS;
    int64_t cutoff_ms = unix_time_ms() - core->retention_days * DAY_MS;
    /* From memory first: a node that lingered there could be written again, without its parent. */
    tree_forget_ended_before(core, cutoff_ms);
    store_prune(core->store, cutoff_ms, on_pruned, NULL);
}
