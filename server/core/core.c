/* Start-up and shutdown. */
#include "coppice/image.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "core/state.h"
#include "store/trail.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>

#define MAX_RESTORE_THREADS 64
/* These mostly wait for the disk or the kernel. */
#define CAPTURE_THREADS 16
#define TEARDOWN_THREADS 4
/* Its channel, its link, the engine's handles and a client's connection. */
#define DESCRIPTORS_PER_SANDBOX 5
#define SPARE_DESCRIPTORS 512
#define UPKEEP_PERIOD_MS 2000
#define LOCK_ATTEMPTS 250
#define LOCK_INTERVAL_US 20000

void make_id(char prefix, char out[static ID_LENGTH + 1])
{
    /* Its length divides 256, so its letters are equally likely. */
    static const char alphabet[] = "0123456789abcdefghjkmnpqrstvwxyz";
    if (uv_random(NULL, NULL, out, ID_LENGTH, 0, NULL) < 0)
        abort();
    for (size_t i = 1; i < ID_LENGTH; i++)
        out[i] = alphabet[(unsigned char)out[i] % (sizeof alphabet - 1)];
    out[0] = prefix;
    out[ID_LENGTH] = '\0';
}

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

static size_t sandboxes_that_fit(size_t wanted)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0 || limit.rlim_cur <= SPARE_DESCRIPTORS)
        return 0;
    rlim_t count = (limit.rlim_cur - SPARE_DESCRIPTORS) / DESCRIPTORS_PER_SANDBOX;
    return count < wanted ? count : wanted;
}

static void keep_up(uv_timer_t *timer)
{
    retention_apply_if_due(timer->data);
    recovery_expire(timer->data);
    paused_keep_up(timer->data);
    ports_keep_up(timer->data);
    usage_start_round(timer->data);
}

static void start_workers_and_handles(struct core *core)
{
    size_t threads = 2 * (size_t)uv_available_parallelism();
    core->restore_threads = threads < MAX_RESTORE_THREADS ? threads : MAX_RESTORE_THREADS;
    core->restores = workers_open(core->loop, "restore", core->restore_threads);
    core->captures = workers_open(core->loop, "capture", CAPTURE_THREADS);
    core->images = workers_open(core->loop, "image", LAYER_COUNT - 1);
    core->teardowns = workers_open(core->loop, "teardown", TEARDOWN_THREADS);
    inquiries_open(core);
    uv_idle_init(core->loop, &core->run_deferred);
    uv_idle_init(core->loop, &core->feed_catch_up);
    core->feed_catch_up.data = core;
    uv_timer_init(core->loop, &core->cooling);
    uv_timer_init(core->loop, &core->upkeep);
    uv_timer_start(&core->upkeep, keep_up, 0, UPKEEP_PERIOD_MS);
    uv_prepare_init(core->loop, &core->closing_check);
    core->run_deferred.data = core->cooling.data = core->upkeep.data = core->closing_check.data = core;
}

