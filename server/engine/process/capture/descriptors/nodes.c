/* Saves the files that are open or mapped: by path where the path still leads to them, by inode if they are
 * among the sandbox's files all the same, or else by contents. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/capture/capture.h"
#include "engine/process/capture/memory/page_store.h"
#include "engine/process/shared/kernel/maps.h"
#include "engine/process/shared/kernel/paths.h"

#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/vfs.h>

#define DELETED_MARK " (deleted)"
#define MEMFD_MARK "/memfd:"

static int refuse_long_path(struct error *err)
{
    return refuse(err, "a path of more than %d bytes cannot be captured", PATH_MAX - 1);
}

int node_read_link(int fd, char link[PATH_MAX], struct error *err)
{
    if (fd_link(fd, link) >= 0)
        return 0;
    return errno == ENAMETOOLONG ? refuse_long_path(err) : error_errno(err, "read its path");
}

/* A mapping does not say which mount its file was opened through, and does not depend on it. */
#define ANY_NAMESPACE UINT32_MAX

static uint32_t find_node(const struct capture *capture, dev_t device, ino_t inode, const char *link,
                          uint32_t ns)
{
    index_for_each (entry, &capture->nodes_by_inode, inode) {
        const struct known_node *known = &capture->nodes.rows[entry->row];
        const struct saved_node *node = &capture->state.nodes.rows[entry->row];
        bool is_there = node->kind != NODE_PATH || ns == ANY_NAMESPACE || node->mount_namespace == ns;
        if (known->device == device &&
            (node->kind == NODE_MEMFD || (is_there && strcmp(known->link, link) == 0)))
            return entry->row;
    }
    return NO_ROW;
}

static uint32_t add_node(struct capture *capture, struct saved_node node, dev_t device, ino_t inode,
                         const char *link)
{
    index_add(&capture->nodes_by_inode, inode, capture->nodes.count);
    *table_add(capture->state.nodes) = node;
    *table_add(capture->nodes) = (struct known_node){.device = device, .inode = inode, .link = xstrdup(link)};
    return capture->nodes.count - 1;
}

/* Returns like open. */
static int open_if_same(int root_fd, const char *path, dev_t device, ino_t inode, struct stat *out)
{
    scoped_fd int fd = open_in_root(root_fd, path, O_PATH | O_NOFOLLOW);
    return fd >= 0 && fstat(fd, out) == 0 && out->st_dev == device && out->st_ino == inode ? take_fd(&fd)
                                                                                           : -1;
}

bool path_leads_to(const struct capture *capture, const char *path, const struct stat *file)
{
    scoped_fd int fd = open_if_same(capture->root_fd, path, file->st_dev, file->st_ino, &(struct stat){0});
    return fd >= 0;
}

static bool is_marked_deleted(const char *link)
{
    size_t length = strlen(link), mark = strlen(DELETED_MARK);
    return length > mark && strcmp(link + length - mark, DELETED_MARK) == 0;
}

static char *without_deleted_mark(const char *link)
{
    return xstrndup(link, strlen(link) - (is_marked_deleted(link) ? strlen(DELETED_MARK) : 0));
}

/* NO_ROW if it is not among the sandbox's files. That includes a library that the zygote mapped, and that the
 * sandbox has replaced since: the zygote's file is another, and has not been deleted. */
static uint32_t add_own_node(struct capture *capture, const struct known_mount *nested, const char *link,
                             dev_t device, ino_t inode, mode_t type)
{
    bool is_own = device == capture->state.sandbox.rows->device;
    struct saved_node node = {.kind = NODE_PATH, .inode = is_own ? inode : 0};
    struct stat status;
    scoped_free char *translated = nested ? mount_own_path(nested, link) : NULL, *path = NULL;
    scoped_fd int fd =
        open_if_same(namespace_root_fd(capture, nested ? nested->ns : 0), link, device, inode, &status);
    /* A restore would open a deleted folder outside its namespace, and ".." would lead on from there. */
    bool may_be_deleted = S_ISREG(type) || (S_ISDIR(type) && !nested);
    /* Where another mount hides the one that it was opened through, the same folder may have other
     * surroundings. */
    if (fd >= 0 && (!nested || mount_of_file(capture, fd) == nested)) {
        node.changed_ns = change_time_ns(&status);
        node.is_device = S_ISCHR(status.st_mode);
        node.mount_namespace = nested ? nested->ns : 0;
        node.nested_path = nested ? state_keep_text(&capture->state, link) : (struct span){0};
    } else if (is_own && is_marked_deleted(link) && may_be_deleted) {
        node.kind = S_ISDIR(type) ? NODE_DELETED_FOLDER : NODE_DELETED;
        path = without_deleted_mark(translated ? translated : link);
    } else {
        return NO_ROW;
    }
    node.path = state_keep_text(&capture->state, path ? path : translated ? translated : link);
    return add_node(capture, node, device, inode, link);
}

