/* A capture's files. Sealing the volume takes no longer for many changes than for one. */
#include "coppice/memory.h"
#include "engine/process/capture/capture.h"
#include "engine/process/inspect/inspect.h"
#include "engine/process/shared/kernel/paths.h"

/* The pause checks the path of each mapped file. A sandbox has never looked up those that came with it. */
static void look_up_ahead(const struct engine_sandbox *sandbox)
{
    const struct state *state = &sandbox->origin->state;
    scoped_fd int root_fd = sandbox->latest == sandbox->origin ? handle_open_root(&sandbox->volume) : -1;
    table_for_each (node, state->nodes)
        if (root_fd >= 0 && node->kind == NODE_PATH)
            close_fd(&(int){open_in_root(root_fd, state_text(state, node->path), O_PATH | O_NOFOLLOW)});
}

int files_prepare(struct engine_sandbox *sandbox, struct error *err)
{
    look_up_ahead(sandbox);
    /* The pause then writes back only what is written again meanwhile. */
    struct engine_probe *probe = engine_probe_open(sandbox);
    probe_flush_mappings(probe);
    engine_probe_close(probe);
    struct files_call call;
    return handle_call(&sandbox->volume, FILES_MERGE, &call, err) < 0
               ? error_wrap(err, "save the sandbox's files")
               : 0;
}

static int flush_mappings(struct capture *capture, struct error *err)
{
    const struct volume_handle *volume = &capture->sandbox->volume;
    const struct state *state = &capture->state;
    dev_t device = state->sandbox.rows->device;
    int r = 0;
    if (capture->agent->files_only)
        table_for_each (process, capture->freezer.processes)
            r = r < 0 ? r : handle_flush_process(volume, device, process->tid, err);
    table_for_each (node, capture->nodes)
        if (r == 0 && node->may_have_dirty_pages)
            r = handle_flush_file(volume, node->inode, err);
    return r;
}

int files_seal(struct capture *capture, struct error *err)
{
    struct files_call call;
    if (flush_mappings(capture, err) < 0 ||
        handle_call(&capture->sandbox->volume, FILES_SEAL, &call, err) < 0)
        return error_wrap(err, "save the sandbox's files");
    state_set_files(&capture->state, &call.version);
    return 0;
}

int files_publish(struct capture *capture, struct error *err)
{
    struct engine_sandbox *sandbox = capture->sandbox;
    const struct version *version = state_files(&capture->state);
    scoped_free char *dir = sandbox_dir(sandbox->engine, sandbox->id);
    if (version_publish(sandbox->engine, version, dir, sandbox->published.next_segment, err) < 0)
        return error_wrap(err, "save the sandbox's files");
    for (uint32_t row = 1; row < version->segment_count; row++)
        if (version->segments[row].number >= sandbox->published.next_segment)
            capture->report.stored_bytes += (uint64_t)version->segments[row].stored_blocks * BLOCK_BYTES;
    version_unref(sandbox->engine, &sandbox->published);
    sandbox->published = *version;
    return 0;
}
