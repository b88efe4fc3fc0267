/* Durable snapshots. `uses` has a line "NAME CHECKSUM" for each object, and appears last, by a rename: a
 * snapshot is durable exactly when it has one. It is plain text of its own so that the objects of a snapshot
 * whose state cannot be read, as after a downgrade, are still kept. Each line holds a reference. */
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/process/host_fit.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/processor.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define USES_MAX_BYTES MIB

struct use {
    char name[OBJECT_NAME_SIZE];
    uint32_t checksum;
};

struct uses {
    TABLE(struct use) list;
};

static void uses_free(struct uses *uses)
{
    free(uses->list.rows);
}

static int read_part(const struct engine *engine, const char *id, const char *part, size_t max_bytes,
                     struct buffer *out, struct error *err)
{
    scoped_free char *path = xasprintf("%s/%s", id, part);
    return read_file_at(engine->snapshots_fd, path, max_bytes, out, err);
}

static int read_uses(const struct engine *engine, const char *id, struct uses *uses, struct error *err)
{
    scoped_buffer struct buffer text = {0};
    int r = read_part(engine, id, "uses", USES_MAX_BYTES, &text, err);
    char *rest = r < 0 ? NULL : text.data;
    for (char *line; (line = strsep(&rest, "\n"));) {
        const char *name = strsep(&line, " ");
        if (!line)
            continue;
        struct use *use = table_add(uses->list);
        snprintf(use->name, sizeof use->name, "%s", name);
        use->checksum = (uint32_t)strtoul(line, NULL, 16);
    }
    return r;
}

int snapshots_scan(struct engine *engine, struct error *err)
{
    scoped_dir DIR *dir = open_dir_at(engine->snapshots_fd, ".");
    if (!dir)
        return error_errno(err, "list the stored snapshots");
    for (struct dirent *entry; (entry = next_entry(dir));) {
        scoped(uses_free) struct uses uses = {0};
        int r = read_uses(engine, entry->d_name, &uses, err);
        if (r == -ENOENT)
            r = remove_tree_at(engine->snapshots_fd, entry->d_name, err);
        if (r < 0)
            return r;
        table_for_each (use, uses.list)
            object_ref(engine, use->name);
    }
    return 0;
}

static int write_durably(int dir_fd, const char *name, const struct buffer *bytes, struct error *err)
{
    scoped_fd int fd = openat(dir_fd, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0 || write_all(fd, bytes->data, bytes->length) < 0 || fsync(fd) < 0)
        return error_errno(err, "write the snapshot's %s", name);
    return 0;
}

static void list_objects(const struct state *state, struct uses *uses)
{
    table_for_each (layer, state->layers)
        snprintf(table_add(uses->list)->name, OBJECT_NAME_SIZE, "%s", state_text(state, layer->name));
    table_for_each (file, state->memory_files)
        snprintf(table_add(uses->list)->name, OBJECT_NAME_SIZE, "%s", state_text(state, file->name));
}

static int store(struct engine_snapshot *snapshot, int dir_fd, struct uses *uses, struct error *err)
{
    struct engine *engine = snapshot->engine;
    scoped_buffer struct buffer state = {0}, lines = {0};
    int r;
    table_for_each (use, uses->list) {
        if ((r = object_sync(engine, use->name, &use->checksum, err)) < 0)
            return r;
        buffer_printf(&lines, "%s %08x\n", use->name, use->checksum);
    }
    state_encode(&snapshot->state, &state);
    if ((r = write_durably(dir_fd, "state", &state, err)) < 0 ||
        (r = write_durably(dir_fd, "uses.new", &lines, err)) < 0)
        return r;
    if (fsync(engine->objects_fd) < 0 || renameat(dir_fd, "uses.new", dir_fd, "uses") < 0 ||
        fsync(dir_fd) < 0 || fsync(engine->snapshots_fd) < 0)
        return error_errno(err, "make the snapshot durable");
    return 0;
}

