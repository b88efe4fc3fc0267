/* Pauses a sandbox: capture, sync the contents, commit the row, and only then kill.
 *
 * Its processes run on until the kill, so that a failure at any step costs nothing. Its agent stays parked
 * and its way out is held, so nobody sees what they do after the capture, which they will do again when it is
 * resumed. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "core/sandbox/change.h"

#include <cjson/cJSON.h>

struct pause {
    struct change change;
    bool files_only;
    bool settles_for_files;
    struct error refusal; /* of its processes, if it did */
    char saved_id[ID_LENGTH + 1];
    struct engine_snapshot *saved; /* NULL until it is captured */
    int64_t paused_at_ms, expires_at_ms;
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
    core->paused_count--;
    egress_link_hold(change->sandbox->way_out, false);
    if (pause->saved) {
        workers_submit(core->teardowns, close_in_engine, NULL, pause->saved);
        if (change->failure.code)
            paused_discard(core, change->entry, pause->saved_id);
        capture_let_go(change->sandbox);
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
    struct core *core = change->operation.core;
    if (failure && !change->sandbox->end_reason) {
        error_describe(&change->failure, EIO, "pause sandbox %s: %s", change->sandbox->id, failure->message);
        tree_set_resumption(core, change->entry, NULL);
    }
    if (!change_has_failed(change)) {
        struct sandbox *paused = paused_new(core, pause->saved_id, pause->paused_at_ms);
        paused->info.pause_error = pause->refusal.code ? xstrdup(pause->refusal.message) : NULL;
        paused->info.expires_at_ms = pause->expires_at_ms;
        sandbox_succeed(change->sandbox, paused, "paused");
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
    pause->paused_at_ms = unix_time_ms();
    const struct sandbox_info *info = &change->sandbox->info;
    int64_t life_ms = info->lifecycle.retention_ms;
    pause->expires_at_ms = life_ms ? pause->paused_at_ms + life_ms : 0;
    char *resumption = paused_describe(info, pause->saved_id, pause->paused_at_ms, pause->expires_at_ms,
                                       pause->refusal.code ? pause->refusal.message : NULL);
    tree_set_resumption(change->operation.core, change->entry, resumption);
    cJSON_free(resumption);
    store_sync(change->operation.core->store, on_committed, pause);
}

static void on_captured(void *context, struct sandbox *source, const struct captured *captured,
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
    baseline_prepare(&pause->change);
    workers_submit(source->core->captures, sync_in_engine, on_synced, pause);
}

static void begin(struct change *change)
{
    struct pause *pause = (struct pause *)change;
    struct sandbox *sandbox = change->sandbox;
    unsigned flags = CAPTURE_STAY_PARKED | (pause->files_only ? CAPTURE_FILES_ONLY : 0);
    sandbox->core->paused_count++;
    egress_link_hold(sandbox->way_out, true);
    if (sandbox->info.paused)
        error_describe(&change->failure, EALREADY, "sandbox %s is already paused", sandbox->id);
    else if (sandbox->core->paused_count > SANDBOX_MAX_PAUSED)
        error_describe(&change->failure, EAGAIN, "sandbox %s cannot be paused: %d already are; kill some",
                       sandbox->id, SANDBOX_MAX_PAUSED);
    else if (capture_start(sandbox, flags, 0, on_captured, pause, &change->failure) == 0)
        return;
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
        sandbox_pause(sandbox, sandbox->info.lifecycle.auto_pause_files_only, done, context, err);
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
    int64_t retention_ms = info->lifecycle.retention_ms = ((struct retention *)change)->retention_ms;
    if (!info->paused) {
        change_finish(change);
        return;
    }
    info->expires_at_ms = retention_ms ? unix_time_ms() + retention_ms : 0;
    char *resumption =
        paused_describe(info, sandbox->saved_id, info->ends_at_ms, info->expires_at_ms, info->pause_error);
    tree_set_resumption(sandbox->core, change->entry, resumption);
    cJSON_free(resumption);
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
