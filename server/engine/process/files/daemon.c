/* Starts the daemon and makes its mounts. They lie in a mount namespace of the server's own, which the
 * daemon keeps and the next server joins. */
#include "coppice/descriptors.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/procfs.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <zlib.h>

/* Every server asks for this device number first, so that snapshots move between hosts with theirs. It is far
 * above what a host's own mounts take. A second server on one host gets one of the next. */
#define USUAL_MINOR 900
#define OTHER_MINORS 300
#define MAX_MOUNTS 16

#define ATTACH_INTERVAL_US 2000

/* Its descriptors follow, two for each tree. This is part of the daemon's protocol. */
struct deposit {
    uint64_t default_device;
    struct cgroup_trees trees;
};

_Static_assert(sizeof(struct deposit) <= sizeof(struct files_message){0}.deposit, "it must fit");
_Static_assert(sizeof(struct volume_note) <= sizeof(struct files_call){0}.note, "it must fit");

static volatile sig_atomic_t daemon_pidfd = -1;

struct files {
    char *mounts_dir;
    int pidfd, socket_fd, sys_top_fd;
    pthread_t watcher;
    atomic_bool is_stopping;

    pthread_mutex_t lock; /* for adding a mount; those that are counted never change */
    struct mount {
        dev_t device;
        int top_fd;
    } mounts[MAX_MOUNTS];
    atomic_uint mount_count;
};

/* Without it no sandbox can do anything. The next start recovers their files, as after any crash. */
static void *watch_daemon(void *opaque)
{
    struct files *files = opaque;
    siginfo_t end = {0};
    process_exits_within(files->pidfd, -1);
    waitid(P_PIDFD, (id_t)files->pidfd, &end, WEXITED); /* if it is this server's child */
    if (files->is_stopping)
        return NULL;
    scoped_free char *how =
        !end.si_pid
            ? xstrdup("has ended")
            : xasprintf("%s %d", end.si_code == CLD_EXITED ? "exited with status" : "was killed by signal",
                        end.si_status);
    log_error("coppice-files, which serves the sandboxes' files, %s; stopping", how);
    _exit(EXIT_FAILURE);
}

static int watch(struct files *files, int pidfd, struct error *err)
{
    daemon_pidfd = files->pidfd = pidfd;
    if (pidfd >= 0 && !(errno = pthread_create(&files->watcher, NULL, watch_daemon, files)))
        return 0;
    int r = error_errno(err, "start coppice-files");
    daemon_pidfd = -1;
    close_fd(&files->pidfd);
    return r;
}

static int open_lock(const char *engine_dir, struct error *err)
{
    scoped_free char *path = xasprintf("%s/files.lock", engine_dir);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    return fd < 0 ? error_errno(err, "open %s", path) : fd;
}

static int spawn(struct files *files, const char *engine_dir, struct error *err)
{
    scoped_free char *first_id = xasprintf("%u", engine_first_id());
    scoped_fd int lock_fd = open_lock(engine_dir, err), daemons_end = -1;
    if (lock_fd < 0)
        return lock_fd;
    if (TEMP_FAILURE_RETRY(flock(lock_fd, LOCK_EX)) < 0 || ftruncate(lock_fd, 0) < 0)
        return error_errno(err, "lock %s/files.lock", engine_dir);
    scoped_fd int program_fd = program_open_files(err);
    if (program_fd < 0)
        return program_fd;
    if ((files->socket_fd = message_pair(&daemons_end)) < 0)
        return error_errno(err, "create a socket pair");
    const int fds[] = {daemons_end, lock_fd, program_fd};
    pid_t pid =
        program_spawn((char *[]){"coppice-files", (char *)engine_dir, "objects", "mounts", first_id, NULL},
                      fds, ARRAY_LENGTH(fds));
    return watch(files, pid < 0 ? -1 : pidfd_open(pid, 0), err);
}

/* The kernel distrusts FUSE, and lets a mount have few dirty pages. Programs that keep writing to a large
 * mapping would crawl. Only root may lift that, for this mount alone. */
