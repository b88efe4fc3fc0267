#include "core/inspect/usage.h"

#include "coppice/clock.h"
#include "coppice/lineage.h"
#include "coppice/store.h"
#include "core/inquiry.h"
#include "core/sandbox/runtime.h"

#define ROUND_US 20000

struct measurement {
    struct inquiry inquiry;
    usage_callback *done;
    bool is_sample;
    struct usage usage;
};

static int run(struct inquiry *inquiry, struct error *err)
{
    return engine_measure(inquiry->probe, &((struct measurement *)inquiry)->usage, err);
}

static void finish(struct inquiry *inquiry, bool wanted, const struct error *failure)
{
    struct measurement *job = (struct measurement *)inquiry;
    if (!failure) {
        store_record_usage(inquiry->operation.core->store, inquiry->sandbox->id, &job->usage);
        inquiry->sandbox->samples.disk_bytes = job->usage.disk_bytes;
        if (job->is_sample)
            samples_add(&inquiry->sandbox->samples, &job->usage);
    }
    if (wanted)
        job->done(inquiry->operation.context, &job->usage, failure);
}

static struct operation *measure(struct sandbox *sandbox, bool is_sample, usage_callback *done, void *context,
                                 struct error *err)
{
    static const struct inquiry_type type = {run, finish};
    struct measurement *job = inquiry_new(sizeof *job, sandbox->core, INQUIRY_USAGE, &type, context, err);
    if (!job)
        return NULL;
    job->done = done;
    job->is_sample = is_sample;
    if (sandbox->runtime)
        engine_sandbox_note_survival(sandbox->runtime->engine);
    inquiry_aim(&job->inquiry, sandbox);
    inquiry_submit(&job->inquiry);
    return &job->inquiry.operation;
}

struct operation *sandbox_measure(struct sandbox *sandbox, usage_callback *done, void *context,
                                  struct error *err)
{
    return measure(sandbox, true, done, context, err);
}

static struct sandbox *next_in_round(const struct usage_rounds *rounds)
{
    sandboxes_for_each (sandbox, rounds->core)
        if (sandbox->info.serial > rounds->last_serial && sandbox->runtime)
            return sandbox;
    return NULL;
}

static void go_on(void *context, const struct usage *usage, const struct error *failure)
{
    (void)usage, (void)failure;
    struct usage_rounds *rounds = context;
    const struct core *core = rounds->core;
    rounds->under_way = false;
    /* Forks come first. */
    if (core->closing || monotonic_us() > rounds->deadline_us || workers_pending(core->restores) ||
        workers_pending(core->captures))
        return;
    struct sandbox *sandbox = next_in_round(rounds);
    rounds->last_serial = sandbox ? sandbox->info.serial : 0;
    rounds->under_way =
        sandbox && measure(sandbox, sample_is_due(&sandbox->samples), go_on, rounds, &(struct error){0});
}

void usage_start_round(struct usage_rounds *rounds)
{
    if (rounds->under_way)
        return;
    if (!next_in_round(rounds))
        rounds->last_serial = 0;
    rounds->deadline_us = monotonic_us() + ROUND_US;
    go_on(rounds, NULL, NULL);
}
