/* Lays an OCI image's layers over one another. A layer may write through a link that an earlier one made, as
 * with /lib -> usr/lib, so the kernel resolves each entry's folder with the tree as its root, and the last
 * name is never followed. Devices and extended attributes are left out. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "image/archives.h"
#include "image/steps.h"

#include <fcntl.h>
#include <search.h>
#include <string.h>
#include <sys/stat.h>

#define WHITEOUT_PREFIX ".wh."
#define OPAQUE_MARKER ".wh..wh..opq"

struct layer {
    int root_fd;
    uid_t first_id;
    void *written; /* a tsearch tree of this layer's paths, which its whiteouts spare */
};

static int compare_paths(const void *left, const void *right)
{
    return strcmp(left, right);
}

static const char *last_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static char *folder_of(const char *path)
{
    const char *slash = strrchr(path, '/');
    return xstrndup(path, slash ? (size_t)(slash - path) : 0);
}

/* Creates it and those above it if they are missing. */
static int open_folder(const struct layer *layer, const char *path)
{
    int fd = open_inside(layer->root_fd, path, O_RDONLY | O_DIRECTORY);
    if (fd >= 0 || errno != ENOENT || !*path)
        return fd;
    scoped_free char *above = folder_of(path);
    scoped_fd int above_fd = open_folder(layer, above);
    const char *name = last_name(path);
    if (above_fd < 0 || mkdirat(above_fd, name, 0) < 0 || fchmodat(above_fd, name, 0755, 0) < 0 ||
        fchownat(above_fd, name, layer->first_id, layer->first_id, AT_SYMLINK_NOFOLLOW) < 0)
        return -1;
    return open_inside(layer->root_fd, path, O_RDONLY | O_DIRECTORY);
}

static void note_written(struct layer *layer, const char *path)
{
    if (!*path || tfind(path, &layer->written, compare_paths))
        return;
    if (!tsearch(xstrdup(path), &layer->written, compare_paths))
        abort();
    scoped_free char *above = folder_of(path);
    note_written(layer, above);
}

static int hide_contents(const struct layer *layer, int above_fd, const char *name, const char *path,
                         struct error *err);

/* Removes what earlier layers put at `name` in the folder. */
static int hide(const struct layer *layer, int folder_fd, const char *folder, const char *name,
                struct error *err)
{
    scoped_free char *path = xasprintf("%s%s%s", folder, *folder ? "/" : "", name);
    if (tfind(path, &layer->written, compare_paths))
        return hide_contents(layer, folder_fd, name, path, err);
    return remove_tree_at(folder_fd, name, err);
}

static int hide_contents(const struct layer *layer, int above_fd, const char *name, const char *path,
                         struct error *err)
{
    scoped_dir DIR *dir = open_dir_at(above_fd, name);
    if (!dir)
        return errno == ENOTDIR || errno == ELOOP || errno == ENOENT ? 0 : error_errno(err, "list %s", path);
    for (struct dirent *entry; (entry = next_entry(dir));)
        if (hide(layer, dirfd(dir), path, entry->d_name, err) < 0)
            return error_result(err);
    return 0;
}

static int make_hard_link(const struct layer *layer, const char *given, int folder_fd, const char *name,
                          struct error *err)
{
    char target[PATH_MAX];
    if (path_tidy(given, target, err) < 0)
        return error_result(err);
    scoped_free char *folder = folder_of(target);
    scoped_fd int target_fd = open_inside(layer->root_fd, folder, O_PATH | O_DIRECTORY);
    if (target_fd < 0 || linkat(target_fd, last_name(target), folder_fd, name, 0) < 0)
        return error_errno(err, "link to %s", target);
    return 0;
}

