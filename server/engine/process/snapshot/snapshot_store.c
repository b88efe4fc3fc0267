/* Durable snapshots. `uses` has a line "NAME CHECKSUM" for each object, and appears last, by a rename: a
 * snapshot is durable exactly when it has one. It is plain text of its own so that the objects of a snapshot
 * whose state cannot be read, as after a downgrade, are still kept. Each line holds a reference. */
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/process/migration/migration.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define USES_MAX_BYTES MIB
/* Of a folder that is about to change places with a snapshot's, or just has. */
#define DRAFT_SUFFIX ".draft"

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
        int r = strstr(entry->d_name, DRAFT_SUFFIX) ? -ENOENT : read_uses(engine, entry->d_name, &uses, err);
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
    const struct version *files = state_files(state);
    for (uint32_t row = 1; files && row < files->segment_count; row++)
        snprintf(table_add(uses->list)->name, OBJECT_NAME_SIZE, "%s",
                 segment_name(files->segments[row].id).text);
    table_for_each (file, state->memory_files)
        snprintf(table_add(uses->list)->name, OBJECT_NAME_SIZE, "%s", state_text(state, file->name));
}

static int store(struct engine *engine, const struct state *state, int dir_fd, struct uses *uses,
                 struct error *err)
{
    scoped_buffer struct buffer bytes = {0}, lines = {0};
    int r;
    table_for_each (use, uses->list) {
        if ((r = object_sync(engine, use->name, &use->checksum, err)) < 0)
            return r;
        buffer_printf(&lines, "%s %08x\n", use->name, use->checksum);
    }
    state_encode(state, &bytes);
    if ((r = write_durably(dir_fd, "state", &bytes, err)) < 0 ||
        (r = write_durably(dir_fd, "uses.new", &lines, err)) < 0)
        return r;
    if (fsync(engine->objects_fd) < 0 || renameat(dir_fd, "uses.new", dir_fd, "uses") < 0 ||
        fsync(dir_fd) < 0 || fsync(engine->snapshots_fd) < 0)
        return error_errno(err, "make the snapshot durable");
    return 0;
}

