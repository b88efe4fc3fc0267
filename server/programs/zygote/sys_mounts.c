/* Puts the files that tell a sandbox its own size where programs look for the machine's.
 *
 * The JVM and Go read a cgroup's files only where /proc/self/mountinfo lists one, so the kernel's are
 * mounted. They stay in view only if they are all the sandbox's own, which takes version 2. Otherwise they
 * would show the server's use, and the slot's files cover them. */
#include "programs/zygote/sys_mounts.h"

#include "coppice/fs.h"
#include "coppice/memory.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>

#define CGROUPS "/sys/fs/cgroup"
#define CLOSED (MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC)

/* Under version 1 the JVM insists on all four. They are stacked on one folder, since each name costs a
 * request. */
static const char *const CONTROLLERS[] = {",memory,", ",cpu,", ",cpuacct,", ",cpuset,"};
/* For each, all the controllers of its hierarchy; NULL under version 2, or if an earlier one is among them.
 */
static char *hierarchies[ARRAY_LENGTH(CONTROLLERS)];

static void note_hierarchy(const char *controllers)
{
    scoped_free char *padded = xasprintf(",%s,", controllers);
    for (size_t i = 0; i < ARRAY_LENGTH(CONTROLLERS); i++)
        if (strstr(padded, CONTROLLERS[i])) {
            hierarchies[i] = xstrdup(controllers);
            return;
        }
}

void sys_mounts_prepare(void)
{
    scoped_buffer struct buffer text = {0};
    read_file_at(AT_FDCWD, "/proc/self/cgroup", MIB, &text, &(struct error){0});
    for (char *rest = text.data, *line; (line = strsep(&rest, "\n"));)
        if (strsep(&line, ":") && line)
            note_hierarchy(strsep(&line, ":"));
}

static int bind_over(const char *source, const char *target, struct error *err)
{
    return mount(source, target, NULL, MS_BIND, NULL) < 0 ? error_errno(err, "mount %s", target) : 0;
}

/* A kernel that refuses one of these only leaves those programs with the host's size. */
static int mount_cgroups(bool has_unified_cgroup, struct error *err)
{
    bool is_version_1 = hierarchies[0];
    if (chdir(CGROUPS) < 0)
        return error_errno(err, "enter " CGROUPS);
    for (size_t i = 0; is_version_1 && i < ARRAY_LENGTH(hierarchies); i++)
        if (hierarchies[i])
            mount("cgroup", CGROUPS, "cgroup", CLOSED, hierarchies[i]);
    if (!is_version_1) {
        mount("cgroup2", CGROUPS, "cgroup2", CLOSED, NULL);
        mount("/sys/coppice/cgroups", "/proc/cgroups", NULL, MS_BIND, NULL);
    }
    if ((is_version_1 || !has_unified_cgroup) && bind_over(".", CGROUPS, err) < 0)
        return error_result(err);
    return chdir("/") < 0 ? error_errno(err, "return to the root") : 0;
}

int sys_mounts_attach(int sys_fd, bool has_unified_cgroup, struct error *err)
{
    /* An earlier release let a sandbox remove the folder, or put something else there. */
    struct stat status;
    if (lstat("/sys", &status) < 0 || !S_ISDIR(status.st_mode))
        return 0;
    if (move_mount(sys_fd, "", AT_FDCWD, "/sys", MOVE_MOUNT_F_EMPTY_PATH) < 0)
        return error_errno(err, "mount /sys");
    if (bind_over("/sys/coppice/meminfo", "/proc/meminfo", err) < 0 ||
        bind_over("/sys/coppice/cpuinfo", "/proc/cpuinfo", err) < 0)
        return error_result(err);
    return mount_cgroups(has_unified_cgroup, err);
}
