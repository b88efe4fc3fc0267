/* Files and folders: those with a name are in the volume already, a deleted one gets its name back for a
 * moment, and the rest are made anew. No time changes meanwhile. */
#include "engine/process/shared/kernel/paths.h"
#include "programs/zygote/zygote.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define SPARE_PATH "/.coppice-deleted"

static int create_at(const char *path, bool folder)
{
    if (folder && mkdir(path, 0700) < 0)
        return -1;
    scoped_fd int fd = open(path, O_CLOEXEC | (folder ? O_RDONLY : O_RDWR | O_CREAT | O_EXCL), 0600);
    return fd < 0 || unlinkat(AT_FDCWD, path, folder ? AT_REMOVEDIR : 0) < 0 ? -1 : take_fd(&fd);
}

/* Under its old name if its folder is still there, so that /proc shows the same. */
static int create_deleted(const char *path, bool folder)
{
    char parent[PATH_MAX];
    const char *slash = strrchr(path, '/');
    snprintf(parent, sizeof parent, "%.*s/", slash ? (int)(slash - path) : 0, path);
    /* A file of O_TMPFILE, which alone can be linked in later, is called "/", or on an overlay "#INODE". */
    bool is_linkable = !folder && slash && (!slash[1] || slash[1] == '#');
    int fd = is_linkable ? open(parent, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600) : -1;
    if (fd < 0 && is_linkable)
        fd = open("/", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (fd < 0 && (fd = create_at(path, folder)) < 0 && errno == EEXIST &&
        renameat2(AT_FDCWD, path, AT_FDCWD, SPARE_PATH, RENAME_NOREPLACE) == 0) {
        fd = create_at(path, folder);
        if (rename(SPARE_PATH, path) < 0) {
            close_fd(&fd);
            return -1;
        }
    }
    return fd < 0 ? create_at(SPARE_PATH, folder) : fd;
}

static int create_node(const struct zygote *zygote, const struct saved_node *node, struct error *err)
{
    const char *path = state_text(&zygote->state, node->path);
    if (node->kind == NODE_PATH || node->kind == NODE_CONTENTS)
        return 0;
    if (node->inode && reuse_inode(node->inode) < 0)
        return error_errno(err, "find %s", path);

    bool folder = node->kind == NODE_DELETED_FOLDER;
    int fd = move_fd(node->kind == NODE_MEMFD ? memfd_create(path, MFD_CLOEXEC | MFD_ALLOW_SEALING)
                                              : create_deleted(path, folder),
                     zygote->node_fds[table_index(zygote->state.nodes, node)]);
    if (fd < 0)
        return error_errno(err, "recreate %s", path);
    if (node->inode)
        return 0;
    if (folder)
        return fchmod(fd, 0555) < 0 ? error_errno(err, "set the mode of %s", path) : 0;
    int r = contents_fill_node(zygote, node, fd, err);
    if (r == 0 && (set_owner(fd, node->owner) < 0 ||
                   (node->seals && !node->sealing_pid && fcntl(fd, F_ADD_SEALS, node->seals) < 0)))
        return error_errno(err, "set the owner and seals of %s", path);
    return r;
}

int nodes_create(const struct zygote *zygote, struct error *err)
{
    table_for_each (node, zygote->state.nodes) {
        int r = create_node(zygote, node, err);
        if (r < 0)
            return r;
    }
    return 0;
}

static bool is_first_read_write(const struct state *state, const struct saved_file *file)
{
    table_for_each (other, state->files)
        if (other->kind == FILE_NODE && other->object == file->object && (other->flags & O_ACCMODE) == O_RDWR)
            return other == file;
    return false;
}

int node_open(const struct zygote *zygote, const struct saved_file *file)
{
    const struct saved_node *node = &zygote->state.nodes.rows[file->object];
    int flags = (int)file->flags & (O_ACCMODE | O_PATH | O_DIRECTORY | O_SYNC | O_APPEND);
    /* Only the file that memfd_create returned may stay open for writing while the memfd runs as a program.
     */
    if (node->kind == NODE_MEMFD && flags == O_RDWR && is_first_read_write(&zygote->state, file))
        return dup(zygote->node_fds[file->object]);
    if (node->kind != NODE_PATH)
        return reopen(zygote->node_fds[file->object], flags & ~O_DIRECTORY);
    return open_saved_node(zygote, node, flags & O_PATH ? flags & ~O_ACCMODE : flags | O_NONBLOCK | O_NOCTTY);
}