static void allow_dirty_pages(dev_t device)
{
    static const char *const settings[][2] = {{"max_ratio", "100"}, {"strict_limit", "0"}};
    for (size_t i = 0; i < ARRAY_LENGTH(settings); i++) {
        scoped_free char *path = xasprintf("/sys/class/bdi/0:%u/%s", minor(device), settings[i][0]);
        write_file_at(AT_FDCWD, path, settings[i][1], strlen(settings[i][1]), 0, &(struct error){0});
    }
}

/* Returns its top folder. */
static int attach(const struct files *files, int mount_fd, const char *name, struct error *err)
{
    scoped_free char *path = xasprintf("%s/%s", files->mounts_dir, name);
    int top_fd =
        mkdir(path, 0700) < 0 || move_mount(mount_fd, "", AT_FDCWD, path, MOVE_MOUNT_F_EMPTY_PATH) < 0
            ? -1
            : open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return top_fd < 0 ? error_errno(err, "mount %s", path) : top_fd;
}

static int mount_sys(struct files *files, const struct cgroups *cgroups, struct error *err)
{
    scoped_fd int connection_fd = -1;
    scoped_fd int mount_fd = mount_as_any_device(&connection_fd, &(dev_t){0}, err);
    if (mount_fd < 0)
        return mount_fd;
    scoped_fd int memory_fd = cgroups_open_folder(cgroups, CONTROLLER_MEMORY);
    scoped_fd int pids_fd = cgroups_open_folder(cgroups, CONTROLLER_PIDS);
    struct files_message setup = {FILES_SYS, memory_fd >= 0, pids_fd >= 0,
                                  .limits = cgroups_limits(cgroups, (struct sandbox_size){0})};
    const int fds[] = {connection_fd, setup.has_memory_cgroups ? memory_fd : pids_fd, pids_fd};
    if (message_send(files->socket_fd, &setup, sizeof setup, fds,
                     1U + setup.has_memory_cgroups + setup.has_pids_cgroups) < 0)
        return error_errno(err, "give coppice-files its mount");
    close_fd(&connection_fd);
    return (files->sys_top_fd = attach(files, mount_fd, "sys", err)) < 0 ? error_result(err) : 0;
}

int files_sys_top(const struct files *files)
{
    return files->sys_top_fd;
}

static int add_mount(struct files *files, dev_t device, struct error *err)
{
    if (files->mount_count == MAX_MOUNTS)
        return error_set(err, EBUSY, "this server already has %d device numbers", MAX_MOUNTS);
    scoped_fd int connection_fd = -1;
    scoped_fd int mount_fd = mount_as_device(files->mounts_dir, device, &connection_fd, err);
    if (mount_fd < 0)
        return mount_fd;
    scoped_free char *name = xasprintf("%u", minor(device));
    if (message_send(files->socket_fd, &(struct files_message){.type = FILES_MOUNT},
                     sizeof(struct files_message), &connection_fd, 1) < 0)
        return error_errno(err, "give coppice-files its mount");
    /* Were it kept, requests would wait for ever on a daemon that has died. */
    close_fd(&connection_fd);
    int top_fd = attach(files, mount_fd, name, err);
    if (top_fd < 0)
        return top_fd;
    allow_dirty_pages(device);
    files->mounts[files->mount_count] = (struct mount){device, top_fd};
    files->mount_count++;
    return top_fd;
}

static int find_mount(const struct files *files, dev_t device)
{
    for (unsigned i = 0; i < files->mount_count; i++)
        if (files->mounts[i].device == device)
            return files->mounts[i].top_fd;
    return -1;
}

int files_mount(struct files *files, dev_t device, struct error *err)
{
    int r = find_mount(files, device);
    if (r >= 0)
        return r;
    pthread_mutex_lock(&files->lock);
    if ((r = find_mount(files, device)) < 0)
        r = add_mount(files, device, err);
    pthread_mutex_unlock(&files->lock);
    return r;
}

dev_t files_default_device(const struct files *files)
{
    return files->mounts[0].device;
}

