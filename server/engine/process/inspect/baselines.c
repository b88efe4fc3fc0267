/* baselines/ID names a baseline's layers, one a line and topmost first. Each line holds a reference. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/inspect/inspect.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#define MAX_LIST_BYTES (4 * KIB)

static void visit_names(struct engine *engine, char *list, void (*visit)(struct engine *, const char *))
{
    for (char *name; (name = strsep(&list, "\n"));)
        if (*name)
            visit(engine, name);
}

int process_engine_baseline_keep(const struct engine_probe *probe, const char *id, struct error *err)
{
    struct engine *engine = probe->origin->engine;
    const struct state *state = &probe->origin->state;
    if (faccessat(engine->baselines_fd, id, F_OK, 0) == 0)
        return 0;
    scoped_buffer struct buffer list = {0};
    table_for_each (layer, state->layers) {
        if (object_sync(engine, state_text(state, layer->name), &(uint32_t){0}, err) < 0)
            return error_result(err);
        buffer_printf(&list, "%s\n", state_text(state, layer->name));
    }

    /* A draft that a crash leaves behind is a baseline that nobody wants. */
    scoped_free char *draft = xasprintf("%s.new", id);
    scoped_fd int fd = openat(engine->baselines_fd, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0 || write_all(fd, list.data, list.length) < 0 || fsync(fd) < 0 ||
        renameat(engine->baselines_fd, draft, engine->baselines_fd, id) < 0) {
        error_describe_errno(err, "write the baseline");
        unlinkat(engine->baselines_fd, draft, 0);
        return error_result(err);
    }
    visit_names(engine, list.data, object_ref);
    return fsync(engine->baselines_fd) < 0 ? error_errno(err, "make the baseline durable") : 0;
}

void process_engine_baseline_discard(struct engine *engine, const char *id)
{
    scoped_buffer struct buffer list = {0};
    if (read_file_at(engine->baselines_fd, id, MAX_LIST_BYTES, &list, &(struct error){0}) == 0 &&
        unlinkat(engine->baselines_fd, id, 0) == 0)
        visit_names(engine, list.data, object_unref);
}

int baselines_scan(struct engine *engine, struct error *err)
{
    scoped_dir DIR *dir = open_dir_at(engine->baselines_fd, ".");
    if (!dir)
        return error_errno(err, "list the baselines");
    for (struct dirent *entry; (entry = next_entry(dir));) {
        scoped_buffer struct buffer list = {0};
        if (read_file_at(engine->baselines_fd, entry->d_name, MAX_LIST_BYTES, &list, &(struct error){0}) == 0)
            visit_names(engine, list.data, object_ref);
    }
    return 0;
}

void process_engine_baselines_keep_only(struct engine *engine,
                                        bool (*is_wanted)(void *context, const char *id), void *context)
{
    scoped_dir DIR *dir = open_dir_at(engine->baselines_fd, ".");
    for (struct dirent *entry; dir && (entry = next_entry(dir));)
        if (!is_wanted(context, entry->d_name))
            engine_baseline_discard(engine, entry->d_name);
}

int baseline_open(const struct engine_snapshot *sibling, const char *id, struct engine_snapshot **ret,
                  struct error *err)
{
    scoped_buffer struct buffer list = {0};
    int r = read_file_at(sibling->engine->baselines_fd, id, MAX_LIST_BYTES, &list, err);
    if (r < 0)
        return r == -ENOENT ? error_set(err, ENOTSUP, "the files of its parent were not kept") : r;

    struct state state = {0};
    const char *image_dir = state_text(&sibling->state, sibling->state.sandbox.rows->image_dir);
    table_add(state.sandbox)->image_dir = state_keep_text(&state, image_dir);
    for (char *rest = list.data, *name; (name = strsep(&rest, "\n"));)
        if (*name)
            table_add(state.layers)->name = state_keep_text(&state, name);
    *ret = snapshot_from_state(sibling->engine, id, &state);
    return 0;
}
