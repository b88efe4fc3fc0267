/* The remains of a sandbox are its folder: the segments that it made, and its last commit. They hold a
 * reference to each segment of its origin. The children of a snapshot share one mark, by hard links. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/migration/migration.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

static int write_origin(const struct engine_snapshot *snapshot, const char *name, struct error *err)
{
    const struct state *state = &snapshot->state;
    scoped_buffer struct buffer objects = {0};
    version_list(state_files(state), &objects);
    struct origin origin = {
        .objects = objects.data,
        .image_dir = state_text(state, state->sandbox.rows->image_dir),
        .image_id = state_text(state, state->sandbox.rows->image_id),
        .is_rootless = engine_is_rootless(),
        .files = {.next = (const void *)state_files(state), .left = sizeof(struct version)}};
    origin.table.next = engine_snapshot_agent_table(snapshot, &origin.table.left);
    return origin_write(&snapshot->engine->remains, name, &origin, err);
}

int sandbox_mark(struct engine_sandbox *sandbox, struct error *err)
{
    struct engine_snapshot *snapshot = sandbox->origin;
    int r = 0, origins_fd = snapshot->engine->remains.origins_fd;
    pthread_mutex_lock(&snapshot->origin_lock);
    if (!*snapshot->origin_name) {
        snprintf(snapshot->origin_name, sizeof snapshot->origin_name, "of-%08x%08x", arc4random(),
                 arc4random());
        if ((r = write_origin(snapshot, snapshot->origin_name, err)) < 0)
            *snapshot->origin_name = '\0';
    }
    pthread_mutex_unlock(&snapshot->origin_lock);
    if (r == 0 && linkat(origins_fd, snapshot->origin_name, origins_fd, sandbox->mark.name, 0) < 0)
        return error_errno(err, "link its origin");
    return r;
}

void process_engine_sandbox_abandon(struct engine_sandbox *sandbox)
{
    sandbox->mark.is_abandoned = true;
    version_ref(sandbox->engine, state_files(&sandbox->origin->state));
}

/* Empty if there are no such remains. */
static const char *read_objects(const struct engine *engine, const char *id, struct buffer *bytes)
{
    struct origin origin;
    origin_read(&engine->remains, id, bytes, &origin, &(struct error){0});
    return origin.objects;
}

int remains_scan(struct engine *engine, struct error *err)
{
    scoped_dir DIR *dir = open_dir_at(engine->remains.remains_fd, ".");
    if (!dir)
        return error_errno(err, "list the remains of sandboxes");
    for (struct dirent *entry; (entry = next_entry(dir));) {
        scoped_buffer struct buffer bytes = {0};
        scoped_free char *upper = upper_object_name(entry->d_name);
        objects_visit_list(engine, read_objects(engine, entry->d_name, &bytes), object_ref);
        object_ref(engine, upper);
    }
    return 0;
}

void process_engine_remains_discard(struct engine *engine, const char *id)
{
    scoped_buffer struct buffer bytes = {0};
    scoped_free char *upper = upper_object_name(id);
    const char *objects = read_objects(engine, id, &bytes);
    if (remains_remove(&engine->remains, id)) {
        objects_visit_list(engine, objects, object_unref);
        object_unref(engine, upper);
    }
}

/* The caller owns a reference to *ret. */
static int find_files(struct engine *engine, const char *id, const struct origin *origin, struct version *ret,
                      struct error *err)
{
    if (!origin->files.left)
        return remains_convert(engine, id, origin, ret, err);
    struct version first = {0};
    if (origin->files.left == sizeof first)
        memcpy(&first, origin->files.next, sizeof first);
    scoped_free char *dir = xasprintf("%s/remains/%s", engine->dir, id);
    *ret = first;
    int r = version_is_valid(&first) ? commit_read(dir, ret) : -EBADMSG;
    if (r == -EBADMSG)
        return error_set(err, EBADMSG, "the record of its files is damaged");
    if (r < 0 && r != -ENOENT)
        return error_set(err, -r, "read the record of its files: %s", strerror(-r));
    return version_publish(engine, ret, dir, first.next_segment, err);
}

static int store(struct engine *engine, const char *id, const char *snapshot_id, const struct origin *origin,
                 struct error *err)
{
    struct version files;
    int r = find_files(engine, id, origin, &files, err);
    if (r < 0)
        return r;
    struct state state = state_of_files(engine, origin->image_dir, origin->image_id, &files);
    state.sandbox.rows->agent_table = state_keep(&state, origin->table.next, origin->table.left);
    state.sandbox.rows->boot_id = boot_id_new();
    struct engine_snapshot *snapshot = snapshot_from_state(engine, snapshot_id, &state);
    version_unref(engine, &files);
    r = engine_snapshot_sync(snapshot, err);
    engine_snapshot_close(snapshot);
    return r;
}

int process_engine_remains_store(struct engine *engine, const char *id, const char *snapshot_id,
                                 table_editor *edit, struct error *err)
{
    return remains_store(ENGINE_PROCESS, &engine->remains, id, snapshot_id, edit, store, err);
}
