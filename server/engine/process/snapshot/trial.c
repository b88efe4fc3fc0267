/* A snapshot is made durable, and a paused sandbox's processes given up, only after a trial restore. That
 * takes every step of a real one, so it meets every limit that a real one would. None of the sandbox's code
 * runs in it, so it does without the pages, and costs as much for a large snapshot as for a small one. */
#include "engine/process/process_engine.h"

/* The extents stay, since they decide which mappings the processes share. */
static void empty_extents(struct state *state, struct range extents)
{
    range_for_each (extent, state->extents, extents)
        extent->size = 0;
}

static void drop_pages(struct state *state)
{
    /* A script has steps for the pages of a file's private mapping, and a limit on its size. */
    table_for_each (mapping, state->mappings)
        if (mapping->kind != MAPPING_PRIVATE_FILE)
            empty_extents(state, mapping->extents);
    table_for_each (node, state->nodes)
        empty_extents(state, node->extents);
    table_for_each (segment, state->segments)
        empty_extents(state, segment->extents);
}

/* These say something about the host's room at this moment, and not about the snapshot. */
static bool is_shortage(int code)
{
    return code == ENOMEM || code == ENOSPC || code == EDQUOT;
}

int snapshot_try_restoring(struct engine_snapshot *snapshot, struct error *err)
{
    if (!snapshot->state.threads.count)
        return 0;
    scoped_buffer struct buffer bytes = {0};
    struct state state;
    state_encode(&snapshot->state, &bytes);
    if (bytes.length > STATE_MAX_BYTES)
        return error_set(err, ENOTSUP, "its state, apart from pages, is over %zu MiB", STATE_MAX_BYTES / MIB);
    if (state_decode(bytes.data, bytes.length, &state, err) < 0)
        return error_result(err);
    drop_pages(&state);

    struct engine_snapshot *trial = snapshot_from_state(snapshot->engine, snapshot->id, &state);
    trial->is_trial = true;
    trial->known_children = 1;
    code_view_offer(snapshot->view, trial);
    struct engine_sandbox *sandbox;
    scoped_fd int channel_fd = -1;
    int r = engine_restore(trial, snapshot->id, &sandbox, &channel_fd, err);
    if (r == 0)
        engine_sandbox_destroy(sandbox);
    engine_snapshot_close(trial);
    if (r < 0 && !is_shortage(err->code))
        err->code = ENOTSUP;
    return r < 0 ? error_wrap(err, "it could not be restored") : 0;
}
