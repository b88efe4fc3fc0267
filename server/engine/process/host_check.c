/* Tries what the engine needs from the host, so that a lack is named at start-up with its remedy. */
#include "engine/process/process_engine.h"

#include <fcntl.h>
#include <linux/kcmp.h>
#include <linux/magic.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <sys/wait.h>

#define OLDEST_MAJOR 5
#define OLDEST_MINOR 19

static int check_version(struct error *err)
{
    struct utsname system;
    uname(&system);
    char *rest;
    long major = strtol(system.release, &rest, 10), minor = strtol(rest + (*rest == '.'), NULL, 10);
    if (major < OLDEST_MAJOR || (major == OLDEST_MAJOR && minor < OLDEST_MINOR))
        return error_set(err, ENOTSUP, "Linux %s is too old; upgrade to %d.%d or later", system.release,
                         OLDEST_MAJOR, OLDEST_MINOR);
    return 0;
}

static int try_namespaces(int flags)
{
    pid_t pid = (pid_t)syscall(SYS_clone, flags | SIGCHLD, 0, 0, 0, 0);
    if (pid == 0)
        _exit(0);
    return pid < 0 ? -1 : waitpid(pid, NULL, 0);
}

static int check_namespaces(struct error *err)
{
    if (try_namespaces(CLONE_NEWNS) < 0)
        return error_errno(err, "the server lacks CAP_SYS_ADMIN; run it as full root (in a container, with "
                                "--privileged) or as an ordinary user");
    static const struct {
        int flag;
        const char *name;
    } kinds[] = {{0, "user"},           {CLONE_NEWPID, "pid"}, {CLONE_NEWNET, "net"},
                 {CLONE_NEWIPC, "ipc"}, {CLONE_NEWUTS, "uts"}, {CLONE_NEWCGROUP, "cgroup"}};
    for (size_t i = 0; i < ARRAY_LENGTH(kinds); i++)
        if (try_namespaces(CLONE_NEWUSER | kinds[i].flag) < 0)
            return error_errno(err, "%s namespaces are off; raise the setting user.max_%s_namespaces",
                               kinds[i].name, kinds[i].name);
    return 0;
}

static int check_file_system(const struct engine *engine, struct error *err)
{
    scoped_fd int context = fsopen("overlay", FSOPEN_CLOEXEC);
    if (context < 0)
        return error_errno(err, "the overlay file system is missing; load it with: sudo modprobe overlay");
    struct statfs system;
    if (fstatfs(engine->objects_fd, &system) == 0 &&
        (system.f_type == OVERLAYFS_SUPER_MAGIC || system.f_type == NFS_SUPER_MAGIC))
        return error_set(err, ENOTSUP,
                         "%s is on overlayfs or NFS, which cannot hold an overlay's changes; "
                         "point --data at ext4, XFS or Btrfs",
                         engine->dir);
    return 0;
}

static int check_capture_support(struct error *err)
{
    if (syscall(SYS_kcmp, getpid(), getpid(), KCMP_VM, 0, 0) < 0 ||
        access("/proc/thread-self/children", R_OK) < 0 || access("/proc/sys/kernel/ns_last_pid", F_OK) < 0)
        return error_set(err, ENOTSUP,
                         "this kernel cannot capture processes; use one that was built with "
                         "CONFIG_CHECKPOINT_RESTORE, as Debian's is");
    return 0;
}

int host_check(const struct engine *engine, struct error *err)
{
    int r;
    if ((r = check_version(err)) < 0 || (r = check_namespaces(err)) < 0 ||
        (r = check_file_system(engine, err)) < 0)
        return r;
    return check_capture_support(err);
}
