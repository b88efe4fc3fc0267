/* Starts the daemon and makes its mounts. They lie in the server's own mount namespace, so none outlasts it.
 */
#include "coppice/descriptors.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/process/process_engine.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mount.h>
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

struct files {
    char *mounts_dir;
    pid_t pid;
    int socket_fd, sys_top_fd;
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
    int status = 0;
    TEMP_FAILURE_RETRY(waitpid(files->pid, &status, 0));
    if (files->is_stopping)
        return NULL;
    log_error("coppice-files, which serves the sandboxes' files, %s %d; stopping",
              WIFSIGNALED(status) ? "was killed by signal" : "exited with status",
              WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
    _exit(EXIT_FAILURE);
}

static int spawn(struct files *files, const char *engine_dir, struct error *err)
{
    scoped_free char *lock_path = xasprintf("%s/files.lock", engine_dir);
    scoped_free char *first_id = xasprintf("%u", engine_first_id());
    scoped_fd int lock_fd = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0600), daemons_end = -1;
    if (lock_fd < 0 || TEMP_FAILURE_RETRY(flock(lock_fd, LOCK_EX)) < 0)
        return error_errno(err, "lock %s", lock_path);
    scoped_fd int program_fd = program_open_files(err);
    if (program_fd < 0)
        return program_fd;
    if ((files->socket_fd = message_pair(&daemons_end)) < 0)
        return error_errno(err, "create a socket pair");
    const int fds[] = {daemons_end, lock_fd, program_fd};
    files->pid =
        program_spawn((char *[]){"coppice-files", (char *)engine_dir, "objects", "mounts", first_id, NULL},
                      fds, ARRAY_LENGTH(fds));
    if (files->pid < 0 || (errno = pthread_create(&files->watcher, NULL, watch_daemon, files))) {
        files->pid = 0;
        return error_errno(err, "start coppice-files");
    }
    return 0;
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
    struct sys_setup setup = {cgroups_limits(cgroups, (struct sandbox_size){0}), memory_fd >= 0,
                              pids_fd >= 0};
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
    if (message_send(files->socket_fd, "", 1, &connection_fd, 1) < 0)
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

int files_start(const char *engine_dir, const struct cgroups *cgroups, struct files **ret, struct error *err)
{
    struct files *files = xcalloc(1, sizeof *files);
    *files = (struct files){.mounts_dir = xasprintf("%s/mounts", engine_dir),
                            .socket_fd = -1,
                            .sys_top_fd = -1,
                            .lock = PTHREAD_MUTEX_INITIALIZER};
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

void files_stop(struct files *files)
{
    if (!files)
        return;
    for (unsigned i = 0; i < files->mount_count; i++)
        close(files->mounts[i].top_fd);
    close_fd(&files->sys_top_fd);
    files->is_stopping = true;
    close_fd(&files->socket_fd);
    if (files->pid)
        pthread_join(files->watcher, NULL);
    free(files->mounts_dir);
    free(files);
}
