/* Builds the mounts of nested namespaces. Each is cloned in the workshop, a copy of the sandbox's mount
 * namespace with the new file systems added, and then attached where it belongs. */
#include "engine/process/shared/kernel/paths.h"
#include "programs/zygote/nesting/nesting.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>

/* Any folder will do that the sandbox cannot have changed, and that nobody binds. */
#define SHELF "proc/sys/debug"

#define ALL_ATTRIBUTES \
    (MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC | MOUNT_ATTR__ATIME | \
     MOUNT_ATTR_NODIRATIME | MOUNT_ATTR_NOSYMFOLLOW)

/* Returns a detached mount, like open. */
static int create(const char *type, const char *options)
{
    char text[512];
    snprintf(text, sizeof text, "source=%s,%s", type, options);
    scoped_fd int context = fsopen(type, FSOPEN_CLOEXEC);
    for (char *rest = text, *value; context >= 0 && (value = strsep(&rest, ",")) && *value;) {
        const char *key = strsep(&value, "=");
        if (fsconfig(context, value ? FSCONFIG_SET_STRING : FSCONFIG_SET_FLAG, key, value, 0) < 0)
            return -1;
    }
    if (context < 0 || fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) < 0)
        return -1;
    return fsmount(context, FSMOUNT_CLOEXEC, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOEXEC);
}

int proc_create(const char *options)
{
    return create("proc", options);
}

static int attach(int tree_fd, const char *path)
{
    scoped_fd int target_fd = open_in_root(AT_FDCWD, path, O_PATH | O_NOFOLLOW);
    return target_fd < 0
               ? -1
               : move_mount(tree_fd, "", target_fd, "", MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH);
}

static int clone_source(const struct zygote *zygote, const struct saved_mount *mount)
{
    const struct state *state = &zygote->state;
    if (setns(zygote->nesting.workshop, CLONE_NEWNS) < 0)
        return -1;
    int top_fd = mount->file_system < state->file_systems.count
                     ? zygote->nesting.file_systems[mount->file_system]
                     : AT_FDCWD;
    scoped_fd int source_fd = open_in_root(top_fd, state_text(state, mount->source), O_PATH | O_NOFOLLOW);
    scoped_fd int tree_fd =
        source_fd < 0 ? -1 : open_tree(source_fd, "", AT_EMPTY_PATH | OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    struct mount_attr attributes = {.attr_set = mount->attributes, .attr_clr = ALL_ATTRIBUTES};
    return tree_fd < 0 || mount_setattr(tree_fd, "", AT_EMPTY_PATH, &attributes, sizeof attributes) < 0
               ? -1
               : take_fd(&tree_fd);
}

/* The sandbox's mounts go, as they did for the program, or unmounting its root would bring them back. */
static int replace_root(int tree_fd)
{
    return fchdir(tree_fd) < 0 || syscall(SYS_pivot_root, ".", ".") < 0 ? -1 : umount2(".", MNT_DETACH);
}

static int return_home(const struct zygote *zygote, struct error *err)
{
    return namespace_switch(zygote, NAMESPACE_MOUNT, 0) < 0
               ? error_errno(err, "leave a nested mount namespace")
               : 0;
}

static int make_mounts(const struct zygote *zygote, bool late, struct error *err)
{
    const struct state *state = &zygote->state;
    table_for_each (ns, state->namespaces)
        range_for_each (mount, state->mounts, ns->mounts) {
            if (mount->is_late != late)
                continue;
            const char *target = state_text(state, mount->target);
            scoped_fd int tree_fd = clone_source(zygote, mount);
            if (tree_fd < 0 ||
                namespace_switch(zygote, NAMESPACE_MOUNT, table_index(state->namespaces, ns) + 1) < 0 ||
                attach(tree_fd, target) < 0 ||
                (table_index(state->mounts, mount) == ns->mounts.first && replace_root(tree_fd) < 0))
                return error_errno(err, "mount %s in a nested namespace", target);
        }
    return return_home(zygote, err);
}

static int system_fd(const struct zygote *zygote, const struct saved_file_system *system)
{
    return zygote->nesting.file_systems[table_index(zygote->state.file_systems, system)];
}

int file_systems_create(const struct zygote *zygote, struct error *err)
{
    const struct state *state = &zygote->state;
    if (!state->mounts.count)
        return 0;
    if (unshare(CLONE_NEWNS) < 0 || move_fd(openat(zygote->nesting.proc, "self/ns/mnt", O_RDONLY | O_CLOEXEC),
                                            zygote->nesting.workshop) < 0)
        return error_errno(err, "make a mount namespace");
    table_for_each (system, state->file_systems) {
        if (system->kind == FILE_SYSTEM_PROC)
            continue;
        const char *type = system->kind == FILE_SYSTEM_TMPFS ? "tmpfs" : "devpts";
        int fd = move_fd(create(type, state_text(state, system->options)), system_fd(zygote, system));
        if (fd < 0 || attach(fd, SHELF) < 0)
            return error_errno(err, "make a nested %s", type);
        if (tmpfs_fill(zygote, system, fd, err) < 0)
            return error_result(err);
    }
    return return_home(zygote, err);
}

int mounts_create(const struct zygote *zygote, struct error *err)
{
    return zygote->state.mounts.count ? make_mounts(zygote, false, err) : 0;
}

int mounts_finish(const struct zygote *zygote, struct error *err)
{
    const struct state *state = &zygote->state;
    if (!state->mounts.count)
        return 0;
    table_for_each (system, state->file_systems)
        if (system->kind == FILE_SYSTEM_PROC && (setns(zygote->nesting.workshop, CLONE_NEWNS) < 0 ||
                                                 attach(system_fd(zygote, system), SHELF) < 0))
            return error_errno(err, "make a nested proc");
    int r = make_mounts(zygote, true, err);
    table_for_each (system, state->file_systems)
        r = r < 0 ? r : tmpfs_finish(zygote, system, system_fd(zygote, system), err);
    return r;
}
