/* Copies a frozen sandbox's upper folder into a new layer. The folder is hostile: everything is reached
 * through descriptors, and no link is followed. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/capture/capture.h"
#include "engine/process/shared/paths.h"

#include <linux/fs.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/xattr.h>

#define MAX_LAYERS 80

struct copier {
    int links_fd; /* a scratch folder with a link to each copy that has several names, by inode number */
    uint64_t copied_bytes;
    char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
};

/* These two say how a layer lies over those below. The overlay's other marks are about the mount that made
 * them. */
static bool is_worth_copying(const char *attribute)
{
    const char *prefix = engine_is_rootless() ? "user.overlay." : "trusted.overlay.";
    if (strncmp(attribute, prefix, strlen(prefix)) != 0)
        return true;
    const char *mark = attribute + strlen(prefix);
    return !strcmp(mark, "opaque") || !strcmp(mark, "redirect") || !strncmp(mark, "overlay.", 8);
}

static int copy_extended_attributes(struct copier *copier, int from, int to)
{
    ssize_t size = flistxattr(from, copier->names, sizeof copier->names);
    if (size < 0)
        return errno == ENOTSUP ? 0 : -1;
    for (const char *name = copier->names; name < copier->names + size; name += strlen(name) + 1) {
        if (!is_worth_copying(name))
            continue;
        ssize_t length = fgetxattr(from, name, copier->value, sizeof copier->value);
        if (length < 0 || fsetxattr(to, name, copier->value, (size_t)length, 0) < 0)
            return -1;
    }
    return 0;
}

/* In this order, since a change of owner clears set-ID bits and file capabilities. */
static int copy_attributes(struct copier *copier, int from, int to, const struct stat *status)
{
    if (fchown(to, status->st_uid, status->st_gid) < 0 || copy_extended_attributes(copier, from, to) < 0 ||
        fchmod(to, status->st_mode & ALLPERMS) < 0)
        return -1;
    return futimens(to, (struct timespec[]){status->st_atim, status->st_mtim});
}

static int copy_data(struct copier *copier, int from, int to, off_t size)
{
    if (size == 0 || ioctl(to, FICLONE, from) == 0)
        return 0;
    for (off_t start = 0, end = 0; end < size && (start = lseek(from, end, SEEK_DATA)) >= 0;) {
        if ((end = lseek(from, start, SEEK_HOLE)) < 0)
            return -1;
        copier->copied_bytes += (uint64_t)(end - start);
        for (off_t target = start; start < end;)
            if (copy_file_range(from, &start, to, &target, (size_t)(end - start), 0) <= 0)
                return -1;
    }
    return ftruncate(to, size);
}

