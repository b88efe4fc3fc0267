/* The core's own structures, and the calls between its files. */
#pragma once

#include "coppice/command.h"
#include "coppice/engine.h"
#include "coppice/events.h"
#include "coppice/metrics.h"
#include "coppice/ports.h"
#include "coppice/samples.h"
#include "coppice/sandbox.h"
#include "coppice/snapshot.h"
#include "coppice/store.h"
#include "coppice/workers.h"
#include "core/agent/channel.h"
#include "core/code/message.h"
#include "core/inquiry.h"
#include "core/lineage/last_line.h"
#include "core/operation.h"
#include "core/sandbox/pool.h"
#include "core/snapshot/disk.h"
#include "core/snapshot/manifest.h"

#define ID_LENGTH 21
#define TOKEN_SECRET_BYTES 32
#define CRASH_REASON "the server stopped unexpectedly"

struct sequence_record {
    uint64_t reserved;
    uint64_t before_this_run;
    uint64_t lost_after, lost_until; /* all that crashes have lost lies between these */
};

struct recent_event {
    struct event_copy *copy;
    struct tree_node *entry; /* the event is forgotten before this is evicted */
};

struct core {
    uv_loop_t *loop;
    struct engine *engine;
    struct store *store;
    struct trail *trail;   /* NULL once it is closed */
    struct egress *egress; /* NULL if there is no outbound network */
    int data_fd, lock_fd;
    unsigned char token_secret[TOKEN_SECRET_BYTES];

    /* Separate, so that a restore never waits behind other work. */
    struct workers *restores;
    struct workers *captures; /* and everything else that is slow: the image, boots, syncs */
    struct workers *teardowns;
    size_t restore_threads;
    struct inquiry_pool inquiries[INQUIRY_KINDS];

    struct list deferred;
    uv_idle_t run_deferred;
    uv_timer_t cooling;
    uv_timer_t upkeep;
    uv_prepare_t closing_check;

    struct {
        void *index; /* for tsearch, by ID */
        struct list nodes;
        struct list evictable; /* ended and not held, oldest first */
        size_t evictable_count;
        size_t metadata_bytes; /* of the nodes, and reserved for those to come */
    } tree;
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
    uv_idle_t feed_catch_up;

    struct list sandboxes;
    size_t sandbox_count; /* from admission until nothing is left of them */
    size_t max_sandboxes;
    struct limits limits;
    uint64_t reserve_bytes;
    struct storage storage;
    size_t paused_count; /* and those being paused; sandbox_count leaves them out */
    struct list put_off_discards;
    struct pools *pools;
    struct list snapshots;
    size_t kept_count;
    size_t transfer_count; /* exports and imports */
    uint64_t last_serial;

    struct {
        bool under_way;
        uint64_t last_serial;
        int64_t deadline_us;
    } round; /* of measurements */

    int64_t stop_seconds, recovery_hours;
    int64_t retention_days;
    uint64_t prune_at_ms; /* on the loop's clock */
    struct totals totals;

    const struct port_server *port_server; /* may be NULL */
    void *port_server_context;

    struct builds *builds;
    char *cache_dir, *packages;
    struct workers *images;
    char *image_dir; /* of the template base */
    size_t building; /* the stock templates that are yet to be captured */
    bool build_failed;
    bool ready;
    bool closing;
    done_callback *on_ready;
    void *ready_context;
    done_callback *on_closed;
    void *closed_context;
};

/* core.c */

/* Fills `out` with `prefix` and random lowercase letters and digits. */
void make_id(char prefix, char out[static ID_LENGTH + 1]);

/* tokens.c */

/* Reads the data folder's secret, or makes it. Blocks. */
int tokens_load_secret(struct core *core, const char *data_dir, struct error *err);
/* Fills in the tokens that go with info->id. */
void tokens_derive(const struct core *core, struct sandbox_info *info);

/* lineage/tree.c */

struct tree_node {
    struct node node; /* owns its texts */
    struct tree_node *parent;
    struct list link;
    struct list evictable_link;
    size_t holds;        /* its children, and whoever called tree_add or tree_hold */
    void *owner;         /* its sandbox or snapshot, while that can be found */
    struct list changes; /* a sandbox's pauses, resumes and rollbacks; the first is under way */
    size_t change_count;
    bool has_baseline; /* see diff.c */
    size_t stored_output_bytes;
    bool output_truncated;
    bool in_subtree;        /* during tree_visit */
    uint64_t last_sequence; /* of its latest event in this run, as the next two are of its output */
    uint64_t output_sequence;
    uint64_t forgotten_output_sequence;
    struct last_line line;
    struct buffer samples; /* struct sample, until it ends */
};

