/* The process engine's entries: state, the image, segments/N from the oldest on, and memory/N. Format 1 has
 * the image as a tree, and layers/N from the top down in the place of segments. */
#include "coppice/memory.h"
#include "engine/process/migration/migration.h"
#include "engine/process/migration/trees.h"
#include "volume/btree.h"

#include <fcntl.h>
#include <string.h>

#define MAX_MEMORY_FILES 4096

/* The runs of bytes in each segment that a version uses. The rest may be of files that were deleted. */
struct live_runs {
    const struct version *version;
    struct file_runs of[MAX_SEGMENTS];
};

static int add_run(struct live_runs *live, struct block_address address, uint32_t count)
{
    const struct segment *segment = version_segment(live->version, address.segment);
    if (segment && segment->number)
        *table_add(live->of[segment - live->version->segments].list) = (struct file_run){
            (off_t)address.block * BLOCK_BYTES, ((off_t)address.block + count) * BLOCK_BYTES};
    return address.segment > 0;
}

static int visit_node(void *live, struct block_address address, struct key lowest)
{
    (void)lowest;
    return add_run(live, address, 1);
}

static int visit_record(void *live, const struct record *record)
{
    struct stored_extent extent;
    if (key_kind(record->key) == RECORD_EXTENT) {
        memcpy(&extent, record->value, sizeof extent);
        add_run(live, extent.address, extent.count);
    }
    return 0;
}

static int pack_segments(const struct engine_snapshot *snapshot, struct bundle_writer *writer,
                         struct error *err)
{
    const struct state *state = &snapshot->state;
    const struct version *version = state_files(state);
    struct live_runs live = {.version = version};
    scoped(volume_close) struct volume *volume =
        version_open(snapshot->engine, version, state_text(state, state->sandbox.rows->image_dir), NULL);
    int r = tree_walk(volume, version->root, &(struct tree_visitor){visit_node, visit_record, &live});
    if (r < 0)
        r = volume_explain(volume, r, err);
    for (uint32_t row = 1; row < version->segment_count; row++) {
        scoped_free char *path = xasprintf("segments/%u", row);
        scoped_fd int fd = openat(snapshot->engine->objects_fd, segment_name(version->segments[row].id).text,
                                  O_RDONLY | O_CLOEXEC);
        r = r < 0 ? r : bundle_put_runs(writer, path, fd, &live.of[row], err);
        free(live.of[row].list.rows);
    }
    return r;
}

int process_engine_pack(struct engine_snapshot *snapshot, struct bundle_writer *writer, struct error *err)
{
    const struct state *state = &snapshot->state;
    scoped_buffer struct buffer bytes = {0};
    state_encode(state, &bytes);
    int r = bundle_put_bytes(writer, "state", &bytes, err);
    if (r == 0)
        r = bundle_put_image(writer, state_text(state, state->sandbox.rows->image_dir), IMAGE_SEGMENT_NAME,
                             bundle_put_file, err);
    if (r == 0)
        r = pack_segments(snapshot, writer, err);
    for (uint32_t i = 0; r == 0 && i < state->memory_files.count; i++) {
        scoped_free char *path = xasprintf("memory/%u", i);
        const char *name = state_text(state, state->memory_files.rows[i].name);
        if ((r = object_await(snapshot->engine, name, err)) == 0)
            r = bundle_put_file(writer, path, snapshot->engine->objects_fd, name, err);
    }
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

/* Both leave the caller with a reference to the state's files. */
static int unpack_segments(struct bundle_reader *reader, struct state *state, struct error *err)
{
    struct engine *engine = engine_of_kind(ENGINE_PROCESS);
    struct version version = *state_files(state);
    for (uint32_t row = 1; row < version.segment_count; row++)
        arc4random_buf(&version.segments[row].id, sizeof version.segments[row].id);
    state_set_files(state, &version);
    version_ref(engine, &version);
    int r = 0;
    for (uint32_t row = 1; r == 0 && row < version.segment_count; row++) {
        scoped_free char *path = xasprintf("segments/%u", row);
        r = bundle_get_file(reader, path, engine->objects_fd, segment_name(version.segments[row].id).text,
                            err);
    }
    if (r < 0)
        version_unref(engine, &version);
    return r;
}

static int unpack_layers(struct bundle_reader *reader, struct state *state, const char *image_dir,
                         struct error *err)
{
    struct engine *engine = engine_of_kind(ENGINE_PROCESS);
    scoped_buffer struct buffer names = {0};
    table_for_each (layer, state->layers) {
        layer->name = new_name(state, "layer");
        buffer_printf(&names, "%s\n", state_text(state, layer->name));
    }
    objects_visit_list(engine, names.data, object_ref);
    int r = 0;
    for (uint32_t i = 0; r == 0 && i < state->layers.count; i++) {
        scoped_free char *path = xasprintf("layers/%u", i);
        r = layer_unpack(reader, path, engine->objects_fd, state_text(state, state->layers.rows[i].name),
                         err);
    }
    if (r == 0 && (r = state_convert_layers(engine, image_dir, state, err)) == -ELOOP)
        r = -(err->code = EINVAL);
    objects_visit_list(engine, names.data, object_unref);
    return r;
}

static int unpack_memory(struct bundle_reader *reader, const struct engine_snapshot *snapshot,
                         struct error *err)
{
    const struct state *state = &snapshot->state;
    int r = 0;
    for (uint32_t i = 0; r == 0 && i < state->memory_files.count; i++) {
        scoped_free char *path = xasprintf("memory/%u", i);
        r = bundle_get_file(reader, path, snapshot->engine->objects_fd,
                            state_text(state, state->memory_files.rows[i].name), err);
    }
    return r;
}

int process_engine_unpack(struct bundle_reader *reader, struct engine_snapshot **ret, struct error *err)
{
    const struct bundle_import *import = reader->import;
    scoped(state_free) struct state state = {0};
    scoped_buffer struct buffer image_id = {0};
    scoped_free char *image_dir = NULL;
    if (read_state(reader, &state, err) < 0 ||
        state_claim_device(engine_of_kind(ENGINE_PROCESS), &state, err) < 0)
        return error_result(err);
    bool has_layers = !state_files(&state);
    if (bundle_get_image(reader, has_layers ? "root" : IMAGE_SEGMENT_NAME,
                         has_layers ? image_unpack : bundle_get_file, &image_id, &image_dir, err) < 0)
        return error_result(err);

    /* Every name that means something on this host is replaced, and none that came with it is used. */
    struct saved_sandbox *sandbox = state.sandbox.rows;
    sandbox->image_dir = state_keep_text(&state, image_dir);
    sandbox->image_id = state_keep_text(&state, image_id.data);
    table_for_each (file, state.memory_files)
        file->name = new_name(&state, "memory");
    const char *present_dir = import->has_draft ? import->draft_dir : image_dir;
    if (!has_layers && state_check_files_fit(&state, present_dir, err) < 0) {
        err->code = err->code == EBADMSG ? EINVAL : err->code;
        return error_result(err);
    }
    if ((has_layers ? unpack_layers(reader, &state, present_dir, err)
                    : unpack_segments(reader, &state, err)) < 0)
        return error_result(err);

    struct engine_snapshot *snapshot =
        snapshot_from_state(engine_of_kind(ENGINE_PROCESS), import->id, &state);
    version_unref(engine_of_kind(ENGINE_PROCESS), state_files(&snapshot->state));
    if (unpack_memory(reader, snapshot, err) < 0) {
        snapshot_unref(snapshot);
        return error_result(err);
    }
    *ret = snapshot;
    return 0;
}
