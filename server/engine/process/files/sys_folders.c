/* The folders that sandboxes get as /sys. See programs/files/sys_files.h. */
#include "coppice/memory.h"
#include "engine/process/process_engine.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>

/* The kernel then has all that a restore looks up. */
void sys_folder_prepare(const struct files *files, const char *name)
{
    static const char *const mounted[] = {"coppice/meminfo", "coppice/cpuinfo", "coppice/cgroups",
                                          "fs/cgroup"};
    scoped_fd int fd = openat(files_sys_top(files), name, O_PATH | O_CLOEXEC);
    for (size_t i = 0; i < ARRAY_LENGTH(mounted); i++)
        fstatat(fd, mounted[i], &(struct stat){0}, 0);
}

int sys_folder_mount(const struct files *files, const char *name, struct error *err)
{
    struct mount_attr closed = {.attr_set = MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV |
                                            MOUNT_ATTR_NOEXEC};
    scoped_fd int fd = open_tree(files_sys_top(files), name, OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    if (fd < 0 || mount_setattr(fd, "", AT_EMPTY_PATH, &closed, sizeof closed) < 0)
        return error_errno(err, "mount its /sys");
    return take_fd(&fd);
}

void sys_folder_remove(const struct files *files, const char *name)
{
    unlinkat(files_sys_top(files), name, AT_REMOVEDIR);
}

int sys_folder_report(const struct files *files, const char *name, struct sys_report report,
                      struct error *err)
{
    snprintf(report.name, sizeof report.name, "%s", name);
    return ioctl(files_sys_top(files), SYS_FILES_REPORT, &report) < 0
               ? error_errno(err, "reach coppice-files")
               : 0;
}