/* Reads the recent lineage, and ends what an earlier run left running. */
int tree_load(struct core *core, struct error *err);
void tree_free(struct core *core);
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
/* Marks a sandbox as paused or, given NULL, as running. */
void tree_set_resumption(struct core *core, struct tree_node *entry, const char *resumption);
void tree_end(struct core *core, struct tree_node *entry, enum node_state state, const char *reason);

/* lineage/metadata.c */

/* Replaces *out with the members of a JSON object that are strings. */
void metadata_read_texts(const char *json, struct pairs *out);

/* lineage/events.c */

/* Numbers, records and broadcasts a change of state. */
void events_publish(struct core *core, struct event *event);
/* Does nothing for a sandbox that is outside the lineage. */
void events_publish_output(struct sandbox *sandbox, uint64_t command_id, int32_t pid,
                           enum output_stream stream, const char *bytes, size_t length);
/* NULL unless it is among the latest. */
const struct recent_event *events_recall(const struct core *core, uint64_t sequence);
uint64_t events_last_forgotten(const struct core *core);
/* Drops events from memory, up to and including this one. */
void events_forget(struct core *core, uint64_t last_sequence);

/* lineage/feed.c */

void feeds_advance(struct core *core);

/* lineage/sequence.c */

/* Moves core->last_sequence, as the store has it, past all that earlier runs gave out. Both block. */
int sequence_open(struct core *core, struct error *err);
void sequence_close(struct core *core);
uint64_t sequence_next(struct core *core);

/* lineage/tombstones.c */

/* Comes before deleting the files of a node whose end could not be recorded. Blocks. */
void tombstone_leave(const struct core *core, const char *id);
/* Ends the nodes that have one. Comes before paused_load and snapshots_load. */
void tombstones_load(struct core *core);

/* code/contexts.c and code/interpreter.c */

/* A prelude that begins so gives the sandbox's Python contexts IPython's semantics. Snapshots store it. */
#define NOTEBOOK_PRELUDE "# notebook\n"

struct interpreter {
    char *prelude; /* Python that the default context runs whenever it starts */
    struct list contexts;
};

void contexts_encode(const struct sandbox *sandbox, struct buffer *out);
/* Follows commands_inherit. */
void contexts_inherit(struct sandbox *sandbox, const struct manifest *manifest);
void contexts_free(struct sandbox *sandbox);
/* Fails what is still queued, once the sandbox has ended. */
void interpreter_close(struct sandbox *sandbox, const struct error *reason);
/* An empty run that readies the interpreter to be the parent of many, and starts its count again. */
struct operation *interpreter_settle(struct sandbox *sandbox, const struct code_watcher *watcher,
                                     void *argument, struct error *err);

/* sandbox.c */

/* One stretch of a sandbox's life, running or paused. A change puts a successor in its place. */
struct sandbox {
    struct sandbox_info info;
    char id[ID_LENGTH + 1];
    struct core *core;
    struct list link;
    struct tree_node *entry; /* NULL for a template's builder */
    struct engine_sandbox *engine;
    struct channel channel;
    struct egress_link *way_out; /* may be NULL */
    uv_timer_t deadline;
    size_t holds;                 /* on this memory */
    char *end_reason;             /* NULL until it ends or is succeeded */
    char saved_id[ID_LENGTH + 1]; /* if it is paused: its stored snapshot, which is outside the lineage */

    uint64_t blamed_memory_kills;
    struct defaults defaults; /* owns its texts */
    struct list commands;     /* starting or running */
    struct list ended_commands;
    size_t ended_count;
    size_t pending_input_bytes;
    struct interpreter interpreter;
    bool knocks[WIRE_LOCAL_PORT_COUNT]; /* not yet answered */
    size_t accepted_count;

    struct {
        int64_t at_us, due_us; /* monotonic */
        uint64_t cpu_ms;
    } sampled;
    uint64_t disk_bytes; /* at its last measurement */

    struct list captures; /* the first is under way */
    size_t capture_count;
    bool in_engine_capture;
    bool is_successor; /* not the stretch that started from its parent */
};

/* What the engine has just started. */
struct started_sandbox {
    char id[ID_LENGTH + 1];
    struct engine_sandbox *engine;
    int channel_fd;
    struct sandbox_size size;
    int64_t took_us;
    bool from_pool;
};

/* Starts one with started->id and ->size; ->engine is NULL after a failure. Blocks. */
int sandbox_restore(struct engine_snapshot *snapshot, struct started_sandbox *started, struct error *err);

int sandboxes_describe_limit(const struct core *core, struct error *err);
/* Counts as many as there is room for against the limit, and returns that number or fails. Each that does not
 * reach sandbox_adopt is taken off again. */
