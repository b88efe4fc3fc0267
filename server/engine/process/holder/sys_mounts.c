/* Puts the files that tell a sandbox its own size where programs look for the machine's. */
#include "engine/process/holder/sys_mounts.h"

#include "coppice/scope.h"

#include <fcntl.h>
#include <sys/mount.h>
#include <sys/stat.h>

#define CGROUPS "/sys/fs/cgroup"

static const char *const COVERS[][2] = {{"/sys/coppice/meminfo", "/proc/meminfo"},
                                        {"/sys/coppice/cpuinfo", "/proc/cpuinfo"},
                                        {"/sys/coppice/cgroups", "/proc/cgroups"}};

/* The JVM and Go read a cgroup's files only where /proc/self/mountinfo lists one. So the kernel's is mounted,
 * and covered again: it lacks the limits under version 1, and is the server's own if that has no cgroups. */
static int list_a_cgroup(void)
{
    if (chdir(CGROUPS) < 0 ||
        mount("cgroup2", CGROUPS, "cgroup2", MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) < 0 ||
        mount(".", CGROUPS, NULL, MS_BIND, NULL) < 0)
        return -1;
    return chdir("/");
}

int sys_mounts_attach(int sys_fd, struct error *err)
{
    /* An earlier release let a sandbox remove the folder, or put something else there. */
    struct stat status;
    if (lstat("/sys", &status) < 0 || !S_ISDIR(status.st_mode))
        return 0;
    if (move_mount(sys_fd, "", AT_FDCWD, "/sys", MOVE_MOUNT_F_EMPTY_PATH) < 0)
        return error_errno(err, "mount /sys");
    for (size_t i = 0; i < ARRAY_LENGTH(COVERS); i++)
        if (mount(COVERS[i][0], COVERS[i][1], NULL, MS_BIND, NULL) < 0 && errno != ENOENT)
            return error_errno(err, "mount %s", COVERS[i][1]);
    return list_a_cgroup() < 0 ? error_errno(err, "mount " CGROUPS) : 0;
}
