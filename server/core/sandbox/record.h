/* A sandbox's record: its spec, its state and its place in the lineage, from its creation to its end. While
 * it runs it also has a runtime. record.c has the table of transitions.
 *
 * An ended sandbox cannot be found, but its memory lasts while it is held. */
#pragma once

#include "coppice/list.h"
#include "coppice/sandbox.h"
#include "core/ids.h"
#include "core/inspect/samples.h"
#include "core/lineage/tree.h"
#include "core/parts.h"
#include "core/snapshot/manifest.h"

#define TOKEN_SECRET_BYTES 32

struct sandbox {
    struct sandbox_info info;
    char id[ID_LENGTH + 1];
    struct core *core;
    struct list link;
    size_t holds;                 /* not having ended is one */
    struct tree_node *entry;      /* held; NULL for a template's builder, which is not listed either */
    struct runtime *runtime;      /* NULL unless it runs */
    struct defaults defaults;     /* owns its texts */
    char saved_id[ID_LENGTH + 1]; /* while it is paused: its stored snapshot, which is outside the lineage */

    struct list changes; /* its pauses, resumes and rollbacks; the first is under way */
    size_t change_count;
    const char *last_change; /* "paused", "resumed" or "rolled back"; NULL before the first */
    char *end_reason;        /* NULL until it ends */
    bool has_baseline;       /* see inspect/diff.c */
    struct samples samples;
};

struct sandboxes {
    struct list listed; /* running and paused, oldest first */
    size_t counts[SANDBOX_STATES];
    size_t runtime_count, max_runtimes;
    size_t rejoining_count;       /* adopted, and yet to answer */
    struct list put_off_discards; /* see paused.c */
    int64_t stop_seconds, recovery_hours;
    unsigned char token_secret[TOKEN_SECRET_BYTES];
    const struct port_server *port_server; /* may be NULL */
    void *port_server_context;
};

/* The sandbox may end meanwhile. */
#define sandboxes_for_each(item, core) list_for_each (struct sandbox, item, &(core)->sandboxes->listed, link)

/* record.c */

/* Blocks. sandboxes_close is due even after a failure, once no sandbox has a runtime. */
int sandboxes_open(struct core *core, const struct core_config *config, struct error *err);
void sandboxes_close(struct core *core);

/* It is STARTING, and held for the caller. */
struct sandbox *sandbox_new(struct core *core, const char *id);
/* Lets it be found. Takes over a hold on its node. */
void sandbox_list(struct sandbox *sandbox, struct tree_node *entry);
/* The only way to another state. */
void sandbox_become(struct sandbox *sandbox, enum sandbox_state state);
/* May be repeated. Its processes are told to die, and its operations fail on the loop's next turn, so this
 * never calls back into the caller. */
void sandbox_end(struct sandbox *sandbox, enum node_state state, const char *reason);
/* Why something that was under way for it cannot go on. */
int sandbox_describe_end(const struct sandbox *sandbox, struct error *err);
/* Copies them for later captures. The agent learns them only from its greeting. */
void sandbox_set_defaults(struct sandbox *sandbox, struct defaults defaults);

/* stored.c: the record in the lineage. */

/* What a pause adds to it. */
struct stored_pause {
    const char *saved_id;
    int64_t paused_at_ms, expires_at_ms;
    const char *error; /* may be NULL */
};

/* The node's `resumption`; `pause` is NULL while it runs. The caller frees it. */
char *sandbox_describe(const struct sandbox *sandbox, const struct stored_pause *pause);
/* Writes it down after a change that is no event, as of its deadline. */
void sandbox_store(struct sandbox *sandbox);
/* Writes it down as paused or, given NULL, as running, and announces that. */
void sandbox_announce(struct sandbox *sandbox, const struct stored_pause *pause);
/* Makes a record PAUSED that has no runtime. */
void sandbox_become_paused(struct sandbox *sandbox, const struct stored_pause *pause);
/* Lists the sandbox of a node that an earlier run left: PAUSED, or else STARTING. NULL if it is damaged. */
struct sandbox *sandbox_load(struct core *core, struct tree_node *entry);

/* tokens.c */

/* Reads the data folder's secret, or makes it. Blocks. */
int tokens_load_secret(struct core *core, const char *data_dir, struct error *err);
/* Fills in the tokens that go with info->id. */
void tokens_derive(const struct core *core, struct sandbox_info *info);

/* deadline.c: starts the timer for info.ends_at_ms, if it runs and has a deadline. */
void sandbox_arm_deadline(struct sandbox *sandbox);

/* pause.c: as its lifecycle asks. If its processes are refused, it keeps the files alone, and notes why. */
struct operation *sandbox_auto_pause(struct sandbox *sandbox, done_callback *done, void *context,
                                     struct error *err);

/* paused.c */

/* Removes the stored snapshot of a pause, once the lineage has recorded that it is over. */
void paused_discard(struct sandbox *sandbox, const char *saved_id);
/* Kills those that have expired, and goes on with discards that the lineage held up. */
void paused_keep_up(struct core *core);
void paused_close(struct core *core);

/* stop.c: pauses or ends every running sandbox. */
void sandboxes_stop(struct core *core, bool is_restarting);
