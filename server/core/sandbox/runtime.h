/* What a sandbox has while it runs. A resume or a rollback gives it a new runtime.
 *
 * ADMITTED -> SERVING -> STOPPED
 * ADMITTED: it counts against the limit from now until it is freed, and has nothing yet.
 * STOPPED: it is no longer its sandbox's. Its channel closes on the loop's next turn, which fails whatever
 *     was under way. The engine lets go once no capture is using it. The memory lasts while it is held. */
#pragma once

#include "coppice/engine.h"
#include "core/agent/channel.h"
#include "core/operation.h"
#include "core/sandbox/record.h"

struct runtime {
    struct core *core;
    struct sandbox *sandbox; /* held; NULL while it is ADMITTED */
    size_t holds;
    bool is_stopped;
    struct engine_sandbox *engine;
    struct channel channel;
    struct egress_link *way_out; /* may be NULL */
    uv_timer_t deadline;

    /* agent/ */
    struct list commands; /* starting or running */
    struct list ended_commands;
    size_t ended_count;
    size_t pending_input_bytes;
    uint64_t blamed_memory_kills;
    bool knocks[WIRE_LOCAL_PORT_COUNT]; /* not yet answered */
    size_t accepted_count;

    /* code/ */
    char *prelude; /* Python that the default context runs whenever it starts */
    struct list contexts;

    /* snapshot/capture.c */
    struct list captures; /* the first is under way */
    size_t capture_count;
    bool in_engine_capture;

    /* adoption.c */
    struct adoption *adoption; /* until its agent has rejoined */
    size_t journal_bytes;      /* that its agent keeps */
    uint64_t storing_ordinal;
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
/* Ends one that no runtime has taken. */
void started_discard(struct core *core, struct started_sandbox *started);

int runtimes_describe_limit(const struct core *core, struct error *err);
/* How many more may be admitted, which is at least one; or a failure. */
int runtimes_check_room(const struct core *core, struct error *err);
/* It is held for the caller. */
struct runtime *runtime_admit(struct core *core);
void runtime_hold(struct runtime *runtime);
/* Accepts NULL. */
void runtime_release(struct runtime *runtime);

/* Takes over what the engine has started, even if it fails. A runtime that the sandbox had is stopped. */
int runtime_start(struct runtime *runtime, struct sandbox *sandbox, struct started_sandbox *started,
                  struct error *err);
/* Starts one for a new sandbox outside the lineage, which is held for the caller. Releases the runtime. */
struct sandbox *builder_start(struct runtime *runtime, struct started_sandbox *started, struct error *err);
/* Sends the first frame, once the record is filled in. `manifest` is NULL after a boot. */
void runtime_greet(struct runtime *runtime, const struct manifest *manifest);
/* Kills its processes. */
void runtime_stop(struct runtime *runtime);
/* Stops it, and leaves its processes for the next server. No capture may be under way. */
void runtime_leave(struct runtime *runtime);
/* Destroys the engine's sandbox if it has stopped and no capture is using it. */
void runtime_tear_down(struct runtime *runtime);

/* Refuses a new request if it has stopped or is not keeping up. */
int runtime_check_available(const struct runtime *runtime, struct error *err);
/* The sandbox's runtime, if that passes the same check; or NULL. */
struct runtime *sandbox_runtime(const struct sandbox *sandbox, struct error *err);
/* Records a command's output, or with an ID of 0 an interpreter's. */
void runtime_publish_output(struct runtime *runtime, uint64_t command_id, int32_t pid,
                            enum output_stream stream, const char *bytes, size_t length);

/* network.c */

int network_open(struct core *core, const struct network_config *config, struct error *err);
/* Its rules are first read on a later turn of the loop. */
void network_attach(struct runtime *runtime);
