/* The one sequence of events. The latest are in a ring, from which feeds are served. */
#pragma once

#include "coppice/metrics.h"
#include "coppice/store.h"
#include "core/lineage/tree.h"

struct sequence_record {
    uint64_t reserved;
    uint64_t before_this_run;
    uint64_t lost_after, lost_until; /* all that crashes have lost lies between these */
};

struct recent_event {
    struct event_copy *copy;
    struct tree_node *entry; /* the event is forgotten before this is evicted */
};

struct journal {
    uv_idle_t feed_catch_up;
    uint64_t last_sequence;
    uint64_t last_output_sequence;
    struct sequence_record sequences;
    struct {
        struct recent_event *slots; /* a ring, indexed by sequence */
        size_t count;
        size_t bytes;
    } recent;
    struct list feeds;
    struct list feed_turns;    /* at the store */
    struct list lagging_feeds; /* which take turns at the loop */
    struct totals totals;
};

/* events.c */

void journal_open(struct core *core);
void journal_close(struct core *core);
/* Numbers, records and broadcasts a change of state. */
void events_publish(struct core *core, struct event *event);
/* The same for a sandbox's output, which is stored up to its limit. */
void events_publish_output(struct core *core, struct tree_node *entry, struct event *event);
/* Says that some of a sandbox's output was not stored. No more of it is. */
void events_publish_gap(struct core *core, struct tree_node *entry);
/* NULL unless it is among the latest. */
const struct recent_event *events_recall(const struct core *core, uint64_t sequence);
uint64_t events_last_forgotten(const struct core *core);
/* Drops events from memory, up to and including this one. */
void events_forget(struct core *core, uint64_t last_sequence);

/* feed.c */

void feeds_advance(struct core *core);

/* sequence.c */

/* Moves last_sequence, as the store has it, past all that earlier runs gave out. Both block. */
int sequence_open(struct core *core, struct error *err);
void sequence_close(struct core *core);
uint64_t sequence_next(struct core *core);