static int make_file(struct archive *reader, struct archive_entry *entry, int folder_fd, const char *name,
                     struct error *err)
{
    scoped_fd int fd = openat(folder_fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return error_errno(err, "create it");
    if (archive_read_data_into_fd(reader, fd) != ARCHIVE_OK)
        return archive_failure(reader, "unpack it", err);
    return ftruncate(fd, archive_entry_size(entry)) < 0 ? error_errno(err, "set its size") : 0;
}

/* The mode comes after the owner, whose change clears set-ID bits. */
static int set_attributes(struct archive_entry *entry, int folder_fd, const char *name, struct error *err)
{
    struct timespec time = {archive_entry_mtime(entry), archive_entry_mtime_nsec(entry)};
    bool has_mode = archive_entry_filetype(entry) != AE_IFLNK;
    if (fchownat(folder_fd, name, (uid_t)archive_entry_uid(entry), (gid_t)archive_entry_gid(entry),
                 AT_SYMLINK_NOFOLLOW) < 0 ||
        (has_mode && fchmodat(folder_fd, name, archive_entry_perm(entry) & ALLPERMS, 0) < 0) ||
        utimensat(folder_fd, name, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW) < 0)
        return error_errno(err, "set its owner, mode and time");
    return 0;
}

static int place(const struct layer *layer, struct archive *reader, struct archive_entry *entry,
                 int folder_fd, const char *name, struct error *err)
{
    const char *hard_link = archive_entry_hardlink(entry), *target = archive_entry_symlink(entry);
    mode_t type = hard_link ? AE_IFREG : archive_entry_filetype(entry);
    struct stat old;
    bool exists = fstatat(folder_fd, name, &old, AT_SYMLINK_NOFOLLOW) == 0;
    if (exists && S_ISDIR(old.st_mode) && type == AE_IFDIR)
        return set_attributes(entry, folder_fd, name, err);
    if (exists && remove_tree_at(folder_fd, name, err) < 0)
        return error_result(err);
    if (hard_link)
        return make_hard_link(layer, hard_link, folder_fd, name, err);

    if (type != AE_IFREG && type != AE_IFDIR && type != AE_IFLNK && type != AE_IFIFO)
        return 0;
    if (type == AE_IFREG && make_file(reader, entry, folder_fd, name, err) < 0)
        return error_result(err);
    if ((type == AE_IFDIR && mkdirat(folder_fd, name, 0700) < 0) ||
        (type == AE_IFLNK && symlinkat(target ? target : "", folder_fd, name) < 0) ||
        (type == AE_IFIFO && mkfifoat(folder_fd, name, 0600) < 0))
        return error_errno(err, "create it");
    return set_attributes(entry, folder_fd, name, err);
}

static int apply_entry(void *context, struct archive *reader, struct archive_entry *entry, const char *path,
                       struct error *err)
{
    struct layer *layer = context;
    if (!*path)
        return 0;
    const char *name = last_name(path), *hidden = text_after(name, WHITEOUT_PREFIX);
    scoped_free char *folder = folder_of(path);
    scoped_fd int folder_fd = open_folder(layer, folder);
    if (folder_fd < 0)
        return error_errno(err, "open its folder");
    if (text_equal(name, OPAQUE_MARKER))
        return hide_contents(layer, folder_fd, ".", folder, err);
    if (hidden && (!*hidden || text_equal(hidden, ".") || text_equal(hidden, "..")))
        return error_set(err, EINVAL, "a whiteout must name a file in its folder");
    if (hidden)
        return hide(layer, folder_fd, folder, hidden, err);

    note_written(layer, path);
    return entry_shift_owner(entry, layer->first_id, err) < 0
               ? error_result(err)
               : place(layer, reader, entry, folder_fd, name, err);
}

int layer_apply(int layer_fd, int root_fd, uid_t first_id, struct archive_budget *budget, struct error *err)
{
    struct layer layer = {.root_fd = root_fd, .first_id = first_id};
    int r = archive_visit(layer_fd, budget, apply_entry, &layer, err);
    tdestroy(layer.written, free);
    return r;
}

/* The agent starts nothing for a user that it cannot look up. */
static int add_root_user(const struct layer *layer, struct error *err)
{
    static const char line[] = "root:x:0:0:root:/root:/bin/sh\n";
    scoped_fd int etc_fd = open_folder(layer, "etc");
    scoped_fd int fd = etc_fd < 0 ? -1 : openat(etc_fd, "passwd", O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0);
    if (fd < 0 && errno == EEXIST)
        return 0;
    if (fd < 0 || write_all(fd, line, strlen(line)) < 0 || fchown(fd, layer->first_id, layer->first_id) < 0 ||
        fchmod(fd, 0644) < 0)
        return error_errno(err, "create /etc/passwd");
    return 0;
}

int layers_finish(int root_fd, uid_t first_id, struct error *err)
{
    struct layer layer = {.root_fd = root_fd, .first_id = first_id};
    if (remove_tree_at(root_fd, "dev", err) < 0 || remove_tree_at(root_fd, "proc", err) < 0 ||
        remove_tree_at(root_fd, "sys", err) < 0 || make_dev(root_fd, first_id, err) < 0)
        return error_result(err);
    scoped_fd int proc_fd = open_folder(&layer, "proc"), sys_fd = open_folder(&layer, "sys");
    if (proc_fd < 0 || sys_fd < 0 || fchown(root_fd, first_id, first_id) < 0 || fchmod(root_fd, 0755) < 0)
        return error_errno(err, "prepare the root folder");
    return add_root_user(&layer, err);
}
