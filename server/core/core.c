/* Start-up and shutdown. */
#include "coppice/log.h"
#include "coppice/memory.h"
#include "core/build/builds.h"
#include "core/deletions.h"
#include "core/inquiry.h"
#include "core/lineage/journal.h"
#include "core/reconcile.h"
#include "core/sandbox/adoption.h"
#include "core/sandbox/pool.h"
#include "core/snapshot/disk.h"
#include "core/snapshot/stock.h"
#include "store/trail.h"

#include <fcntl.h>
#include <sys/file.h>

#define MAX_RESTORE_THREADS 64
/* These mostly wait for the disk or the kernel. */
#define CAPTURE_THREADS 16
#define TEARDOWN_THREADS 4
#define LOCK_ATTEMPTS 250
#define LOCK_INTERVAL_US 20000

struct closing {
    uv_prepare_t check;
    struct core *core;
    bool leaves_sandboxes;
    done_callback *done;
    void *context;
};

static int lock_data_dir(const char *data_dir, int *ret_fd, struct error *err)
{
    scoped_free char *path = xasprintf("%s/lock", data_dir);
    scoped_fd int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        return error_errno(err, "open %s", path);
    /* A child that a killed server was starting has its descriptors for a moment longer. */
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
        if (flock(fd, LOCK_EX | LOCK_NB) == 0) {
            *ret_fd = take_fd(&fd);
            return 0;
        }
        if (errno != EWOULDBLOCK)
            return error_errno(err, "lock %s", path);
        if (!attempt)
            log_info("waiting for the lock on %s", data_dir);
        usleep(LOCK_INTERVAL_US);
    }
    return error_set(err, EBUSY, "another server is using %s; stop it, or choose another --data folder",
                     data_dir);
}

static void open_workers(struct core *core)
{
    size_t threads = 2 * (size_t)uv_available_parallelism();
    core->restore_threads = threads < MAX_RESTORE_THREADS ? threads : MAX_RESTORE_THREADS;
    core->restores = workers_open(core->loop, "restore", core->restore_threads);
    core->captures = workers_open(core->loop, "capture", CAPTURE_THREADS);
    core->teardowns = workers_open(core->loop, "teardown", TEARDOWN_THREADS);
    core->deletions = workers_open(core->loop, "deletion", 1);
    inquiries_open(core);
    deferrals_open(core);
}

/* All that can fail. */
static int open_parts(struct core *core, const struct core_config *config, int *ret_deletions_fd,
                      struct error *err)
{
    const char *data_dir = config->data_dir;
    if (disk_open(core, config, err) < 0)
        return error_result(err);
    if ((core->data_fd = open(data_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return error_errno(err, "open %s", data_dir);
    /* The lock comes first, since the engine clears away whatever it finds. */
    if (lock_data_dir(data_dir, &core->lock_fd, err) < 0)
        return error_result(err);
    *ret_deletions_fd = deletions_begin(core);
    if (sandboxes_open(core, config, err) < 0 || store_open(core->loop, data_dir, &core->store, err) < 0 ||
        engines_open(data_dir, &core->limits, err) < 0)
        return error_result(err);
    if (engine_shortfall())
        log_info("%s", engine_shortfall());
    if (tree_open(core, err) < 0 || network_open(core, &config->network, err) < 0 ||
        trail_open(core->loop, data_dir, config->audit_days, &core->trail, err) < 0)
        return error_result(err);
    return builds_open(core, config, err);
}

static void close_parts(struct core *core)
{
    sandboxes_close(core);
    builds_close(core);
    egress_close(core->egress);
    engines_close();
    trail_close(take_pointer(&core->trail));
    if (core->store)
        store_close(core->store);
    tree_close(core);
    free(core->disk);
    close_fd(&core->data_fd);
    close_fd(&core->lock_fd);
}

int core_open(uv_loop_t *loop, const struct core_config *config, struct core **ret, struct error *err)
{
    scoped_free struct core *core = xcalloc(1, sizeof *core);
    *core = (struct core){.loop = loop, .data_fd = -1, .lock_fd = -1, .limits = config->limits};
    scoped_fd int deletions_fd = -1;
    if (open_parts(core, config, &deletions_fd, err) < 0) {
        close_parts(core);
        return error_result(err);
    }
    open_workers(core);
    snapshots_open(core);
    reconciler_open(core, config);
    stock_open(core, config);
    core->pools = pools_open(core, config->pools);
    *ret = take_pointer(&core);
    return 0;
}

bool core_is_ready(const struct core *core)
{
    return core->ready && !core->closing;
}

const struct limits *core_limits(const struct core *core)
{
    return &core->limits;
}

uv_loop_t *core_loop(struct core *core)
{
    return core->loop;
}

static void on_closed(uv_handle_t *check)
{
    scoped_free struct closing *closing = (struct closing *)check;
    if (closing->done)
        closing->done(closing->context, NULL);
    free(closing->core);
}

static bool is_quiet(struct core *core)
{
    return !core->sandboxes->runtime_count && !core->stock->building && !core->transfer_count &&
           !builds_are_pending(core) && !workers_pending(core->restores) &&
           !workers_pending(core->captures) && !workers_pending(core->teardowns) &&
           !workers_pending(core->deletions) && !inquiries_are_pending(core) &&
           !deferrals_are_pending(core) && store_drain(core->store) && trail_drain(core->trail);
}

/* Runs each time the loop is about to wait, until nothing is left under way. */
static void close_when_quiet(uv_prepare_t *check)
{
    struct closing *closing = (struct closing *)check;
    struct core *core = closing->core;
    if (closing->leaves_sandboxes)
        sandboxes_leave(core);
    if (!is_quiet(core))
        return;
    reconciler_close(core);
    inquiries_close(core);
    deferrals_close(core);
    stock_close(core);
    workers_close(core->restores);
    workers_close(core->teardowns);
    workers_close(core->deletions);
    snapshots_close(core);
    close_parts(core);
    /* Last, in case the engine tied a process to the life of the thread that started it. */
    workers_close(core->captures);
    uv_close((uv_handle_t *)check, on_closed);
}

void core_close(struct core *core, bool is_restarting, done_callback *done, void *context)
{
    struct closing *closing = xcalloc(1, sizeof *closing);
    *closing =
        (struct closing){.core = core, .leaves_sandboxes = is_restarting, .done = done, .context = context};
    core->closing = true;
    stock_stop(core);
    pools_close(take_pointer(&core->pools));
    builds_stop(core);
    reconciler_stop(core);
    uv_timer_stop(&core->snapshots->cooling);
    sandboxes_stop(core, is_restarting);
    uv_prepare_init(core->loop, &closing->check);
    uv_prepare_start(&closing->check, close_when_quiet);
}
