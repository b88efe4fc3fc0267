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

int microvm_open(const char *data_dir, const struct limits *limits, struct engine **ret, struct error *err)
{
    if (process_engine_has_survivors(data_dir))
        return error_set(err, EBUSY,
                         "sandboxes of the process engine still run in %s; start and stop a server "
                         "with that engine first",
                         data_dir);
    struct engine *engine = xcalloc(1, sizeof *engine);
    engine->dir = xasprintf("%s/microvm", data_dir);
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
        return error_wrap(err, "the microvm engine cannot start");
    }
    log_info("microvm: %s", engine->platform.description);
    *ret = engine;
    return 0;
}

const char *microvm_shortfall(const struct engine *engine)
{
    return cgroups_shortfall(engine->cgroups);
}

/* A guest's RAM is part of its snapshot. */
bool microvm_can_shrink(const struct engine *engine)
{
    (void)engine;
    return false;
}

int microvm_sandbox_shrink(struct engine_sandbox *sandbox, struct sandbox_size size, struct error *err)
{
    (void)sandbox, (void)size, (void)err;
    return 0;
}

int microvm_enable_links(struct engine *engine, struct error *err)
{
    (void)err;
    engine->makes_links = true;
    return 0;
}

/* The server itself serves a machine's disks. */
struct engine_sandbox *microvm_take_survivor(struct engine *engine, char *id, size_t id_size,
                                             int *ret_channel_fd)
{
    (void)engine, (void)id_size;
    *id = '\0';
    *ret_channel_fd = -1;
    return NULL;
}

void microvm_close(struct engine *engine)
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
