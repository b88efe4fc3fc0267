/* A sandbox's changes since its parent. */
#include "core/inspect/diff.h"

#include "coppice/clock.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "core/deletions.h"
#include "core/inquiry.h"
#include "core/inspect/text_diff.h"
#include "core/sandbox/change.h"
#include "core/snapshot/capture.h"

struct diff_job {
    struct inquiry inquiry;
    diff_callback *done;
    struct engine_comparison comparison;
    struct engine_snapshot *captured;
    char saved_id[ID_LENGTH + 1];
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

static void on_captured(void *context, struct runtime *source, const struct captured *captured,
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
        .kind = sandbox->info.engine,
        .probe = job->inquiry.probe,
        .snapshot_id = memcpy(job->saved_id, sandbox->saved_id, sizeof job->saved_id),
        .baseline_id = sandbox->last_change ? sandbox->id : NULL,
    };
    bool captures = job->inquiry.probe && sandbox->info.engine == ENGINE_MICROVM;
    /* Like a pause's, this capture adds nothing to the lineage. */
    if (!captures || capture_start(sandbox, CAPTURE_FILES_ONLY | CAPTURE_STAY_PARKED, 0, on_captured, job,
                                   &job->inquiry.failure) < 0)
        inquiry_submit(&job->inquiry);
    return &job->inquiry.operation;
}

void baseline_prepare(struct change *change)
{
    if (change->sandbox->last_change)
        return;
    change->origin = engine_probe_open(change->sandbox->runtime->engine);
    change->sandbox->has_baseline = true;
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

static void discard_in_engine(void *id)
{
    engine_baseline_discard(id);
}

void baseline_discard_if_ended(struct sandbox *sandbox)
{
    if (!sandbox->has_baseline || !sandbox->end_reason || sandbox->change_count)
        return;
    sandbox->has_baseline = false;
    deletion_submit(sandbox->core, discard_in_engine, free, xstrdup(sandbox->id));
}
