/* Copies a tree of the host into a volume. It may be hostile, but it does not change meanwhile. Names are
 * taken in order, and times from the tree alone, so that the result depends on nothing else. */
#include "coppice/engine.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/overlay/view.h"
#include "engine/process/files/attributes.h"
#include "engine/process/files/files.h"
#include "engine/process/shared/kernel/paths.h"
#include "image/steps.h"
#include "volume/inodes.h"

#include <search.h>
#include <string.h>
#include <sys/param.h>

#define MAX_DEPTH (PATH_MAX / 2)
#define CHUNK_BYTES MIB

struct copy {
    struct volume *volume, *lower;
    void *links;   /* a tsearch tree of struct pair: the host's files with several names, and their inodes */
    void *claimed; /* likewise: the folders of `lower` that have found their place */
    struct buffer path;
    char *chunk;
};

struct pair {
    uint64_t key, inode;
};

static int compare_pairs(const void *left, const void *right)
{
    uint64_t a = ((const struct pair *)left)->key, b = ((const struct pair *)right)->key;
    return (a > b) - (a < b);
}

static uint64_t recall(void *const *tree, uint64_t key)
{
    struct pair **found = tfind(&(struct pair){.key = key}, tree, compare_pairs);
    return found ? (*found)->inode : 0;
}

static void remember(void **tree, uint64_t key, uint64_t inode)
{
    struct pair *pair = xcalloc(1, sizeof *pair);
    *pair = (struct pair){key, inode};
    if (!tsearch(pair, tree, compare_pairs))
        abort();
}

/* Files that the server itself put there are root's. */
static uint16_t inner_id(uint32_t host_id)
{
    return host_id - engine_first_id() < VOLUME_ID_COUNT ? (uint16_t)(host_id - engine_first_id()) : 0;
}

static int copy_xattrs(struct copy *copy, struct inode *file, const struct attributes *attributes)
{
    scoped_buffer struct buffer old = {0};
    int r = xattr_list(copy->volume, file, &old);
    for (size_t at = 0; r == 0 && at < old.length; at += strlen(old.data + at) + 1)
        r = xattr_set(copy->volume, file, old.data + at, NULL, 0, 0, 0);
    struct xattr xattr;
    for (size_t at = 0; r == 0 && xattr_take(&attributes->extended, &at, &xattr);)
        if (xattr_is_supported(xattr.name))
            r = xattr_set(copy->volume, file, xattr.name, xattr.value, xattr.size, 0, engine_first_id());
    return r;
}

static int copy_attributes(struct copy *copy, struct inode *file, const struct attributes *attributes)
{
    const struct stat *status = &attributes->status;
    int r = copy_xattrs(copy, file, attributes);
    file->mode = status->st_mode;
    file->uid = inner_id(status->st_uid);
    file->gid = inner_id(status->st_gid);
    for (enum time_kind kind = 0; kind < TIME_KINDS; kind++)
        inode_set_time(file, kind, kind == TIME_ACCESSED && copy->lower ? status->st_atim : status->st_mtim);
    return r < 0 ? r : inode_store(copy->volume, file);
}

static int copy_chunk(struct copy *copy, struct inode *file, uint64_t offset, size_t size)
{
    ssize_t written = contents_write(copy->volume, file, offset, copy->chunk, size);
    return written < 0 ? (int)written : (size_t)written < size ? -ENOSPC : 0;
}

static int copy_contents(struct copy *copy, struct inode *file, int handle, off_t size)
{
    scoped_fd int fd = size ? reopen(handle, O_RDONLY | O_NOATIME) : -1;
    int r = size && fd < 0 ? -errno : 0;
    for (off_t at = 0, end = 0; r == 0 && at < size;) {
        if (at == end && ((at = lseek(fd, end, SEEK_DATA)) < 0 || (end = lseek(fd, at, SEEK_HOLE)) < 0)) {
            r = errno == ENXIO ? 0 : -errno;
            break;
        }
        size_t length = MIN((size_t)(end - at), CHUNK_BYTES);
        r = pread_all(fd, copy->chunk, length, at) < 0 ? -errno
                                                       : copy_chunk(copy, file, (uint64_t)at, length);
        at += (off_t)length;
    }
    return r < 0 || file->size == (uint64_t)size ? r : contents_resize(copy->volume, file, (uint64_t)size);
}

