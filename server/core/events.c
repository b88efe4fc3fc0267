/* Numbers events, and hands them to the store and to subscribers. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "core/state.h"

#define MIN_CHUNK_COST_BYTES 64
/* Live output that a follower may gather while its backlog is being read. */
#define MAX_GATHERED_BYTES (4 * MIB)

struct subscriber {
    struct operation operation;
    event_callback *on_event;
    uint64_t after_sequence;

    /* The rest is for output_follow. */
    bool follows;
    bool loading;
    struct list gathered;
    size_t gathered_bytes;
    char sandbox_id[ID_LENGTH + 2]; /* one longer than any ID, so that a longer text matches none */
};

static struct event gap_at(const struct event *event)
{
    struct event gap = *event;
    gap.kind = EVENT_OUTPUT_TRUNCATED;
    gap.output.bytes = NULL;
    gap.output.length = 0;
    return gap;
}

static void deliver(void *context, const struct event *event)
{
    struct subscriber *subscriber = context;
    if (!subscriber->operation.silent)
        subscriber->on_event(subscriber->operation.context, event);
}

static void gather(struct subscriber *subscriber, const struct event *event)
{
    if (subscriber->gathered_bytes > MAX_GATHERED_BYTES)
        return;
    subscriber->gathered_bytes += sizeof(struct event_copy) + event->output.length;
    struct event gap = gap_at(event);
    struct event_copy *copy = event_copy(subscriber->gathered_bytes > MAX_GATHERED_BYTES ? &gap : event);
    list_append(&subscriber->gathered, &copy->link);
}

static void broadcast(struct core *core, const struct event *event)
{
    list_for_each (struct subscriber, subscriber, &core->subscribers, operation.link) {
        if (event->sequence <= subscriber->after_sequence)
            continue;
        if (subscriber->follows &&
            (event->kind != EVENT_OUTPUT || strcmp(event->node_id, subscriber->sandbox_id) != 0))
            continue;
        if (subscriber->loading)
            gather(subscriber, event);
        else
            deliver(subscriber, event);
    }
}

void events_publish(struct core *core, struct event *event)
{
    event->sequence = ++core->last_sequence;
    event->time_ms = unix_time_ms();
    if (event->kind == EVENT_COMMAND_STARTED)
        event->command.id = event->sequence;
    store_record(core->store, event);
    broadcast(core, event);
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
    if (!sandbox->entry || sandbox->end_reason)
        return;
    struct event event = {
        .sequence = ++sandbox->core->last_sequence,
        .time_ms = unix_time_ms(),
        .kind = EVENT_OUTPUT,
        .node_id = sandbox->id,
        .command = {.id = command_id, .pid = pid},
        .output = {.stream = stream, .bytes = bytes, .length = length},
    };
    record_output(sandbox->core, sandbox->entry, &event);
    broadcast(sandbox->core, &event);
}

uint64_t events_last_sequence(const struct core *core)
{
    return core->last_sequence;
}

static void on_cancel(struct operation *operation)
{
    if (!((struct subscriber *)operation)->loading)
        operation_end(operation);
}

struct operation *events_subscribe(struct core *core, event_callback *on_event, void *context)
{
    static const struct operation_type type = {.on_cancel = on_cancel};
    struct subscriber *subscriber = operation_new(sizeof *subscriber, core, &type, context);
    subscriber->on_event = on_event;
    subscriber->after_sequence = core->last_sequence;
    list_init(&subscriber->gathered);
    list_append(&core->subscribers, &subscriber->operation.link);
    return &subscriber->operation;
}

static void on_backlog_read(void *context, const struct error *failure)
{
    struct subscriber *subscriber = context;
    if (failure)
        deliver(subscriber, &(struct event){.sequence = subscriber->after_sequence,
                                            .time_ms = unix_time_ms(),
                                            .kind = EVENT_OUTPUT_TRUNCATED,
                                            .node_id = subscriber->sandbox_id,
                                            .output.stream = OUTPUT_STDOUT});
    list_for_each (struct event_copy, copy, &subscriber->gathered, link)
        deliver(subscriber, &copy->event);
    event_copies_free(&subscriber->gathered);
    subscriber->loading = false;
    if (subscriber->operation.silent)
        operation_end(&subscriber->operation);
}

struct operation *output_follow(struct core *core, const char *sandbox_id, event_callback *on_event,
                                void *context)
{
    struct subscriber *subscriber = (struct subscriber *)events_subscribe(core, on_event, context);
    subscriber->follows = subscriber->loading = true;
    memcpy(subscriber->sandbox_id, sandbox_id, strnlen(sandbox_id, sizeof subscriber->sandbox_id - 1));
    store_read_output(core->store, subscriber->sandbox_id, core->last_sequence, deliver, on_backlog_read,
                      subscriber);
    return &subscriber->operation;
}
