/* The words and the copies in which events are stored. */
#include "coppice/memory.h"
#include "coppice/scope.h"
#include "coppice/store.h"

#include <string.h>

const char *node_kind_name(enum node_kind kind)
{
    static const char *const names[] = {
        [NODE_TEMPLATE] = "template",
        [NODE_SANDBOX] = "sandbox",
        [NODE_SNAPSHOT] = "snapshot",
    };
    return names[kind];
}

const char *node_state_name(enum node_state state)
{
    static const char *const names[] = {
        [NODE_READY] = "ready",   [NODE_DELETED] = "deleted", [NODE_RUNNING] = "running",
        [NODE_PAUSED] = "paused", [NODE_ENDED] = "ended",     [NODE_FAILED] = "failed",
    };
    return names[state];
}

const char *event_kind_name(enum event_kind kind)
{
    static const char *const names[] = {
        [EVENT_NODE_ADDED] = "node_added",
        [EVENT_NODE_CHANGED] = "node_changed",
        [EVENT_COMMAND_STARTED] = "command_started",
        [EVENT_COMMAND_ENDED] = "command_ended",
        [EVENT_OUTPUT] = "output",
        [EVENT_OUTPUT_TRUNCATED] = "output_truncated",
    };
    return names[kind];
}

const char *output_stream_name(enum output_stream stream)
{
    return stream == OUTPUT_STDOUT ? "stdout" : "stderr";
}

struct event_copy *event_copy(const struct event *event)
{
    struct event fields = *event;
    struct node node = event->node ? *event->node : (struct node){0};
    const char **texts[] = {&fields.node_id, &fields.command.argv, &fields.command.user, &node.id,
                            &node.parent_id, &node.root_id,        &node.name,           &node.end_reason,
                            &node.metadata,  &node.resumption,     &node.last_line};
    size_t size_bytes = sizeof(struct event_copy) + event->output.length;
    for (size_t i = 0; i < ARRAY_LENGTH(texts); i++)
        size_bytes += *texts[i] ? strlen(*texts[i]) + 1 : 0;

    struct event_copy *copy = xcalloc(1, size_bytes);
    char *next = copy->texts;
    for (size_t i = 0; i < ARRAY_LENGTH(texts); i++) {
        const char *text = *texts[i];
        if (text) {
            *texts[i] = next;
            next = mempcpy(next, text, strlen(text) + 1);
        }
    }
    if (event->output.length)
        fields.output.bytes = memcpy(next, event->output.bytes, event->output.length);
    fields.node = event->node ? &copy->node : NULL;
    copy->size_bytes = size_bytes;
    copy->event = fields;
    copy->node = node;
    return copy;
}

void event_copies_free(struct list *copies)
{
    for (struct event_copy *copy; (copy = list_pop(copies, struct event_copy, link));)
        free(copy);
}