int process_engine_snapshot_sync(struct engine_snapshot *snapshot, struct error *err)
{
    struct engine *engine = snapshot->engine;
    if (mkdirat(engine->snapshots_fd, snapshot->id, 0700) < 0)
        return errno == EEXIST ? 0 : error_errno(err, "create the snapshot's folder");

    scoped(uses_free) struct uses uses = {0};
    list_objects(&snapshot->state, &uses);
    scoped_fd int dir_fd = openat(engine->snapshots_fd, snapshot->id, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int r = dir_fd < 0 ? error_errno(err, "open the snapshot's folder") : store(snapshot, dir_fd, &uses, err);
    if (r < 0) {
        remove_tree_at(engine->snapshots_fd, snapshot->id, &(struct error){0});
        return r;
    }
    table_for_each (use, uses.list)
        object_ref(engine, use->name);
    return 0;
}

int state_check_processes_fit(const struct state *state, struct error *err)
{
    const struct saved_sandbox *saved = state->sandbox.rows;
    bool has_processes = state->threads.count > 0;
    if (has_processes && saved->processor_features & ~processor_features())
        return error_set(err, ENOTSUP,
                         "it was made on an incompatible processor, with instructions that this "
                         "one lacks");
    if (has_processes && saved->vdso_checksum != vdso_checksum())
        return error_set(err, ENOTSUP, "its processes ran under another kernel, whose vDSO they still call");
    return 0;
}

static int check_host(const struct state *state, struct error *err)
{
    const struct saved_sandbox *saved = state->sandbox.rows;
    if (saved->rootless != engine_is_rootless())
        return error_set(err, ENOTSUP, "it was made by a server that ran as %s",
                         saved->rootless ? "an ordinary user" : "root");
    if (state_check_processes_fit(state, err) < 0)
        return error_result(err);

    scoped_buffer struct buffer image_id = {0};
    const char *image_dir = state_text(state, saved->image_dir);
    if (image_read_id(image_dir, &image_id, err) < 0 ||
        strcmp(image_id.data, state_text(state, saved->image_id)) != 0)
        return error_set(err, ENOENT, "its root image %s is gone or was built anew", image_dir);
    return 0;
}

static int check_objects(struct engine *engine, const char *id, const struct state *state, struct error *err)
{
    scoped(uses_free) struct uses stored = {0}, needed = {0};
    int r = read_uses(engine, id, &stored, err);
    list_objects(state, &needed);
    for (uint32_t i = 0; r == 0 && i < needed.list.count; i++) {
        const struct use *use = table_at(stored.list, i);
        r = use && strcmp(use->name, needed.list.rows[i].name) == 0
                ? object_verify(engine, use->name, use->checksum, err)
                : error_set(err, EBADMSG, "its list of objects is damaged");
    }
    return r;
}

/* Leaves the state of a sandbox that has these files and only its agent. */
static void drop_processes(struct state *state)
{
    const struct saved_sandbox *old = state->sandbox.rows;
    struct state files = {.heap = state->heap};
    *table_add(files.sandbox) = (struct saved_sandbox){.image_dir = old->image_dir,
                                                       .image_id = old->image_id,
                                                       .agent_table = old->agent_table,
                                                       .root_folder = old->root_folder,
                                                       .rootless = old->rootless,
                                                       .boot_id = boot_id_new()};
    *table_add(files.processes) = (struct saved_process){.pid = 1, .group = 1, .session = 1};
    table_for_each (layer, state->layers)
        *table_add(files.layers) = *layer;
    state->heap = (struct buffer){0};
    state_free(state);
    *state = files;
}

static int open_stored(struct engine *engine, const char *id, bool files_only, struct engine_snapshot **ret,
                       struct error *err)
{
    scoped_buffer struct buffer bytes = {0};
    scoped(state_free) struct state state = {0};
    if (id_check(id, err) < 0 || read_part(engine, id, "state", STATE_MAX_BYTES, &bytes, err) < 0 ||
        state_decode(bytes.data, bytes.length, &state, err) < 0)
        return error_result(err);
    if (files_only)
        drop_processes(&state);
    if (check_host(&state, err) < 0 || check_objects(engine, id, &state, err) < 0)
        return error_result(err);
    *ret = snapshot_from_state(engine, id, &state);
    return 0;
}

int process_engine_snapshot_open(struct engine *engine, const char *id, struct engine_snapshot **ret,
                                 struct error *err)
{
    return open_stored(engine, id, false, ret, err);
}

int process_engine_snapshot_open_files(struct engine *engine, const char *id, struct engine_snapshot **ret,
                                       struct error *err)
{
    return open_stored(engine, id, true, ret, err);
}

void process_engine_snapshot_discard(struct engine *engine, const char *id)
{
    struct error err;
    scoped(uses_free) struct uses uses = {0};
    if (id_check(id, &err) < 0 || read_uses(engine, id, &uses, &err) < 0)
        return;
    if (remove_tree_at(engine->snapshots_fd, id, &err) < 0) {
        log_error("%s", err.message);
        return;
    }
    table_for_each (use, uses.list)
        object_unref(engine, use->name);
}

static int compare_ids(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

void process_engine_snapshots_keep_only(struct engine *engine, const char **ids, size_t count)
{
    qsort(ids, count, sizeof *ids, compare_ids);
    scoped_dir DIR *dir = open_dir_at(engine->snapshots_fd, ".");
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        const char *id = entry->d_name;
        if (!bsearch(&id, ids, count, sizeof *ids, compare_ids))
            engine_snapshot_discard(engine, id);
    }
}
