/* Templates and kept snapshots: whatever sandboxes can be created from. The rules in core.h apply. */
#pragma once

#include "coppice/core.h"

#include <stdint.h>

/* A name is made of letters, digits and "._-:/". */
#define SNAPSHOT_MAX_NAME_LENGTH 200
#define SNAPSHOT_MAX_KEPT 10000

struct sandbox;
struct snapshot;

struct snapshot_info {
    const char *id;        /* "s" and 20 lowercase letters or digits; a template's begins with "t" */
    const char *name;      /* NULL if it has none */
    const char *source_id; /* the sandbox that was branched; NULL for a template */
    enum engine_kind engine;
    bool is_template;
    const struct template_info *template; /* NULL unless it is one */
    uint64_t serial;                      /* grows in the order of snapshot_next; suits a paging cursor */
    int64_t created_at_ms;
    int64_t pause_us;
    uint64_t memory_bytes;
    uint64_t stored_bytes;
};

struct branch_options {
    const char *name; /* may be NULL */
    /* Takes the name from a snapshot that has it, which is kept. Otherwise that is EEXIST, as a template's
     * name always is. */
    bool move_name;
    bool files_only; /* its children start with no processes */
};

typedef void snapshot_callback(void *context, const struct snapshot_info *snapshot,
                               const struct error *failure);

/* Captures a sandbox, which carries on, and answers once the snapshot is durable. Cancelling keeps it. */
struct operation *sandbox_branch(struct sandbox *source, const struct branch_options *options,
                                 snapshot_callback *done, void *context, struct error *err);

/* NULL if there is none. A template's name or ID may be followed by :TAG, or by :BUILD_ID. */
struct snapshot *snapshot_find(struct core *core, const char *id_or_name);
/* A stock template's counterpart under that engine; anything else must have it already. NULL with EINVAL. */
struct snapshot *snapshot_for_engine(struct snapshot *snapshot, enum engine_kind kind, struct error *err);
/* Templates and kept snapshots, in no order but that of `serial`; NULL at the end. */
struct snapshot *snapshot_first(struct core *core);
struct snapshot *snapshot_next(struct snapshot *snapshot);
const struct snapshot_info *snapshot_info(const struct snapshot *snapshot);

/* Its descendants are unaffected. A stock template cannot be deleted (EINVAL). */
int snapshot_delete(struct snapshot *snapshot, struct error *err);