int sandboxes_admit(struct core *core, size_t wanted, struct error *err);
/* Takes over the engine's sandbox, even if it fails. It is held for the caller, and not yet listed. */
struct sandbox *sandbox_adopt(struct core *core, const struct started_sandbox *started, struct error *err);
/* Sends the first frame, once `info` is filled in. `manifest` is NULL after a boot. */
void sandbox_greet(struct sandbox *sandbox, const struct manifest *manifest);
/* Copies them for later captures. The agent learns them only from its greeting. */
void sandbox_set_defaults(struct sandbox *sandbox, struct defaults defaults);
/* Refuses a new request if the sandbox has ended or is not keeping up. */
int sandbox_check_available(const struct sandbox *sandbox, struct error *err);
int sandbox_describe_end(const struct sandbox *sandbox, struct error *err);
/* May be repeated. */
void sandbox_end(struct sandbox *sandbox, enum node_state state, const char *reason);
/* Gives `next` the identity and the place of `old`, and stops that. A stored snapshot is left alone. */
void sandbox_succeed(struct sandbox *old, struct sandbox *next, const char *reason);
/* Starts the timer for info.ends_at_ms, if it runs and has a deadline. */
void sandbox_arm_deadline(struct sandbox *sandbox);
/* Destroys the engine's sandbox if it has ended and no capture is using it. */
void sandbox_tear_down(struct sandbox *sandbox);

/* inspect/diff.c */

/* Removes the baselines that no paused sandbox claims. Follows paused_load. */
void baselines_load(struct core *core);
void baseline_discard_if_ended(struct core *core, struct tree_node *entry);

/* inspect/metrics.c */

void metrics_count(struct core *core, const struct event *event);

/* lineage/retention.c */

void retention_apply_if_due(struct core *core);

/* inspect/samples.c */

void samples_begin(struct sandbox *sandbox);
bool sample_is_due(const struct sandbox *sandbox);
/* Keeps a measurement as a sample, unless it comes too soon after the last. */
void samples_add(struct sandbox *sandbox, const struct usage *usage);

/* inspect/usage.c */

void usage_start_round(struct core *core);

/* network.c */

int network_open(struct core *core, const struct network_config *config, struct error *err);
/* Its rules are first read on a later turn of the loop. */
void network_attach(struct sandbox *sandbox);
int network_check_rules(const struct egress_rules *rules, struct error *err);

/* pause.c */

/* As its lifecycle asks. If its processes are refused, it keeps the files alone, and notes why. */
struct operation *sandbox_auto_pause(struct sandbox *sandbox, done_callback *done, void *context,
                                     struct error *err);

/* paused.c */

/* Has no identity yet. Its one hold is for being listed. */
struct sandbox *paused_new(struct core *core, const char *saved_id, int64_t paused_at_ms);
/* The node's `resumption` for a sandbox that is being paused. Release it with cJSON_free. */
char *paused_describe(const struct sandbox_info *info, const char *saved_id, int64_t paused_at_ms,
                      int64_t expires_at_ms, const char *pause_error);
/* Lists the sandboxes that earlier runs paused. */
void paused_load(struct core *core);
/* Removes the stored snapshot of a pause, once the lineage has recorded that it is over. */
void paused_discard(struct core *core, const struct tree_node *entry, const char *saved_id);
/* Kills those that have expired, and goes on with discards that the lineage held up. */
void paused_keep_up(struct core *core);
void paused_close(struct core *core);

/* stop.c */

/* Pauses or ends every running sandbox. */
void sandboxes_stop(struct core *core);

/* recovery.c */

/* Gives a snapshot to each sandbox that left its files in a crash. Comes before snapshots_load. */
void recovery_load(struct core *core);
/* Ends a sandbox and leaves its files for the next run. */
void recovery_abandon(struct sandbox *sandbox, const char *reason);
void recovery_expire(struct core *core);
/* Both block, and do nothing for any other kind of snapshot. The first makes it ready to be opened. */
int recovery_store(const struct snapshot *snapshot, struct error *err);
void recovery_discard(const struct snapshot *snapshot);

/* agent/command.c */

void commands_inherit(struct sandbox *sandbox, const struct manifest *manifest);
/* Ends the lineage's rows of those that are running. */
void commands_cut_off(struct sandbox *sandbox);
void commands_free(struct sandbox *sandbox);
/* Starts the hidden command. Its watchers get the control socket's bytes as stream WIRE_CONTROL. */
struct command *command_start_interpreter(struct sandbox *sandbox, const struct command_config *config);
/* command_watch with no checks, for a command that has not ended. One that has started gets no on_start. */
struct operation *command_attach(struct command *command, const struct command_watcher *watcher,
                                 void *context);

/* agent/ports.c */

