/* When the server stops, its running sandboxes are paused, oldest first and a few at a time. One that cannot
 * be, or not before the deadline, is abandoned: it ends, and the next run recovers its files. */
#include "coppice/log.h"
#include "coppice/memory.h"
#include "core/sandbox/adoption.h"
#include "core/sandbox/change.h"
#include "core/sandbox/recovery.h"

/* More would only wait for a worker, parked, and all finish late. */
#define PAUSES_AT_ONCE 8

struct turn {
    struct stop *stop;
    struct sandbox *sandbox; /* held */
};

struct stop {
    struct core *core;
    uv_timer_t deadline;
    size_t count, begun, finished;
    struct turn turns[];
};

static void give_up(const struct turn *turn, const char *cause)
{
    struct sandbox *sandbox = turn->sandbox;
    if (!sandbox->runtime)
        return;
    scoped_free char *reason = xasprintf("the server stopped, and could not pause it: %s", cause);
    log_error("sandbox %s ended: %s", sandbox->id, reason);
    recovery_abandon(sandbox, reason);
}

static void on_deadline(uv_timer_t *timer)
{
    struct stop *stop = timer->data;
    scoped_free char *cause =
        xasprintf("its %lld s were over", (long long)stop->core->sandboxes->stop_seconds);
    for (size_t i = 0; i < stop->count; i++)
        give_up(&stop->turns[i], cause);
}

static void free_stop(uv_handle_t *timer)
{
    free(timer->data);
}

static void advance(struct stop *stop);

static void on_paused(void *context, const struct error *failure)
{
    struct turn *turn = context;
    if (failure)
        give_up(turn, failure->message);
    turn->stop->finished++;
    advance(turn->stop);
}

static void advance(struct stop *stop)
{
    while (stop->begun < stop->count && stop->begun - stop->finished < PAUSES_AT_ONCE) {
        struct turn *turn = &stop->turns[stop->begun++];
        struct sandbox *sandbox = turn->sandbox;
        struct error err = {0};
        struct operation *pause =
            sandbox->runtime ? sandbox_pause(sandbox, false, on_paused, turn, &err) : NULL;
        if (pause) {
            container_of(pause, struct change, operation)->is_for_stop = true;
        } else {
            give_up(turn, err.message);
            stop->finished++;
        }
    }
    if (stop->finished < stop->count)
        return;
    for (size_t i = 0; i < stop->count; i++)
        sandbox_release(stop->turns[i].sandbox);
    uv_close((uv_handle_t *)&stop->deadline, free_stop);
}

void sandboxes_stop(struct core *core, bool is_restarting)
{
    struct stop *stop = xcalloc(1, sizeof *stop + core->sandboxes->runtime_count * sizeof(struct turn));
    stop->core = core;
    sandboxes_for_each (sandbox, core) {
        if (!sandbox->runtime || (is_restarting && runtime_outlasts_server(sandbox->runtime)))
            continue;
        if (!core->sandboxes->stop_seconds) {
            sandbox_end(sandbox, NODE_ENDED, "the server stopped");
            continue;
        }
        sandbox_hold(sandbox);
        stop->turns[stop->count++] = (struct turn){stop, sandbox};
    }
    if (stop->count)
        log_info("stopping: running sandboxes to pause within %lld s: %zu; a second signal exits at once",
                 (long long)core->sandboxes->stop_seconds, stop->count);
    uv_timer_init(core->loop, &stop->deadline);
    stop->deadline.data = stop;
    uv_timer_start(&stop->deadline, on_deadline, (uint64_t)core->sandboxes->stop_seconds * 1000, 0);
    advance(stop);
}
