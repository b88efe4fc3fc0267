/* Turns the difference between two inventories into a layer.
 *
 * The last snapshot shows exactly what the earlier inventory showed over the sandbox's origin, so a layer
 * with the difference goes on top of it. The exception is an inherited folder that was renamed since: its
 * redirect is a path in the origin. Then the whole inventory goes on top of the origin, as at a first
 * capture. So it does while a program is halfway through listing a folder, since the overlay lists names
 * layer by layer.
 *
 * No file is shared between layers, since a child would see the extra link. All names of a file lie in one.
 */
#include "engine/process/layers/stack.h"

#include "coppice/memory.h"
#include "engine/process/layers/copy.h"

#include <fcntl.h>
#include <stdio.h>

struct builder {
    struct engine *engine;
    const struct scan *scan;
    struct new_layer *layer;
    bool keeps_order;
    struct view latest;
    struct view source; /* the folder of `latest` that a file was last fetched from */
    const struct dir_entry *source_folder;
};

/* A folder of the new layer, which is made only once something has to go in it. */
struct target {
    struct target *parent;
    const struct dir_entry *entry;
    int fd;
};

static void builder_done(struct builder *builder)
{
    view_close(&builder->source);
    view_close(&builder->latest);
}

static void target_done(struct target *target)
{
    close_fd(&target->fd);
}

int new_layer_create(struct engine *engine, struct new_layer *layer)
{
    object_make_name(layer->name, "layer");
    object_ref(engine, layer->name);
    return folder_create(engine->objects_fd, layer->name);
}

void new_layer_release(struct engine *engine, struct new_layer *layer)
{
    if (layer->name[0])
        object_unref(engine, layer->name);
    *layer = (struct new_layer){0};
}

void new_layer_count(struct new_layer *layer, const struct stat *status)
{
    off_t allocated = status->st_blocks * S_BLKSIZE;
    if (S_ISREG(status->st_mode))
        layer->data_bytes += (uint64_t)(allocated < status->st_size ? allocated : status->st_size);
}

/* Two folders at one path with the same marks add to the same folder of the origin. */
static bool continues(const struct dir_entry *folder, const struct dir_entry *earlier)
{
    return earlier && entry_is_folder(earlier) &&
           marks_equal(&folder->inode->folder->marks, &earlier->inode->folder->marks);
}

static bool has_new_redirect(const struct dir_entry *folder, const struct dir_entry *earlier_folder)
{
    scoped(listing_free) struct listing children = entry_list(folder);
    table_for_each (child, children.entries) {
        if (!entry_is_folder(*child))
            continue;
        const struct dir_entry *earlier = entry_find(earlier_folder, (*child)->name);
        if (continues(*child, earlier)
                ? has_new_redirect(*child, earlier)
                : (*child)->inode->folder->marks.redirect || has_new_redirect(*child, NULL))
            return true;
    }
    return false;
}

static void count_names(const struct dir_entry *folder, const struct dir_entry *earlier_folder)
{
    scoped(listing_free) struct listing children = entry_list(folder);
    table_for_each (child, children.entries) {
        struct inode *inode = (*child)->inode;
        const struct dir_entry *earlier = entry_find(earlier_folder, (*child)->name);
        if (entry_is_folder(*child)) {
            count_names(*child, continues(*child, earlier) ? earlier : NULL);
        } else if (inode) {
            inode->name_count++;
            inode->moved |=
                !earlier || !earlier->inode || file_key_compare(&earlier->inode->key, &inode->key);
        }
    }
}

static int target_open(struct builder *builder, struct target *target)
{
    if (target->fd >= 0)
        return 0;
    if (target->parent && target_open(builder, target->parent) < 0)
        return -1;
    builder->layer->entries++;
    target->fd = target->parent ? folder_create(target->parent->fd, target->entry->name)
                                : new_layer_create(builder->engine, builder->layer);
    return target->fd < 0 ? -1 : 0;
}

static int enter_earlier_folder(const struct view *root, const struct dir_entry *folder, struct view *out)
{
    scoped(view_close) struct view parent = {0};
    bool in_root = !folder->parent->parent;
    if (!in_root && enter_earlier_folder(root, folder->parent, &parent) < 0)
        return -1;
    return view_enter(in_root ? root : &parent, folder->name, &(struct marks){0}, out);
}

/* An unchanged file in a folder that moved was not copied from the sandbox, since the last snapshot has it.
 */
static int fetch(struct builder *builder, struct inode *inode)
{
    const struct dir_entry *earlier = inventory_find(builder->scan->earlier, inode->key)->names;
    while (!entry_is_live(earlier))
        earlier = earlier->next_name;
    bool in_root = !earlier->parent->parent;
    if (!in_root && builder->source_folder != earlier->parent) {
        view_close(&builder->source);
        builder->source_folder = earlier->parent;
        if (enter_earlier_folder(&builder->latest, earlier->parent, &builder->source) < 0)
            return -1;
    }
    struct stat status;
    scoped_fd int handle =
        view_open_file(in_root ? &builder->latest : &builder->source, earlier->name, &status);
    inode->staged = true;
    return handle < 0 ? -1 : copy_create(handle, builder->scan->staging_fd, staged_name(inode).text);
}

