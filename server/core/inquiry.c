#include "core/inquiry.h"
#include "coppice/memory.h"
#include "core/sandbox/runtime.h"

static const char *const pool_names[INQUIRY_KINDS] = {
    [INQUIRY_QUERY] = "queries",
    [INQUIRY_DIFF] = "diffs",
    [INQUIRY_USAGE] = "measurements",
};

void inquiries_open(struct core *core)
{
    core->inquiries = xcalloc(INQUIRY_KINDS, sizeof *core->inquiries);
    for (size_t i = 0; i < INQUIRY_KINDS; i++)
        core->inquiries[i].workers = workers_open(core->loop, pool_names[i], INQUIRY_THREADS);
}

bool inquiries_are_pending(const struct core *core)
{
    for (size_t i = 0; i < INQUIRY_KINDS; i++)
        if (core->inquiries[i].count)
            return true;
    return false;
}

void inquiries_close(struct core *core)
{
    for (size_t i = 0; i < INQUIRY_KINDS; i++)
        workers_close(core->inquiries[i].workers);
    free(core->inquiries);
}

static void on_cancel(struct operation *operation)
{
    ((struct inquiry *)operation)->cancelled = true;
}

void *inquiry_new(size_t size, struct core *core, enum inquiry_kind kind, const struct inquiry_type *type,
                  void *context, struct error *err)
{
    struct inquiry_pool *pool = &core->inquiries[kind];
    if (pool->count >= INQUIRY_MAX_WAITING) {
        error_describe(err, EAGAIN, "%d %s are already waiting", INQUIRY_MAX_WAITING, pool_names[kind]);
        return NULL;
    }
    static const struct operation_type operation_type = {.on_cancel = on_cancel};
    struct inquiry *inquiry = operation_new(size, core, &operation_type, context);
    inquiry->type = type;
    inquiry->pool = pool;
    pool->count++;
    return inquiry;
}

void inquiry_aim(struct inquiry *inquiry, struct sandbox *sandbox)
{
    sandbox_hold(sandbox);
    inquiry->sandbox = sandbox;
    inquiry->epoch = sandbox->info.epoch;
    inquiry->probe = sandbox->runtime ? engine_probe_open(sandbox->runtime->engine) : NULL;
}

static void run(void *job)
{
    struct inquiry *inquiry = job;
    struct error err;
    if (inquiry->cancelled)
        error_describe(&inquiry->failure, ECANCELED, "it was cancelled");
    else if (!inquiry->failure.code && inquiry->type->run(inquiry, &err) < 0)
        inquiry->failure = err;
    if (inquiry->probe)
        engine_probe_close(inquiry->probe);
}

static void finish(void *job)
{
    struct inquiry *inquiry = job;
    const struct sandbox *sandbox = inquiry->sandbox;
    inquiry->pool->count--;
    if (sandbox && (sandbox->end_reason || sandbox->info.epoch != inquiry->epoch))
        sandbox_describe_end(sandbox, &inquiry->failure);
    bool wanted = operation_end(&inquiry->operation);
    inquiry->type->finish(inquiry, wanted, inquiry->failure.code ? &inquiry->failure : NULL);
    if (inquiry->sandbox)
        sandbox_release(inquiry->sandbox);
}

void inquiry_submit(struct inquiry *inquiry)
{
    workers_submit(inquiry->pool->workers, run, finish, inquiry);
}
