/* The part of the lineage that is kept in memory. A node stays while it is held, which its children do, so
 * the tree is always connected. Once ended and let go, it stays until newer ones push it out. */
#pragma once

#include "coppice/events.h"
#include "coppice/list.h"
#include "coppice/pairs.h"
#include "core/lineage/last_line.h"

#define CRASH_REASON "the server stopped unexpectedly"

struct tree_node {
    struct node node; /* owns its texts */
    struct tree_node *parent;
    struct list link;
    struct list evictable_link;
    size_t holds; /* its children, and whoever called tree_add or tree_hold */
    void *owner;  /* its sandbox or snapshot, while that can be found */
    size_t stored_output_bytes;
    bool output_truncated;
    bool in_subtree;        /* during tree_visit */
    uint64_t ordinal;       /* of the last frame of its agent's journal that was taken: see wire.h */
    uint64_t last_sequence; /* of its latest event in this run, as the next two are of its output */
    uint64_t output_sequence;
    uint64_t forgotten_output_sequence;
    struct last_line line;
};

struct tree {
    void *index;           /* for tsearch, by ID */
    struct list nodes;     /* parents first */
    struct list evictable; /* ended and not held, oldest first */
    size_t evictable_count;
    size_t metadata_bytes; /* of the nodes, and reserved for those to come */
};

/* Reads the recent lineage, and opens the journal. Blocks. tree_close is due even after a failure. */
int tree_open(struct core *core, struct error *err);
void tree_close(struct core *core);
struct tree_node *tree_lookup(struct core *core, const char *id);
/* Copies and announces a node, which is then held. Its place in the tree follows from `parent`. */
struct tree_node *tree_add(struct core *core, struct tree_node *parent, const struct node *fields);
/* Makes room for the metadata of nodes to come. Release it just before each is added, or if it never is. */
int tree_reserve_metadata(struct core *core, size_t bytes, struct error *err);
void tree_release_metadata(struct core *core, size_t bytes);
/* Unless they are held. */
void tree_forget_ended_before(struct core *core, int64_t cutoff_ms);
void tree_hold(struct core *core, struct tree_node *entry);
void tree_release(struct core *core, struct tree_node *entry);
/* Announces a change that the caller has made. */
void tree_changed(struct core *core, struct tree_node *entry);
void tree_rename(struct core *core, struct tree_node *entry, const char *name);
void tree_end(struct core *core, struct tree_node *entry, enum node_state state, const char *reason);

/* metadata.c: replaces *out with the members of a JSON object that are strings. */
void metadata_read_texts(const char *json, struct pairs *out);

/* tombstones.c */

/* Comes before deleting the files of a node whose end could not be recorded. Blocks. */
void tombstone_leave(const struct core *core, const char *id);
/* Ends the nodes that have one. */
void tombstones_apply(struct core *core);
