/* A sandbox's changes since its parent. Until its first pause or rollback, the parent's files lie beneath its
 * own. From then on the engine keeps them as a baseline, under the sandbox's ID, until it ends. */
#include "coppice/clock.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "core/inspect/text_diff.h"
#include "core/sandbox/change.h"

struct diff_job {
    struct inquiry inquiry;
    diff_callback *done;
    struct engine_comparison comparison;
    struct engine_snapshot *captured;
    char *path;
    struct buffer changes; /* of struct file_change, each owning its path */
    size_t path_bytes;
    struct diff diff;
};

static bool add_change(void *context, const struct file_change *change)
{
    struct diff_job *job = context;
    job->path_bytes += strlen(change->path);
    if (job->diff.count == DIFF_MAX_CHANGES || job->path_bytes > DIFF_MAX_PATH_BYTES ||
        job->inquiry.cancelled)
        return false;
    struct file_change copy = *change;
    copy.path = xstrdup(change->path);
    buffer_append(&job->changes, &copy, sizeof copy);
    job->diff.changes = (const void *)job->changes.data;
    job->diff.count++;
    return true;
}

static int run(struct inquiry *inquiry, struct error *err)
{
    struct diff_job *job = (struct diff_job *)inquiry;
    job->comparison.deadline_us = monotonic_us() + (int64_t)DIFF_MAX_SECONDS * 1000000;
    if (!job->path)
        return engine_list_changes(&job->comparison, add_change, job, &job->diff.truncated, err);

    struct file_versions versions = {0};
    int r = engine_read_versions(&job->comparison, job->path, DIFF_MAX_FILE_BYTES, &versions, err);
    if (r == 0)
        r = text_diff(job->path, &versions, &job->diff, err);
    buffer_free(&versions.before);
    buffer_free(&versions.after);
    return r;
}

static void finish(struct inquiry *inquiry, bool wanted, const struct error *failure)
{
    struct diff_job *job = (struct diff_job *)inquiry;
    if (wanted)
        job->done(inquiry->operation.context, &job->diff, failure);
    for (size_t i = 0; i < job->diff.count; i++)
        free((void *)job->diff.changes[i].path);
    buffer_free(&job->changes);
    buffer_free(&job->diff.text);
    free(job->path);
    if (job->captured)
        capture_discard(inquiry->operation.core, job->captured);
}

static void on_captured(void *context, struct sandbox *source, const struct captured *captured,
                        const struct error *failure)
{
    struct diff_job *job = context;
    if (failure) {
        job->inquiry.failure = *failure;
    } else {
        job->comparison.captured = job->captured = captured->engine;
        capture_let_go(source);
    }
    inquiry_submit(&job->inquiry);
}

struct operation *sandbox_diff(struct sandbox *sandbox, const char *path, diff_callback *done, void *context,
                               struct error *err)
{
    static const struct inquiry_type type = {run, finish};
    struct diff_job *job = inquiry_new(sizeof *job, sandbox->core, INQUIRY_DIFF, &type, context, err);
    if (!job)
        return NULL;
    inquiry_aim(&job->inquiry, sandbox);
    job->done = done;
    job->path = path ? xstrdup(path) : NULL;
    job->comparison = (struct engine_comparison){
        .engine = sandbox->core->engine,
        .probe = job->inquiry.probe,
        .snapshot_id = sandbox->saved_id,
        .baseline_id = sandbox->is_successor ? sandbox->id : NULL,
    };
    bool captures = job->inquiry.probe && engine_compares_captures();
    /* Like a pause's, this capture adds nothing to the lineage. */
    if (!captures || capture_start(sandbox, CAPTURE_FILES_ONLY | CAPTURE_STAY_PARKED, 0, on_captured, job,
                                   &job->inquiry.failure) < 0)
        inquiry_submit(&job->inquiry);
    return &job->inquiry.operation;
}

void baseline_prepare(struct change *change)
{
    if (change->sandbox->is_successor)
        return;
    change->origin = engine_probe_open(change->sandbox->engine);
    change->entry->has_baseline = true;
}

void baseline_keep(struct change *change)
{
    struct error err;
    if (!change->origin)
        return;
    /* A diff is not worth failing the change for. */
    if (!change->failure.code && engine_baseline_keep(change->origin, change->sandbox->id, &err) < 0)
        log_error("sandbox %s will have no diff: %s", change->sandbox->id, err.message);
    engine_probe_close(take_pointer(&change->origin));
}

struct discard {
    struct engine *engine;
    char id[ID_LENGTH + 1];
};

static void discard_in_engine(void *job)
{
    const struct discard *discard = job;
    engine_baseline_discard(discard->engine, discard->id);
}

void baseline_discard_if_ended(struct core *core, struct tree_node *entry)
{
    if (!entry->has_baseline || !entry->node.ended_at_ms || entry->change_count)
        return;
    entry->has_baseline = false;
    struct discard *discard = xcalloc(1, sizeof *discard);
    discard->engine = core->engine;
    memcpy(discard->id, entry->node.id, ID_LENGTH);
    workers_submit(core->teardowns, discard_in_engine, free, discard);
}

static bool claim(void *context, const char *id)
{
    struct sandbox *paused = sandbox_find_any(context, id);
    if (paused)
        paused->entry->has_baseline = true;
    return paused;
}

void baselines_load(struct core *core)
{
    engine_baselines_keep_only(core->engine, claim, core);
}