/* The overlay copies up a file that is merely opened for writing. */
static bool is_already_below(const struct builder *builder, const struct dir_entry *entry,
                             const struct view *below)
{
    struct stat status;
    scoped_fd int lower = entry->inode->name_count > 1 ? -1 : view_open_file(below, entry->name, &status);
    if (lower < 0 || status.st_nlink > 1)
        return false;
    scoped_fd int copy =
        openat(builder->scan->staging_fd, staged_name(entry->inode).text, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    return copy >= 0 && copy_is_faithful(copy, lower);
}

static int place_file(struct builder *builder, struct target *target, const struct dir_entry *entry,
                      const struct view *below)
{
    struct inode *inode = entry->inode;
    if (!inode->staged && !inode->moved)
        return 0;
    if (!inode->staged && fetch(builder, inode) < 0)
        return -1;
    if (!builder->keeps_order && is_already_below(builder, entry, below))
        return 0;

    int staging_fd = builder->scan->staging_fd;
    struct staged_name name = staged_name(inode);
    struct stat status;
    if (target_open(builder, target) < 0 || fstatat(staging_fd, name.text, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return -1;
    builder->layer->entries++;
    if (status.st_nlink < inode->name_count)
        return linkat(staging_fd, name.text, target->fd, entry->name, 0);
    new_layer_count(builder->layer, &status);
    return renameat(staging_fd, name.text, target->fd, entry->name);
}

/* A whiteout that hides nothing could show in a listing. */
static int hide(struct builder *builder, struct target *target, const char *name, const struct view *below)
{
    int shown = view_shows(below, 0, name);
    if (shown <= 0)
        return shown;
    builder->layer->entries++;
    return target_open(builder, target) < 0 ? -1 : whiteout_create(target->fd, name);
}

/* Last, since new entries would change the folder's time and inherit its ACL. */
static int finish_folder(struct builder *builder, struct target *target, const struct view *below)
{
    const struct attributes *wanted = &target->entry->inode->folder->attributes;
    if (target->fd < 0 && below->count) {
        scoped(attributes_free) struct attributes found = {0};
        if (attributes_read(below->parts[0].fd, engine_is_rootless(), &found) < 0)
            return -1;
        if (attributes_equal(wanted, &found))
            return 0;
    }
    return target_open(builder, target) < 0 ? -1 : attributes_apply(target->fd, wanted);
}

static int fill_folder(struct builder *builder, struct target *target, const struct dir_entry *earlier_folder,
                       const struct view *below, struct error *err);

static int place_folder(struct builder *builder, struct target *parent, const struct dir_entry *entry,
                        const struct dir_entry *earlier, const struct view *parent_below, struct error *err)
{
    struct marks marks =
        earlier ? (struct marks){.opaque = !continues(entry, earlier)} : entry->inode->folder->marks;
    scoped(target_done) struct target target = {parent, entry, -1};
    scoped(view_close) struct view below = {0};
    if (view_enter(parent_below, entry->name, &marks, &below) < 0 ||
        ((marks.opaque || marks.redirect) &&
         (target_open(builder, &target) < 0 || marks_apply(target.fd, &marks) < 0)))
        return error_errno(err, "store folder %s", entry->name);
    return fill_folder(builder, &target, marks.opaque ? NULL : earlier, &below, err);
}

static int fill_folder(struct builder *builder, struct target *target, const struct dir_entry *earlier_folder,
                       const struct view *below, struct error *err)
{
    scoped(listing_free) struct listing children = entry_list(target->entry),
                                        before = entry_list(earlier_folder);
    /* XFS and Btrfs list names in the order of their making. */
    listing_sort_as_found(&children);
    table_for_each (slot, children.entries) {
        const struct dir_entry *child = *slot;
        if (entry_is_folder(child)) {
            int r = place_folder(builder, target, child, entry_find(earlier_folder, child->name), below, err);
            if (r < 0)
                return r;
        } else if ((child->inode ? place_file(builder, target, child, below)
                                 : hide(builder, target, child->name, below)) < 0) {
            return error_errno(err, "store %s", child->name);
        }
    }
    table_for_each (gone, before.entries)
        if (!entry_find(target->entry, (*gone)->name) && hide(builder, target, (*gone)->name, below) < 0)
            return error_errno(err, "store the deletion of %s", (*gone)->name);
    return finish_folder(builder, target, below) < 0
               ? error_errno(err, "store folder %s", target->entry->name)
               : 0;
}

int stack_add_changes(const struct engine_sandbox *sandbox, struct scan *scan, struct state *state,
                      struct new_layer *layer, struct error *err)
{
    const struct dir_entry *root = scan->inventory->root;
    const struct dir_entry *earlier = scan->earlier ? scan->earlier->root : NULL;
    bool keeps_order = listings_are_midway(state);
    if (earlier && (keeps_order || has_new_redirect(root, earlier)))
        earlier = NULL;
    const struct state *base = earlier ? &sandbox->latest->state : &sandbox->origin->state;
    count_names(root, earlier);

    scoped(builder_done) struct builder builder = {
        .engine = sandbox->engine, .scan = scan, .layer = layer, .keeps_order = keeps_order};
    scoped(view_close) struct view origin = {0};
    if (view_open(sandbox->engine, &sandbox->latest->state, 0, &builder.latest) < 0 ||
        (base != &sandbox->latest->state && view_open(sandbox->engine, base, 0, &origin) < 0))
        return error_errno(err, "open the earlier layers");
    scoped(target_done) struct target target = {NULL, root, -1};
    int r = fill_folder(&builder, &target, earlier, origin.count ? &origin : &builder.latest, err);
    if (r < 0)
        return r;

    if (layer->name[0])
        *table_add(state->layers) = new_layer_saved(layer, state);
    table_for_each (lower, base->layers)
        *table_add(state->layers) =
            (struct saved_layer){state_keep_text(state, state_text(base, lower->name)), lower->weight};
    return 0;
}
