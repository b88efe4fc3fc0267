/* The lineage database, DIR/lineage.db. Events are written in batches, one transaction each, on a thread of
 * the store's own. Call everything from the loop thread; only store_open and the loads block. */
#pragma once

#include "coppice/feed.h"
#include "coppice/inspection.h"
#include "coppice/list.h"

struct store;

/* Creates or migrates the database. One from a newer version is refused and left as it is. */
int store_open(uv_loop_t *loop, const char *data_dir, struct store **ret, struct error *err);
/* Whether it has nothing left to write or report. Having been asked, it stops retrying failed writes. */
bool store_drain(struct store *store);
/* store_drain must hold. The loop must run once more to free the store. */
void store_close(struct store *store);

/* Visits the nodes that have not ended, the newest `recent` and the ancestors of all these, parents first.
 * A node's `last_line` is the raw end of its stored output. Call it before anything is recorded. */
int store_load(struct store *store, size_t recent, node_visitor *visit, void *context,
               uint64_t *ret_last_sequence, struct error *err);

struct progress {
    uint64_t ordinal; /* of its latest event */
    size_t output_bytes;
    bool is_truncated;
};

/* These two concern one sandbox, and likewise come before the loop runs. */
int store_load_progress(struct store *store, const char *sandbox_id, struct progress *ret, struct error *err);
/* Makes *out a list of event copies: the starts of the commands that have no end, oldest first. */
int store_load_open_commands(struct store *store, const char *sandbox_id, struct list *out,
                             struct error *err);

/* Copies the event, to be written within STORE_BATCH_MS. A batch that meets a locked database or a full disk
 * is tried again until it gets through. */
#define STORE_BATCH_MS 50
void store_record(struct store *store, const struct event *event);
/* The same for a change to a node that is no event. */
void store_record_node(struct store *store, const struct node *node);
/* Notes a measurement in the sandbox's row. */
void store_record_usage(struct store *store, const char *sandbox_id, const struct usage *usage);
/* Removes the nodes that ended before the cutoff and have no descendant left, with all their history. */
void store_prune(struct store *store, int64_t cutoff_ms, done_callback *done, void *context);
/* Drops the oldest output of ended sandboxes while the database holds more than this. Each keeps a marker. */
void store_limit(struct store *store, uint64_t max_bytes);
/* Whether its last write failed, and is to be tried again. */
bool store_is_failing(const struct store *store);
/* Whether so much is waiting that output should no longer be recorded. */
bool store_is_backed_up(const struct store *store);
/* Writes what has been recorded without waiting for more. */
void store_flush(struct store *store);
/* Reports once what was recorded in this turn of the loop, and all before it, is durable. */
void store_sync(struct store *store, done_callback *done, void *context);
/* The same once other connections can read it, which needs no wait for the disk. */
void store_catch_up(struct store *store, done_callback *done, void *context);
const char *store_path(const struct store *store);

/* One page of the recorded events after `after`, up to and including `until`. */
struct history_read {
    const struct feed_scope *scope;
    uint64_t after, until;
    /* Also asks for what is missing: `has_holes`, and a leading marker, with the sequence `after`, for each
     * sandbox whose output had already stopped being stored. */
    bool is_first;
    bool only_checks; /* that the scope's nodes exist (ENOENT) */

    struct list events; /* copies, which the caller frees whatever the outcome */
    uint64_t reached;   /* where the next page starts */
    bool has_holes;     /* events after `after` were pruned, or could not be written */
};

/* Borrows *read until `done`. */
void store_read_history(struct store *store, struct history_read *read, done_callback *done, void *context);

/* An event and all that it points to, in one allocation; release it with free(). */
struct event_copy {
    struct list link;
    size_t size_bytes;
    struct event event;
    struct node node;
    char texts[];
};

struct event_copy *event_copy(const struct event *event);
/* Empties a list of them. */
void event_copies_free(struct list *copies);
