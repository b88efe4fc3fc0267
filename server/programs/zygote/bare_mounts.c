/* A sandbox's mount namespace is a copy of a bare one, with the sandbox's root mounted over "/". That way
 * it needs no pivot_root, which visits every thread of the host. No path leads under a root so mounted, and
 * nothing is there either: only a /proc without processes, since the kernel lets a user namespace mount proc
 * only where one is already present, and the devices that a rootless sandbox binds. */
#include "programs/zygote/sys_mounts.h"
#include "programs/zygote/zygote.h"

#include <fcntl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>

static const char *const DEVICES[] = {"/dev/null",   "/dev/zero",    "/dev/full",
                                      "/dev/random", "/dev/urandom", "/dev/tty"};

int bare_mounts_bind_devices(struct error *err)
{
    for (size_t i = 0; i < ARRAY_LENGTH(DEVICES); i++)
        if (mount(DEVICES[i], DEVICES[i] + 1, NULL, MS_BIND, NULL) < 0)
            return error_errno(err, "bind %s", DEVICES[i]);
    return 0;
}

static int add_devices(void)
{
    int r = mkdir("dev", 0755);
    for (size_t i = 0; r == 0 && i < ARRAY_LENGTH(DEVICES); i++)
        r = mknod(DEVICES[i] + 1, S_IFREG, 0);
    return r < 0 ? r : bare_mounts_bind_devices(&(struct error){0});
}

/* In new mount and PID namespaces, with the zygote's descriptors. */
static int furnish(bool rootless)
{
    if (mount("bare", "/root", "tmpfs", 0, "mode=755") < 0 || chdir("/root") < 0 || mkdir("proc", 0555) < 0 ||
        mount("proc", "proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) < 0 ||
        (rootless && add_devices() < 0) || syscall(SYS_pivot_root, ".", ".") < 0 ||
        umount2(".", MNT_DETACH) < 0)
        return -1;
    return move_fd(open("proc/self/ns/mnt", O_RDONLY | O_CLOEXEC), BARE_MOUNTS_FD);
}

int bare_mounts_create(const struct zygote *zygote, struct error *err)
{
    sys_mounts_prepare();
    pid_t pid = (pid_t)syscall(SYS_clone, CLONE_NEWNS | CLONE_NEWPID | CLONE_FILES | SIGCHLD, 0, 0, 0, 0);
    if (pid == 0)
        _exit(furnish(zygote->rootless) < 0 ? errno : 0);
    int status = -1;
    if (pid > 0 && waitpid(pid, &status, 0) == pid)
        errno = WIFEXITED(status) ? WEXITSTATUS(status) : ECHILD;
    return status == 0 ? 0 : error_errno(err, "make the sandboxes' mount namespace");
}
