/* Where the engine's stored disks are, and how a start takes stock of them. */
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/param.h>

#define SMALLEST_DISK_BYTES (16 * MIB) /* for ext4 and its journal */

char *disk_path(const struct microvm *engine, const char *folder, const char *name)
{
    return xasprintf("%s/%s/%s/" DISK_NAME, engine->dir, folder, name);
}

char *baseline_path(const struct microvm *engine, const char *name)
{
    return xasprintf("%s/baselines/%.*s", engine->dir, (int)strcspn(name, "."), name);
}

/* Returns whether all were counted. */
static bool count_folder(const struct microvm *engine, const char *folder)
{
    scoped_free char *dir_path = xasprintf("%s/%s", engine->dir, folder);
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, dir_path);
    bool has_baselines = text_equal(folder, "baselines"), all_are_counted = true;
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        const char *name = entry->d_name;
        if (has_baselines && !text_equal(name + strcspn(name, "."), STORED_DISK_SUFFIX))
            continue;
        scoped_free char *path =
            has_baselines ? baseline_path(engine, name) : disk_path(engine, folder, name);
        struct error err;
        if (stored_disk_count(engine->layers, path, &err) < 0) {
            log_error("%s; the disks of earlier runs free no space until a start without it", err.message);
            all_are_counted = false;
        }
    }
    return dir && !errno && all_are_counted;
}

static int make_blank(struct microvm *engine, struct error *err)
{
    scoped_free char *path = xasprintf("%s/blank", engine->dir);
    if (assets_make_blank(engine->dir, "blank", engine->disk_bytes, err) < 0 ||
        stored_disk_load(engine->layers, path, &engine->blank_disk, err) < 0)
        return error_wrap(err, "make a blank disk");
    stored_disk_remove(engine->layers, path);
    return 0;
}

int disks_open(struct microvm *engine, uint64_t limit_bytes, struct error *err)
{
    if (limit_bytes && limit_bytes < SMALLEST_DISK_BYTES)
        return error_set(err, EINVAL, "--disk-mib must be at least %zu", SMALLEST_DISK_BYTES / MIB);
    engine->disk_bytes = limit_bytes ? MIN(limit_bytes, DISK_MAX_BYTES) : DISK_MAX_BYTES;
    /* What a start that was cut short left of its blank disk is not counted. */
    scoped_free char *stale = xasprintf("%s/blank" STORED_DISK_SUFFIX, engine->dir);
    if (remove_tree_at(AT_FDCWD, stale, err) < 0 || layers_open(engine->dir, &engine->layers, err) < 0)
        return error_result(err);
    static const char *const folders[] = {"snapshots", "remains", "baselines"};
    bool all_are_counted = true;
    for (size_t i = 0; i < ARRAY_LENGTH(folders); i++)
        all_are_counted &= count_folder(engine, folders[i]);
    layers_settle(engine->layers, all_are_counted);
    return make_blank(engine, err);
}
