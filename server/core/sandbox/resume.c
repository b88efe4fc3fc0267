/* Resumes and rollbacks. Each restores a snapshot under the sandbox's ID, and gives up what the sandbox was
 * only once that has worked. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "coppice/store.h"
#include "core/inspect/diff.h"
#include "core/sandbox/change.h"
#include "core/sandbox/spec.h"

struct revival {
    struct change change;
    struct resume_options options;
    struct engine_snapshot *saved; /* a resume's; a rollback starts from change.snapshot */
    struct manifest manifest;
    struct started_sandbox started;
    struct runtime *runtime;
};

static void close_in_engine(void *job)
{
    engine_snapshot_close(job);
}

static int open_saved(struct revival *revival, struct error *err)
{
    const struct sandbox *paused = revival->change.sandbox;
    bool files_only = revival->options.files_only;
    if ((files_only ? engine_snapshot_open_files : engine_snapshot_open)(paused->saved_id, &revival->saved,
                                                                         err) < 0)
        return error_result(err);
    size_t size = 0;
    const void *bytes = engine_snapshot_agent_table(revival->saved, &size);
    if (manifest_decode(bytes, size, &revival->manifest, err) < 0)
        return error_result(err);
    if (files_only) {
        revival->manifest.table = manifest_empty_table();
        revival->manifest.contexts = (struct wire_reader){0};
    }
    return 0;
}

static void restore_in_engine(void *job)
{
    struct revival *revival = job;
    const struct snapshot *snapshot = revival->change.snapshot;
    struct started_sandbox *started = &revival->started;
    struct error err;
    int64_t start_us = monotonic_us();
    int r = snapshot ? 0 : open_saved(revival, &err);
    struct sandbox_size saved = revival->manifest.defaults.size;
    started->size = size_with(saved, revival->options.size);
    if (!saved.memory_mib || saved.memory_mib > started->size.memory_mib)
        started->size.memory_mib = saved.memory_mib;
    if (r < 0 || sandbox_restore(snapshot ? snapshot->engine : revival->saved, started, &err) < 0) {
        /* The engine's EAGAIN and ENOTSUP would tell a caller about the wrong thing. */
        error_describe(&revival->change.failure, err.code == ENOSPC ? ENOSPC : EIO,
                       "sandbox %s cannot be %s: %s", started->id, snapshot ? "rolled back" : "resumed",
                       err.message);
    }
    started->took_us = monotonic_us() - start_us;
    baseline_keep(&revival->change);
}

/* What it had while it was paused gives way to a new deadline. */
static void end_pause(struct sandbox *sandbox, const struct resume_options *options)
{
    struct sandbox_info *info = &sandbox->info;
    int64_t timeout_ms = options->timeout_ms ? options->timeout_ms : info->spec.timeout_ms;
    info->ends_at_ms = timeout_ms ? unix_time_ms() + timeout_ms : 0;
    info->expires_at_ms = 0;
    free(take_pointer(&info->pause_error));
}

static int take_over(struct revival *revival)
{
    struct change *change = &revival->change;
    struct sandbox *sandbox = change->sandbox;
    const char *earlier_change = sandbox->last_change;
    bool was_paused = !sandbox->runtime;
    sandbox->last_change = change->snapshot ? "rolled back" : "resumed";
    if (runtime_start(revival->runtime, sandbox, &revival->started, &change->failure) < 0) {
        sandbox->last_change = earlier_change;
        return error_result(&change->failure);
    }
    struct wire_reader env = revival->manifest.env;
    pairs_free(&sandbox->info.env);
    pairs_decode(&env, &sandbox->info.env);
    if (revival->options.sets_auto_pause)
        sandbox->info.spec.lifecycle.auto_pause = revival->options.auto_pause;
    if (was_paused)
        end_pause(sandbox, &revival->options);
    sandbox_announce(sandbox, NULL);
    runtime_greet(revival->runtime, &revival->manifest);
    if (was_paused)
        paused_discard(sandbox, sandbox->saved_id);
    *sandbox->saved_id = '\0';
    return 0;
}

