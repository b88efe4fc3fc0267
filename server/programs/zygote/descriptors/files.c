/* Opens every saved file once, in PID 1, so that the forks share offsets and flags as the originals did. */
#include "programs/zygote/nesting/nesting.h"
#include "volume/daemon_protocol.h"

#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/stat.h>

int move_fd(int fd, int number)
{
    scoped_fd int owned = fd;
    return owned < 0 ? -1 : dup3(owned, number, O_CLOEXEC);
}

int file_put_in_place(const struct zygote *zygote, const struct saved_file *file, int fd)
{
    fd = move_fd(fd, zygote->file_fds[table_index(zygote->state.files, file)]);
    if (fd < 0 || (!(file->flags & O_PATH) && fcntl(fd, F_SETFL, file->flags & ~(uint32_t)O_ASYNC) < 0))
        return -1;
    const uint32_t *rest = file->is_listing ? state_bytes(&zygote->state, file->details) : NULL;
    if (rest)
        return listing_seek_to_rest(fd, rest, file->details.size / sizeof *rest) < 0 ? -1 : 0;
    return file->offset && !file_is_late(file) && lseek(fd, file->offset, SEEK_SET) < 0 ? -1 : 0;
}

static int open_without_links(const char *path, int flags)
{
    struct open_how how = {.flags = (unsigned)flags | O_NOFOLLOW | O_CLOEXEC, .resolve = RESOLVE_NO_SYMLINKS};
    return (int)syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how);
}

/* Takes the descriptor, and gives it back unless it is in /proc. */
static int keep_out_of_proc(int opened)
{
    scoped_fd int fd = opened;
    /* Unlike statfs, this asks nothing of the files' daemon. */
    struct statx status, proc;
    if (fd < 0 || statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &status) < 0 ||
        statx(AT_FDCWD, "/proc", AT_STATX_DONT_SYNC, 0, &proc) < 0)
        return -1;
    errno = EPERM;
    return status.stx_dev_major == proc.stx_dev_major && status.stx_dev_minor == proc.stx_dev_minor
               ? -1
               : take_fd(&fd);
}

int open_saved_path(const char *path, int flags)
{
    return keep_out_of_proc(open_without_links(path, flags));
}

int open_saved_node(const struct zygote *zygote, const struct saved_node *node, int flags)
{
    if (!node->mount_namespace)
        return open_saved_path(state_text(&zygote->state, node->path), flags);
    scoped_fd int fd = namespace_switch(zygote, NAMESPACE_MOUNT, node->mount_namespace) < 0
                           ? -1
                           : open_without_links(state_text(&zygote->state, node->nested_path), flags);
    return namespace_switch(zygote, NAMESPACE_MOUNT, 0) < 0 ? -1 : keep_out_of_proc(take_fd(&fd));
}

static int call_root(unsigned long request, const void *argument)
{
    scoped_fd int fd = open("/", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return fd < 0 ? -1 : ioctl(fd, request, argument);
}

int reuse_inode(uint64_t inode)
{
    return call_root(FILES_REUSE_INODE, &inode);
}

int set_owner(int fd, struct saved_owner owner)
{
    return fchown(fd, owner.uid, owner.gid) < 0 ? -1 : fchmod(fd, owner.mode);
}

/* Returns like open. */
static int open_file(const struct zygote *zygote, const struct saved_file *file)
{
    const struct state *state = &zygote->state;
    errno = EBADMSG;
    switch (file->kind) {
    case FILE_NODE:
        return file->object < state->nodes.count ? node_open(zygote, file) : -1;
    case FILE_PIPE:
        return file->object < state->pipes.count ? pipe_open(zygote, file) : -1;
    case FILE_SOCKET:
        return file->object < state->sockets.count ? dup(zygote->socket_fds[file->object]) : -1;
    case FILE_TERMINAL_MASTER:
    case FILE_TERMINAL:
        return terminal_open(zygote, file);
    case FILE_EVENTFD:
    case FILE_TIMERFD:
    case FILE_SIGNALFD:
    case FILE_INOTIFY:
    case FILE_EPOLL:
        return event_file_open(state, file);
    default:
        return -1;
    }
}

static const char *describe(const struct state *state, const struct saved_file *file)
{
    const struct saved_node *node = file->kind == FILE_NODE ? table_at(state->nodes, file->object) : NULL;
    if (file->kind == FILE_INOTIFY)
        return "an inotify instance (see the setting fs.inotify.max_user_instances)";
    return node ? state_text(state, node->path) : "a descriptor";
}

static int open_files(const struct zygote *zygote, struct error *err)
{
    const struct state *state = &zygote->state;
    table_for_each (file, state->files) {
        if (file_is_late(file))
            continue;
        if (file_put_in_place(zygote, file, open_file(zygote, file)) < 0)
            return error_errno(err, "reopen %s", describe(state, file));
    }
    return 0;
}

int files_open(const struct zygote *zygote, unsigned serial, struct error *err)
{
    int r;
    /* A mount may show a socket or a terminal, and a FIFO may lie on a mount. */
    if ((r = namespaces_create(zygote, err)) < 0 || (r = file_systems_create(zygote, err)) < 0 ||
        (r = nodes_create(zygote, err)) < 0 || (r = sockets_create(zygote, err)) < 0 ||
        (r = terminals_create(zygote, err)) < 0 || (r = mounts_create(zygote, err)) < 0 ||
        (r = pipes_create(zygote, serial, err)) < 0 || (r = open_files(zygote, err)) < 0 ||
        (r = pipes_finish(zygote, err)) < 0 || (r = sockets_finish(zygote, err)) < 0)
        return r;

    /* A deleted program cannot become a process's executable while it is open for writing. */
    for (uint32_t i = 0; i < zygote->state.nodes.count; i++)
        if (zygote->node_fds[i] >= 0)
            close(zygote->node_fds[i]);
    if (state_reuses_inodes(&zygote->state) && call_root(FILES_END_RESTORE, NULL) < 0)
        return error_errno(err, "finish restoring its files");
    terminals_bar_others(zygote);
    /* Last, so that none of this shows as an event. */
    table_for_each (file, zygote->state.files)
        if (r == 0 && file->kind == FILE_INOTIFY)
            r = inotify_add_watches(zygote, file, err);
    return r;
}
