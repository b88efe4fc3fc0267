/* The zygote's mount namespace, which has nothing of the host's that it does not need.
 *
 *   /objects  the engine's        /proc     the host's
 *   /root     an empty folder     /dev      the host's, in rootless mode
 */
#include "coppice/memory.h"
#include "programs/zygote/zygote.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>

static int bind_folder(const char *source, const char *name, struct error *err)
{
    if (mkdir(name, 0755) < 0 || mount(source, name, NULL, MS_BIND | MS_REC, NULL) < 0)
        return error_errno(err, "bind %s", source);
    return 0;
}

int jail_enter(const struct zygote *zygote, const char *engine_dir, struct error *err)
{
    scoped_free char *jail = xasprintf("%s/jail", engine_dir), *objects = xasprintf("%s/objects", engine_dir);
    if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) < 0 ||
        mount("jail", jail, "tmpfs", 0, "mode=755") < 0 || chdir(jail) < 0 || mkdir("root", 0755) < 0)
        return error_errno(err, "make the zygote's mount namespace");

    int r;
    if ((r = bind_folder(objects, "objects", err)) < 0 || (r = bind_folder("/proc", "proc", err)) < 0)
        return r;
    /* Device nodes work only on what real root mounted. */
    if (zygote->rootless && (r = bind_folder("/dev", "dev", err)) < 0)
        return r;

    if (syscall(SYS_pivot_root, ".", ".") < 0 || umount2(".", MNT_DETACH) < 0 || chdir("/") < 0)
        return error_errno(err, "enter the zygote's root");
    return 0;
}
