/* The remains of a sandbox are its upper folder, which becomes a layer as it is, over those of its origin.
 * They hold a reference to each of these. The children of a snapshot share one mark, by hard links. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/capture/capture.h"
#include "engine/process/layers/stack.h"
#include "engine/process/shared/attributes.h"
#include "engine/process/shared/paths.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/xattr.h>

static int write_origin(const struct engine_snapshot *snapshot, const char *name, struct error *err)
{
    const struct state *state = &snapshot->state;
    scoped_buffer struct buffer layers = {0};
    table_for_each (layer, state->layers)
        buffer_printf(&layers, "%s %" PRIu64 "\n", state_text(state, layer->name), layer->weight);
    struct origin origin = {.layers = layers.data,
                            .image_dir = state_text(state, state->sandbox.rows->image_dir),
                            .image_id = state_text(state, state->sandbox.rows->image_id),
                            .is_rootless = engine_is_rootless()};
    origin.table.next = engine_snapshot_agent_table(snapshot, &origin.table.left);
    return origin_write(&snapshot->engine->remains, name, &origin, err);
}

static int share_origin(struct engine_snapshot *snapshot, const char *mark, struct error *err)
{
    int r = 0, origins_fd = snapshot->engine->remains.origins_fd;
    pthread_mutex_lock(&snapshot->origin_lock);
    if (!*snapshot->origin_name) {
        snprintf(snapshot->origin_name, sizeof snapshot->origin_name, "of-%08x%08x", arc4random(),
                 arc4random());
        if ((r = write_origin(snapshot, snapshot->origin_name, err)) < 0)
            *snapshot->origin_name = '\0';
    }
    pthread_mutex_unlock(&snapshot->origin_lock);
    if (r == 0 && linkat(origins_fd, snapshot->origin_name, origins_fd, mark, 0) < 0)
        return error_errno(err, "link its origin");
    return r;
}

int sandbox_mark(struct engine_sandbox *sandbox, struct error *err)
{
    mark_choose_name(&sandbox->mark, sandbox->id);
    return share_origin(sandbox->origin, sandbox->mark.name, err);
}

void process_engine_sandbox_abandon(struct engine_sandbox *sandbox)
{
    const struct state *state = &sandbox->origin->state;
    sandbox->mark.is_abandoned = true;
    table_for_each (layer, state->layers)
        object_ref(sandbox->engine, state_text(state, layer->name));
}

/* The name of its upper folder follows from the ID, so that a crash after the move does not lose it. */
static void list_layers(const char *id, const struct origin *origin, struct state *state)
{
    scoped_free char *upper = xasprintf("%.25s.layer", id), *lines = xstrdup(origin->layers);
    *table_add(state->layers) = (struct saved_layer){state_keep_text(state, upper), 0};
    for (char *rest = lines, *line; (line = strsep(&rest, "\n"));) {
        const char *name = strsep(&line, " ");
        if (line)
            *table_add(state->layers) =
                (struct saved_layer){state_keep_text(state, name), strtoull(line, NULL, 10)};
    }
}

static void read_layers(const struct engine *engine, const char *id, struct state *state)
{
    scoped_buffer struct buffer bytes = {0};
    struct origin origin;
    if (origin_read(&engine->remains, id, &bytes, &origin, &(struct error){0}) != -ENOENT)
        list_layers(id, &origin, state);
}

int remains_scan(struct engine *engine, struct error *err)
{
    scoped_dir DIR *dir = open_dir_at(engine->remains.remains_fd, ".");
    if (!dir)
        return error_errno(err, "list the remains of sandboxes");
    for (struct dirent *entry; (entry = next_entry(dir));) {
        scoped(state_free) struct state state = {0};
        read_layers(engine, entry->d_name, &state);
        table_for_each (layer, state.layers)
            object_ref(engine, state_text(&state, layer->name));
    }
    return 0;
}

