/* The process engine's entries: state, the image, layers/N from the top down, and memory/N. */
#include "coppice/memory.h"
#include "engine/process/bundle/trees.h"
#include "engine/process/host_fit.h"

#define IMAGE_PART "root"
#define MAX_MEMORY_FILES 4096

static int pack_object(struct engine_snapshot *snapshot, struct bundle_writer *writer, part_packer *pack,
                       const char *folder, uint32_t number, struct span name, struct error *err)
{
    scoped_free char *path = xasprintf("%s/%u", folder, number);
    const char *object = state_text(&snapshot->state, name);
    int r = object_await(snapshot->engine, object, err);
    return r < 0 ? r : pack(writer, path, snapshot->engine->objects_fd, object, err);
}

int process_engine_pack(struct engine_snapshot *snapshot, struct bundle_writer *writer, struct error *err)
{
    const struct state *state = &snapshot->state;
    scoped_buffer struct buffer bytes = {0};
    state_encode(state, &bytes);
    int r = bundle_put_bytes(writer, "state", &bytes, err);
    if (r == 0)
        r = bundle_put_image(writer, state_text(state, state->sandbox.rows->image_dir), IMAGE_PART,
                             image_pack, err);
    for (uint32_t i = 0; r == 0 && i < state->layers.count; i++)
        r = pack_object(snapshot, writer, layer_pack, "layers", i, state->layers.rows[i].name, err);
    for (uint32_t i = 0; r == 0 && i < state->memory_files.count; i++)
        r = pack_object(snapshot, writer, bundle_put_file, "memory", i, state->memory_files.rows[i].name,
                        err);
    return r;
}

static int read_state(struct bundle_reader *reader, struct state *state, struct error *err)
{
    scoped_buffer struct buffer bytes = {0};
    /* Half, which leaves room for the names that are added to it. */
    if (bundle_get_bytes(reader, "state", STATE_MAX_BYTES / 2, &bytes, err) < 0)
        return error_result(err);
    if (state_decode(bytes.data, bytes.length, state, err) < 0) {
        err->code = err->code == EBADMSG ? EINVAL : err->code;
        return error_result(err);
    }
    /* In a heap that is out of step, the new names could not be read back. */
    if (state->heap.length % 8 || state->layers.count >= MAX_LAYERS ||
        state->memory_files.count > MAX_MEMORY_FILES)
        return error_set(err, EINVAL, "its state file is damaged: the tables do not fit");
    return state_check_processes_fit(state, err);
}

static struct span new_name(struct state *state, const char *suffix)
{
    char name[OBJECT_NAME_SIZE];
    object_make_name(name, suffix);
    return state_keep_text(state, name);
}

static int unpack_objects(struct bundle_reader *reader, const struct engine_snapshot *snapshot,
                          struct error *err)
{
    const struct state *state = &snapshot->state;
    int r = 0, objects_fd = snapshot->engine->objects_fd;
    for (uint32_t i = 0; r == 0 && i < state->layers.count; i++) {
        scoped_free char *path = xasprintf("layers/%u", i);
        r = layer_unpack(reader, path, objects_fd, state_text(state, state->layers.rows[i].name), err);
    }
    for (uint32_t i = 0; r == 0 && i < state->memory_files.count; i++) {
        scoped_free char *path = xasprintf("memory/%u", i);
        r = bundle_get_file(reader, path, objects_fd, state_text(state, state->memory_files.rows[i].name),
                            err);
    }
    return r;
}

int process_engine_unpack(struct bundle_reader *reader, struct engine_snapshot **ret, struct error *err)
{
    scoped(state_free) struct state state = {0};
    scoped_buffer struct buffer image_id = {0};
    scoped_free char *image_dir = NULL;
    if (read_state(reader, &state, err) < 0 ||
        bundle_get_image(reader, IMAGE_PART, image_unpack, &image_id, &image_dir, err) < 0)
        return error_result(err);

    /* Every name that means something on this host is replaced, and none that came with it is used. */
    struct saved_sandbox *sandbox = state.sandbox.rows;
    sandbox->image_dir = state_keep_text(&state, image_dir);
    sandbox->image_id = state_keep_text(&state, image_id.data);
    sandbox->rootless = engine_is_rootless();
    table_for_each (layer, state.layers)
        layer->name = new_name(&state, "layer");
    table_for_each (file, state.memory_files)
        file->name = new_name(&state, "memory");

    struct engine_snapshot *snapshot =
        snapshot_from_state(reader->import->engine, reader->import->id, &state);
    if (unpack_objects(reader, snapshot, err) < 0) {
        snapshot_unref(snapshot);
        return error_result(err);
    }
    *ret = snapshot;
    return 0;
}
