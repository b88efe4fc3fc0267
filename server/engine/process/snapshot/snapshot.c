/* Snapshots in memory. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/process_engine.h"

#include <fcntl.h>
#include <stdio.h>

static void visit_objects(struct engine_snapshot *snapshot, void (*visit)(struct engine *, const char *))
{
    const struct version *files = state_files(&snapshot->state);
    for (uint32_t row = 1; row < files->segment_count; row++)
        visit(snapshot->engine, segment_name(files->segments[row].id).text);
    table_for_each (file, snapshot->state.memory_files)
        visit(snapshot->engine, state_text(&snapshot->state, file->name));
}

struct engine_snapshot *snapshot_from_state(struct engine *engine, const char *id, struct state *state)
{
    struct engine_snapshot *snapshot = xcalloc(1, sizeof *snapshot);
    *snapshot = (struct engine_snapshot){
        .engine = engine, .references = 1, .state = *state, .zygote_fd = -1, .spawner_fd = -1};
    *state = (struct state){0};
    snprintf(snapshot->id, sizeof snapshot->id, "%s", id);
    pthread_mutex_init(&snapshot->zygote_lock, NULL);
    pthread_mutex_init(&snapshot->origin_lock, NULL);
    visit_objects(snapshot, object_ref);
    return snapshot;
}

struct engine_snapshot *snapshot_ref(struct engine_snapshot *snapshot)
{
    snapshot->references++;
    return snapshot;
}

void snapshot_unref(struct engine_snapshot *snapshot)
{
    if (--snapshot->references)
        return;
    bases_remove(snapshot);
    if (*snapshot->origin_name)
        unlinkat(snapshot->engine->remains.origins_fd, snapshot->origin_name, 0);
    pthread_mutex_destroy(&snapshot->origin_lock);
    code_view_unref(snapshot->view);
    visit_objects(snapshot, object_unref);
    state_free(&snapshot->state);
    pthread_mutex_destroy(&snapshot->zygote_lock);
    free(snapshot);
}

struct state state_of_files(const struct engine *engine, const char *image_dir, const char *image_id,
                            const struct version *files)
{
    struct state state = {0};
    struct saved_sandbox *sandbox = table_add(state.sandbox);
    sandbox->image_dir = state_keep_text(&state, image_dir);
    sandbox->image_id = state_keep_text(&state, image_id);
    sandbox->device = files_default_device(engine->files);
    state_set_files(&state, files);
    *table_add(state.processes) = (struct saved_process){.pid = 1, .group = 1, .session = 1};
    return state;
}

int snapshot_of_image(struct engine *engine, const char *image_dir, struct engine_snapshot **ret,
                      struct error *err)
{
    scoped_buffer struct buffer image_id = {0};
    struct version files;
    if (image_read_id(image_dir, &image_id, err) < 0 || image_version(image_dir, &files, err) < 0)
        return error_result(err);
    struct state state = state_of_files(engine, image_dir, image_id.data, &files);
    *ret = snapshot_from_state(engine, "image", &state);
    (*ret)->is_bare_image = true;
    return 0;
}

const void *process_engine_snapshot_agent_table(const struct engine_snapshot *snapshot, size_t *ret_size)
{
    struct span table = snapshot->state.sandbox.rows->agent_table;
    const void *bytes = state_bytes(&snapshot->state, table);
    *ret_size = bytes ? table.size : 0;
    return bytes;
}

void process_engine_snapshot_close(struct engine_snapshot *snapshot)
{
    engine_snapshot_cool(snapshot);
    snapshot_unref(snapshot);
}

void process_engine_snapshot_delete(struct engine_snapshot *snapshot)
{
    process_engine_snapshot_discard(snapshot->engine, snapshot->id);
    engine_snapshot_close(snapshot);
}
