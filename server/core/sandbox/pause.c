/* Pauses a sandbox: capture, sync the contents, commit the row, and only then kill.
 *
 * Its processes run on until the kill, so that a failure at any step costs nothing. Its agent stays parked
 * and its way out is held, so nobody sees what they do after the capture, which they will do again when it is
 * resumed. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "coppice/store.h"
#include "core/agent/command.h"
#include "core/inspect/diff.h"
#include "core/sandbox/change.h"

#include <cjson/cJSON.h>

struct pause {
    struct change change;
    bool files_only;
    bool settles_for_files;
    struct error refusal; /* of its processes, if it did */
    char saved_id[ID_LENGTH + 1];
    struct engine_snapshot *saved; /* NULL until it is captured */
    struct runtime *source;        /* parked, from then on */
    struct stored_pause stored;
};

static void close_in_engine(void *job)
{
    engine_snapshot_close(job);
}

static void begin(struct change *change);

static void finish(struct pause *pause)
{
    struct change *change = &pause->change;
    struct core *core = change->operation.core;
    if (change->sandbox->info.state == SANDBOX_PAUSING) {
        sandbox_become(change->sandbox, SANDBOX_RUNNING);
        egress_link_hold(change->sandbox->runtime->way_out, false);
    }
    if (pause->saved) {
        workers_submit(core->teardowns, close_in_engine, NULL, pause->saved);
        if (change->failure.code)
            paused_discard(change->sandbox, pause->saved_id);
        capture_let_go(pause->source);
    }
    if (change->failure.code != ENOTSUP || !pause->settles_for_files || pause->files_only ||
        change->sandbox->end_reason) {
        change_finish(change);
        return;
    }
    pause->refusal = change->failure;
    change->failure = (struct error){0};
    pause->saved = NULL;
    pause->files_only = true;
    begin(change);
}

static void on_committed(void *context, const struct error *failure)
{
    struct pause *pause = context;
    struct change *change = &pause->change;
    struct sandbox *sandbox = change->sandbox;
    if (failure && !sandbox->end_reason) {
        error_describe(&change->failure, EIO, "pause sandbox %s: %s", sandbox->id, failure->message);
        sandbox_announce(sandbox, NULL);
    }
    if (!change_has_failed(change)) {
        sandbox->last_change = "paused";
        commands_cut_off(sandbox->runtime);
        runtime_stop(sandbox->runtime);
        sandbox_become_paused(sandbox, &pause->stored);
    }
    finish(pause);
}

static void sync_in_engine(void *job)
{
    struct pause *pause = job;
    struct error err;
    if (engine_snapshot_sync(pause->saved, &err) < 0)
        error_describe(&pause->change.failure, err.code, "save sandbox %s: %s", pause->change.sandbox->id,
                       err.message);
    baseline_keep(&pause->change);
}

static void on_synced(void *job)
{
    struct pause *pause = job;
    struct change *change = &pause->change;
    if (change_has_failed(change)) {
        finish(pause);
        return;
    }
    int64_t now_ms = unix_time_ms(), life_ms = change->sandbox->info.spec.lifecycle.retention_ms;
    pause->stored = (struct stored_pause){pause->saved_id, now_ms, life_ms ? now_ms + life_ms : 0,
                                          pause->refusal.code ? pause->refusal.message : NULL};
    sandbox_announce(change->sandbox, &pause->stored);
    store_sync(change->operation.core->store, on_committed, pause);
}

static void on_captured(void *context, struct runtime *source, const struct captured *captured,
                        const struct error *failure)
{
    struct pause *pause = context;
    if (failure) {
        pause->change.failure = *failure;
        finish(pause);
        return;
    }
    memcpy(pause->saved_id, captured->id, sizeof pause->saved_id);
    pause->saved = captured->engine;
    pause->source = source;
    baseline_prepare(&pause->change);
    workers_submit(source->core->captures, sync_in_engine, on_synced, pause);
}

static void begin(struct change *change)
{
    struct pause *pause = (struct pause *)change;
    struct sandbox *sandbox = change->sandbox;
    unsigned flags = CAPTURE_STAY_PARKED | (pause->files_only ? CAPTURE_FILES_ONLY : 0);
    const size_t *counts = sandbox->core->sandboxes->counts;
    if (!sandbox->runtime) {
        error_describe(&change->failure, EALREADY, "sandbox %s is already paused", sandbox->id);
    } else if (counts[SANDBOX_PAUSING] + counts[SANDBOX_PAUSED] + counts[SANDBOX_RESUMING] >=
               SANDBOX_MAX_PAUSED) {
        error_describe(&change->failure, EAGAIN, "sandbox %s cannot be paused: %d already are; kill some",
                       sandbox->id, SANDBOX_MAX_PAUSED);
    } else {
        sandbox_become(sandbox, SANDBOX_PAUSING);
        egress_link_hold(sandbox->runtime->way_out, true);
        if (capture_start(sandbox, flags, 0, on_captured, pause, &change->failure) == 0)
            return;
    }
    finish(pause);
}

struct operation *sandbox_pause(struct sandbox *sandbox, bool files_only, done_callback *done, void *context,
                                struct error *err)
{
    struct pause *pause = change_queue(sizeof *pause, sandbox, begin, done, context, err);
    if (!pause)
        return NULL;
    pause->files_only = files_only;
    return &pause->change.operation;
}

struct operation *sandbox_auto_pause(struct sandbox *sandbox, done_callback *done, void *context,
                                     struct error *err)
{
    struct operation *operation =
        sandbox_pause(sandbox, sandbox->info.spec.lifecycle.auto_pause_files_only, done, context, err);
    if (operation)
        container_of(operation, struct pause, change.operation)->settles_for_files = true;
    return operation;
}

struct retention {
    struct change change;
    int64_t retention_ms;
};

static void on_retention_recorded(void *context, const struct error *failure)
{
    struct change *change = context;
    if (failure)
        change->failure = *failure;
    change_finish(change);
}

static void set_retention(struct change *change)
{
    struct sandbox *sandbox = change->sandbox;
    struct sandbox_info *info = &sandbox->info;
    int64_t retention_ms = info->spec.lifecycle.retention_ms = ((struct retention *)change)->retention_ms;
    if (sandbox->runtime) {
        sandbox_store(sandbox);
    } else {
        info->expires_at_ms = retention_ms ? unix_time_ms() + retention_ms : 0;
        sandbox_announce(sandbox, &(struct stored_pause){sandbox->saved_id, info->ends_at_ms,
                                                         info->expires_at_ms, info->pause_error});
    }
    store_sync(sandbox->core->store, on_retention_recorded, change);
}

struct operation *sandbox_set_retention(struct sandbox *sandbox, int64_t retention_ms, done_callback *done,
                                        void *context, struct error *err)
{
    struct retention *retention = change_queue(sizeof *retention, sandbox, set_retention, done, context, err);
    if (retention)
        retention->retention_ms = retention_ms;
    return (struct operation *)retention;
}
