/* A running sandbox ends or pauses at its deadline. */
#include "coppice/clock.h"
#include "coppice/log.h"
#include "core/sandbox/runtime.h"

#include <sys/param.h>

#define AUTO_PAUSE_RETRY_MS 60000

/* Killing it would lose what its owner asked to keep, so after a failure it runs on. */
static void on_auto_paused(void *context, const struct error *failure)
{
    struct sandbox *sandbox = context;
    if (failure && sandbox->runtime) {
        log_error("%s; it runs on for %d s", failure->message, AUTO_PAUSE_RETRY_MS / 1000);
        if (sandbox->info.ends_at_ms < unix_time_ms() + AUTO_PAUSE_RETRY_MS)
            sandbox_set_timeout(sandbox, AUTO_PAUSE_RETRY_MS);
    }
    sandbox_release(sandbox);
}

static void on_deadline(uv_timer_t *timer)
{
    struct sandbox *sandbox = container_of(timer, struct runtime, deadline)->sandbox;
    /* The last change arms the timer again. */
    if (sandbox_is_changing(sandbox))
        return;
    if (!sandbox->info.spec.lifecycle.auto_pause) {
        sandbox_end(sandbox, NODE_ENDED, "timed out");
        return;
    }
    struct error err;
    sandbox_hold(sandbox);
    if (!sandbox_auto_pause(sandbox, on_auto_paused, sandbox, &err))
        on_auto_paused(sandbox, &err);
}

void sandbox_arm_deadline(struct sandbox *sandbox)
{
    int64_t left_ms = sandbox->info.ends_at_ms - unix_time_ms();
    if (sandbox->runtime && sandbox->info.ends_at_ms)
        uv_timer_start(&sandbox->runtime->deadline, on_deadline, (uint64_t)MAX(left_ms, 0), 0);
}

void sandbox_set_timeout(struct sandbox *sandbox, int64_t timeout_ms)
{
    if (!sandbox->runtime)
        return;
    sandbox->info.ends_at_ms = unix_time_ms() + MIN(MAX(timeout_ms, 0), SANDBOX_MAX_TIMEOUT_MS);
    sandbox_arm_deadline(sandbox);
    sandbox_store(sandbox);
}
