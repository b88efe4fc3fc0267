/* A zygote maps programs and libraries once, for all its children, from a volume that nobody writes: a view.
 * The page cache belongs to the volume, so a snapshot takes over its source's view for as long as none of
 * those files has changed. A whole family then shares one copy of them. */
#include "coppice/memory.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/paths.h"

#include <stdio.h>
#include <sys/stat.h>

struct code_view {
    struct engine *engine;
    atomic_uint references;
    struct version version; /* holds a reference */
    struct volume_handle handle;
};

int snapshot_open_volume(const struct engine_snapshot *snapshot, struct files_call *call,
                         struct volume_handle *ret, struct error *err)
{
    const struct saved_sandbox *saved = snapshot->state.sandbox.rows;
    const char *image_dir = state_text(&snapshot->state, saved->image_dir);
    call->version = *state_files(&snapshot->state);
    if ((size_t)snprintf(call->image_dir, sizeof call->image_dir, "%s", image_dir) >= sizeof call->image_dir)
        return error_set(err, ENAMETOOLONG, "the path of its image is too long");
    struct volume_note note = {saved->device, state_memory_bytes(&snapshot->state), saved->boot_id, ""};
    snprintf(note.image_id, sizeof note.image_id, "%s", state_text(&snapshot->state, saved->image_id));
    memcpy(call->note, &note, sizeof note);
    int top_fd = files_mount(snapshot->engine->files, saved->device, err);
    return top_fd < 0 ? top_fd : handle_open(top_fd, call, ret, err);
}

static bool has_same_code(const struct code_view *view, const struct state *state)
{
    scoped_fd int root_fd = handle_open_root(&view->handle);
    uint32_t checked = NO_ROW;
    table_for_each (mapping, state->mappings) {
        const struct saved_node *node = table_at(state->nodes, mapping->source);
        if (mapping->kind != MAPPING_CODE || mapping->source == checked || !node || node->kind != NODE_PATH)
            continue;
        scoped_fd int fd = open_in_root(root_fd, state_text(state, node->path), O_PATH);
        struct stat status;
        if (fd < 0 || fstat(fd, &status) < 0 || status.st_ino != node->inode ||
            change_time_ns(&status) != node->changed_ns)
            return false;
        checked = mapping->source;
    }
    return true;
}

struct code_view *code_view_ref(struct code_view *view)
{
    view->references++;
    return view;
}

struct code_view *code_view_adopt(struct engine *engine, const struct version *version,
                                  struct volume_handle handle)
{
    struct code_view *view = xcalloc(1, sizeof *view);
    *view = (struct code_view){engine, 1, *version, handle};
    version_ref(engine, version);
    return view;
}

void code_view_offer(struct code_view *view, struct engine_snapshot *snapshot)
{
    if (view && has_same_code(view, &snapshot->state))
        snapshot->view = code_view_ref(view);
}

static int open_view(struct engine_snapshot *snapshot, struct error *err)
{
    struct volume_handle handle;
    int r = snapshot_open_volume(snapshot, &(struct files_call){0}, &handle, err);
    if (r == 0)
        snapshot->view = code_view_adopt(snapshot->engine, state_files(&snapshot->state), handle);
    return r;
}

const struct volume_handle *code_view_of(struct engine_snapshot *snapshot, struct error *err)
{
    pthread_mutex_lock(&snapshot->origin_lock);
    int r = snapshot->view ? 0 : open_view(snapshot, err);
    pthread_mutex_unlock(&snapshot->origin_lock);
    return r < 0 ? NULL : &snapshot->view->handle;
}

void code_view_unref(struct code_view *view)
{
    if (!view || --view->references)
        return;
    handle_close(&view->handle, false);
    version_unref(view->engine, &view->version);
    free(view);
}