static int save_contents(struct capture *capture, int fd, const char *path, struct saved_node *node,
                         struct error *err)
{
    page_store_compare_with_node(capture->pages, path);
    page_store_begin(capture->pages, true);
    for (off_t start = 0, end = 0; (start = lseek(fd, end, SEEK_DATA)) >= 0;) {
        if ((end = lseek(fd, start, SEEK_HOLE)) < 0)
            return error_errno(err, "read its contents");
        start -= start % (off_t)PAGE_BYTES;
        end += ((off_t)PAGE_BYTES - end % (off_t)PAGE_BYTES) % (off_t)PAGE_BYTES;
        uint64_t stop = (uint64_t)end < node->size ? (uint64_t)end : node->size;
        int r = page_store_copy(capture->pages, fd, (uint64_t)start, stop - (uint64_t)start, err);
        if (r < 0)
            return r;
    }
    if (errno != ENXIO)
        return error_errno(err, "read its contents");
    node->extents = page_store_end(capture->pages);
    return 0;
}

int node_save_contents(struct capture *capture, int fd, const struct stat *status, const char *name,
                       uint32_t *ret_node, struct error *err)
{
    scoped_fd int reader = reopen(fd, O_RDONLY | O_NOATIME);
    if (reader < 0)
        return error_errno(err, "open its contents");
    struct saved_node node = {.kind = NODE_CONTENTS,
                              .path = state_keep_text(&capture->state, name),
                              .size = (uint64_t)status->st_size};
    int r = save_contents(capture, reader, name, &node, err);
    if (r == 0)
        *ret_node = add_node(capture, node, 0, status->st_ino, "");
    return r;
}

static int save_by_contents(struct capture *capture, int fd, const struct stat *status, const char *link,
                            uint32_t *ret_node, struct error *err)
{
    if (!S_ISREG(status->st_mode))
        return refuse(err, "a deleted special file cannot be captured");
    scoped_free char *path = without_deleted_mark(link);
    const char *name = strncmp(path, MEMFD_MARK, strlen(MEMFD_MARK)) == 0 ? path + strlen(MEMFD_MARK) : path;
    scoped_fd int reader = reopen(fd, O_RDONLY | O_NOATIME);
    if (reader < 0)
        return error_errno(err, "open its contents");
    int seals = fcntl(reader, F_GET_SEALS);
    struct saved_node node = {.kind = NODE_MEMFD,
                              .path = state_keep_text(&capture->state, name),
                              .owner = owner_of(status),
                              .seals = seals < 0 ? 0 : (uint32_t)seals,
                              .size = (uint64_t)status->st_size};
    int r = save_contents(capture, reader, name, &node, err);
    if (r == 0)
        *ret_node = add_node(capture, node, status->st_dev, status->st_ino, link);
    return r;
}

/* Browsers make the folder of a process that has ended their root, since nothing can ever be in it. A deleted
 * folder is as good. */
static int save_folder_in_proc(struct capture *capture, int fd, const struct stat *status, const char *link,
                               uint32_t *ret_node, struct error *err)
{
    scoped_fd int again_fd = openat(fd, ".", O_PATH | O_CLOEXEC);
    if ((again_fd >= 0 || errno != ESRCH) && !is_marked_deleted(link))
        return refuse_for_now(err, "a working folder in /proc cannot be captured");
    struct saved_node node = {.kind = NODE_DELETED_FOLDER,
                              .path = state_keep_text(&capture->state, "/.ended")};
    *ret_node = add_node(capture, node, status->st_dev, status->st_ino, link);
    return 0;
}

