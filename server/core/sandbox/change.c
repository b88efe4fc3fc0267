#include "core/sandbox/change.h"
#include "core/inspect/diff.h"

#define MAX_QUEUED_CHANGES 1024

static void take_turn(void *argument)
{
    struct change *change = argument;
    if (!change_has_failed(change) && change->operation.core->closing && !change->is_for_stop)
        error_describe(&change->failure, EAGAIN, "the server is stopping");

    if (change->failure.code)
        change_finish(change);
    else
        change->begin(change);
}

void *change_queue(size_t size, struct sandbox *sandbox, void (*begin)(struct change *change),
                   done_callback *done, void *context, struct error *err)
{
    if (sandbox->change_count >= MAX_QUEUED_CHANGES) {
        error_describe(err, EAGAIN, "%d requests are already waiting for sandbox %s to pause or resume",
                       MAX_QUEUED_CHANGES, sandbox->id);
        return NULL;
    }
    struct change *change = operation_new(size, sandbox->core, NULL, context);
    change->begin = begin;
    change->done = done;
    change->sandbox = sandbox;
    sandbox_hold(sandbox);
    list_append(&sandbox->changes, &change->operation.link);
    if (++sandbox->change_count == 1)
        core_defer(sandbox->core, take_turn, change);
    return change;
}

bool change_has_failed(struct change *change)
{
    if (change->sandbox->end_reason)
        sandbox_describe_end(change->sandbox, &change->failure);
    return change->failure.code;
}

void change_finish(struct change *change)
{
    struct core *core = change->operation.core;
    struct sandbox *sandbox = change->sandbox;
    list_remove(&change->operation.link);
    if (--sandbox->change_count)
        core_defer(core, take_turn, list_first(&sandbox->changes, struct change, operation.link));
    else
        sandbox_arm_deadline(sandbox);
    baseline_discard_if_ended(sandbox);

    if (operation_end(&change->operation))
        change->done(change->operation.context, change->failure.code ? &change->failure : NULL);
    if (change->snapshot)
        snapshot_release(change->snapshot, "deleted");
    sandbox_release(sandbox);
}

struct operation *sandbox_await_changes(struct sandbox *sandbox, done_callback *done, void *context,
                                        struct error *err)
{
    return change_queue(sizeof(struct change), sandbox, change_finish, done, context, err);
}

bool sandbox_is_changing(const struct sandbox *sandbox)
{
    return sandbox->change_count;
}