/* A data folder tries the same numbers at each start. */
static int mount_default(struct files *files, struct error *err)
{
    unsigned first = (unsigned)crc32_z(0, (const Bytef *)files->mounts_dir, strlen(files->mounts_dir));
    int r = add_mount(files, makedev(0, USUAL_MINOR), err);
    for (unsigned next = USUAL_MINOR + 1 + first % OTHER_MINORS; r == -EBUSY && next < MAX_DEVICE_MINOR;
         next += OTHER_MINORS + 1)
        r = add_mount(files, makedev(0, next), err);
    return r;
}

static struct files *files_new(const char *engine_dir)
{
    struct files *files = xcalloc(1, sizeof *files);
    *files = (struct files){.mounts_dir = xasprintf("%s/mounts", engine_dir),
                            .pidfd = -1,
                            .socket_fd = -1,
                            .sys_top_fd = -1,
                            .lock = PTHREAD_MUTEX_INITIALIZER};
    return files;
}

int files_start(const char *engine_dir, const struct cgroups *cgroups, struct files **ret, struct error *err)
{
    struct files *files = files_new(engine_dir);
    int r = make_directories(files->mounts_dir, 0700, err);
    if (r == 0 && mount("mounts", files->mounts_dir, "tmpfs", 0, "mode=700") < 0)
        r = error_errno(err, "mount %s", files->mounts_dir);
    if (r < 0 || (r = spawn(files, engine_dir, err)) < 0 || (r = mount_default(files, err)) < 0 ||
        (r = mount_sys(files, cgroups, err)) < 0) {
        files_stop(files);
        return r;
    }
    *ret = files;
    return 0;
}

int files_deposit(const struct files *files, const struct cgroups *cgroups, struct error *err)
{
    struct deposit deposit = {files_default_device(files), *cgroups_trees(cgroups)};
    struct files_message message = {FILES_DEPOSIT,
                                    .limits = cgroups_limits(cgroups, (struct sandbox_size){0})};
    memcpy(message.deposit, &deposit, sizeof deposit);
    int fds[MESSAGE_MAX_FDS];
    for (size_t i = 0; i < deposit.trees.count; i++) {
        fds[2 * i] = deposit.trees.list[i].own_fd;
        fds[2 * i + 1] = deposit.trees.list[i].fd;
    }
    if (message_send(files->socket_fd, &message, sizeof message, fds, 2 * deposit.trees.count) < 0)
        return error_errno(err, "reach coppice-files");
    return 0;
}

static bool is_same_file(int dir_fd, const char *path, const char *other_path)
{
    struct stat one, other;
    return fstatat(dir_fd, path, &one, 0) == 0 && stat(other_path, &other) == 0 &&
           one.st_dev == other.st_dev && one.st_ino == other.st_ino;
}

/* The file outlives the daemon, and may come from another PID namespace. */
int files_find_daemon(const char *engine_dir, pid_t *ret_pid, int *ret_version)
{
    scoped_free char *path = xasprintf("%s/files.lock", engine_dir);
    scoped_buffer struct buffer text = {0};
    struct error ignored;
    if (read_file_at(AT_FDCWD, path, KIB, &text, &ignored) < 0 || !text.length)
        return -1;
    char *rest;
    *ret_pid = (pid_t)strtol(text.data, &rest, 10);
    *ret_version = (int)strtol(rest, NULL, 10);
    scoped_fd int pidfd = pidfd_open(*ret_pid, 0), folder_fd = procfs_open(*ret_pid, ".", O_PATH);
    bool is_daemon = read_file_at(folder_fd, "comm", KIB, &text, &ignored) == 0 &&
                     text_equal(text.data, "coppice-files\n") && is_same_file(folder_fd, "cwd", engine_dir);
    return is_daemon ? take_fd(&pidfd) : -1;
}

