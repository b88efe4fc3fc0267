/* The lineage tree and its changes. The rules in core.h apply, but for one: an event callback may call
 * nothing in the core except operation_cancel, operation_pause and the functions of this header. */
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
/* The first bytes of each sandbox's output are stored. A smaller chunk counts as the minimum. */
#define OUTPUT_MAX_STORED_BYTES ((size_t)1 << 20)
#define OUTPUT_MIN_CHUNK_BYTES 64
/* JSON numbers are exact up to here. */
#define EVENTS_MAX_SEQUENCE ((int64_t)1 << 53)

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
    bool kept; /* made durable, unlike the snapshot of a fork or a stock template */
    int depth;
    uint64_t sequence;        /* of its EVENT_NODE_ADDED */
    uint64_t branch_sequence; /* snapshots: the parent's output below this came before the capture */
    const char *last_line;    /* of its output, as plain text; may be NULL */
    int64_t created_at_ms;
    int64_t ended_at_ms;    /* 0 until then */
    const char *end_reason; /* NULL until then */
    const char *metadata;   /* a JSON object */
    const char *resumption; /* the core's own JSON, for a sandbox or a built template */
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
    EVENT_OUTPUT_TRUNCATED, /* output is missing here */
};

struct event {
    uint64_t sequence; /* grows with each event, across restarts too */
    uint64_t ordinal;  /* how much of its sandbox's journal had been taken: see wire.h */
    int64_t time_ms;
    enum event_kind kind;
    const char *node_id;
    const struct node *node; /* EVENT_NODE_*: as it now is */
    struct {
        uint64_t id; /* the sequence of its EVENT_COMMAND_STARTED; 0 for the interpreter's output */
        int32_t pid;
        const char *argv; /* EVENT_COMMAND_*, as are the next three: a JSON array */
        const char *user;
        int64_t started_at_ms;
        bool inherited;
        bool cut_off;  /* EVENT_COMMAND_ENDED: by a pause or a rollback, so the next two say nothing */
        int exit_code; /* EVENT_COMMAND_ENDED: -1 after a signal */
        int signal;    /* EVENT_COMMAND_ENDED */
    } command;         /* EVENT_COMMAND_* and EVENT_OUTPUT */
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

/* The tree as of events_last_sequence. NULL if it has no such node. */
const struct node *tree_find(struct core *core, const char *id);

typedef void node_visitor(void *context, const struct node *node);
/* Visits a node and its descendants or, given NULL, all nodes; parents first. */
void tree_visit(struct core *core, const char *root_id, node_visitor *visit, void *context);

uint64_t events_last_sequence(const struct core *core);
/* False for a sequence that is yet to come, or whose event may have been lost in a crash. */
bool events_can_resume(const struct core *core, uint64_t sequence);

/* Answers once a crash of the server can no longer undo what has happened so far, or at once while the
 * lineage cannot be written. It never fails. */
struct operation *events_await_store(struct core *core, done_callback *done, void *context);

typedef void event_callback(void *context, const struct event *event);
