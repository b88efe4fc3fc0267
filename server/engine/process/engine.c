#include "coppice/egress.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/overlay/view.h"
#include "engine/process/files/attributes.h"
#include "engine/process/migration/migration.h"
#include "engine/process/shared/kernel/processor.h"

#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

static int open_folder(const struct engine *engine, const char *name, int *ret_fd, struct error *err)
{
    scoped_free char *path = xasprintf("%s/%s", engine->dir, name);
    int r = make_directories(path, 0700, err);
    if (r == 0 && (*ret_fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return error_errno(err, "open %s", path);
    return r;
}

/* The slots that the last server had in stock are removed later, while this one is idle. */
static bool cgroup_stays(void *context, const char *name)
{
    const struct engine *engine = context;
    return survivors_include(context, name) || faccessat(engine->slots_fd, name, F_OK, 0) == 0;
}

/* A daemon that keeps no sandbox gives way to this release's. */
static int open_files_and_cgroups(struct engine *engine, const struct limits *limits, struct error *err)
{
    struct cgroup_trees inherited = {0};
    if (files_attach(engine->dir, &engine->files, &inherited, err) < 0 ||
        (engine->files && survivors_find(engine, err) < 0)) {
        engine->sandbox_count++; /* whatever runs is left as it is */
        return error_result(err);
    }
    if (!engine->survivors.count) {
        files_stop(take_pointer(&engine->files));
        cgroup_trees_close(&inherited);
    }
    engine->cgroups = cgroups_open(limits, &inherited);
    cgroups_keep_only(engine->cgroups, cgroup_stays, engine);
    if (host_check(engine, err) < 0 ||
        (!engine->files && files_start(engine->dir, engine->cgroups, &engine->files, err) < 0))
        return error_result(err);
    return files_deposit(engine->files, engine->cgroups, err);
}

static int open_folders(struct engine *engine, const char *data_dir, const struct limits *limits,
                        struct error *err)
{
    scoped_free char *dir = xasprintf("%s/engine", data_dir);
    scoped_free char *jail = xasprintf("%s/jail", dir);
    scoped_free char *released_slots = xasprintf("%s/berths", dir);
    int r;
    if ((r = make_directories(jail, 0700, err)) < 0 ||
        (r = remove_tree_at(AT_FDCWD, released_slots, err)) < 0)
        return r;
    if (!(engine->dir = realpath(dir, NULL)))
        return error_errno(err, "resolve %s", dir);
    if ((r = open_folder(engine, "slots", &engine->slots_fd, err)) < 0 ||
        (r = open_files_and_cgroups(engine, limits, err)) < 0 ||
        (r = remains_open(dir, survivors_include, engine, &engine->remains, err)) < 0 ||
        (r = open_folder(engine, "objects", &engine->objects_fd, err)) < 0 ||
        (r = open_folder(engine, "baselines", &engine->baselines_fd, err)) < 0 ||
        (r = open_folder(engine, "snapshots", &engine->snapshots_fd, err)) < 0)
        return r;
    return open_folder(engine, "sandboxes", &engine->sandboxes_fd, err);
}

int process_engine_open(const char *data_dir, const struct limits *limits, struct engine **ret,
                        struct error *err)
{
    struct engine *engine = xcalloc(1, sizeof *engine);
    engine->objects_fd = engine->snapshots_fd = engine->baselines_fd = engine->slots_fd =
        engine->sandboxes_fd = -1;
    engine->agent_program_fd = engine->zygote_program_fd = engine->filter_fd = engine->nesting_filter_fd = -1;
    marks_use_prefix(overlay_prefix());
    /* A forkserver spends part of each restore waiting for the kernel, so two of them keep a processor busy.
     */
    engine->forkservers = (unsigned)MIN(2 * processor_count(), ZYGOTE_MAX_FORKSERVERS);
    engine->remains = REMAINS_CLOSED;
    pthread_mutex_init(&engine->objects_lock, NULL);
    pthread_mutex_init(&engine->bases_lock, NULL);
    pthread_mutex_init(&engine->baselines_lock, NULL);
    engine->migration_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    list_init(&engine->bases);
    engine->disk_bytes = limits->disk_bytes;
    engine->reserve_bytes = limits->reserve_bytes;

    int r;
    if ((r = open_folders(engine, data_dir, limits, err)) < 0 ||
        (r = engine->agent_program_fd = program_open_agent(err)) < 0 ||
        (r = engine->zygote_program_fd = program_open_zygote(err)) < 0 ||
        (!engine_options()->forbids_nesting && (r = supervisor_start(&engine->supervisor, err)) < 0) ||
        (r = filters_compile(engine, err)) < 0 || (r = snapshots_scan(engine, err)) < 0 ||
        (r = baselines_scan(engine, err)) < 0 || (r = remains_scan(engine, err)) < 0 ||
        (r = objects_remove_unused(engine, err)) < 0 || (r = slots_open(engine, &engine->slots, err)) < 0 ||
        (r = memory_watch_start(engine, &engine->memory_watch, err)) < 0 ||
        (r = survivors_confine(engine, err)) < 0) {
        process_engine_close(engine);
        return r;
    }
    snapshots_migrate(engine);
    *ret = engine;
    return 0;
}

int process_engine_enable_links(struct engine *engine, struct error *err)
{
    int r = egress_check_host(err);
    engine->makes_links = r == 0;
    return r < 0 ? r : survivors_reopen_links(engine, err);
}

const char *process_engine_shortfall(const struct engine *engine)
{
    return cgroups_shortfall(engine->cgroups);
}

bool process_engine_can_shrink(const struct engine *engine)
{
    return cgroups_can_shrink(engine->cgroups);
}

void process_engine_close(struct engine *engine)
{
    memory_watch_stop(engine->memory_watch);
    slots_close(engine->slots);
    bases_remove_all(engine);
    if (engine->sandbox_count)
        return;
    supervisor_stop(engine->supervisor);
    files_stop(engine->files);
    cgroups_close(engine->cgroups);
    conversions_forget(engine);
    objects_forget(engine);
    pthread_mutex_destroy(&engine->objects_lock);
    pthread_mutex_destroy(&engine->bases_lock);
    close_fd(&engine->objects_fd);
    close_fd(&engine->snapshots_fd);
    close_fd(&engine->baselines_fd);
    close_fd(&engine->slots_fd);
    close_fd(&engine->sandboxes_fd);
    close_fd(&engine->agent_program_fd);
    close_fd(&engine->zygote_program_fd);
    close_fd(&engine->filter_fd);
    close_fd(&engine->nesting_filter_fd);
    remains_close(&engine->remains);
    free(engine->survivors.rows);
    free(engine->dir);
    free(engine);
}