int node_save(struct capture *capture, int fd, const char *link, uint32_t *ret_node, struct error *err)
{
    struct stat status;
    struct statfs system;
    if (fstat(fd, &status) < 0)
        return error_errno(err, "examine it");
    const struct known_mount *mount = mount_of_file(capture, fd), *nested = mount && mount->ns ? mount : NULL;
    if ((*ret_node = find_node(capture, status.st_dev, status.st_ino, link, nested ? nested->ns : 0)) !=
        NO_ROW)
        return 0;

    bool is_own = status.st_dev == capture->state.sandbox.rows->device;
    if (!is_own && fstatfs(fd, &system) < 0)
        return error_errno(err, "examine it");
    if (!is_own && system.f_type == PROC_SUPER_MAGIC)
        return save_folder_in_proc(capture, fd, &status, link, ret_node, err);
    if (!mount && capture->nesting.mounts.count && S_ISDIR(status.st_mode))
        return refuse_for_now(err, "a folder on a mount that is in no namespace cannot be captured");
    if ((*ret_node = add_own_node(capture, nested, link, status.st_dev, status.st_ino, status.st_mode)) !=
        NO_ROW)
        return 0;
    if (!is_own && system.f_type == TMPFS_MAGIC && (!status.st_nlink || !capture->nesting.mounts.count))
        return save_by_contents(capture, fd, &status, link, ret_node, err);
    return capture->nesting.mounts.count
               ? refuse_for_now(err, "the mount that it was opened through is hidden or gone")
               : refuse(err, "it is not among the sandbox's files");
}

int node_save_link(struct capture *capture, pid_t pid, const char *name, uint32_t *ret_node,
                   struct error *err)
{
    char link[PATH_MAX];
    scoped_fd int fd = procfs_open(pid, name, O_PATH);
    if (fd < 0)
        return error_errno(err, "read its %s", name);
    if (node_read_link(fd, link, err) < 0)
        return error_wrap(err, "its %s", name);
    return node_save(capture, fd, link, ret_node, err) < 0 ? error_wrap(err, "its %s (%s)", name, link) : 0;
}

/* Without CAP_SYS_ADMIN on the host, the only way to a mapping's file is through the mapping. */
static int save_through_mapping(struct capture *capture, const struct subject *subject,
                                const struct maps_line *line, uint32_t *ret_node, struct error *err)
{
    scoped_fd int copy = memfd_create("contents", MFD_CLOEXEC);
    if (copy < 0)
        return error_errno(err, "create a memfd");
    char page[PAGE_BYTES];
    /* Pages past the end of the file cannot be read. */
    for (uint64_t at = 0; at < line->end - line->start &&
                          pread_all(subject->memory_fd, page, sizeof page, (off_t)(line->start + at)) == 0;
         at += PAGE_BYTES)
        if (pwrite_all(copy, page, sizeof page, (off_t)(line->offset + at)) < 0)
            return error_errno(err, "copy its contents");

    struct stat status;
    if (fstat(copy, &status) < 0)
        return error_errno(err, "examine its contents");
    status.st_dev = line->device;
    status.st_ino = line->shared ? line->inode : 0; /* each private mapping gets a copy of its own part */
    int r = save_by_contents(capture, copy, &status, line->name, ret_node, err);
    if (r == 0) {
        capture->state.nodes.rows[*ret_node].seals = 0;
        capture->nodes.rows[*ret_node].known_part = (struct region){line->offset, line->end - line->start};
    }
    return r;
}

int node_save_mapped(struct capture *capture, const struct subject *subject, const struct maps_line *line,
                     uint32_t *ret_node, struct error *err)
{
    if ((*ret_node = find_node(capture, line->device, line->inode, line->name, ANY_NAMESPACE)) != NO_ROW) {
        struct region part = capture->nodes.rows[*ret_node].known_part;
        if (part.size &&
            (line->offset < part.start || line->offset + (line->end - line->start) > part.start + part.size))
            return refuse(err, "a server without root cannot capture shared memory that is mapped in parts");
        return 0;
    }
    if ((*ret_node = add_own_node(capture, NULL, line->name, line->device, line->inode, S_IFREG)) != NO_ROW)
        return 0;

    table_for_each (ns, capture->nesting.namespaces) {
        scoped_fd int fd = ns->root_fd < 0 ? -1
                                           : open_if_same(ns->root_fd, line->name, line->device, line->inode,
                                                          &(struct stat){0});
        if (fd >= 0)
            return node_save(capture, fd, line->name, ret_node, err);
    }
    if (strlen(line->name) >= PATH_MAX)
        return refuse_long_path(err);

    char name[64], link[PATH_MAX];
    snprintf(name, sizeof name, "map_files/%lx-%lx", line->start, line->end);
    scoped_fd int fd = procfs_open(subject->pid, name, O_PATH);
    if (fd >= 0 && fd_link(fd, link) >= 0)
        return node_save(capture, fd, link, ret_node, err);
    if (errno != EPERM)
        return error_errno(err, "open its file");
    return save_through_mapping(capture, subject, line, ret_node, err);
}
