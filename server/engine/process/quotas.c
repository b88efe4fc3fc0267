#include "engine/process/quotas.h"

#include "coppice/fs.h"
#include "coppice/host.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/process/process_engine.h"

#include <fcntl.h>
#include <linux/dqblk_xfs.h>
#include <linux/fs.h>
#include <linux/quota.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

/* Administrators and container runtimes count up from small numbers. */
#define FIRST_PROJECT (1U << 30)
#define PROJECT_COUNT (1U << 30)
#define MAX_DRAWS 8

static int quota_call(int fd, unsigned command, uint32_t project, void *argument)
{
    return (int)syscall(SYS_quotactl_fd, fd, QCMD(command, PRJQUOTA), project, argument);
}

static int set_limit(int fd, uint32_t project, uint64_t bytes)
{
    struct if_dqblk quota = {.dqb_bhardlimit = bytes / QIF_DQBLKSIZE,
                             .dqb_ihardlimit = bytes / DISK_BYTES_PER_FILE,
                             .dqb_valid = QIF_LIMITS};
    return quota_call(fd, Q_SETQUOTA, project, &quota);
}

int host_check_quotas(const char *dir, struct error *err)
{
    scoped_fd int fd = open(dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct fs_quota_statv state = {.qs_version = FS_QSTATV_VERSION1};
    bool enforced =
        fd >= 0 && quota_call(fd, Q_XGETQSTATV, 0, &state) == 0 && state.qs_flags & FS_QUOTA_PDQ_ENFD;
    bool permitted = enforced && set_limit(fd, FIRST_PROJECT - 1, 0) == 0;
    if (permitted)
        return 0;
    return error_set(err, ENOTSUP,
                     "--disk-mib is kept by watching, which a sandbox can overshoot, since %s; for an exact "
                     "limit, serve as root with --data on ext4 or XFS that is mounted with prjquota",
                     enforced ? "only root can set quotas" : "the data folder has no project quotas");
}

void quotas_open(struct engine *engine, uint64_t limit_bytes)
{
    struct error err;
    if (limit_bytes && host_check_quotas(engine->dir, &err) < 0)
        log_info("%s", err.message);
    else
        engine->quota_bytes = limit_bytes;
}

static int draw_unused_project(int fd, uint32_t *ret)
{
    for (int draws = 0; draws < MAX_DRAWS; draws++) {
        uint32_t project = FIRST_PROJECT + arc4random_uniform(PROJECT_COUNT);
        struct if_dqblk quota = {0};
        /* XFS has no record of an unused one. */
        if (quota_call(fd, Q_GETQUOTA, project, &quota) < 0 && errno != ENOENT)
            return -1;
        if (!quota.dqb_bhardlimit && !quota.dqb_curinodes) {
            *ret = project;
            return 0;
        }
    }
    errno = EUSERS;
    return -1;
}

/* Of all the folders below one. The overlay moves files between them, which it could not between projects. */
static int join_project(int parent_fd, const char *folder, uint32_t project)
{
    scoped_dir DIR *dir = open_dir_at(parent_fd, folder);
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        scoped_fd int fd = openat(dirfd(dir), entry->d_name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        struct fsxattr attributes;
        if (fd < 0 || ioctl(fd, FS_IOC_FSGETXATTR, &attributes) < 0)
            return -1;
        attributes.fsx_projid = project;
        attributes.fsx_xflags |= FS_XFLAG_PROJINHERIT;
        if (ioctl(fd, FS_IOC_FSSETXATTR, &attributes) < 0 || join_project(fd, ".", project) < 0)
            return -1;
    }
    return errno ? -1 : 0;
}

int quota_impose(const struct engine *engine, int parent_fd, const char *folder, struct error *err)
{
    if (!engine->quota_bytes)
        return 0;
    uint32_t project = 0;
    if (draw_unused_project(parent_fd, &project) < 0 || join_project(parent_fd, folder, project) < 0 ||
        set_limit(parent_fd, project, engine->quota_bytes) < 0)
        return error_errno(err, "set the sandbox's disk quota");
    return 0;
}

static void lift(int parent_fd, const char *folder)
{
    scoped_free char *upper = xasprintf("%s/upper", folder);
    scoped_fd int fd = openat(parent_fd, upper, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct fsxattr attributes;
    if (fd >= 0 && ioctl(fd, FS_IOC_FSGETXATTR, &attributes) == 0 &&
        attributes.fsx_projid - FIRST_PROJECT < PROJECT_COUNT)
        set_limit(fd, attributes.fsx_projid, 0);
}

void quota_lift(const struct engine *engine, int parent_fd, const char *folder)
{
    if (engine->quota_bytes)
        lift(parent_fd, folder);
}

void quotas_lift_abandoned(const char *path)
{
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, path);
    for (struct dirent *entry; dir && (entry = next_entry(dir));)
        lift(dirfd(dir), entry->d_name);
}
