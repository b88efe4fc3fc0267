/* Saves descriptor tables, and each open file description once. */
#include "coppice/fs.h"
#include "engine/process/capture/capture.h"
#include "engine/process/shared/kernel/paths.h"
#include "volume/inodes.h"

#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/vfs.h>

#define MAX_FILES 16384

static uint32_t add_file(struct capture *capture, struct saved_file file, struct identity identity)
{
    *table_add(capture->state.files) = file;
    *table_add(capture->files) = identity;
    return capture->files.count - 1;
}

uint32_t file_for_node(struct capture *capture, uint32_t node, uint32_t flags)
{
    uint64_t key = (uint64_t)node << 32 | flags;
    const struct index_entry *known = index_next(&capture->files_by_node, key, NULL);
    if (known)
        return known->row;
    index_add(&capture->files_by_node, key, capture->files.count);
    return add_file(capture, (struct saved_file){.kind = FILE_NODE, .flags = flags, .object = node},
                    (struct identity){0});
}

static bool is_in_proc(int fd)
{
    struct statfs system;
    return fstatfs(fd, &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

/* These go by the user namespace of whoever opened them, and a restore opens them from the sandbox's. */
static bool depends_on_opener(const char *path, bool is_nested)
{
    const char *name = strrchr(path, '/') + 1;
    return strstr(name, "id_map") || strcmp(name, "setgroups") == 0 ||
           (is_nested && strcmp(name, "status") == 0);
}

/* Each process reopens these before it starts its threads, and before the agent exists. The refusals are of
 * what programs such as ps hold for a moment. */
static int save_proc_file(struct capture *capture, const struct descriptor *descriptor,
                          struct saved_file *file, struct error *err)
{
    const struct known_mount *mount = mount_of_file(capture, descriptor->fd);
    const struct saved_process *zygote = &capture->state.processes.rows[capture->state.processes.count - 1];
    const char *path = descriptor->link;
    file->object = mount ? mount->ns : 0;
    if (file->object && file->object != zygote->namespaces[NAMESPACE_MOUNT])
        return refuse_for_now(err, "a file in the /proc of another mount namespace cannot be captured");
    if (depends_on_opener(path, file->object))
        return refuse_for_now(err, "an open ID map, or the status of a nested process, cannot be captured");

    scoped_fd int fd = open_in_root(namespace_root_fd(capture, file->object), path, O_PATH);
    const char *below = path_below(path, mount ? mount->point : "/proc");
    char *rest;
    long pid = strtol(below && *below ? below + 1 : "", &rest, 10);
    bool of_agent = pid == 1 && (!mount || !mount->ns || mount->own_source);
    bool of_other_thread = strncmp(rest, "/task/", 6) == 0 && strtol(rest + 6, NULL, 10) != pid;
    if (fd < 0 || mount_of_file(capture, fd) != mount || of_agent || of_other_thread)
        return error_set(err, EAGAIN,
                         "a file in /proc about the agent, a thread or a process that is gone cannot be "
                         "captured");
    file->kind = FILE_PROC;
    file->offset = (int64_t)procfs_number(descriptor->info, "pos", 10);
    file->details = state_keep_text(&capture->state, path);
    return 0;
}

static int save_object(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                       struct error *err)
{
    mode_t mode = descriptor->status.st_mode;
    bool named = descriptor->link[0] == '/';
    if (named && (is_in_proc(descriptor->fd) || strcmp(descriptor->link, BOOT_ID_PATH) == 0))
        return save_proc_file(capture, descriptor, file, err);
    bool is_terminal = S_ISCHR(mode) && is_terminal_device(descriptor->status.st_rdev);
    if (named && (file->flags & O_PATH || S_ISREG(mode) || S_ISDIR(mode) ||
                  (S_ISCHR(mode) && !is_terminal && device_is_harmless(descriptor->status.st_rdev)))) {
        file->kind = FILE_NODE;
        file->offset = (int64_t)procfs_number(descriptor->info, "pos", 10);
        if (S_ISDIR(mode) && file->offset && descriptor->status.st_dev != capture->state.sandbox.rows->device)
            return refuse_for_now(err, "a folder of a tmpfs cannot be captured while it is being listed");
        return node_save(capture, descriptor->fd, descriptor->link, &file->object, err);
    }
    if (S_ISFIFO(mode))
        return pipe_save(capture, descriptor, file, err);
    if (S_ISSOCK(mode))
        return socket_save(capture, descriptor, file, err);
    if (is_terminal)
        return terminal_save(descriptor, file, err);
    return event_file_save(capture, descriptor, file, err);
}

/* A restore names the recipient once all processes exist, but perhaps not all of another's threads. */
static int save_recipient(const struct descriptor *descriptor, struct saved_recipient *saved,
                          struct error *err)
{
    struct f_owner_ex owner;
    if (fcntl(descriptor->fd, F_GETOWN_EX, &owner) < 0)
        return 0; /* O_PATH */
    saved->signal = fcntl(descriptor->fd, F_GETSIG);
    if (!owner.pid)
        return 0;
    scoped_buffer struct buffer status = {0};
    if (procfs_read(owner.pid, "status", &status, err) < 0)
        return refuse(err, "signals for a process group whose leader is gone cannot be captured");
    pid_t process = (pid_t)procfs_number(status.data, "Tgid", 10);
    if (process != owner.pid && process != descriptor->pid)
        return refuse(err, "signals for a thread of another process cannot be captured");
    saved->kind = (int32_t)owner.type;
    saved->id = procfs_inner_id(status.data, "NSpid");
    return 0;
}

static int save_file(struct capture *capture, const struct descriptor *descriptor, uint32_t flags,
                     uint32_t *ret_row, struct error *err)
{
    struct kcmp_key key = {KCMP_FILE, descriptor->pid, descriptor->number, descriptor->status.st_ino, NULL};
    *ret_row = kcmp_find(&capture->kernel_objects, key);
    int r = locks_save(&capture->state, descriptor, *ret_row == NO_ROW, err);
    if (r < 0 || *ret_row != NO_ROW)
        return r;
    if (capture->files.count >= MAX_FILES)
        return refuse(err, "the sandbox has more than %d files open", MAX_FILES);
    if (capture->state.heap.length > MAX_QUEUED_BYTES)
        return refuse(err, "the sandbox has more than %zu MiB in pipes and sockets", MAX_QUEUED_BYTES / MIB);

    struct saved_file file = {.flags = flags};
    if ((r = save_recipient(descriptor, &file.recipient, err)) < 0 ||
        (r = save_object(capture, descriptor, &file, err)) < 0)
        return r;
    *ret_row = add_file(capture, file, identity_of(descriptor));
    kcmp_add(&capture->kernel_objects, key, *ret_row);
    return 0;
}

static int examine(struct capture *capture, pid_t pid, int pidfd, int number, struct saved_descriptor *ret,
                   struct error *err)
{
    char link[PATH_MAX];
    scoped_buffer struct buffer info = {0};
    scoped_fd int fd = pidfd_getfd(pidfd, number, 0);
    struct descriptor descriptor = {.pid = pid, .number = number, .fd = fd, .link = link};
    if (fd < 0 || fstat(fd, &descriptor.status) < 0)
        return error_errno(err, "descriptor %d", number);
    if (node_read_link(fd, link, err) < 0)
        return error_wrap(err, "descriptor %d", number);
    int r = procfs_read_fdinfo(pid, number, &info, err);
    if (r < 0)
        return r;
    descriptor.info = info.data;

    uint32_t flags = (uint32_t)procfs_number(info.data, "flags", 8), file;
    if (save_file(capture, &descriptor, flags & ~(uint32_t)O_CLOEXEC, &file, err) < 0)
        return error_wrap(err, "descriptor %d (%s)", number, link);
    *ret = (struct saved_descriptor){number, file, (flags & O_CLOEXEC) != 0};
    return 0;
}

static int save_descriptor(struct capture *capture, pid_t pid, int pidfd, int number, struct error *err)
{
    int r = examine(capture, pid, pidfd, number, table_add(capture->state.descriptors), err);
    if (r == -EAGAIN)
        obstacle_note(capture, pid, number);
    return r;
}

int descriptors_save(struct capture *capture, pid_t pid, uint32_t process, struct error *err)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    scoped_fd int pidfd = task_open_pidfd(pid);
    if (pidfd < 0 && errno == EINVAL)
        return refuse(err, "its main thread has exited, which cannot be captured before Linux 6.9");
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, path);
    if (pidfd < 0 || !dir)
        return error_errno(err, "list its descriptors");

    uint32_t first = capture->state.descriptors.count, first_lock = capture->state.locks.count;
    for (struct dirent *entry; (entry = next_entry(dir));) {
        int r = save_descriptor(capture, pid, pidfd, (int)strtol(entry->d_name, NULL, 10), err);
        if (r < 0)
            return r;
    }
    capture->state.processes.rows[process].descriptors = table_since(capture->state.descriptors, first);
    capture->state.processes.rows[process].locks = table_since(capture->state.locks, first_lock);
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

/* What only a process that has the file can restore. */
static bool needs_a_zygote(const struct saved_file *file)
{
    return file->kind == FILE_EPOLL || file->flags & O_ASYNC || file->recipient.id || file->recipient.signal;
}

int descriptors_save_passed(struct capture *capture, struct error *err)
{
    struct state *state = &capture->state;
    scoped_fd int pidfd = capture->passed_fds.count ? pidfd_open(getpid(), 0) : -1;
    uint32_t first_new_file = state->files.count, lock_count = state->locks.count;
    /* A socket among them may add more. */
    for (uint32_t row = 0; row < capture->passed_fds.count; row++) {
        struct saved_descriptor passed;
        if (examine(capture, getpid(), pidfd, capture->passed_fds.rows[row], &passed, err) < 0)
            return error_wrap(err, "a file on its way through a socket");
        state->passed_files.rows[row].file = passed.file;
        const struct saved_file *file = &state->files.rows[passed.file];
        if (file->kind == FILE_PIDFD || file->kind == FILE_PROC || state->locks.count != lock_count ||
            (passed.file >= first_new_file && needs_a_zygote(file)))
            return refuse_for_now(
                err, "a pidfd, a file in /proc, an epoll instance, or a file with a lock or signals, "
                     "cannot be captured on its way through a socket");
    }
    return 0;
}
