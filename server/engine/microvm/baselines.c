/* baselines/ID is the disk that a sandbox started with. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>

static int link_durably(int fd, int dir_fd, const char *name)
{
    scoped_free char *path = xasprintf("/proc/thread-self/fd/%d", fd);
    return fsync(fd) < 0 || linkat(AT_FDCWD, path, dir_fd, name, AT_SYMLINK_FOLLOW) < 0 ? -1 : fsync(dir_fd);
}

int microvm_baseline_keep(const struct engine_probe *probe, const char *id, struct error *err)
{
    int dir_fd = probe->engine->baselines_fd;
    if (link_durably(probe->origin_disk_fd, dir_fd, id) == 0 || errno == EEXIST)
        return 0;
    /* A disk that has lost its last name, with its snapshot, cannot be given another. */
    scoped_fd int copy_fd = openat(dir_fd, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (copy_fd < 0 || sparse_copy(probe->origin_disk_fd, copy_fd) < 0 ||
        link_durably(copy_fd, dir_fd, id) < 0)
        return error_errno(err, "keep the disk that it started with");
    return 0;
}

void microvm_baseline_discard(struct engine *engine, const char *id)
{
    unlinkat(engine->baselines_fd, id, 0);
}

void microvm_baselines_keep_only(struct engine *engine, bool (*is_wanted)(void *context, const char *id),
                                 void *context)
{
    scoped_dir DIR *dir = open_dir_at(engine->baselines_fd, ".");
    for (struct dirent *entry; dir && (entry = next_entry(dir));)
        if (!is_wanted(context, entry->d_name))
            microvm_baseline_discard(engine, entry->d_name);
}

int baseline_open_disk(const struct engine_comparison *comparison, struct error *err)
{
    int fd = comparison->baseline_id
                 ? openat(comparison->engine->baselines_fd, comparison->baseline_id, O_RDONLY | O_CLOEXEC)
                 : fcntl(comparison->probe->origin_disk_fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0 && errno == ENOENT)
        return error_set(err, ENOTSUP, "the files of its parent were not kept");
    return fd < 0 ? error_errno(err, "open its parent's disk") : fd;
}
