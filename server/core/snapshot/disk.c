/* The reserve: free space that is kept for the database. Engines keep each sandbox's own limit. */
#include "core/snapshot/disk.h"
#include "coppice/buffer.h"
#include "coppice/memory.h"
#include "core/parts.h"

#include <inttypes.h>
#include <sys/param.h>
#include <sys/statvfs.h>

#define DEFAULT_RESERVE_BYTES (1024 * MIB)
#define SMALL_DISK_SHARE 20

int disk_open(struct core *core, const struct core_config *config, struct error *err)
{
    core->disk = xcalloc(1, sizeof *core->disk);
    struct statvfs disk;
    if (statvfs(config->data_dir, &disk) < 0)
        return error_errno(err, "read the free space in %s", config->data_dir);
    uint64_t fitting_bytes = MIN(DEFAULT_RESERVE_BYTES, disk.f_blocks * disk.f_frsize / SMALL_DISK_SHARE);
    core->disk->reserve_bytes = config->reserve_mib < 0 ? fitting_bytes : (uint64_t)config->reserve_mib * MIB;
    /* New sandboxes and snapshots are refused well before those that run notice. */
    core->limits.reserve_bytes = core->disk->reserve_bytes / 2;
    storage_open(&core->disk->storage, config->storage_bytes);
    return 0;
}

/* The file systems that can hold a data folder answer from memory. */
uint64_t disk_free_bytes(const struct core *core)
{
    struct statvfs disk;
    if (fstatvfs(core->data_fd, &disk) < 0)
        return 0;
    /* A disk with a tenth of its inodes left is at most a tenth free. Btrfs reports none. */
    double inode_share = disk.f_files ? (double)disk.f_favail / (double)disk.f_files : 1;
    return MIN(disk.f_bavail, (uint64_t)(inode_share * (double)disk.f_blocks)) * disk.f_frsize;
}

int disk_check_reserve(const struct core *core, struct error *err)
{
    uint64_t free_bytes = disk_free_bytes(core);
    if (free_bytes >= core->disk->reserve_bytes)
        return 0;
    return error_set(err, ENOSPC,
                     "the server's disk has %" PRIu64 " MiB free, and %" PRIu64
                     " MiB are kept for its database (--reserve-mib); delete snapshots or end sandboxes",
                     free_bytes / MIB, core->disk->reserve_bytes / MIB);
}
