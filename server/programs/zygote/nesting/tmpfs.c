/* Fills a nested tmpfs. It numbers inodes in the order of their making, and programs such as SQLite check
 * theirs. So all are first made in its root, in that order, and then given their names. */
#include "programs/zygote/nesting/nesting.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

/* Each number that is skipped takes some microseconds. */
#define MAX_SKIPPED_INODES 100000

struct first_name {
    char text[32];
};

static struct first_name first_name(uint32_t row)
{
    struct first_name name;
    snprintf(name.text, sizeof name.text, ".coppice-%u", row);
    return name;
}

/* From the root, which is ".". */
static const char *relative_path(const struct state *state, const struct saved_entry *entry)
{
    const char *path = state_text(state, entry->path);
    return *path && path[1] ? path + 1 : ".";
}

static bool is_root(const struct state *state, const struct saved_entry *entry)
{
    return strcmp(relative_path(state, entry), ".") == 0;
}

static int create_inode(const struct zygote *zygote, const struct saved_entry *entry, int root_fd,
                        const char *name, struct error *err)
{
    const struct state *state = &zygote->state;
    mode_t type = entry->owner.mode & S_IFMT;
    int r = type == S_IFDIR   ? mkdirat(root_fd, name, 0700)
            : type == S_IFLNK ? symlinkat(state_text(state, entry->target), root_fd, name)
                              : mknodat(root_fd, name, type | 0600, 0);
    const struct saved_node *contents = type == S_IFREG ? table_at(state->nodes, entry->contents) : NULL;
    scoped_fd int fd = r == 0 && contents ? openat(root_fd, name, O_RDWR | O_CLOEXEC) : -1;
    if (r < 0 || (contents && fd < 0))
        return error_errno(err, "make %s in a nested tmpfs", state_text(state, entry->path));
    return contents ? contents_fill_node(zygote, contents, fd, err) : 0;
}

static int create_inodes(const struct zygote *zygote, struct range entries, int root_fd, struct error *err)
{
    const struct state *state = &zygote->state;
    uint64_t next_inode = 2, skipped = 0;
    range_for_each (place, state->entries, entries) {
        const struct saved_entry *entry = table_at(state->entries, place->by_inode);
        if (!entry || entry->first_name != place->by_inode || is_root(state, entry))
            continue;
        for (; next_inode < entry->inode && skipped < MAX_SKIPPED_INODES; next_inode++, skipped++)
            close(openat(root_fd, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600));
        next_inode++;
        if (create_inode(zygote, entry, root_fd, first_name(place->by_inode).text, err) < 0)
            return error_result(err);
    }
    return 0;
}

/* Those above the root of a mount were not saved. */
static void make_missing_folders(int root_fd, const char *path)
{
    char folder[PATH_MAX];
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        mkdirat(root_fd, folder, 0755);
    }
}

static int give_name(const struct state *state, const struct saved_entry *entry, int root_fd)
{
    const struct saved_entry *first = table_at(state->entries, entry->first_name);
    const char *path = relative_path(state, entry);
    if (first && first != entry)
        return linkat(root_fd, relative_path(state, first), root_fd, path, 0);
    return renameat(root_fd, first_name(entry->first_name).text, root_fd, path);
}

static int put_in_place(const struct state *state, const struct saved_entry *entry, int root_fd)
{
    const char *path = relative_path(state, entry);
    if (!is_root(state, entry) && give_name(state, entry, root_fd) < 0) {
        make_missing_folders(root_fd, path);
        if (give_name(state, entry, root_fd) < 0)
            return -1;
    }
    if (fchownat(root_fd, path, entry->owner.uid, entry->owner.gid, AT_SYMLINK_NOFOLLOW) < 0)
        return -1;
    return S_ISLNK(entry->owner.mode) ? 0 : fchmodat(root_fd, path, entry->owner.mode & ALLPERMS, 0);
}

int tmpfs_fill(const struct zygote *zygote, const struct saved_file_system *system, int root_fd,
               struct error *err)
{
    const struct state *state = &zygote->state;
    if (create_inodes(zygote, system->entries, root_fd, err) < 0)
        return error_result(err);
    range_for_each (entry, state->entries, system->entries)
        if (put_in_place(state, entry, root_fd) < 0)
            return error_errno(err, "name %s in a nested tmpfs", state_text(state, entry->path));
    return 0;
}

int tmpfs_finish(const struct zygote *zygote, const struct saved_file_system *system, int root_fd,
                 struct error *err)
{
    const struct state *state = &zygote->state;
    range_for_each (entry, state->entries, system->entries) {
        const char *path = relative_path(state, entry);
        if (utimensat(root_fd, path, (const struct timespec *)entry->times, AT_SYMLINK_NOFOLLOW) < 0 ||
            (entry->is_deleted && unlinkat(root_fd, path, S_ISDIR(entry->owner.mode) ? AT_REMOVEDIR : 0) < 0))
            return error_errno(err, "finish %s in a nested tmpfs", state_text(state, entry->path));
    }
    return 0;
}
