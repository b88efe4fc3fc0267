#include "core/sandbox/adoption.h"

#include "coppice/log.h"
#include "coppice/memory.h"
#include "core/agent/command.h"
#include "core/code/context.h"
#include "core/lineage/journal.h"

/* A smaller journal is not worth waking its agent for. */
#define TRIM_FROM_BYTES (64 * KIB)
#define REJOIN_DEADLINE_MS 30000
/* Of the commands that run, and of those in the journal. */
#define MAX_COMMAND_BYTES (16 * MIB)

struct adoption {
    struct list open_commands; /* event copies: the starts of those whose end is not stored */
    size_t command_bytes;
};

bool runtime_outlasts_server(const struct runtime *runtime)
{
    return runtime->sandbox->entry && engine_sandbox_outlasts_server(runtime->engine);
}

void runtime_send_memo(struct runtime *runtime)
{
    const struct sandbox *sandbox = runtime->sandbox;
    if (runtime->is_stopped || !runtime_outlasts_server(runtime))
        return;
    scoped_buffer struct buffer contexts = {0};
    contexts_encode(runtime, &contexts);
    struct buffer *out = channel_begin(&runtime->channel, WIRE_MEMO, 0);
    wire_put_number(out, sandbox->entry->ordinal);
    manifest_encode(out, &sandbox->info.env, sandbox->defaults, runtime->prelude,
                    (struct wire_reader){.next = contexts.data, .left = contexts.length},
                    manifest_empty_table());
    channel_send(&runtime->channel);
}

void runtime_count_frame(struct runtime *runtime, size_t bytes)
{
    if (!runtime_outlasts_server(runtime))
        return;
    runtime->sandbox->entry->ordinal++;
    runtime->journal_bytes += bytes;
}

static void send_stored(struct runtime *runtime, uint64_t ordinal)
{
    wire_put_number(channel_begin(&runtime->channel, WIRE_STORED, 0), ordinal);
    channel_send(&runtime->channel);
}

static void on_stored(void *context, const struct error *failure)
{
    sandboxes_for_each (sandbox, (struct core *)context) {
        struct runtime *runtime = sandbox->runtime;
        if (runtime && runtime->storing_ordinal && !failure)
            send_stored(runtime, runtime->storing_ordinal);
        if (runtime)
            runtime->storing_ordinal = 0;
    }
}

void journals_trim(struct core *core)
{
    bool any = false;
    sandboxes_for_each (sandbox, core)
        if (sandbox->runtime && sandbox->runtime->storing_ordinal)
            return; /* the store has yet to answer */
    sandboxes_for_each (sandbox, core) {
        struct runtime *runtime = sandbox->runtime;
        if (!runtime || runtime->journal_bytes < TRIM_FROM_BYTES)
            continue;
        runtime->journal_bytes = 0;
        runtime->storing_ordinal = sandbox->entry->ordinal;
        any = true;
    }
    if (any)
        store_catch_up(core->store, on_stored, core);
}

void sandboxes_leave(struct core *core)
{
    sandboxes_for_each (sandbox, core) {
        struct runtime *runtime = sandbox->runtime;
        if (!runtime || !runtime_outlasts_server(runtime) || sandbox_is_changing(sandbox) ||
            runtime->capture_count)
            continue;
        /* Subscribers have had output that the store does not tell of. */
        if (sandbox->entry->output_truncated)
            send_stored(runtime, sandbox->entry->ordinal);
        runtime_leave(runtime);
    }
}

void adoption_free(struct runtime *runtime)
{
    if (!runtime->adoption)
        return;
    runtime->core->sandboxes->rejoining_count--;
    event_copies_free(&runtime->adoption->open_commands);
    free(take_pointer(&runtime->adoption));
}

