/* baselines/ID is the stored disk that a sandbox started with. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

bool baseline_exists(const struct engine *engine, const char *id)
{
    scoped_free char *path = baseline_path(engine, id);
    return stored_disk_exists(path);
}

static int not_kept(struct error *err)
{
    return error_set(err, ENOTSUP, "the files of its parent were not kept");
}

int microvm_baseline_keep(const struct engine_probe *probe, const char *id, struct error *err)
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

void microvm_baseline_discard(struct engine *engine, const char *id)
{
    scoped_free char *path = baseline_path(engine, id);
    stored_disk_remove(engine->layers, path);
}

void microvm_baselines_keep_only(struct engine *engine, bool (*is_wanted)(void *context, const char *id),
                                 void *context)
{
    scoped_dir DIR *dir = open_dir_at(engine->baselines_fd, ".");
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        scoped_free char *id = xstrndup(entry->d_name, strcspn(entry->d_name, "."));
        if (is_wanted(context, id))
            continue;
        microvm_baseline_discard(engine, id);
        unlinkat(engine->baselines_fd, entry->d_name, 0); /* a draft */
    }
}

int baseline_load(const struct engine_comparison *comparison, struct disk_map **ret, struct error *err)
{
    if (!comparison->baseline_id) {
        if (!comparison->probe->origin_disk)
            return not_kept(err);
        *ret = map_copy(comparison->probe->origin_disk);
        return 0;
    }
    scoped_free char *path = baseline_path(comparison->engine, comparison->baseline_id);
    int r = stored_disk_load(comparison->engine->layers, path, ret, err);
    return r == -ENOENT ? not_kept(err) : r;
}