/* It runs whether or not the row could be written, which the store tries again. */
static void on_committed(void *context, const struct error *failure)
{
    (void)failure;
    change_finish(context);
}

static void on_restored(void *job)
{
    struct revival *revival = job;
    struct change *change = &revival->change;
    struct sandbox *sandbox = change->sandbox;
    struct core *core = change->operation.core;
    if (core->closing)
        error_describe(&change->failure, EAGAIN, "the server is stopping");
    bool failed = change_has_failed(change) || take_over(revival) < 0;
    if (failed && revival->started.engine)
        started_discard(core, &revival->started);
    if (failed && !sandbox->end_reason)
        sandbox_become(sandbox, sandbox->runtime ? SANDBOX_RUNNING : SANDBOX_PAUSED);
    runtime_release(revival->runtime);
    if (revival->saved)
        workers_submit(core->teardowns, close_in_engine, NULL, revival->saved);
    if (change->snapshot)
        snapshot_touch(change->snapshot);
    /* Otherwise a crash could bring back the paused sandbox after its owner had gone on working. */
    if (failed)
        change_finish(change);
    else
        events_await_store(core, on_committed, change);
}

static void start_restore(struct revival *revival)
{
    struct change *change = &revival->change;
    struct core *core = change->operation.core;
    if (change_has_failed(change) || runtimes_check_room(core, &change->failure) < 0) {
        change_finish(change);
        return;
    }
    memcpy(revival->started.id, change->sandbox->id, sizeof revival->started.id);
    revival->runtime = runtime_admit(core);
    sandbox_become(change->sandbox, change->sandbox->runtime ? SANDBOX_ROLLING_BACK : SANDBOX_RESUMING);
    baseline_prepare(change);
    /* Among the slow jobs, since the first use after a restart reads all of the snapshot to check it. */
    workers_submit(core->captures, restore_in_engine, on_restored, revival);
}

static void begin_resume(struct change *change)
{
    if (change->sandbox->runtime)
        error_describe(&change->failure, EALREADY, "sandbox %s is already running", change->sandbox->id);
    else if (change->sandbox->info.pause_error && !((struct revival *)change)->options.files_only)
        error_describe(&change->failure, ENOTSUP,
                       "sandbox %s kept only its files when it timed out; connect with \"memory\": false to "
                       "start from them (%s)",
                       change->sandbox->id, change->sandbox->info.pause_error);
    start_restore((struct revival *)change);
}

struct operation *sandbox_resume(struct sandbox *sandbox, const struct resume_options *options,
                                 done_callback *done, void *context, struct error *err)
{
    struct revival *revival = change_queue(sizeof *revival, sandbox, begin_resume, done, context, err);
    if (!revival)
        return NULL;
    revival->options = *options;
    return &revival->change.operation;
}

static void on_snapshot_open(void *context, const struct error *failure)
{
    struct revival *revival = context;
    if (failure)
        revival->change.failure = *failure;
    revival->manifest = revival->change.snapshot->manifest;
    start_restore(revival);
}

static void begin_rollback(struct change *change)
{
    snapshot_open(change->snapshot, on_snapshot_open, change);
}

struct operation *sandbox_roll_back(struct sandbox *sandbox, struct snapshot *to, done_callback *done,
                                    void *context, struct error *err)
{
    if (to->entry->parent != sandbox->entry) {
        error_describe(err, EINVAL, "%s is not a snapshot of sandbox %s", to->info.id, sandbox->id);
        return NULL;
    }
    struct revival *revival = change_queue(sizeof *revival, sandbox, begin_rollback, done, context, err);
    if (!revival)
        return NULL;
    revival->change.snapshot = to;
    snapshot_hold(to);
    return &revival->change.operation;
}
