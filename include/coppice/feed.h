/* Feeds: the events of part of the tree, in order, from any point in the past and then live. The rules in
 * events.h apply.
 *
 * A feed is only a place in the sequence. It reads recent events from memory that all feeds share, and older
 * ones from the store, so pausing one costs nothing and holds nothing back. Where events are in neither, it
 * gives an EVENT_OUTPUT_TRUNCATED, whose node_id is NULL if they could be of any node. Such a marker may
 * share its sequence with the event before it, and may be repeated. */
#pragma once

#include "coppice/events.h"

#define FEED_MAX_SANDBOXES 1000
#define FEED_ACTIVITY_INTERVAL_MS 250

struct feed_scope {
    bool output;         /* rather than nodes and commands */
    const char *root_id; /* a node and its descendants, present and future */
    const char *const *sandbox_ids;
    size_t sandbox_count; /* with no root either, the scope is every tree */
};

struct feed_reader {
    /* A node from the store has the state that it had then, and the name and metadata that it has now. */
    event_callback *on_event;
    /* The nodes that have printed since the last call. May be NULL. */
    void (*on_activity)(void *context, const struct node *const *nodes, size_t count);
    /* It has been given every event so far. Repeated as events, in its scope or not, follow. May be NULL. */
    void (*on_caught_up)(void *context);
};

/* Gives the events after a sequence. It never ends: cancel it before core_close. A pause takes effect at
 * once. Opening one at events_last_sequence and walking the tree in the same turn leaves no gap and no
 * repeat. */
struct operation *feed_open(struct core *core, const struct feed_scope *scope, uint64_t after_sequence,
                            const struct feed_reader *reader, void *context, struct error *err);

/* Whether all that a scope names is in the tree. If not, the second call looks in the store (ENOENT). */
bool feed_scope_is_in_tree(struct core *core, const struct feed_scope *scope);
struct operation *feed_check_scope(struct core *core, const struct feed_scope *scope, done_callback *done,
                                   void *context);