static int make_leaf(struct copy *copy, int handle, const struct attributes *attributes, struct inode *out)
{
    const struct stat *status = &attributes->status;
    bool has_links = status->st_nlink > 1;
    uint64_t known = has_links ? recall(&copy->links, status->st_ino) : 0;
    if (known)
        return inode_load(copy->volume, known, out);
    *out = (struct inode){.mode = status->st_mode,
                          .device = S_ISCHR(status->st_mode) ? (uint32_t)status->st_rdev : 0};
    if (S_ISBLK(status->st_mode) || (S_ISCHR(status->st_mode) && !device_is_harmless(status->st_rdev)))
        return -EPERM;
    int r = inode_create(copy->volume, out);
    if (r == 0 && S_ISREG(status->st_mode))
        r = copy_contents(copy, out, handle, status->st_size);
    if (r == 0 && S_ISLNK(status->st_mode)) {
        char *target = memset(copy->chunk, 0, PATH_MAX + 1);
        r = readlinkat(handle, "", target, PATH_MAX) < 0 ? -errno : target_write(copy->volume, out, target);
    }
    if (r == 0 && has_links)
        remember(&copy->links, status->st_ino, out->number);
    return r < 0 ? r : copy_attributes(copy, out, attributes);
}

/* With `only`, not unless it names that inode. */
static int unname(struct copy *copy, uint64_t folder_number, const char *name, uint64_t only)
{
    struct inode folder, file;
    int r = name_find(copy->volume, folder_number, name, &file);
    if (r < 0 || (only && file.number != only) || (r = inode_load(copy->volume, folder_number, &folder)) < 0)
        return r == -ENOENT ? 0 : r;
    return name_remove(copy->volume, &folder, name, &file);
}

static int add_name(struct copy *copy, uint64_t folder_number, const char *name, struct inode *file)
{
    struct inode folder;
    int r = inode_load(copy->volume, folder_number, &folder);
    return r < 0 ? r : name_add(copy->volume, &folder, name, file);
}

/* Takes the folder that one of a layer adds to from its old place. -ENOENT if it adds to none. Inodes have
 * the same numbers in both volumes. */
static int claim_lower_folder(struct copy *copy, uint64_t parent, const char *name, const struct marks *marks,
                              struct inode *out)
{
    if (!copy->lower || marks->opaque)
        return -ENOENT;
    scoped_free char *path = xstrdup(marks->redirect ? marks->redirect : name);
    char *rest = path + (*path == '/');
    *out = (struct inode){.number = *path == '/' ? ROOT_INODE : parent};
    do {
        parent = out->number;
        int r = name_find(copy->lower, parent, name = strsep(&rest, "/"), out);
        if (r < 0 || !S_ISDIR(out->mode))
            return r < 0 ? r : -ENOENT;
    } while (rest);
    if (recall(&copy->claimed, out->number))
        return -ELOOP;
    remember(&copy->claimed, out->number, out->number);
    int r = unname(copy, parent, name, out->number);
    return r < 0 ? r : inode_load(copy->volume, out->number, out);
}

static int compare_names(const struct dirent **left, const struct dirent **right)
{
    return strcmp((*left)->d_name, (*right)->d_name);
}

static int copy_entry(struct copy *copy, int dir_fd, uint64_t parent, const char *name, unsigned depth);

static int fill_folder(struct copy *copy, int fd, uint64_t number, const struct attributes *attributes,
                       unsigned depth)
{
    scoped_free struct dirent **entries = NULL;
    int count = scandirat(fd, ".", &entries, NULL, compare_names);
    int r = count < 0 ? -errno : depth > MAX_DEPTH ? -ENAMETOOLONG : 0;
    size_t length = copy->path.length;
    for (int i = 0; i < count; free(entries[i++])) {
        const char *name = entries[i]->d_name;
        if (r < 0 || text_equal(name, ".") || text_equal(name, ".."))
            continue;
        buffer_printf(&copy->path, "/%s", name);
        if ((r = copy_entry(copy, fd, number, name, depth + 1)) == 0)
            copy->path.data[copy->path.length = length] = '\0';
    }
    struct inode folder;
    return r < 0 || (r = inode_load(copy->volume, number, &folder)) < 0
               ? r
               : copy_attributes(copy, &folder, attributes);
}