bool ports_on_knock(struct channel *channel, struct wire_reader *payload);
/* Answers the knocks that came while a channel was congested. */
void ports_keep_up(struct core *core);

/* capture.c */

struct captured {
    char id[ID_LENGTH + 1];
    struct engine_snapshot *engine;
    struct manifest manifest;
    struct capture_report report;
    uint64_t branch_sequence; /* see struct node */
};

/* On success the callee owns captured->engine, and the source is still running. */
typedef void capture_callback(void *context, struct sandbox *source, const struct captured *captured,
                              const struct error *failure);

enum capture_flag {
    CAPTURE_FILES_ONLY = 1 << 0,
    /* After a success the agent stays parked, and later captures wait, until capture_let_go. */
    CAPTURE_STAY_PARKED = 1 << 1,
    CAPTURE_TEMPLATE = 1 << 2,
};

/* `children` is how many will be restored from it at once; 0 for a snapshot that is kept. */
int capture_start(struct sandbox *source, unsigned flags, size_t children, capture_callback *done,
                  void *context, struct error *err);
/* Due even if the source has ended. */
void capture_let_go(struct sandbox *source);
/* Deletes what was captured, on a worker. */
void capture_discard(struct core *core, struct engine_snapshot *snapshot);

/* snapshot.c */

struct snapshot {
    struct snapshot_info info;
    struct core *core;
    struct list link;
    struct tree_node *entry;
    struct engine_snapshot *engine; /* NULL until it is opened */
    struct template_info *template; /* NULL unless it is one */
    struct manifest manifest;
    size_t holds;        /* being listed is one; without any, it is deleted */
    uint64_t cool_at_ms; /* on the loop's clock; 0 when it is cold */
    bool is_opening;
    struct list opening; /* who is waiting for it to open */
    bool needs_tombstone;
};

/* A template that is made afresh at each start, and stays warm. */
static inline bool snapshot_is_stock(const struct snapshot *snapshot)
{
    return snapshot->info.is_template && !snapshot->entry->node.kept;
}

/* Lists the snapshots that earlier runs kept, and removes those that nothing claims. Follows paused_load. */
void snapshots_load(struct core *core);
/* Closes those that are kept and deletes the templates, blocking. Nothing may be using them. */
void snapshots_close(struct core *core);
/* Wraps a held node and, unless that is NULL, a capture. It is held for the caller, and not yet listed. */
struct snapshot *snapshot_new(struct core *core, struct tree_node *entry, const struct captured *captured);
/* The same, with a new node below the source's. */
struct snapshot *snapshot_from_capture(struct sandbox *source, const struct captured *captured);
void snapshot_list(struct snapshot *snapshot);
void snapshot_rename(struct snapshot *snapshot, const char *name);
void snapshot_hold(struct snapshot *snapshot);
/* `reason` is recorded if this is the end of it. */
void snapshot_release(struct snapshot *snapshot, const char *reason);
/* Makes snapshot->engine and ->manifest usable, calling `done` at once if they are. The caller holds it. */
void snapshot_open(struct snapshot *snapshot, done_callback *done, void *context);
/* The same for a client, which is told to come back if a stock template is not built in time. */
void snapshot_open_soon(struct snapshot *snapshot, done_callback *done, void *context);
/* Ends the opening of a stock template that was built on first use. */
void snapshot_opened(struct snapshot *snapshot, const struct error *failure);
/* Notes that a restore has warmed it. */
void snapshot_touch(struct snapshot *snapshot);

/* branch.c */

int branch_check_options(struct core *core, const struct branch_options *options, struct error *err);
/* Makes a held snapshot durable, then lists and releases it. `name` is empty for none. */
void snapshot_keep(struct snapshot *snapshot, const char *name, snapshot_callback *done, void *context);

/* build/ */

/* Follows tree_load. Blocks. builds_close is due even after a failure. */
int builds_open(struct core *core, const struct core_config *config, struct error *err);
void builds_stop(struct core *core);
bool builds_are_pending(const struct core *core);
void builds_close(struct core *core);
/* Counts the stored snapshots of cached steps, and lists them unless `ids` is NULL. */
size_t builds_list_cached(const struct core *core, const char **ids);
struct template_info *template_from_node(const struct node *node);
void template_free(struct template_info *template);
struct snapshot *template_find(struct core *core, const char *reference);
void templates_delete_untagged(struct core *core);

/* templates.c */

/* Builds a stock template that has waited for its first use, then calls snapshot_opened. */
void template_build_late(struct snapshot *template);
/* Of a stock template; see image_name. */
char *template_image_name(const struct snapshot *template);
/* Prepares the image and the templates, then calls core->on_ready. */
void templates_build(struct core *core);