static int store_as(struct engine *engine, const struct state *state, const char *folder, struct error *err)
{
    if (mkdirat(engine->snapshots_fd, folder, 0700) < 0)
        return errno == EEXIST ? 0 : error_errno(err, "create the snapshot's folder");

    scoped(uses_free) struct uses uses = {0};
    list_objects(state, &uses);
    scoped_fd int dir_fd = openat(engine->snapshots_fd, folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int r = dir_fd < 0 ? error_errno(err, "open the snapshot's folder")
                       : store(engine, state, dir_fd, &uses, err);
    if (r < 0) {
        remove_tree_at(engine->snapshots_fd, folder, &(struct error){0});
        return r;
    }
    table_for_each (use, uses.list)
        object_ref(engine, use->name);
    return 0;
}

int process_engine_snapshot_sync(struct engine_snapshot *snapshot, struct error *err)
{
    int r = snapshot_try_restoring(snapshot, err);
    return r < 0 ? r : store_as(snapshot->engine, &snapshot->state, snapshot->id, err);
}

static void discard(struct engine *engine, const char *folder)
{
    struct error err;
    scoped(uses_free) struct uses uses = {0};
    if (read_uses(engine, folder, &uses, &err) < 0)
        return;
    if (remove_tree_at(engine->snapshots_fd, folder, &err) < 0) {
        log_error("%s", err.message);
        return;
    }
    table_for_each (use, uses.list)
        object_unref(engine, use->name);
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

static int read_state(struct engine *engine, const char *id, struct state *ret, struct error *err)
{
    scoped_buffer struct buffer bytes = {0};
    if (id_check(id, err) < 0 || read_part(engine, id, "state", STATE_MAX_BYTES, &bytes, err) < 0)
        return error_result(err);
    int r = state_decode(bytes.data, bytes.length, ret, err);
    if (r < 0)
        return r;
    struct saved_sandbox *saved = ret->sandbox.rows;
    scoped_free char *image_dir =
        image_locate(ENGINE_PROCESS, state_text(ret, saved->image_dir), state_text(ret, saved->image_id));
    saved->image_dir = state_keep_text(ret, image_dir);
    return 0;
}

static int check_image(const struct state *state, struct error *err)
{
    const struct saved_sandbox *saved = state->sandbox.rows;
    return image_check(state_text(state, saved->image_dir), state_text(state, saved->image_id), err);
}

static int replace_layers(struct engine *engine, const char *id, struct state *state, struct error *err)
{
    scoped_free char *draft = xasprintf("%s" DRAFT_SUFFIX, id);
    if (layers_check_mode(state->sandbox.rows->had_rootless_layers, err) < 0 || check_image(state, err) < 0 ||
        check_objects(engine, id, state, err) < 0 ||
        state_convert_layers(engine, state_text(state, state->sandbox.rows->image_dir), state, err) < 0)
        return error_result(err);
    int r = store_as(engine, state, draft, err), fd = engine->snapshots_fd;
    if (r == 0 && (renameat2(fd, draft, fd, id, RENAME_EXCHANGE) < 0 || fsync(fd) < 0))
        r = error_errno(err, "replace its layers");
    discard(engine, draft);
    version_unref(engine, state_files(state));
    return r;
}

static int migrate(struct engine *engine, const char *id, struct state *state, struct error *err)
{
    pthread_mutex_lock(&engine->migration_lock);
    state_free(state); /* since another may have done it meanwhile */
    int r = read_state(engine, id, state, err);
    if (r == 0 && !state_files(state))
        r = replace_layers(engine, id, state, err);
    pthread_mutex_unlock(&engine->migration_lock);
    return r;
}

void snapshots_migrate(struct engine *engine)
{
    scoped_free struct dirent **entries = NULL;
    int count = scandirat(engine->snapshots_fd, ".", &entries, NULL, NULL);
    for (int i = 0; i < count; free(entries[i++])) {
        const char *id = entries[i]->d_name;
        scoped(uses_free) struct uses uses = {0};
        scoped(state_free) struct state state = {0};
        struct error err;
        if (read_uses(engine, id, &uses, &err) < 0 || !uses.list.count ||
            !strstr(uses.list.rows->name, ".layer"))
            continue;
        log_info("converting the files of snapshot %s", id);
        if (migrate(engine, id, &state, &err) < 0)
            log_error("snapshot %s: %s", id, err.message);
    }
}

static void drop_processes(const struct engine *engine, struct state *state)
{
    const struct saved_sandbox *old = state->sandbox.rows;
    struct state files = state_of_files(engine, state_text(state, old->image_dir),
                                        state_text(state, old->image_id), state_files(state));
    const void *table = state_bytes(state, old->agent_table);
    files.sandbox.rows->agent_table =
        state_keep(&files, table ? table : "", table ? old->agent_table.size : 0);
    files.sandbox.rows->boot_id = boot_id_new();
    state_free(state);
    *state = files;
}

static int open_stored(struct engine *engine, const char *id, bool files_only, struct engine_snapshot **ret,
                       struct error *err)
{
    scoped(state_free) struct state state = {0};
    if (read_state(engine, id, &state, err) < 0 ||
        (!state_files(&state) && migrate(engine, id, &state, err) < 0))
        return error_result(err);
    if (files_only)
        drop_processes(engine, &state);
    if (state_check_processes_fit(&state, err) < 0 || check_image(&state, err) < 0 ||
        state_check_files_fit(&state, state_text(&state, state.sandbox.rows->image_dir), err) < 0 ||
        check_objects(engine, id, &state, err) < 0 || state_claim_device(engine, &state, err) < 0)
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
    if (id_check(id, &(struct error){0}) == 0)
        discard(engine, id);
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
            process_engine_snapshot_discard(engine, id);
    }
}
