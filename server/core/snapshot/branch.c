/* Makes a snapshot that is kept: capture, sync its contents, then commit its row. After a crash before the
 * last step, the next start finds a snapshot that is not marked as kept, and discards it. */
#include "coppice/memory.h"
#include "coppice/store.h"
#include "core/snapshot/snapshot.h"

#include <stdio.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-:/"

struct branch {
    struct operation operation;
    snapshot_callback *done;
    char name[SNAPSHOT_MAX_NAME_LENGTH + 1];
    bool move_name;
    struct snapshot *snapshot;
    struct snapshot *lost_name; /* held, to get its name back after a failure */
    struct error failure;
};

static int check_name_is_free(struct core *core, const char *name, bool move_name, struct error *err)
{
    const struct snapshot *owner = snapshot_find(core, name);
    if (!owner || (move_name && !owner->info.is_template && strcmp(owner->info.id, name) != 0))
        return 0;
    return error_set(err, EEXIST, "a %s named '%s' already exists",
                     owner->info.is_template ? "template" : "snapshot", name);
}

static void finish(struct branch *branch, const struct error *failure)
{
    if (operation_end(&branch->operation))
        branch->done(branch->operation.context, failure ? NULL : &branch->snapshot->info, failure);
    if (branch->lost_name)
        snapshot_release(branch->lost_name, "deleted");
    if (branch->snapshot)
        snapshot_release(branch->snapshot, failure ? failure->message : "deleted");
}

static void on_committed(void *context, const struct error *failure)
{
    struct branch *branch = context;
    if (failure) {
        snapshot_delete(branch->snapshot, &branch->failure);
        if (branch->lost_name && !snapshot_find(branch->operation.core, branch->name))
            snapshot_rename(branch->lost_name, branch->name);
        error_describe(&branch->failure, EIO, "%s", failure->message);
    }
    finish(branch, failure ? &branch->failure : NULL);
}

static void sync_in_engine(void *job)
{
    struct branch *branch = job;
    struct error err;
    if (engine_snapshot_sync(branch->snapshot->engine, &err) < 0)
        error_describe(&branch->failure, err.code, "save snapshot %s: %s", branch->snapshot->info.id,
                       err.message);
}

static void on_synced(void *job)
{
    struct branch *branch = job;
    struct core *core = branch->operation.core;
    const char *name = *branch->name ? branch->name : NULL;
    /* Another branch may have taken the name in the meantime. */
    if (branch->failure.code ||
        (name && check_name_is_free(core, name, branch->move_name, &branch->failure) < 0)) {
        finish(branch, &branch->failure);
        return;
    }
    branch->lost_name = name ? snapshot_find(core, name) : NULL;
    if (branch->lost_name) {
        snapshot_hold(branch->lost_name);
        snapshot_rename(branch->lost_name, NULL);
    }
    branch->snapshot->entry->node.kept = true;
    snapshot_list(branch->snapshot);
    snapshot_rename(branch->snapshot, name);
    snapshot_touch(branch->snapshot);
    store_sync(core->store, on_committed, branch);
}

static void on_captured(void *context, struct runtime *source, const struct captured *captured,
                        const struct error *failure)
{
    struct branch *branch = context;
    if (failure) {
        finish(branch, failure);
        return;
    }
    branch->snapshot = snapshot_from_capture(source, captured);
    store_flush(source->core->store);
    workers_submit(source->core->captures, sync_in_engine, on_synced, branch);
}

int branch_check_options(struct core *core, const struct branch_options *options, struct error *err)
{
    if (core->snapshots->kept_count >= SNAPSHOT_MAX_KEPT)
        return error_set(err, EAGAIN, "%d snapshots are already kept; delete some", SNAPSHOT_MAX_KEPT);
    if (!options->name)
        return 0;
    size_t length = strlen(options->name);
    if (!length || length > SNAPSHOT_MAX_NAME_LENGTH || strspn(options->name, NAME_CHARACTERS) != length)
        return error_set(err, EINVAL, "a snapshot's name is 1 to %d letters, digits and \"._-:/\"",
                         SNAPSHOT_MAX_NAME_LENGTH);
    return check_name_is_free(core, options->name, options->move_name, err);
}

struct operation *sandbox_branch(struct sandbox *source, const struct branch_options *options,
                                 snapshot_callback *done, void *context, struct error *err)
{
    if (branch_check_options(source->core, options, err) < 0)
        return NULL;
    struct branch *branch = operation_new(sizeof *branch, source->core, NULL, context);
    branch->done = done;
    branch->move_name = options->move_name;
    if (options->name)
        memcpy(branch->name, options->name, strlen(options->name) + 1);
    if (capture_start(source, options->files_only ? CAPTURE_FILES_ONLY : 0, 0, on_captured, branch, err) <
        0) {
        operation_end(&branch->operation);
        return NULL;
    }
    return &branch->operation;
}

void snapshot_keep(struct snapshot *snapshot, const char *name, snapshot_callback *done, void *context)
{
    struct branch *branch = operation_new(sizeof *branch, snapshot->core, NULL, context);
    branch->done = done;
    branch->snapshot = snapshot;
    snprintf(branch->name, sizeof branch->name, "%s", name);
    workers_submit(snapshot->core->captures, sync_in_engine, on_synced, branch);
}
