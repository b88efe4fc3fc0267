#include "core/sandbox/change.h"

#define MAX_QUEUED_CHANGES 1024

static void take_turn(void *argument)
{
    struct change *change = argument;
    const struct node *node = &change->entry->node;
    change->sandbox = change->entry->owner;
    if (change->sandbox)
        sandbox_hold(change->sandbox);

    if (!change->sandbox)
        error_describe(&change->failure, ERROR_SANDBOX_ENDED, "sandbox %s has ended: %s", node->id,
                       node->end_reason);
    else if (change->operation.core->closing && !change->is_for_stop)
        error_describe(&change->failure, EAGAIN, "the server is stopping");

    if (change->failure.code)
        change_finish(change);
    else
        change->begin(change);
}

void *change_queue(size_t size, struct sandbox *sandbox, void (*begin)(struct change *change),
                   done_callback *done, void *context, struct error *err)
{
    struct tree_node *entry = sandbox->entry;
    if (entry->change_count >= MAX_QUEUED_CHANGES) {
        error_describe(err, EAGAIN, "%d requests are already waiting for sandbox %s to pause or resume",
                       MAX_QUEUED_CHANGES, sandbox->id);
        return NULL;
    }
    struct change *change = operation_new(size, sandbox->core, NULL, context);
    change->begin = begin;
    change->done = done;
    change->entry = entry;
    tree_hold(sandbox->core, entry);
    list_append(&entry->changes, &change->operation.link);
    if (++entry->change_count == 1)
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
    struct tree_node *entry = change->entry;
    list_remove(&change->operation.link);
    if (--entry->change_count)
        core_defer(core, take_turn, list_first(&entry->changes, struct change, operation.link));
    else if (entry->owner)
        sandbox_arm_deadline(entry->owner);
    baseline_discard_if_ended(core, entry);

    if (operation_end(&change->operation))
        change->done(change->operation.context, change->failure.code ? &change->failure : NULL);
    if (change->snapshot)
        snapshot_release(change->snapshot, "deleted");
    if (change->sandbox)
        sandbox_release(change->sandbox);
    tree_release(core, entry);
}

struct operation *sandbox_await_changes(struct sandbox *sandbox, done_callback *done, void *context,
                                        struct error *err)
{
    return change_queue(sizeof(struct change), sandbox, change_finish, done, context, err);
}

bool sandbox_is_changing(const struct sandbox *sandbox)
{
    return sandbox->entry && sandbox->entry->change_count;
}
