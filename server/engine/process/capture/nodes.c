/* Saves the files that are open or mapped: by path where the path still leads to them, or else by contents.
 */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/capture/capture.h"
#include "engine/process/capture/page_store.h"
#include "engine/process/shared/maps.h"
#include "engine/process/shared/paths.h"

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

static uint32_t find_node(const struct capture *capture, dev_t device, ino_t inode, const char *link)
{
    table_for_each (known, capture->nodes) {
        uint32_t row = table_index(capture->nodes, known);
        bool nameless = capture->state.nodes.rows[row].kind != NODE_PATH;
        if (known->inode == inode &&
            (strcmp(known->link, link) == 0 || (nameless && known->device == device)))
            return row;
    }
    return NO_ROW;
}

static uint32_t add_node(struct capture *capture, struct saved_node node, dev_t device, ino_t inode,
                         const char *link)
{
    *table_add(capture->state.nodes) = node;
    *table_add(capture->nodes) = (struct known_node){.device = device, .inode = inode, .link = xstrdup(link)};
    return capture->nodes.count - 1;
}

/* Devices are not compared: a child's libraries were mapped through the holder's overlay, not its own. */
bool path_leads_to(const struct capture *capture, const char *path, ino_t inode)
{
    scoped_fd int fd = open_in_root(capture->root_fd, path, O_PATH | O_NOFOLLOW);
    struct stat status;
    return fd >= 0 && fstat(fd, &status) == 0 && status.st_ino == inode;
}

static uint32_t add_path_node(struct capture *capture, const char *path, ino_t inode, const char *link)
{
    struct saved_node node = {.kind = NODE_PATH, .path = state_keep_text(&capture->state, path)};
    return add_node(capture, node, 0, inode, link);
}

static char *without_deleted_mark(const char *link)
{
    size_t length = strlen(link), mark = strlen(DELETED_MARK);
    bool marked = length > mark && strcmp(link + length - mark, DELETED_MARK) == 0;
    return xstrndup(link, marked ? length - mark : length);
}

/* A file can lose the name that it was opened by and keep another, as sem_open's do. That one lies beside it.
 */
