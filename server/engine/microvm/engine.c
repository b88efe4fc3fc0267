#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>

/* What a monitor may use besides its guest's RAM. */
#define MONITOR_MEMORY_BYTES (512 * MIB)
#define MONITOR_THREADS 256

static int open_folder(const char *dir, const char *name, struct error *err)
{
    scoped_free char *path = xasprintf("%s/%s", dir, name);
    if (make_directories(path, 0700, err) < 0)
        return -1;
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        error_describe_errno(err, "open %s", path);
    return fd;
}

int microvm_open(const char *dir, const struct limits *limits, struct microvm **ret, struct error *err)
{
    struct microvm *engine = xcalloc(1, sizeof *engine);
    engine->dir = xstrdup(dir);
    engine->snapshots_fd = engine->sandboxes_fd = engine->baselines_fd = -1;
    engine->remains = REMAINS_CLOSED;
    engine->reserve_bytes = limits->reserve_bytes;
    engine->ram_bytes = limits->memory_bytes;
    engine->cgroups = cgroups_open(&(struct limits){.memory_bytes = engine->ram_bytes + MONITOR_MEMORY_BYTES,
                                                    .millicpus = limits->millicpus,
                                                    .processes = MONITOR_THREADS},
                                   NULL);
    if ((engine->snapshots_fd = open_folder(engine->dir, "snapshots", err)) < 0 ||
        remains_open(engine->dir, NULL, NULL, &engine->remains, err) < 0 ||
        (engine->sandboxes_fd = open_folder(engine->dir, "sandboxes", err)) < 0 ||
        (engine->baselines_fd = open_folder(engine->dir, "baselines", err)) < 0 ||
        disks_open(engine, limits->disk_bytes, err) < 0 || snapshots_remove_drafts(engine, err) < 0 ||
        platform_choose(engine->dir, &engine->platform, err) < 0) {
        microvm_close(engine);
        return error_result(err);
    }
    log_info("microvm: %s", engine->platform.description);
    *ret = engine;
    return 0;
}

void microvm_close(struct microvm *engine)
{
    cgroups_close(engine->cgroups);
    platform_free(&engine->platform);
    map_free(engine->blank_disk);
    layers_close(engine->layers);
    close_fd(&engine->snapshots_fd);
    close_fd(&engine->sandboxes_fd);
    close_fd(&engine->baselines_fd);
    remains_close(&engine->remains);
    free(engine->dir);
    free(engine);
}