static bool take_command(struct runtime *runtime, struct wire_reader *in)
{
    struct adoption *adoption = runtime->adoption;
    struct wire_command entry;
    adoption->command_bytes += in->left;
    if (adoption->command_bytes > MAX_COMMAND_BYTES || channel_is_congested(&runtime->channel) ||
        !wire_get_command(in, &entry) || !wire_is_complete(in) || !entry.id || !command_is_valid(&entry))
        return false;
    list_for_each (struct event_copy, start, &adoption->open_commands, link) {
        if (start->event.command.pid != entry.pid)
            continue;
        command_adopt(runtime, &entry, &start->event);
        list_remove(&start->link);
        free(start);
        return true;
    }
    command_adopt(runtime, &entry, NULL);
    return true;
}

static bool take_rejoined(struct runtime *runtime, struct wire_reader *in)
{
    struct sandbox *sandbox = runtime->sandbox;
    uint64_t last_id = wire_get_number(in, WIRE_MAX_ID), ordinal = wire_get_number(in, WIRE_MAX_ID);
    bool has_gap = wire_get_number(in, true);
    struct manifest memo;
    if (in->failed || manifest_decode(in->next, in->left, &memo, &(struct error){0}) < 0)
        return false;
    channel_skip_ids(&runtime->channel, last_id);
    sandbox->entry->ordinal = ordinal;
    if (has_gap)
        events_publish_gap(runtime->core, sandbox->entry);
    list_for_each (struct event_copy, start, &runtime->adoption->open_commands, link) {
        start->event.kind = EVENT_COMMAND_ENDED;
        start->event.command.cut_off = true;
        events_publish(runtime->core, &start->event);
    }
    adoption_free(runtime);
    pairs_decode(&memo.env, &sandbox->info.env);
    sandbox_set_defaults(sandbox, memo.defaults);
    contexts_inherit(runtime, &memo);
    sandbox_arm_deadline(sandbox);
    return true;
}

bool adoption_take(struct runtime *runtime, struct wire_frame *frame)
{
    if (frame->type == WIRE_COMMAND)
        return take_command(runtime, &frame->payload);
    return frame->type == WIRE_REJOINED && take_rejoined(runtime, &frame->payload);
}

static void fail(struct sandbox *sandbox, const char *cause)
{
    scoped_free char *reason = xasprintf("it could not be adopted: %s", cause);
    log_error("sandbox %s failed: %s", sandbox->id, reason);
    sandbox_end(sandbox, NODE_FAILED, reason);
}

void sandbox_adopt(struct sandbox *sandbox, struct started_sandbox *found)
{
    struct core *core = sandbox->core;
    struct runtime *runtime = runtime_admit(core);
    struct error err;
    runtime->adoption = xcalloc(1, sizeof *runtime->adoption);
    core->sandboxes->rejoining_count++;
    /* It then has rows for some commands twice, which is better than ending it. */
    if (store_load_open_commands(core->store, sandbox->id, &runtime->adoption->open_commands, &err) < 0)
        log_error("%s", err.message);
    found->size = sandbox->info.spec.size;
    found->took_us = sandbox->entry->node.fork_us;
    if (engine_sandbox_shrink(found->engine, found->size, &err) < 0)
        log_error("sandbox %s: %s", sandbox->id, err.message);
    if (runtime_start(runtime, sandbox, found, &err) < 0) {
        adoption_free(runtime);
        fail(sandbox, err.message);
    } else {
        wire_put_number(channel_begin(&runtime->channel, WIRE_REJOIN, 0), sandbox->entry->ordinal);
        channel_send(&runtime->channel);
    }
    runtime_release(runtime);
}

static void on_too_late(uv_timer_t *timer)
{
    sandboxes_for_each (sandbox, (struct core *)timer->data)
        if (sandbox->runtime && sandbox->runtime->adoption)
            fail(sandbox, "its agent did not answer");
}

void adoptions_await(struct core *core)
{
    uv_timer_t *deadline = xcalloc(1, sizeof *deadline);
    uv_timer_init(core->loop, deadline);
    deadline->data = core;
    uv_update_time(core->loop);
    uv_timer_start(deadline, on_too_late, REJOIN_DEADLINE_MS, 1);
    while (core->sandboxes->rejoining_count)
        uv_run(core->loop, UV_RUN_ONCE);
    close_and_free(deadline);
}
