/* Programs remember their files' device number, so a restore needs the one that its source had, even in
 * another run of the server or on another host. The kernel gives a new file system the lowest number that is
 * free. So those below the wanted one are taken for a moment, by empty file systems.
 */
#include "coppice/host.h"
#include "coppice/memory.h"
#include "coppice/scope.h"
#include "engine/process/files/files.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

/* Others take and give up numbers meanwhile. */
#define MAX_ATTEMPTS 200
#define MAX_TURN_WAIT_MS 3000

/* They are stacked on one folder, inside a mount that takes them all with it. Holding each by a descriptor
 * would exceed a low limit on those. */
struct fillers {
    char *dir;
    int top_fd;
};

static int fillers_open(const char *mounts_dir, struct fillers *out)
{
    out->dir = xasprintf("%s/fillers", mounts_dir);
    scoped_free char *stack = xasprintf("%s/stack", out->dir);
    if (mkdir(out->dir, 0700) < 0 || mount("fillers", out->dir, "ramfs", 0, NULL) < 0 ||
        mkdir(stack, 0700) < 0)
        return -1;
    return out->top_fd = open(stack, O_PATH | O_CLOEXEC);
}

static void fillers_close(struct fillers *fillers)
{
    close_fd(&fillers->top_fd);
    umount2(fillers->dir, MNT_DETACH);
    rmdir(fillers->dir);
    free(fillers->dir);
}

static int create(int context, dev_t *ret_device)
{
    scoped_fd int mount_fd = context < 0 || fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) < 0
                                 ? -1
                                 : fsmount(context, FSMOUNT_CLOEXEC, MOUNT_ATTR_NOATIME);
    /* Asking for nothing sends no request, which nobody would answer yet. */
    struct statx status;
    if (mount_fd < 0 || statx(mount_fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &status) < 0)
        return -1;
    *ret_device = makedev(status.stx_dev_major, status.stx_dev_minor);
    return take_fd(&mount_fd);
}

/* Takes every free number below this one. */
static int fill_below(struct fillers *fillers, unsigned wanted)
{
    for (;;) {
        dev_t device;
        scoped_fd int context = fsopen("ramfs", FSOPEN_CLOEXEC);
        scoped_fd int mount_fd = create(context, &device);
        if (mount_fd < 0 || minor(device) >= wanted)
            return mount_fd < 0 ? -1 : 0;
        if (move_mount(mount_fd, "", fillers->top_fd, "", MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH) <
            0)
            return -1;
        close_fd(&fillers->top_fd);
        fillers->top_fd = take_fd(&mount_fd);
    }
}

static int create_fuse(int connection_fd, dev_t *ret_device)
{
    char number[16];
    snprintf(number, sizeof number, "%d", connection_fd);
    const char *const options[][2] = {{"source", "coppice"}, {"subtype", "coppice"}, {"fd", number},
                                      {"rootmode", "40000"}, {"user_id", "0"},       {"group_id", "0"},
                                      {"allow_other"},       {"default_permissions"}};
    scoped_fd int context = fsopen("fuse", FSOPEN_CLOEXEC);
    for (size_t i = 0; context >= 0 && i < ARRAY_LENGTH(options); i++)
        if (fsconfig(context, options[i][1] ? FSCONFIG_SET_STRING : FSCONFIG_SET_FLAG, options[i][0],
                     options[i][1], 0) < 0)
            return -1;
    return create(context, ret_device);
}

int mount_as_any_device(int *ret_connection_fd, dev_t *ret_device, struct error *err)
{
    scoped_fd int connection_fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);
    int mount_fd = connection_fd < 0 ? -1 : create_fuse(connection_fd, ret_device);
    if (mount_fd < 0)
        return error_errno(err, "mount the sandboxes' files");
    *ret_connection_fd = take_fd(&connection_fd);
    return mount_fd;
}

/* Another server's fillers would look like the number's owner, so servers take turns. Anyone can hold this
 * lock, which is therefore not waited for long. */
static int await_turn(void)
{
    int fd = open("/dev", O_RDONLY | O_CLOEXEC);
    for (unsigned waited_ms = 0; waited_ms < MAX_TURN_WAIT_MS; waited_ms++) {
        if (flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
            break;
        usleep(1000);
    }
    return fd;
}

/* A fork of another thread may have the descriptor too. */
static void end_turn(int *fd)
{
    flock(*fd, LOCK_UN);
    close_fd(fd);
}

int mount_as_device(const char *mounts_dir, dev_t device, int *ret_connection_fd, struct error *err)
{
    scoped(end_turn) int turn_fd = await_turn();
    scoped(fillers_close) struct fillers fillers = {.top_fd = -1};
    if (fillers_open(mounts_dir, &fillers) < 0)
        return error_errno(err, "mount %s", fillers.dir);
    dev_t got = 0;
    bool is_possible = major(device) == 0 && minor(device) < MAX_DEVICE_MINOR;
    for (unsigned attempt = 0; is_possible && attempt < MAX_ATTEMPTS; attempt++) {
        if (fill_below(&fillers, minor(device)) < 0)
            return error_errno(err, "reach device number %u", minor(device));
        scoped_fd int connection_fd = -1;
        scoped_fd int mount_fd = mount_as_any_device(&connection_fd, &got, err);
        if (mount_fd < 0)
            return mount_fd;
        if (got == device) {
            *ret_connection_fd = take_fd(&connection_fd);
            return take_fd(&mount_fd);
        }
        /* An earlier run's mount may be on its way out. */
        usleep(100);
    }
    return error_set(err, EBUSY, "the device number %u:%u is taken on this host", major(device),
                     minor(device));
}

int host_check_fuse(struct error *err)
{
    scoped_fd int connection_fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);
    if (connection_fd < 0 && (errno == EACCES || errno == EPERM))
        return error_set(err, EACCES,
                         "/dev/fuse cannot be opened (%m); allow it, as most distributions do, with: "
                         "sudo chmod 666 /dev/fuse");
    scoped_fd int mount_fd = connection_fd < 0 ? -1 : create_fuse(connection_fd, &(dev_t){0});
    if (mount_fd < 0)
        return error_set(
            err, errno,
            "FUSE cannot be mounted (%m); load it with: sudo modprobe fuse, or give the container "
            "--device /dev/fuse");
    return 0;
}
