/* Numbers events, hands them to the store, and keeps the latest in memory for feeds. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "core/inspect/metrics.h"
#include "core/lineage/journal.h"
#include "core/operation.h"
#include "core/parts.h"

#define RECENT_MAX_BYTES (16 * MIB)
#define RECENT_MAX_EVENTS 65536

struct recording {
    struct operation operation;
    done_callback *done;
};

void journal_open(struct core *core)
{
    struct journal *journal = core->journal = xcalloc(1, sizeof *journal);
    list_init(&journal->feeds);
    list_init(&journal->feed_turns);
    list_init(&journal->lagging_feeds);
    uv_idle_init(core->loop, &journal->feed_catch_up);
    journal->feed_catch_up.data = core;
}

void journal_close(struct core *core)
{
    if (core->journal->sequences.reserved)
        sequence_close(core);
    events_forget(core, core->journal->last_sequence);
    close_and_free(core->journal);
}

static struct recent_event *slot_of(const struct core *core, uint64_t sequence)
{
    return &core->journal->recent.slots[sequence % RECENT_MAX_EVENTS];
}

const struct recent_event *events_recall(const struct core *core, uint64_t sequence)
{
    bool is_kept = sequence <= core->journal->last_sequence && sequence > events_last_forgotten(core);
    return is_kept ? slot_of(core, sequence) : NULL;
}

uint64_t events_last_forgotten(const struct core *core)
{
    return core->journal->last_sequence - core->journal->recent.count;
}

static void forget_oldest(struct core *core)
{
    struct recent_event *oldest = slot_of(core, events_last_forgotten(core) + 1);
    if (oldest->copy->event.kind == EVENT_OUTPUT)
        oldest->entry->forgotten_output_sequence = oldest->copy->event.sequence;
    core->journal->recent.bytes -= oldest->copy->size_bytes;
    core->journal->recent.count--;
    free(oldest->copy);
}

void events_forget(struct core *core, uint64_t last_sequence)
{
    while (core->journal->recent.count && events_last_forgotten(core) < last_sequence)
        forget_oldest(core);
    if (!core->journal->recent.count)
        free(take_pointer(&core->journal->recent.slots));
}

static void remember(struct core *core, struct tree_node *entry, struct event *event)
{
    while (core->journal->recent.count == RECENT_MAX_EVENTS || core->journal->recent.bytes > RECENT_MAX_BYTES)
        forget_oldest(core);
    if (!core->journal->recent.slots)
        core->journal->recent.slots = xcalloc(RECENT_MAX_EVENTS, sizeof *core->journal->recent.slots);

    entry->last_sequence = event->sequence = sequence_next(core);
    event->time_ms = unix_time_ms();
    event->ordinal = entry->ordinal;
    if (event->kind == EVENT_NODE_ADDED) {
        entry->node.sequence = event->sequence;
        if (entry->node.kind == NODE_SNAPSHOT && !entry->node.branch_sequence)
            entry->node.branch_sequence = event->sequence;
    }
    if (event->kind == EVENT_COMMAND_STARTED) {
        event->command.id = event->sequence;
        event->command.started_at_ms = event->time_ms;
    }
    metrics_count(&core->journal->totals, event);
    struct event_copy *copy = event_copy(event);
    *slot_of(core, event->sequence) = (struct recent_event){copy, entry};
    core->journal->recent.bytes += copy->size_bytes;
    core->journal->recent.count++;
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
    entry->stored_output_bytes += length > OUTPUT_MIN_CHUNK_BYTES ? length : OUTPUT_MIN_CHUNK_BYTES;
    entry->output_truncated =
        entry->stored_output_bytes > OUTPUT_MAX_STORED_BYTES || store_is_backed_up(core->store);
    struct event gap = gap_at(event);
    store_record(core->store, entry->output_truncated ? &gap : event);
}

void events_publish_output(struct core *core, struct tree_node *entry, struct event *event)
{
    remember(core, entry, event);
    core->journal->last_output_sequence = entry->output_sequence = event->sequence;
    entry->node.last_line = last_line_add(&entry->line, event->output.bytes, event->output.length);
    record_output(core, entry, event);
    feeds_advance(core);
}

void events_publish_gap(struct core *core, struct tree_node *entry)
{
    if (entry->output_truncated)
        return;
    entry->output_truncated = true;
    events_publish(core, &(struct event){.kind = EVENT_OUTPUT_TRUNCATED,
                                         .node_id = entry->node.id,
                                         .output.stream = OUTPUT_STDOUT});
}

static void on_recorded(void *context, const struct error *failure)
{
    (void)failure;
    struct recording *recording = context;
    if (operation_end(&recording->operation))
        recording->done(recording->operation.context, NULL);
}

static void skip_recording(void *recording)
{
    on_recorded(recording, NULL);
}

struct operation *events_await_store(struct core *core, done_callback *done, void *context)
{
    struct recording *recording = operation_new(sizeof *recording, core, NULL, context);
    recording->done = done;
    if (store_is_failing(core->store))
        core_defer(core, skip_recording, recording);
    else
        store_catch_up(core->store, on_recorded, recording);
    return &recording->operation;
}

uint64_t events_last_sequence(const struct core *core)
{
    return core->journal->last_sequence;
}