static int copy_regular(struct copier *copier, int from_dir, int to_dir, const char *name,
                        const struct stat *status)
{
    scoped_fd int from = openat(from_dir, name, O_RDONLY | O_NOFOLLOW | O_NOATIME | O_NONBLOCK | O_CLOEXEC);
    scoped_fd int to = from < 0 ? -1 : openat(to_dir, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (to < 0 || copy_data(copier, from, to, status->st_size) < 0)
        return -1;
    return copy_attributes(copier, from, to, status);
}

static bool is_whiteout(const struct stat *status)
{
    return S_ISCHR(status->st_mode) && status->st_rdev == 0;
}

static int copy_special(struct copier *copier, int from_dir, int to_dir, const char *name,
                        const struct stat *status)
{
    if (S_ISLNK(status->st_mode)) {
        ssize_t length = readlinkat(from_dir, name, copier->value, sizeof copier->value - 1);
        if (length < 0)
            return -1;
        copier->value[length] = '\0';
        if (symlinkat(copier->value, to_dir, name) < 0)
            return -1;
    } else if (mknodat(to_dir, name, status->st_mode & S_IFMT, status->st_rdev) < 0) {
        return -1;
    }
    if (is_whiteout(status))
        return 0;
    if (fchownat(to_dir, name, status->st_uid, status->st_gid, AT_SYMLINK_NOFOLLOW) < 0 ||
        (!S_ISLNK(status->st_mode) && fchmodat(to_dir, name, status->st_mode & ALLPERMS, 0) < 0))
        return -1;
    return utimensat(to_dir, name, (struct timespec[]){status->st_atim, status->st_mtim},
                     AT_SYMLINK_NOFOLLOW);
}

static int copy_file(struct copier *copier, int from_dir, int to_dir, const char *name,
                     const struct stat *status)
{
    char number[24];
    snprintf(number, sizeof number, "%lu", status->st_ino);
    bool linked = status->st_nlink > 1 && !is_whiteout(status);
    if (linked && linkat(copier->links_fd, number, to_dir, name, 0) == 0)
        return 0;
    if (linked && errno != ENOENT)
        return -1;
    if ((S_ISREG(status->st_mode) ? copy_regular : copy_special)(copier, from_dir, to_dir, name, status) < 0)
        return -1;
    return linked ? linkat(to_dir, name, copier->links_fd, number, 0) : 0;
}

static int copy_folder(struct copier *copier, int from_parent, const char *from_name, int to_parent,
                       const char *to_name, unsigned depth, struct error *err)
{
    if (depth > MAX_FOLDER_DEPTH)
        return refuse(err, "folders are nested more than %d deep", MAX_FOLDER_DEPTH);
    scoped_dir DIR *from = open_dir_at(from_parent, from_name);
    scoped_fd int to = !from || mkdirat(to_parent, to_name, 0700) < 0
                           ? -1
                           : openat(to_parent, to_name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct stat own;
    if (to < 0 || fstat(dirfd(from), &own) < 0)
        return error_errno(err, "copy folder %s", from_name);

    for (struct dirent *entry; (entry = next_entry(from));) {
        const char *name = entry->d_name;
        struct stat status;
        if (fstatat(dirfd(from), name, &status, AT_SYMLINK_NOFOLLOW) < 0)
            return error_errno(err, "copy %s", name);
        if (S_ISDIR(status.st_mode)) {
            int r = copy_folder(copier, dirfd(from), name, to, name, depth + 1, err);
            if (r < 0)
                return r;
        } else if (copy_file(copier, dirfd(from), to, name, &status) < 0) {
            return error_errno(err, "copy %s", name);
        }
    }
    if (errno || copy_attributes(copier, dirfd(from), to, &own) < 0)
        return error_errno(err, "copy folder %s", from_name);
    return 0;
}

static int copy_upper(struct capture *capture, struct error *err)
{
    struct engine *engine = capture->sandbox->engine;
    scoped_free char *links = xasprintf("%s/links", capture->sandbox->id);
    scoped_fd int links_fd = mkdirat(engine->sandboxes_fd, links, 0700) < 0
                                 ? -1
                                 : openat(engine->sandboxes_fd, links, O_PATH | O_CLOEXEC);
    if (links_fd < 0)
        return error_errno(err, "create a scratch folder");

    object_make_name(capture->layer_name, "layer");
    object_ref(engine, capture->layer_name);
    scoped_free struct copier *copier = xcalloc(1, sizeof *copier);
    copier->links_fd = links_fd;
    int r = copy_folder(copier, capture->upper_fd, ".", engine->objects_fd, capture->layer_name, 0, err);
    capture->report.stored_bytes += copier->copied_bytes;
    int removed = remove_tree_at(engine->sandboxes_fd, links, r < 0 ? &(struct error){0} : err);
    return r < 0 ? r : removed;
}

static void add_layer(struct state *state, const char *name)
{
    struct span kept = state_keep_text(state, name);
    table_add(state->layers)->name = kept;
}

int layer_save(struct capture *capture, struct error *err)
{
    struct state *state = &capture->state;
    const struct state *origin = &capture->sandbox->origin->state;
    int r = hard_links_join(capture, err);
    if (r < 0)
        return r;

    struct stat root;
    scoped_dir DIR *upper = open_dir_at(capture->upper_fd, ".");
    if (!upper || fstat(capture->upper_fd, &root) < 0)
        return error_errno(err, "list the sandbox's changes");
    state->sandbox.rows->root_folder = owner_of(&root);

    if (next_entry(upper)) {
        if (origin->layers.count >= MAX_LAYERS)
            return refuse(err, "its files already lie in %d layers", MAX_LAYERS);
        if (copy_upper(capture, err) < 0)
            return error_wrap(err, "save the sandbox's files");
        add_layer(state, capture->layer_name);
    }
    table_for_each (layer, origin->layers)
        add_layer(state, state_text(origin, layer->name));
    return 0;
}
