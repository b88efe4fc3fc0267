/* Saves descriptor tables, and each open file description once. */
#include "coppice/fs.h"
#include "engine/process/capture/capture.h"
#include "engine/process/shared/paths.h"

#include <limits.h>
#include <linux/kcmp.h>
#include <stdio.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/sysmacros.h>

#define MAX_FILES 16384

static uint32_t add_file(struct capture *capture, struct saved_file file, struct identity identity)
{
    *table_add(capture->state.files) = file;
    *table_add(capture->files) = identity;
    return capture->files.count - 1;
}

uint32_t file_for_node(struct capture *capture, uint32_t node, uint32_t flags)
{
    table_for_each (file, capture->state.files) {
        uint32_t row = table_index(capture->state.files, file);
        if (!capture->files.rows[row].pid && file->object == node && file->flags == flags)
            return row;
    }
    return add_file(capture, (struct saved_file){.kind = FILE_NODE, .flags = flags, .object = node},
                    (struct identity){0});
}

static uint32_t find_file(const struct capture *capture, const struct descriptor *descriptor)
{
    table_for_each (known, capture->files)
        if (known->inode == descriptor->status.st_ino && known->device == descriptor->status.st_dev &&
            syscall(SYS_kcmp, known->pid, descriptor->pid, KCMP_FILE, known->fd, descriptor->number) == 0)
            return table_index(capture->files, known);
    return NO_ROW;
}

/* null, zero, full, random and urandom. */
static bool is_stateless_device(dev_t device)
{
    unsigned number = minor(device);
    return major(device) == 1 && (number == 3 || number == 5 || (number >= 7 && number <= 9));
}

static int save_object(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                       struct error *err)
{
    mode_t mode = descriptor->status.st_mode;
    bool named = descriptor->link[0] == '/';
    if (named && (file->flags & O_PATH || S_ISREG(mode) || S_ISDIR(mode) ||
                  (S_ISCHR(mode) && is_stateless_device(descriptor->status.st_rdev)))) {
        file->kind = FILE_NODE;
        file->offset = (int64_t)procfs_number(descriptor->info, "pos", 10);
        return node_save(capture, descriptor->fd, descriptor->link, &file->object, err);
    }
    if (S_ISFIFO(mode))
        return pipe_save(capture, descriptor, file, err);
    if (S_ISSOCK(mode))
        return socket_save(capture, descriptor, file, err);
    return refuse(err, "%s cannot be captured", S_ISCHR(mode) ? "a terminal" : "this kind of file");
}

static int save_file(struct capture *capture, const struct descriptor *descriptor, uint32_t flags,
                     uint32_t *ret_row, struct error *err)
{
    if (*procfs_field(descriptor->info, "lock"))
        return refuse(err, "a file lock cannot be captured");
    if ((*ret_row = find_file(capture, descriptor)) != NO_ROW)
        return 0;
    if (capture->files.count >= MAX_FILES)
        return refuse(err, "the sandbox has more than %d files open", MAX_FILES);
    if (flags & O_ASYNC)
        return refuse(err, "signal-driven I/O cannot be captured");

    struct saved_file file = {.flags = flags};
    int r = save_object(capture, descriptor, &file, err);
    if (r == 0)
        *ret_row = add_file(capture, file, identity_of(descriptor));
    return r;
}

static int save_descriptor(struct capture *capture, pid_t pid, int pidfd, int number, struct error *err)
{
    char link[PATH_MAX], info_name[32];
    snprintf(info_name, sizeof info_name, "fdinfo/%d", number);
    scoped_buffer struct buffer info = {0};
    scoped_fd int fd = pidfd_getfd(pidfd, number, 0);
    struct descriptor descriptor = {.pid = pid, .number = number, .fd = fd, .link = link};
    if (fd < 0 || fstat(fd, &descriptor.status) < 0 || fd_link(fd, link) < 0)
        return error_errno(err, "descriptor %d", number);
    int r = procfs_read(pid, info_name, &info, err);
    if (r < 0)
        return r;
    descriptor.info = info.data;

    uint32_t flags = (uint32_t)procfs_number(info.data, "flags", 8), file;
    if (save_file(capture, &descriptor, flags & ~(uint32_t)O_CLOEXEC, &file, err) < 0)
        return error_wrap(err, "descriptor %d (%s)", number, link);
    *table_add(capture->state.descriptors) =
        (struct saved_descriptor){number, file, (flags & O_CLOEXEC) != 0};
    return 0;
}

int descriptors_save(struct capture *capture, pid_t pid, uint32_t process, struct error *err)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    scoped_fd int pidfd = pidfd_open(pid, 0);
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, path);
    if (pidfd < 0 || !dir)
        return error_errno(err, "list its descriptors");

    uint32_t first = capture->state.descriptors.count;
    for (struct dirent *entry; (entry = next_entry(dir));) {
        int r = save_descriptor(capture, pid, pidfd, (int)strtol(entry->d_name, NULL, 10), err);
        if (r < 0)
            return r;
    }
    capture->state.processes.rows[process].descriptors = table_since(capture->state.descriptors, first);
    return errno ? error_errno(err, "list its descriptors") : 0;
}

int descriptors_save_agent(struct capture *capture, struct error *err)
{
    scoped_fd int pidfd = pidfd_open(capture->sandbox->pid, 0);
    if (pidfd < 0)
        return error_errno(err, "reach the agent");
    for (size_t i = 0; i < capture->agent->fd_count; i++) {
        int number = capture->agent->fds[i];
        if (number <= ENGINE_AGENT_CHANNEL_FD)
            return error_set(err, EINVAL, "the agent asked to keep descriptor %d", number);
        if (save_descriptor(capture, capture->sandbox->pid, pidfd, number, err) < 0)
            return error_wrap(err, "the agent");
    }
    capture->state.processes.rows->descriptors = table_since(capture->state.descriptors, 0);
    return 0;
}