void process_engine_remains_discard(struct engine *engine, const char *id)
{
    scoped(state_free) struct state state = {0};
    read_layers(engine, id, &state);
    if (remains_remove(&engine->remains, id))
        table_for_each (layer, state.layers)
            object_unref(engine, state_text(&state, layer->name));
}

/* These tie an upper folder to one mount, and no other layer has them. */
static void drop_mount_marks(int dir_fd, const char *name)
{
    static const char *const marks[] = {"origin", "impure", "nlink", "uuid"};
    scoped_free char *path = xasprintf("%s/%s", fd_path(dir_fd).text, name);
    if (llistxattr(path, NULL, 0) <= 0)
        return;
    for (size_t i = 0; i < ARRAY_LENGTH(marks); i++) {
        scoped_free char *mark = xasprintf("%s%s", overlay_prefix(engine_is_rootless()), marks[i]);
        lremovexattr(path, mark);
    }
}

static int prepare_entry(int dir_fd, const char *name, unsigned depth, struct new_layer *layer,
                         struct error *err)
{
    struct stat status;
    if (fstatat(dir_fd, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return error_errno(err, "look at %s", name);
    layer->entries++;
    new_layer_count(layer, &status);
    drop_mount_marks(dir_fd, name);
    if (!S_ISDIR(status.st_mode))
        return 0;
    if (depth > MAX_FOLDER_DEPTH)
        return error_set(err, ENOTSUP, "its folders are more than %d deep", MAX_FOLDER_DEPTH);
    scoped_dir DIR *dir = open_dir_at(dir_fd, name);
    for (struct dirent *entry; dir && (entry = next_entry(dir));)
        if (prepare_entry(dirfd(dir), entry->d_name, depth + 1, layer, err) < 0)
            return error_result(err);
    return errno ? error_errno(err, "list %s", name) : 0;
}

static int adopt_upper(struct engine *engine, const char *id, struct state *state, struct error *err)
{
    scoped_free char *upper = xasprintf("%s/upper", id);
    const char *name = state_text(state, state->layers.rows->name);
    struct stat status;
    if ((renameat(engine->remains.remains_fd, upper, engine->objects_fd, name) < 0 && errno != ENOENT) ||
        fstatat(engine->objects_fd, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return error_errno(err, "make a layer of its files");
    struct new_layer layer = {0};
    if (prepare_entry(engine->objects_fd, name, 0, &layer, err) < 0)
        return error_wrap(err, "%s/objects/%s", engine->dir, name);
    state->layers.rows->weight = layer.data_bytes + layer.entries * ENTRY_WEIGHT;
    state->sandbox.rows->root_folder = owner_of(&status);
    return 0;
}

static int store(struct engine *engine, const char *id, const char *snapshot_id, const struct origin *origin,
                 struct error *err)
{
    if (origin->is_rootless != engine_is_rootless())
        return error_set(err, ENOTSUP, "it was left by a server that ran as %s",
                         origin->is_rootless ? "an ordinary user" : "root");
    scoped(state_free) struct state state = {0};
    *table_add(state.sandbox) =
        (struct saved_sandbox){.image_dir = state_keep_text(&state, origin->image_dir),
                               .image_id = state_keep_text(&state, origin->image_id),
                               .agent_table = state_keep(&state, origin->table.next, origin->table.left),
                               .rootless = origin->is_rootless,
                               .boot_id = boot_id_new()};
    *table_add(state.processes) = (struct saved_process){.pid = 1, .group = 1, .session = 1};
    list_layers(id, origin, &state);
    if (adopt_upper(engine, id, &state, err) < 0)
        return error_result(err);
    struct engine_snapshot *snapshot = snapshot_from_state(engine, snapshot_id, &state);
    int r = engine_snapshot_sync(snapshot, err);
    engine_snapshot_close(snapshot);
    return r;
}

int process_engine_remains_store(struct engine *engine, const char *id, const char *snapshot_id,
                                 table_editor *edit, struct error *err)
{
    return remains_store(engine, &engine->remains, id, snapshot_id, edit, store, err);
}