char *find_other_name(const struct capture *capture, const char *path, ino_t inode)
{
    scoped_free char *folder = xstrndup(path, (size_t)(strrchr(path, '/') - path) + 1);
    scoped_fd int folder_fd = open_in_root(capture->root_fd, folder, O_PATH | O_DIRECTORY);
    scoped_dir DIR *dir = folder_fd < 0 ? NULL : open_dir_at(folder_fd, ".");
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        struct stat status;
        if (fstatat(folder_fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 && status.st_ino == inode)
            return xasprintf("%s%s", folder, entry->d_name);
    }
    return NULL;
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

static int save_nameless(struct capture *capture, int fd, const struct stat *status, bool in_memory,
                         const char *link, uint32_t *ret_node, struct error *err)
{
    scoped_free char *path = without_deleted_mark(link);
    const char *name = strncmp(path, MEMFD_MARK, strlen(MEMFD_MARK)) == 0 ? path + strlen(MEMFD_MARK) : path;
    struct saved_node node = {
        .kind = S_ISDIR(status->st_mode) ? NODE_DELETED_FOLDER
                : in_memory              ? NODE_MEMFD
                                         : NODE_DELETED,
        .path = state_keep_text(&capture->state, name),
        .owner = owner_of(status),
        .size = (uint64_t)status->st_size,
    };
    if (node.kind != NODE_DELETED_FOLDER) {
        if (!S_ISREG(status->st_mode))
            return refuse(err, "a deleted special file cannot be captured");
        scoped_fd int reader = reopen(fd, O_RDONLY | O_NOATIME);
        if (reader < 0)
            return error_errno(err, "open its contents");
        int seals = in_memory ? fcntl(reader, F_GET_SEALS) : 0;
        node.seals = seals < 0 ? 0 : (uint32_t)seals;
        int r = save_contents(capture, reader, name, &node, err);
        if (r < 0)
            return r;
    }
    *ret_node = add_node(capture, node, status->st_dev, status->st_ino, link);
    return 0;
}

/* With `shared`, writes through any of the file's names must reach it, so a copy will not do. */
static int save_node(struct capture *capture, int fd, const char *link, bool shared, uint32_t *ret_node,
                     struct error *err)
{
    struct stat status;
    struct statfs system;
    if (fstat(fd, &status) < 0 || fstatfs(fd, &system) < 0)
        return error_errno(err, "examine it");
    if ((*ret_node = find_node(capture, status.st_dev, status.st_ino, link)) != NO_ROW)
        return 0;
    if (system.f_type == PROC_SUPER_MAGIC)
        return refuse(err, "a working folder in /proc cannot be captured");
    if (path_leads_to(capture, link, status.st_ino)) {
        *ret_node = add_path_node(capture, link, status.st_ino, link);
        return 0;
    }

    bool in_memory = system.f_type == TMPFS_MAGIC;
    if (!in_memory && system.f_type != OVERLAYFS_SUPER_MAGIC)
        return refuse(err, "it is not among the sandbox's files");
    if (shared && status.st_nlink && S_ISREG(status.st_mode)) {
        scoped_free char *other = find_other_name(capture, link, status.st_ino);
        if (other) {
            *ret_node = add_path_node(capture, other, status.st_ino, link);
            return 0;
        }
        /* A deleted file of a lower layer may keep its count of 1. A copy serves whoever only reads it. */
        if (status.st_nlink > 1 || (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY)
            return refuse(err, "it was deleted under this name and lives on under one in another folder");
    }
    return save_nameless(capture, fd, &status, in_memory, link, ret_node, err);
}

int node_save(struct capture *capture, int fd, const char *link, uint32_t *ret_node, struct error *err)
{
    return save_node(capture, fd, link, true, ret_node, err);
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
    return save_node(capture, fd, link, false, ret_node, err) < 0 ? error_wrap(err, "its %s (%s)", name, link)
                                                                  : 0;
}

static bool is_in_upper(const struct capture *capture, const char *path)
{
    scoped_fd int fd = open_in_root(capture->upper_fd, path, O_PATH);
    return fd >= 0;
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
    status.st_ino = line->shared ? line->inode : 0; /* each private mapping gets a copy of its own part */
    int r = save_nameless(capture, copy, &status, true, line->name, ret_node, err);
    if (r == 0) {
        capture->state.nodes.rows[*ret_node].seals = 0;
        capture->nodes.rows[*ret_node].known_part = (struct region){line->offset, line->end - line->start};
    }
    return r;
}

static int save_mapped(struct capture *capture, const struct subject *subject, const struct maps_line *line,
                       uint32_t *ret_node, struct error *err)
{
    if ((*ret_node = find_node(capture, (dev_t)-1, line->inode, line->name)) != NO_ROW) {
        struct region part = capture->nodes.rows[*ret_node].known_part;
        if (part.size &&
            (line->offset < part.start || line->offset + (line->end - line->start) > part.start + part.size))
            return refuse(err, "a server without root cannot capture shared memory that is mapped in parts");
        return 0;
    }
    if (path_leads_to(capture, line->name, line->inode)) {
        *ret_node = add_path_node(capture, line->name, line->inode, line->name);
        return 0;
    }

    if (strlen(line->name) >= PATH_MAX)
        return refuse_long_path(err);

    char name[64], link[PATH_MAX];
    snprintf(name, sizeof name, "map_files/%lx-%lx", line->start, line->end);
    scoped_fd int fd = procfs_open(subject->pid, name, O_PATH);
    if (fd >= 0 && fd_link(fd, link) >= 0)
        return save_node(capture, fd, link, line->shared, ret_node, err);
    if (errno != EPERM)
        return error_errno(err, "open its file");

    scoped_free char *other = line->name[0] == '/' ? find_other_name(capture, line->name, line->inode) : NULL;
    if (!other)
        return save_through_mapping(capture, subject, line, ret_node, err);
    *ret_node = add_path_node(capture, other, line->inode, line->name);
    return 0;
}

int node_save_mapped(struct capture *capture, const struct subject *subject, const struct maps_line *line,
                     uint32_t *ret_node, struct error *err)
{
    int r = save_mapped(capture, subject, line, ret_node, err);
    if (r < 0)
        return r;
    struct saved_node *node = &capture->state.nodes.rows[*ret_node];
    if (line->shared && node->kind == NODE_PATH && !node->copy_up)
        node->copy_up = is_in_upper(capture, state_text(&capture->state, node->path));
    return 0;
}