static int open_parts(struct core *core, const char *data_dir, struct error *err)
{
    if ((core->data_fd = open(data_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return error_errno(err, "open %s", data_dir);
    /* The lock comes first, since the engine clears away whatever it finds. */
    if (lock_data_dir(data_dir, &core->lock_fd, err) < 0 || tokens_load_secret(core, data_dir, err) < 0 ||
        store_open(core->loop, data_dir, &core->store, err) < 0 ||
        engine_open(data_dir, &core->limits, &core->engine, err) < 0)
        return error_result(err);
    if (engine_shortfall(core->engine))
        log_info("%s", engine_shortfall(core->engine));
    return tree_load(core, err);
}

int core_open(uv_loop_t *loop, const struct core_config *config, struct core **ret, struct error *err)
{
    struct core *core = xcalloc(1, sizeof *core);
    core->loop = loop;
    core->data_fd = core->lock_fd = -1;
    core->limits = config->limits;
    core->max_sandboxes = sandboxes_that_fit(config->max_sandboxes);
    core->retention_days = config->retention_days;
    core->stop_seconds = config->stop_seconds;
    core->recovery_hours = config->recovery_hours;
    core->on_ready = config->on_ready;
    core->ready_context = config->context;
    list_init(&core->deferred);
    list_init(&core->tree.nodes);
    list_init(&core->tree.evictable);
    list_init(&core->feeds);
    list_init(&core->feed_turns);
    list_init(&core->lagging_feeds);
    list_init(&core->sandboxes);
    list_init(&core->put_off_discards);
    list_init(&core->snapshots);

    if (disk_open(core, config, err) < 0 || open_parts(core, config->data_dir, err) < 0 ||
        network_open(core, &config->network, err) < 0 ||
        trail_open(loop, config->data_dir, config->audit_days, &core->trail, err) < 0 ||
        builds_open(core, config, err) < 0) {
        trail_close(core->trail);
        egress_close(core->egress);
        builds_close(core);
        tree_free(core);
        if (core->engine)
            engine_close(core->engine);
        if (core->store)
            store_close(core->store);
        close_fd(&core->data_fd);
        close_fd(&core->lock_fd);
        free(core);
        return error_result(err);
    }
    start_workers_and_handles(core);
    tombstones_load(core);
    paused_load(core);
    baselines_load(core);
    recovery_load(core);
    snapshots_load(core);
    core->cache_dir = xstrdup(config->cache_dir);
    core->packages = config->packages ? xstrdup(config->packages) : NULL;
    templates_build(core);
    core->pools = pools_open(core, config->pools);
    *ret = core;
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

bool core_can_size_sandboxes(const struct core *core)
{
    return engine_can_shrink(core->engine);
}

uv_loop_t *core_loop(struct core *core)
{
    return core->loop;
}

static void on_handle_closed(uv_handle_t *handle)
{
    struct core *core = handle->data;
    handle->data = NULL;
    if (core->run_deferred.data || core->feed_catch_up.data || core->cooling.data || core->upkeep.data ||
        core->closing_check.data)
        return;
    if (core->on_closed)
        core->on_closed(core->closed_context, NULL);
    free(core);
}

/* Runs each time the loop is about to wait, until nothing is left under way. */
static void close_when_quiet(uv_prepare_t *check)
{
    struct core *core = check->data;
    if (core->sandbox_count || core->building || core->transfer_count || builds_are_pending(core) ||
        workers_pending(core->restores) || workers_pending(core->captures) ||
        workers_pending(core->teardowns) || inquiries_are_pending(core) || !list_is_empty(&core->deferred) ||
        !store_drain(core->store) || !trail_drain(core->trail))
        return;

    inquiries_close(core);
    workers_close(core->images);
    workers_close(core->restores);
    workers_close(core->teardowns);
    paused_close(core);
    snapshots_close(core);
    builds_close(core);
    free(core->cache_dir);
    free(core->packages);
    free(core->image_dir);
    egress_close(core->egress);
    engine_close(core->engine);
    /* Last, in case the engine tied a process to the life of the thread that started it. */
    workers_close(core->captures);
    trail_close(take_pointer(&core->trail));
    store_close(core->store);
    sequence_close(core);
    tree_free(core);
    close_fd(&core->data_fd);
    close_fd(&core->lock_fd);
    uv_close((uv_handle_t *)&core->run_deferred, on_handle_closed);
    uv_close((uv_handle_t *)&core->feed_catch_up, on_handle_closed);
    uv_close((uv_handle_t *)&core->upkeep, on_handle_closed);
    uv_close((uv_handle_t *)&core->cooling, on_handle_closed);
    uv_close((uv_handle_t *)&core->closing_check, on_handle_closed);
}

void core_close(struct core *core, done_callback *done, void *context)
{
    core->closing = true;
    core->on_ready = NULL;
    core->on_closed = done;
    core->closed_context = context;
    if (core->building)
        image_cancel();
    pools_close(take_pointer(&core->pools));
    builds_stop(core);
    uv_timer_stop(&core->cooling);
    uv_timer_stop(&core->upkeep);
    sandboxes_stop(core);
    uv_prepare_start(&core->closing_check, close_when_quiet);
}
