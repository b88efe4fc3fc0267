#include "core/inspect/metrics.h"
#include "core/inquiry.h"
#include "core/lineage/journal.h"
#include "core/sandbox/pool.h"
#include "core/snapshot/disk.h"
#include "core/snapshot/snapshot.h"

static void observe(struct histogram *histogram, int64_t duration_us)
{
    size_t bucket = 0;
    while (bucket < HISTOGRAM_BOUNDS && duration_us > (int64_t)HISTOGRAM_FIRST_BOUND_US << bucket)
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum_us += duration_us;
}

void metrics_count(struct totals *totals, const struct event *event)
{
    const struct node *added = event->kind == EVENT_NODE_ADDED ? event->node : NULL;
    if (added && added->kind == NODE_SNAPSHOT) {
        observe(&totals->pauses, added->pause_us);
    } else if (added && added->state == NODE_RUNNING) {
        totals->sandboxes_started++;
        observe(&totals->forks, added->fork_us);
    } else if (added) {
        totals->sandboxes_failed += added->state == NODE_FAILED;
    } else if (event->kind == EVENT_COMMAND_STARTED) {
        totals->commands_started += !event->command.inherited;
    } else if (event->kind == EVENT_COMMAND_ENDED) {
        totals->commands_failed += !event->command.cut_off && event->command.exit_code != 0;
    } else if (event->kind == EVENT_OUTPUT) {
        totals->output_bytes += event->output.length;
    }
}

struct metrics core_metrics(struct core *core)
{
    struct metrics metrics = {
        .totals = core->journal->totals,
        .max_running = core->sandboxes->max_runtimes,
        .pooled = pools_count_ready(core->pools),
        .restores = workers_pending(core->restores),
        .captures = workers_pending(core->captures),
        .teardowns = workers_pending(core->teardowns) + workers_pending(core->deletions),
        .queries = core->inquiries[INQUIRY_QUERY].count,
        .free_bytes = disk_free_bytes(core),
        .reserve_bytes = core->disk->reserve_bytes,
    };
    sandboxes_for_each (sandbox, core) {
        metrics.paused += !sandbox->runtime;
        metrics.running += sandbox->runtime != NULL;
        metrics.sandbox_bytes += sandbox->samples.disk_bytes;
    }
    snapshots_for_each (snapshot, core)
        metrics.snapshots++;
    return metrics;
}
