/* The holder's mount namespace, and the overlays made from it.
 *
 *   /data     the engine's folder        /image    the image's root
 *   /0, /1    links to the layers        /root     an empty folder
 *   /proc     the host's
 *
 * Short relative names keep the option within fsconfig's limit, and host paths out of a sandbox's mountinfo.
 */
#include "coppice/memory.h"
#include "engine/process/holder/holder.h"
#include "engine/process/shared/attributes.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>

static int bind_folder(const char *source, const char *name, unsigned long flags, struct error *err)
{
    if (mkdir(name, 0755) < 0 || mount(source, name, NULL, MS_BIND | flags, NULL) < 0)
        return error_errno(err, "bind %s", source);
    return 0;
}

static int link_layers(struct holder *holder, struct error *err)
{
    scoped_buffer struct buffer lower = {0};
    table_for_each (layer, holder->state.layers) {
        char name[16];
        snprintf(name, sizeof name, "%u", table_index(holder->state.layers, layer));
        scoped_free char *target = xasprintf("data/objects/%s", state_text(&holder->state, layer->name));
        if (symlink(target, name) < 0)
            return error_errno(err, "link %s", target);
        buffer_printf(&lower, "%s:", name);
    }
    buffer_append_text(&lower, "image");
    if (lower.length + sizeof ":root" > sizeof holder->lower_folders)
        return error_set(err, E2BIG, "%u layers are too many to mount", holder->state.layers.count);
    memcpy(holder->lower_folders, lower.data, lower.length + 1);
    return 0;
}

int jail_enter(struct holder *holder, const char *engine_dir, struct error *err)
{
    const char *image_dir = state_text(&holder->state, holder->state.sandbox.rows->image_dir);
    scoped_free char *image = engine_dir ? xasprintf("%s/root", image_dir) : xstrdup("/image");
    engine_dir = engine_dir ? engine_dir : "/data";
    scoped_free char *jail = xasprintf("%s/jail", engine_dir);
    if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) < 0 ||
        mount("jail", jail, "tmpfs", 0, "mode=755") < 0 || chdir(jail) < 0 || mkdir("root", 0755) < 0)
        return error_errno(err, "make the holder's mount namespace");

    int r;
    if ((r = bind_folder(engine_dir, "data", 0, err)) < 0 || (r = bind_folder(image, "image", 0, err)) < 0 ||
        (r = bind_folder("/proc", "proc", MS_REC, err)) < 0 || (r = link_layers(holder, err)) < 0)
        return r;
    /* Device nodes on an overlay work only if real root mounted it. */
    if (holder->rootless && (r = bind_folder("/dev", "dev", MS_REC, err)) < 0)
        return r;

    if (syscall(SYS_pivot_root, ".", ".") < 0 || umount2(".", MNT_DETACH) < 0 || chdir("/") < 0)
        return error_errno(err, "enter the holder's root");
    return 0;
}

static int set_option(int context, const char *name, const char *value)
{
    return fsconfig(context, value ? FSCONFIG_SET_STRING : FSCONFIG_SET_FLAG, name, value, 0);
}

static int open_overlay(const struct holder *holder, const char *lower_folders)
{
    scoped_fd int context = fsopen("overlay", FSOPEN_CLOEXEC);
    /* Without xino a file has the same inode number in every overlay, which is how a capture knows it. */
    if (context < 0 || set_option(context, "source", "overlay") < 0 ||
        set_option(context, "lowerdir", lower_folders) < 0 || set_option(context, "xino", "off") < 0 ||
        set_option(context, "metacopy", "off") < 0 ||
        (holder->rootless ? set_option(context, "userxattr", NULL)
                          : set_option(context, "redirect_dir", "on")) < 0)
        return -1;
    return take_fd(&context);
}

static int finish_overlay(int context)
{
    return fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) < 0 ? -1
                                                                     : fsmount(context, FSMOUNT_CLOEXEC, 0);
}

int jail_mount_snapshot(const struct holder *holder, struct error *err)
{
    /* An overlay with no upper folder needs two lower ones. */
    scoped_free char *lower = xasprintf("%s:root", holder->lower_folders);
    scoped_fd int context = open_overlay(holder, lower);
    int mount_fd = context < 0 ? -1 : finish_overlay(context);
    return mount_fd < 0 ? error_errno(err, "mount the snapshot's layers") : mount_fd;
}

/* An overlay's root shows the attributes of the upper folder, whatever lies below. */
static int prepare_upper(const struct holder *holder, const char *path)
{
    scoped(attributes_free) struct attributes attributes = {0};
    scoped_fd int top = open(holder->state.layers.count ? "0" : "image", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (top < 0 || attributes_read(top, holder->rootless, &attributes) < 0)
        return -1;
    struct saved_owner owner = holder->state.sandbox.rows->root_folder;
    attributes.status.st_mode = S_IFDIR | owner.mode;
    attributes.status.st_uid = holder->first_id + owner.uid % SANDBOX_ID_COUNT;
    attributes.status.st_gid = holder->first_id + owner.gid % SANDBOX_ID_COUNT;
    scoped_fd int upper = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return upper < 0 ? -1 : attributes_apply(upper, &attributes);
}

int jail_mount_sandbox(const struct holder *holder, const char *sandbox_id, struct error *err)
{
    char folder[128], upper[128], work[128];
    snprintf(folder, sizeof folder, "data/sandboxes/%s", sandbox_id);
    snprintf(upper, sizeof upper, "%s/upper", folder);
    snprintf(work, sizeof work, "%s/work", folder);

    if (prepare_upper(holder, upper) < 0)
        return error_errno(err, "prepare the sandbox's folder");

    /* index keeps hard links together on a write. volatile keeps an unmount from syncing the host's disk. */
    scoped_fd int context = open_overlay(holder, holder->lower_folders);
    int mount_fd = context < 0 || set_option(context, "upperdir", upper) < 0 ||
                           set_option(context, "workdir", work) < 0 ||
                           set_option(context, "index", holder->rootless ? "off" : "on") < 0 ||
                           set_option(context, "volatile", NULL) < 0
                       ? -1
                       : finish_overlay(context);
    return mount_fd < 0 ? error_errno(err, "mount the sandbox's overlay") : mount_fd;
}
