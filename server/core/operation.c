#include "core/operation.h"

#include "coppice/memory.h"
#include "core/parts.h"

#include <stdlib.h>

struct deferred {
    struct list link;
    void (*function)(void *argument);
    void *argument;
};

struct deferrals {
    uv_idle_t idle;
    struct list calls;
};

static void free_handle(uv_handle_t *handle)
{
    free(handle);
}

void close_and_free(void *handle)
{
    uv_close(handle, free_handle);
}

void deferrals_open(struct core *core)
{
    core->deferrals = xcalloc(1, sizeof *core->deferrals);
    uv_idle_init(core->loop, &core->deferrals->idle);
    list_init(&core->deferrals->calls);
}

bool deferrals_are_pending(const struct core *core)
{
    return !list_is_empty(&core->deferrals->calls);
}

void deferrals_close(struct core *core)
{
    close_and_free(core->deferrals);
}

static void run_deferred(uv_idle_t *idle)
{
    struct deferrals *deferrals = (struct deferrals *)idle;
    for (struct deferred *call; (call = list_pop(&deferrals->calls, struct deferred, link));) {
        call->function(call->argument);
        free(call);
    }
    uv_idle_stop(idle);
}

void core_defer(struct core *core, void (*function)(void *argument), void *argument)
{
    struct deferred *call = xcalloc(1, sizeof *call);
    *call = (struct deferred){.function = function, .argument = argument};
    list_append(&core->deferrals->calls, &call->link);
    uv_idle_start(&core->deferrals->idle, run_deferred);
}

void *operation_new(size_t size, struct core *core, const struct operation_type *type, void *context)
{
    static const struct operation_type plain;
    struct operation *operation = xcalloc(1, size);
    *operation = (struct operation){.type = type ? type : &plain, .core = core, .context = context};
    return operation;
}

static void release(void *argument)
{
    struct operation *operation = argument;
    list_remove(&operation->link);
    free(operation);
}

bool operation_end(struct operation *operation)
{
    bool callback_due = !operation->silent;
    if (!operation->released)
        core_defer(operation->core, release, operation);
    operation->silent = operation->released = true;
    return callback_due;
}

void operation_cancel(struct operation *operation)
{
    if (!operation || operation->silent)
        return;
    operation->silent = true;
    if (operation->type->on_cancel)
        operation->type->on_cancel(operation);
}

static void set_paused(struct operation *operation, bool paused)
{
    if (!operation || operation->silent || operation->paused == paused)
        return;
    operation->paused = paused;
    if (operation->type->on_pause_change)
        operation->type->on_pause_change(operation);
}

void operation_pause(struct operation *operation)
{
    set_paused(operation, true);
}

void operation_resume(struct operation *operation)
{
    set_paused(operation, false);
}
