/* A sandbox's layers and its parent's, side by side. */
#include "coppice/memory.h"
#include "engine/overlay/compare.h"
#include "engine/process/inspect/inspect.h"

/* The two roots, and what keeps their layers in place. It must not move. */
struct sides {
    struct folder_pair root;
    struct copies copies[SIDES]; /* a layer has none, and nor has a rootless sandbox */
    struct engine_snapshot *snapshots[SIDES];
};

static int lay_upper_over(struct view *root, const struct engine_probe *probe)
{
    errno = E2BIG;
    int fd = root->count < ARRAY_LENGTH(root->parts) ? probe_open_upper(probe) : -1;
    if (fd < 0)
        return -1;
    for (unsigned i = root->count++; i > 0; i--)
        root->parts[i] = (struct view_part){i, root->parts[i - 1].fd};
    root->parts[0].fd = fd;
    return 0;
}

static int open_copies(const struct engine_probe *probe, struct copies *out)
{
    scoped_free char *path = xasprintf("%s/work/index", probe->id);
    return copies_open(probe->origin->engine->sandboxes_fd, path, out);
}

static int sides_open(const struct engine_comparison *comparison, struct sides *out, struct error *err)
{
    struct engine_snapshot **snapshots = out->snapshots;
    if (comparison->probe)
        snapshots[AFTER] = snapshot_ref(comparison->probe->origin);
    else if (engine_snapshot_open_files(comparison->engine, comparison->snapshot_id, &snapshots[AFTER], err) <
             0)
        return error_result(err);
    if (!comparison->baseline_id)
        snapshots[BEFORE] = snapshot_ref(snapshots[AFTER]);
    else if (baseline_open(snapshots[AFTER], comparison->baseline_id, &snapshots[BEFORE], err) < 0)
        return error_result(err);

    for (enum side side = BEFORE; side < SIDES; side++)
        if (view_open(comparison->engine, &snapshots[side]->state, 0, &out->root.views[side]) < 0)
            return error_errno(err, "open the layers");
    if (comparison->probe && lay_upper_over(&out->root.views[AFTER], comparison->probe) < 0)
        return error_errno(err, "open the upper folder");
    if (comparison->probe && open_copies(comparison->probe, &out->copies[AFTER]) < 0)
        return error_errno(err, "list the files with several names");
    out->root.copies = out->copies;
    return 0;
}

static void sides_close(struct sides *sides)
{
    folder_pair_close(&sides->root);
    copies_close(&sides->copies[AFTER]);
    for (enum side side = BEFORE; side < SIDES; side++)
        if (sides->snapshots[side])
            snapshot_unref(sides->snapshots[side]);
}

int process_engine_list_changes(const struct engine_comparison *comparison, change_visitor *visit,
                                void *context, bool *ret_truncated, struct error *err)
{
    scoped(sides_close) struct sides sides = {0};
    if (sides_open(comparison, &sides, err) < 0)
        return error_result(err);
    return stacks_list_changes(&sides.root, comparison->deadline_us, visit, context, ret_truncated, err);
}

int process_engine_read_versions(const struct engine_comparison *comparison, const char *path,
                                 size_t max_bytes, struct file_versions *out, struct error *err)
{
    scoped(sides_close) struct sides sides = {0};
    if (sides_open(comparison, &sides, err) < 0)
        return error_result(err);
    return stacks_read_versions(&sides.root, comparison->deadline_us, path, max_bytes, out, err);
}
