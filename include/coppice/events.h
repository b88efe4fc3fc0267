/* The lineage tree and its changes. The rules in core.h apply, but for one: an event callback may call
 * nothing in the core except operation_cancel and the functions of this header. */
#pragma once

#include "coppice/core.h"

#include <stdint.h>

/* The tree in memory keeps this many ended nodes, and the ancestors of all that it keeps. */
#define TREE_MAX_ENDED_NODES 5000
/* The metadata of all its nodes, as JSON, which bounds every reply that lists nodes or sandboxes. Ended nodes
 * make way early; beyond that, new sandboxes are refused (EAGAIN). */
#define TREE_MAX_METADATA_BYTES ((size_t)16 << 20)
/* A sandbox this deep cannot be branched (EINVAL). A generation is two levels. */
#define TREE_MAX_DEPTH 10000
/* The first bytes of each sandbox's output are stored. A chunk counts as at least 64. */
#define OUTPUT_MAX_STORED_BYTES ((size_t)1 << 20)

enum node_kind {
    NODE_TEMPLATE,
    NODE_SANDBOX,
    NODE_SNAPSHOT,
};

enum node_state {
    NODE_READY,   /* a template or snapshot that children can start from */
    NODE_DELETED, /* a snapshot that is gone, as that of a fork soon is */
    NODE_RUNNING,
    NODE_PAUSED,
    NODE_ENDED,
    NODE_FAILED, /* a sandbox that could not be restored, or that broke */
};

struct node {
    const char *id;
    const char *parent_id; /* NULL for a template */
    const char *root_id;
    const char *name; /* may be NULL */
    enum node_kind kind;
    enum node_state state;
    bool kept; /* a snapshot that was made durable, unlike that of a fork */
    int depth;
    int64_t created_at_ms;
    int64_t ended_at_ms;    /* 0 until then */
    const char *end_reason; /* NULL until then */
    const char *metadata;   /* a JSON object */
    const char *resumption; /* what a paused sandbox needs after a restart, as JSON; private to the core */
    int64_t fork_us;        /* sandboxes */
    int64_t pause_us;       /* snapshots and templates, as are the next two */
    uint64_t memory_bytes;
    uint64_t stored_bytes;
};

enum event_kind {
    EVENT_NODE_ADDED,
    EVENT_NODE_CHANGED,
    EVENT_COMMAND_STARTED, /* also in a child, for each command that it inherits */
    EVENT_COMMAND_ENDED,
    EVENT_OUTPUT,
    EVENT_OUTPUT_TRUNCATED, /* output is missing here; only output_follow delivers it */
};

struct event {
    uint64_t sequence; /* grows by one with each event, across restarts too */
    int64_t time_ms;
    enum event_kind kind;
    const char *node_id;
    const struct node *node; /* EVENT_NODE_*: as it now is */
    struct {
        uint64_t id; /* the sequence of its EVENT_COMMAND_STARTED; 0 for the interpreter's output */
        int32_t pid;
        const char *argv; /* EVENT_COMMAND_STARTED: a JSON array */
        const char *user; /* EVENT_COMMAND_STARTED */
        bool inherited;   /* EVENT_COMMAND_STARTED */
        bool cut_off;     /* EVENT_COMMAND_ENDED: by a pause or a rollback, so the next two say nothing */
        int exit_code;    /* EVENT_COMMAND_ENDED: -1 after a signal */
        int signal;       /* EVENT_COMMAND_ENDED */
    } command;            /* EVENT_COMMAND_* and EVENT_OUTPUT */
    struct {
        enum output_stream stream;
        const char *bytes;
        size_t length;
    } output; /* EVENT_OUTPUT */
};

/* The words of the lineage views: "sandbox", "running", "node_added", "stdout" and so on. */
const char *node_kind_name(enum node_kind kind);
const char *node_state_name(enum node_state state);
const char *event_kind_name(enum event_kind kind);
const char *output_stream_name(enum output_stream stream);

/* The tree as of events_last_sequence, parents before children; NULL at the end. */
const struct node *tree_first(struct core *core);
const struct node *tree_next(struct core *core, const struct node *node);
const struct node *tree_find(struct core *core, const char *id);
uint64_t events_last_sequence(const struct core *core);

typedef void event_callback(void *context, const struct event *event);

/* These two never fail, end or pause: a slow reader must be dropped by its caller. Cancel them before
 * core_close. */

/* Every event from now on. Walking the tree in the same turn of the loop leaves no gap and no repeat. */
struct operation *events_subscribe(struct core *core, event_callback *on_event, void *context);
/* One sandbox's stored output and then its live output, with no repeat and no unmarked gap. */
struct operation *output_follow(struct core *core, const char *sandbox_id, event_callback *on_event,
                                void *context);
