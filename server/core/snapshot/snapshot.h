/* Snapshots and templates. One lasts while it is held, so the snapshot of a fork, which is never listed, goes
 * with its last restore. */
#pragma once

#include "coppice/snapshot.h"
#include "core/snapshot/capture.h"

struct snapshot {
    struct snapshot_info info;
    struct core *core;
    struct list link;
    struct tree_node *entry;
    struct engine_snapshot *engine; /* NULL until it is opened */
    struct template_info *template; /* NULL unless it is one */
    struct manifest manifest;
    size_t holds;        /* being listed is one; without any, it is deleted */
    uint64_t cool_at_ms; /* on the loop's clock; 0 when it is cold */
    bool is_opening;
    struct list opening; /* who is waiting for it to open */
    bool needs_tombstone;
};

struct snapshots {
    uv_timer_t cooling;
    struct list listed;
    size_t kept_count;
};

/* The snapshot may be deleted meanwhile. */
#define snapshots_for_each(item, core) list_for_each (struct snapshot, item, &(core)->snapshots->listed, link)

/* A template that is made afresh at each start, and stays warm. */
static inline bool snapshot_is_stock(const struct snapshot *snapshot)
{
    return snapshot->info.is_template && !snapshot->entry->node.kept;
}

void snapshots_open(struct core *core);
/* Closes those that are kept and deletes the stock templates, blocking. Nothing may be using them. */
void snapshots_close(struct core *core);
/* Wraps a held node and, unless that is NULL, a capture. It is held for the caller, and not yet listed. */
struct snapshot *snapshot_new(struct core *core, struct tree_node *entry, const struct captured *captured);
/* The same, with a new node below the source's. */
struct snapshot *snapshot_from_capture(struct runtime *source, const struct captured *captured);
void snapshot_list(struct snapshot *snapshot);
void snapshot_rename(struct snapshot *snapshot, const char *name);
void snapshot_hold(struct snapshot *snapshot);
/* `reason` is recorded if this is the end of it. */
void snapshot_release(struct snapshot *snapshot, const char *reason);
/* Makes snapshot->engine and ->manifest usable, calling `done` at once if they are. The caller holds it. */
void snapshot_open(struct snapshot *snapshot, done_callback *done, void *context);
/* The same for a client, which is told to come back if a stock template is not built in time. */
void snapshot_open_soon(struct snapshot *snapshot, done_callback *done, void *context);
/* Ends the opening of a stock template that was built on first use. */
void snapshot_opened(struct snapshot *snapshot, const struct error *failure);
/* Notes that a restore has warmed it. */
void snapshot_touch(struct snapshot *snapshot);

/* branch.c */

int branch_check_options(struct core *core, const struct branch_options *options, struct error *err);
/* Makes a held snapshot durable, then lists and releases it. `name` is empty for none. */
void snapshot_keep(struct snapshot *snapshot, const char *name, snapshot_callback *done, void *context);
