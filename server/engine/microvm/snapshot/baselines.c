/* baselines/ID is the stored disk that a sandbox started with. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

bool baseline_exists(const struct microvm *engine, const char *id)
{
    scoped_free char *path = baseline_path(engine, id);
    return stored_disk_exists(path);
}

static int not_kept(struct error *err)
{
    return error_set(err, ENOTSUP, "the files of its parent were not kept");
}

int microvm_baseline_keep(const struct microvm_probe *probe, const char *id, struct error *err)
{
    if (baseline_exists(probe->engine, id))
        return 0;
    if (!probe->origin_disk)
        return not_kept(err);
    scoped_free char *path = baseline_path(probe->engine, id);
    if (stored_disk_save(probe->engine->layers, path, probe->origin_disk, err) < 0)
        return error_wrap(err, "keep the disk that it started with");
    return 0;
}

void microvm_baseline_discard(struct microvm *engine, const char *id)
{
    scoped_free char *path = baseline_path(engine, id);
    stored_disk_remove(engine->layers, path);
}

int baseline_load(const struct microvm_comparison *comparison, struct disk_map **ret, struct error *err)
{
    if (!*comparison->baseline_id) {
        if (!comparison->probe->origin_disk)
            return not_kept(err);
        *ret = map_copy(comparison->probe->origin_disk);
        return 0;
    }
    scoped_free char *path = baseline_path(comparison->engine, comparison->baseline_id);
    int r = stored_disk_load(comparison->engine->layers, path, ret, err);
    return r == -ENOENT ? not_kept(err) : r;
}