/* A server may have died while it was making one. */
static int open_mounts(struct files *files, dev_t default_device, struct error *err)
{
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, files->mounts_dir);
    for (struct dirent *entry; dir && files->mount_count < MAX_MOUNTS && (entry = next_entry(dir));) {
        scoped_fd int fd = openat(dirfd(dir), entry->d_name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        struct mount found = {makedev(0, (unsigned)strtoul(entry->d_name, NULL, 10)), fd};
        struct stat status;
        if (text_equal(entry->d_name, "sys")) {
            files->sys_top_fd = take_fd(&fd);
        } else if (fstat(fd, &status) == 0 && status.st_dev == found.device) {
            unsigned row = files->mount_count++, place = found.device == default_device ? 0 : row;
            files->mounts[row] = files->mounts[place];
            files->mounts[place] = found;
            fd = -1;
        } else {
            scoped_free char *path = xasprintf("%s/%s", files->mounts_dir, entry->d_name);
            umount2(path, MNT_DETACH);
            rmdir(path);
        }
    }
    if (files->sys_top_fd < 0 || !files->mount_count)
        return error_set(err, EIO, "the mounts of the running sandboxes are not in %s", files->mounts_dir);
    return 0;
}

/* Returns 0 unless the daemon is waiting for a server. */
static int try_to_attach(const char *engine_dir, struct files **ret, struct cgroup_trees *ret_trees,
                         struct error *err)
{
    pid_t pid;
    int version;
    scoped_fd int pidfd = files_find_daemon(engine_dir, &pid, &version);
    scoped_fd int folder_fd = pidfd < 0 ? -1 : procfs_open(pid, ".", O_PATH);
    scoped_fd int socket_fd = pidfd < 0 ? -1 : pidfd_getfd(pidfd, FILES_OFFER_FD, 0);
    struct stat status;
    if (socket_fd < 0 || fstat(socket_fd, &status) < 0 || !S_ISSOCK(status.st_mode))
        return 0;
    if (version != FILES_PROTOCOL_VERSION || !is_same_file(folder_fd, "ns/mnt", "/proc/self/ns/mnt"))
        return error_set(
            err, EBUSY,
            "sandboxes still run in %s, under %s; start that server again, or end them with: kill %d",
            engine_dir, version == FILES_PROTOCOL_VERSION ? "another user" : "a later release", pid);

    struct files_message message = {.type = FILES_ATTACH};
    int fds[MESSAGE_MAX_FDS];
    if (message_send(socket_fd, &message, sizeof message, NULL, 0) < 0 ||
        message_receive(socket_fd, &message, sizeof message, fds) != sizeof message)
        return 0;
    struct deposit deposit;
    memcpy(&deposit, message.deposit, sizeof deposit);
    for (size_t i = 0; i < deposit.trees.count; i++) {
        deposit.trees.list[i].own_fd = fds[2 * i];
        deposit.trees.list[i].fd = fds[2 * i + 1];
    }
    *ret_trees = deposit.trees;
    *ret = files_new(engine_dir);
    (*ret)->socket_fd = take_fd(&socket_fd);
    return watch(*ret, take_fd(&pidfd), err) < 0 || open_mounts(*ret, deposit.default_device, err) < 0
               ? error_result(err)
               : 1;
}

int files_attach(const char *engine_dir, struct files **ret, struct cgroup_trees *ret_trees,
                 struct error *err)
{
    *ret = NULL;
    scoped_fd int lock_fd = open_lock(engine_dir, err);
    int r = lock_fd < 0 ? lock_fd : 0;
    while (r == 0 && flock(lock_fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK)
        if ((r = try_to_attach(engine_dir, ret, ret_trees, err)) == 0)
            usleep(ATTACH_INTERVAL_US);
    return r < 0 ? r : 0;
}

void process_engine_end_with_server(void)
{
    pidfd_send_signal(daemon_pidfd, SIGTERM, NULL, 0);
}

void files_stop(struct files *files)
{
    if (!files)
        return;
    for (unsigned i = 0; i < files->mount_count; i++)
        close(files->mounts[i].top_fd);
    close_fd(&files->sys_top_fd);
    files->is_stopping = true;
    process_engine_end_with_server();
    close_fd(&files->socket_fd);
    if (files->pidfd >= 0)
        pthread_join(files->watcher, NULL);
    daemon_pidfd = -1;
    close_fd(&files->pidfd);
    free(files->mounts_dir);
    free(files);
}
