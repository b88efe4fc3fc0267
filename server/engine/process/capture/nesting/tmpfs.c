/* Saves as much of a nested tmpfs as its mounts show. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/process/capture/capture.h"
#include "engine/process/shared/kernel/paths.h"

#include <fcntl.h>
#include <string.h>
#include <sys/xattr.h>

#define MAX_ENTRIES 262144
#define MAX_FOLDER_DEPTH 256

struct walk {
    struct capture *capture;
    struct buffer path;
    struct index entries_by_inode;
    TABLE(const struct known_mount *) mounts;
};

static void walk_done(struct walk *walk)
{
    buffer_free(&walk->path);
    index_free(&walk->entries_by_inode);
    free(walk->mounts.rows);
}

/* The host's security labels are not the sandbox's to keep. */
static bool has_attributes(int fd)
{
    char names[256];
    ssize_t size = listxattr(fd_path(fd).text, names, sizeof names);
    return size < 0 ? errno == ERANGE
                    : size && (size != sizeof "security.selinux" || strcmp(names, "security.selinux") != 0);
}

static int describe(struct walk *walk, int fd, const struct stat *status, struct saved_entry *entry,
                    struct error *err)
{
    if (S_ISCHR(status->st_mode) || S_ISBLK(status->st_mode) || has_attributes(fd))
        return refuse(err, "a device or an extended attribute in a tmpfs cannot be captured");
    if (S_ISREG(status->st_mode))
        return node_save_contents(walk->capture, fd, status, walk->path.data, &entry->contents, err);
    char target[PATH_MAX];
    ssize_t size = S_ISLNK(status->st_mode) ? readlinkat(fd, "", target, sizeof target) : 0;
    if (size < 0)
        return error_errno(err, "read it");
    entry->target = state_keep(&walk->capture->state, target, (size_t)size);
    return 0;
}

static int save_entry(struct walk *walk, int fd, unsigned depth, struct error *err);

static int save_folder(struct walk *walk, int fd, unsigned depth, struct error *err)
{
    scoped_dir DIR *dir = fdopendir(reopen(fd, O_RDONLY | O_NOATIME));
    if (!dir)
        return error_errno(err, "list %s", walk->path.data);
    size_t length = strcmp(walk->path.data, "/") == 0 ? 0 : walk->path.length;
    int r = 0;
    for (struct dirent *name; r == 0 && (name = next_entry(dir));) {
        walk->path.length = length;
        buffer_printf(&walk->path, "/%s", name->d_name);
        scoped_fd int child_fd = openat(fd, name->d_name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        r = save_entry(walk, child_fd, depth + 1, err);
    }
    return r;
}

static int save_entry(struct walk *walk, int fd, unsigned depth, struct error *err)
{
    struct state *state = &walk->capture->state;
    if (state->entries.count == MAX_ENTRIES || depth > MAX_FOLDER_DEPTH || walk->path.length >= PATH_MAX)
        return refuse(err,
                      "more than %d names in nested tmpfs, or folders over %d deep or %d bytes long, cannot "
                      "be captured",
                      MAX_ENTRIES, MAX_FOLDER_DEPTH, PATH_MAX - 1);
    struct stat status;
    if (fstat(fd, &status) < 0)
        return error_errno(err, "examine %s", walk->path.data);
    const struct index_entry *earlier = index_next(&walk->entries_by_inode, status.st_ino, NULL);
    struct saved_entry entry = {
        .path = state_keep_text(state, walk->path.data),
        .owner = owner_of(&status),
        .first_name = earlier ? earlier->row : state->entries.count,
        .is_deleted = !status.st_nlink,
        .inode = status.st_ino,
        .times = {status.st_atim.tv_sec, status.st_atim.tv_nsec, status.st_mtim.tv_sec,
                  status.st_mtim.tv_nsec},
    };
    entry.owner.mode = status.st_mode;
    if (!earlier && describe(walk, fd, &status, &entry, err) < 0)
        return error_wrap(err, "%s", walk->path.data);
    index_add(&walk->entries_by_inode, status.st_ino, state->entries.count);
    *table_add(state->entries) = entry;
    return S_ISDIR(status.st_mode) ? save_folder(walk, fd, depth, err) : 0;
}

/* The highest roots first, and of equal ones those that can be read. */
static int compare_mounts(const void *left, const void *right)
{
    const struct known_mount *a = *(const struct known_mount *const *)left,
                             *b = *(const struct known_mount *const *)right;
    int order = strcmp(a->root, b->root);
    return order ? order : (a->tree_fd < 0) - (b->tree_fd < 0);
}

static bool is_saved_already(const struct walk *walk, const struct known_mount *const *mount)
{
    for (const struct known_mount *const *earlier = walk->mounts.rows; earlier < mount; earlier++) {
        const char *rest = path_below((*mount)->root, (*earlier)->root);
        if (rest && (!*rest || !strstr(rest, DELETED_ROOT_MARK)))
            return true;
    }
    return false;
}

static int compare_inodes(const void *left, const void *right, void *entries)
{
    uint64_t a = ((const struct saved_entry *)entries)[*(const uint32_t *)left].inode;
    uint64_t b = ((const struct saved_entry *)entries)[*(const uint32_t *)right].inode;
    return (a > b) - (a < b);
}

static void order_by_inode(struct state *state, struct range entries)
{
    scoped_free uint32_t *rows = xcalloc(entries.count, sizeof *rows);
    for (uint32_t i = 0; i < entries.count; i++)
        rows[i] = entries.first + i;
    qsort_r(rows, entries.count, sizeof *rows, compare_inodes, state->entries.rows);
    for (uint32_t i = 0; i < entries.count; i++)
        state->entries.rows[entries.first + i].by_inode = rows[i];
}

int tmpfs_save(struct capture *capture, dev_t device, struct range *ret_entries, struct error *err)
{
    scoped(walk_done) struct walk walk = {.capture = capture};
    table_for_each (mount, capture->nesting.mounts)
        if (mount->device == device)
            *table_add(walk.mounts) = mount;
    if (walk.mounts.count)
        qsort(walk.mounts.rows, walk.mounts.count, sizeof(const struct known_mount *), compare_mounts);

    uint32_t first = capture->state.entries.count;
    table_for_each (mount, walk.mounts) {
        if (is_saved_already(&walk, mount))
            continue;
        if ((*mount)->tree_fd < 0)
            return refuse(err, "a tmpfs that other mounts hide cannot be captured");
        const char *root = (*mount)->root, *mark = strstr(root, DELETED_ROOT_MARK);
        buffer_clear(&walk.path);
        buffer_append(&walk.path, root, mark ? (size_t)(mark - root) : strlen(root));
        if (save_entry(&walk, (*mount)->tree_fd, 0, err) < 0)
            return error_result(err);
    }
    *ret_entries = table_since(capture->state.entries, first);
    order_by_inode(&capture->state, *ret_entries);
    return 0;
}
