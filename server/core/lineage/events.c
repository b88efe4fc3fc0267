/* Numbers events, hands them to the store, and keeps the latest in memory for feeds. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "core/state.h"

#define MIN_CHUNK_COST_BYTES 64
#define RECENT_MAX_BYTES (16 * MIB)
#define RECENT_MAX_EVENTS 65536

static struct recent_event *slot_of(const struct core *core, uint64_t sequence)
{
    return &core->recent.slots[sequence % RECENT_MAX_EVENTS];
}

const struct recent_event *events_recall(const struct core *core, uint64_t sequence)
{
    bool is_kept = sequence <= core->last_sequence && sequence > events_last_forgotten(core);
    return is_kept ? slot_of(core, sequence) : NULL;
}

uint64_t events_last_forgotten(const struct core *core)
{
    return core->last_sequence - core->recent.count;
}

static void forget_oldest(struct core *core)
{
    struct recent_event *oldest = slot_of(core, events_last_forgotten(core) + 1);
    if (oldest->copy->event.kind == EVENT_OUTPUT)
        oldest->entry->forgotten_output_sequence = oldest->copy->event.sequence;
    core->recent.bytes -= oldest->copy->size_bytes;
    core->recent.count--;
    free(oldest->copy);
}

void events_forget(struct core *core, uint64_t last_sequence)
{
    while (core->recent.count && events_last_forgotten(core) < last_sequence)
        forget_oldest(core);
    if (!core->recent.count)
        free(take_pointer(&core->recent.slots));
}

static void remember(struct core *core, struct tree_node *entry, struct event *event)
{
    while (core->recent.count == RECENT_MAX_EVENTS || core->recent.bytes > RECENT_MAX_BYTES)
        forget_oldest(core);
    if (!core->recent.slots)
        core->recent.slots = xcalloc(RECENT_MAX_EVENTS, sizeof *core->recent.slots);

    entry->last_sequence = event->sequence = sequence_next(core);
    event->time_ms = unix_time_ms();
    if (event->kind == EVENT_NODE_ADDED) {
        entry->node.sequence = event->sequence;
        if (entry->node.kind == NODE_SNAPSHOT && !entry->node.branch_sequence)
            entry->node.branch_sequence = event->sequence;
    }
    if (event->kind == EVENT_COMMAND_STARTED) {
        event->command.id = event->sequence;
        event->command.started_at_ms = event->time_ms;
    }
    metrics_count(core, event);
    struct event_copy *copy = event_copy(event);
    *slot_of(core, event->sequence) = (struct recent_event){copy, entry};
    core->recent.bytes += copy->size_bytes;
    core->recent.count++;
}

void events_publish(struct core *core, struct event *event)
{
    remember(core, tree_lookup(core, event->node_id), event);
    store_record(core->store, event);
    feeds_advance(core);
}

static struct event gap_at(const struct event *event)
{
    struct event gap = *event;
    gap.kind = EVENT_OUTPUT_TRUNCATED;
    gap.output.bytes = NULL;
    gap.output.length = 0;
    return gap;
}

static void record_output(struct core *core, struct tree_node *entry, const struct event *event)
{
    if (entry->output_truncated)
        return;
    size_t length = event->output.length;
    entry->stored_output_bytes += length > MIN_CHUNK_COST_BYTES ? length : MIN_CHUNK_COST_BYTES;
    entry->output_truncated =
        entry->stored_output_bytes > OUTPUT_MAX_STORED_BYTES || store_is_backed_up(core->store);
    struct event gap = gap_at(event);
    store_record(core->store, entry->output_truncated ? &gap : event);
}

void events_publish_output(struct sandbox *sandbox, uint64_t command_id, int32_t pid,
                           enum output_stream stream, const char *bytes, size_t length)
{
    struct core *core = sandbox->core;
    struct tree_node *entry = sandbox->entry;
    if (!entry || sandbox->end_reason)
        return;
    struct event event = {
        .kind = EVENT_OUTPUT,
        .node_id = sandbox->id,
        .command = {.id = command_id, .pid = pid},
        .output = {.stream = stream, .bytes = bytes, .length = length},
    };
    remember(core, entry, &event);
    core->last_output_sequence = entry->output_sequence = event.sequence;
    entry->node.last_line = last_line_add(&entry->line, bytes, length);
    record_output(core, entry, &event);
    feeds_advance(core);
}

uint64_t events_last_sequence(const struct core *core)
{
    return core->last_sequence;
}