static int copy_folder(struct copy *copy, int fd, uint64_t parent, const char *name,
                       const struct attributes *attributes, unsigned depth)
{
    scoped(marks_free) struct marks marks = {0};
    struct inode folder;
    int r = copy->lower && marks_read(fd, &marks) < 0
                ? -errno
                : claim_lower_folder(copy, parent, name, &marks, &folder);
    if (r == -ENOENT) {
        folder = (struct inode){.mode = S_IFDIR};
        r = inode_create(copy->volume, &folder);
    }
    if (r < 0 || (r = add_name(copy, parent, name, &folder)) < 0)
        return r;
    return fill_folder(copy, fd, folder.number, attributes, depth);
}

/* An image's /dev is made at its unpacking, and without root its devices are empty files. */
static void normalize_dev(const char *path, struct stat *status)
{
    if (!text_equal(path, "/dev") && !text_after(path, "/dev/"))
        return;
    status->st_mtim = (struct timespec){0};
    if ((status->st_rdev = standard_device(path + 1)))
        status->st_mode = S_IFCHR | (status->st_mode & ALLPERMS);
}

static int copy_entry(struct copy *copy, int dir_fd, uint64_t parent, const char *name, unsigned depth)
{
    scoped(attributes_free) struct attributes attributes = {0};
    scoped_fd int handle = openat(dir_fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (handle < 0 || attributes_read(handle, &attributes) < 0)
        return -errno;
    if (!copy->lower)
        normalize_dev(copy->path.data, &attributes.status);
    int r = unname(copy, parent, name, 0);
    if (r < 0 || is_whiteout(&attributes.status))
        return r;
    if (S_ISDIR(attributes.status.st_mode)) {
        scoped_fd int fd = openat(handle, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        close_fd(&handle);
        return fd < 0 ? -errno : copy_folder(copy, fd, parent, name, &attributes, depth);
    }
    struct inode file;
    return (r = make_leaf(copy, handle, &attributes, &file)) < 0 ? r : add_name(copy, parent, name, &file);
}

/* What the layer deleted or replaced, with all that is in it. */
static int destroy_orphans(struct copy *copy)
{
    uint64_t number;
    int r;
    while ((r = orphan_next(copy->volume, 0, &number)) == 0) {
        struct folder_entry entry;
        while ((r = name_next(copy->volume, number, 0, &entry)) == 0)
            if ((r = unname(copy, number, entry.stored.name, 0)) < 0)
                return r;
        struct inode orphan;
        if (r != -ENOENT || (r = inode_load(copy->volume, number, &orphan)) < 0 ||
            (r = inode_destroy(copy->volume, &orphan)) < 0)
            return r;
    }
    return r == -ENOENT ? 0 : r;
}

static int copy_root(struct copy *copy, const char *path)
{
    scoped(attributes_free) struct attributes attributes = {0};
    scoped_fd int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 || attributes_read(fd, &attributes) < 0)
        return -errno;
    int r = copy->lower ? 0 : inode_create(copy->volume, &(struct inode){.mode = S_IFDIR});
    return r < 0 || (r = fill_folder(copy, fd, ROOT_INODE, &attributes, 0)) < 0 ? r : destroy_orphans(copy);
}

int copy_in(struct volume *volume, struct volume *lower, const char *path, struct error *err)
{
    struct copy copy = {.volume = volume, .lower = lower, .chunk = xreallocarray(NULL, 1, CHUNK_BYTES)};
    buffer_append_text(&copy.path, "");
    volume_keep_times(volume, true);
    int r = copy_root(&copy, path);
    if (r < 0) {
        volume_explain(lower && volume_fault(lower) ? lower : volume, r, err);
        error_prefix(err, "%.200s", copy.path.length ? copy.path.data : "/");
    }
    tdestroy(copy.links, free);
    tdestroy(copy.claimed, free);
    buffer_free(&copy.path);
    free(copy.chunk);
    return r < 0 ? error_result(err) : 0;
}
