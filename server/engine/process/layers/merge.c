/* Keeps stacks short. A layer is merged with those above it once together they outweigh it, so weights double
 * on the way down, and a file is copied again only about once for each doubling. */
#include "engine/process/layers/stack.h"

#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/process/layers/copy.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#define MIN_LAYERS_TO_MERGE 4
/* A merge that would copy more than this waits until the stack is tall. */
#define CHEAP_WEIGHT (16 * MIB)
#define TALL_STACK 16

struct merger {
    struct new_layer layer;
    int scratch_fd; /* has a link to each copy that needs several names */
};

static unsigned count_layers_to_merge(const struct state *state)
{
    /* A merge changes the order in which folders are listed. */
    if (listings_are_midway(state) && state->layers.count < MAX_LAYERS / 2)
        return 0;
    unsigned chosen = 0;
    uint64_t above = 0;
    table_for_each (layer, state->layers) {
        uint64_t copied = above + layer->weight - state->layers.rows->weight;
        if (copied > CHEAP_WEIGHT && state->layers.count < TALL_STACK)
            break;
        if (layer->weight <= above)
            chosen = table_index(state->layers, layer) + 1;
        above += layer->weight;
    }
    return chosen < MIN_LAYERS_TO_MERGE ? 0 : chosen;
}

/* The first part that lies below the layers being merged. */
static unsigned first_base_part(const struct view *view)
{
    unsigned part = 0;
    while (part < view->count && view->parts[part].layer < view->base)
        part++;
    return part;
}

static int merge_file(struct merger *merger, struct view_part from, int to_fd, const char *name,
                      const struct stat *status)
{
    /* The top layer is about to be removed, and takes the extra link with it. */
    if (from.layer == 0) {
        if (status->st_nlink <= 2)
            new_layer_count(&merger->layer, status);
        return linkat(from.fd, name, to_fd, name, 0);
    }

    char link[32];
    snprintf(link, sizeof link, "link%lu", status->st_ino);
    if (status->st_nlink > 1 && linkat(merger->scratch_fd, link, to_fd, name, 0) == 0)
        return 0;
    if (status->st_nlink > 1 && errno != ENOENT)
        return -1;
    new_layer_count(&merger->layer, status);
    scoped_fd int handle = openat(from.fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (handle < 0 || copy_create(handle, to_fd, name) < 0)
        return -1;
    return status->st_nlink > 1 ? linkat(to_fd, name, merger->scratch_fd, link, 0) : 0;
}

/* Has the merged folder add to the same folder of the remaining layers as its parts did. */
static int mark_folder(int fd, const char *name, const struct view *folder, const struct view *parent)
{
    unsigned parent_base = first_base_part(parent);
    if (first_base_part(folder) == folder->count) {
        int shown = view_shows(parent, parent_base, name);
        return shown < 0 ? -1 : marks_apply(fd, &(struct marks){.opaque = shown});
    }
    scoped_free char *unmoved = xasprintf("%s/%s", parent->base_path, name);
    if (parent_base < parent->count && strcmp(unmoved, folder->base_path) == 0)
        return 0;
    return marks_apply(fd, &(struct marks){.redirect = folder->base_path});
}

static int merge_folder(struct merger *merger, const struct view *folder, int to_fd, unsigned depth);

static int merge_entry(struct merger *merger, const struct view *folder, unsigned part, const char *name,
                       int to_fd, unsigned depth)
{
    struct stat status;
    int topmost = view_find(folder, 0, name, &status);
    if (topmost != (int)part)
        return topmost < 0 ? -1 : 0;
    if (is_whiteout(&status)) {
        int shown = view_shows(folder, first_base_part(folder), name);
        merger->layer.entries += shown > 0;
        return shown <= 0 ? shown : whiteout_create(to_fd, name);
    }
    merger->layer.entries++;
    if (!S_ISDIR(status.st_mode))
        return merge_file(merger, folder->parts[part], to_fd, name, &status);

    scoped(view_close) struct view child = {0};
    scoped_fd int fd = folder_create(to_fd, name);
    if (fd < 0 || view_enter(folder, name, &(struct marks){0}, &child) < 0 ||
        mark_folder(fd, name, &child, folder) < 0)
        return -1;
    return merge_folder(merger, &child, fd, depth + 1);
}

static int merge_folder(struct merger *merger, const struct view *folder, int to_fd, unsigned depth)
{
    /* Renames can stack one generation's folders on another's. */
    errno = ELOOP;
    if (depth > 4 * MAX_FOLDER_DEPTH)
        return -1;
    scoped(attributes_free) struct attributes attributes = {0};
    if (attributes_read(folder->parts[0].fd, engine_is_rootless(), &attributes) < 0)
        return -1;
    for (unsigned part = 0; part < first_base_part(folder); part++) {
        scoped_dir DIR *dir = open_dir_at(folder->parts[part].fd, ".");
        if (!dir)
            return -1;
        for (struct dirent *entry; (entry = next_entry(dir));)
            if (merge_entry(merger, folder, part, entry->d_name, to_fd, depth) < 0)
                return -1;
        if (errno)
            return -1;
    }
    return attributes_apply(to_fd, &attributes);
}

static int merge(struct engine *engine, const struct state *state, unsigned count, struct merger *merger,
                 struct error *err)
{
    scoped(view_close) struct view root = {0};
    scoped_fd int fd = new_layer_create(engine, &merger->layer);
    if (fd < 0 || view_open(engine, state, count, &root) < 0 || merge_folder(merger, &root, fd, 0) < 0)
        return error_errno(err, "merge %u layers", count);
    return 0;
}

int stack_compact(struct engine *engine, struct state *state, int scratch_fd, struct new_layer *top,
                  struct error *err)
{
    unsigned count = count_layers_to_merge(state);
    struct merger merger = {.layer.entries = 1, .scratch_fd = scratch_fd};
    int r = count ? merge(engine, state, count, &merger, err) : 0;
    if (count && r == 0) {
        new_layer_release(engine, top);
        *top = merger.layer;
        struct saved_layer *layers = state->layers.rows;
        memmove(layers + 1, layers + count, (state->layers.count - count) * sizeof *layers);
        state->layers.count -= count - 1;
        layers[0] = new_layer_saved(top, state);
        return 0;
    }

    /* The stack is whole without the merge, and a later capture tries again. */
    new_layer_release(engine, &merger.layer);
    if (state->layers.count >= MAX_LAYERS)
        return r < 0 ? r : error_set(err, ENOTSUP, "its files already lie in %d layers", MAX_LAYERS - 1);
    if (r < 0)
        log_error("%s", err->message);
    return 0;
}
