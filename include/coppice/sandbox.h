/* Running and paused sandboxes. The rules in core.h apply. */
#pragma once

#include "coppice/core.h"
#include "coppice/egress.h"
#include "coppice/pairs.h"

#include <stdint.h>
#include <sys/types.h>

#define SANDBOX_MAX_BATCH 1000
/* Live sandboxes in all, at most. A batch gets as many as there is room for, and EAGAIN for the rest. */
#define SANDBOX_MAX_LIVE 4000
#define SANDBOX_MAX_PAUSED 10000
#define SANDBOX_MAX_TIMEOUT_MS ((int64_t)30 * 24 * 3600 * 1000)
/* For each of: a sandbox's metadata, its environment, and the environment of a command or a run of code. */
#define SANDBOX_MAX_PAIRS 1024
#define SANDBOX_MAX_PAIRS_BYTES (256 * KIB)
#define SANDBOX_TOKEN_LENGTH 64

struct sandbox;
struct snapshot;

struct lifecycle {
    bool auto_pause;            /* at its deadline it is paused instead of killed */
    bool auto_pause_files_only; /* and its processes are not kept */
    bool auto_resume;           /* using it resumes it; that is the caller's to do */
    int64_t retention_ms;       /* how long it stays paused before it is killed; 0 for ever */
};

#define INGRESS_MAX_HOST_LENGTH 255
#define INGRESS_MAX_TLS_PORTS 32

/* How clients reach its own servers; that is the caller's to enforce. */
struct ingress {
    bool needs_token;
    bool hides_localhost;                        /* servers that listen on loopback alone cannot be reached */
    bool id_holds_secret;                        /* for clients that can send no token */
    char host_mask[INGRESS_MAX_HOST_LENGTH + 1]; /* replaces the Host header, unless it is empty */
    uint16_t tls_ports[INGRESS_MAX_TLS_PORTS];   /* where they speak HTTPS */
    size_t tls_port_count;
};

/* What a sandbox was asked to be. It is stored once, and a fork has its source's but for the first two. */
struct sandbox_spec {
    int64_t timeout_ms;        /* 0 for no deadline */
    struct sandbox_size size;  /* in a request, 0 for the snapshot's; any other needs engine_can_shrink */
    const char *template_id;   /* what it was created from; the core fills in this and the next */
    const char *template_name; /* the name that template_id had then, or NULL */
    struct lifecycle lifecycle;
    struct ingress ingress;
    struct egress_rules egress;
};

enum sandbox_state {
    SANDBOX_STARTING,
    SANDBOX_RUNNING,
    SANDBOX_PAUSING, /* it still runs */
    SANDBOX_PAUSED,
    SANDBOX_RESUMING,     /* it is still paused */
    SANDBOX_ROLLING_BACK, /* it still runs as it was */
    SANDBOX_ENDED,
    SANDBOX_STATES,
};

struct sandbox_info {
    const char *id;        /* "i" and 20 lowercase letters or digits */
    const char *parent_id; /* the template or snapshot that it was restored from */
    struct sandbox_spec spec;
    enum sandbox_state state;
    enum engine_kind engine;
    uint64_t epoch; /* changes whenever it gains or loses its processes */
    char access_token[SANDBOX_TOKEN_LENGTH + 1];
    char traffic_token[SANDBOX_TOKEN_LENGTH + 1];
    struct pairs metadata;
    struct pairs env;
    uint64_t serial; /* grows in the order of sandbox_next; suits a paging cursor */
    int64_t created_at_ms;
    int64_t ends_at_ms;      /* 0 if it has no deadline; if it is paused, when that happened */
    int64_t expires_at_ms;   /* if it is paused: when it is killed, or 0 */
    const char *pause_error; /* why its auto-pause could keep only its files, or NULL */
    int64_t fork_us;         /* how long its restore took */
    pid_t host_pid;          /* 0 if it is paused */
    bool from_pool;          /* it was restored ahead of its request */
};

static inline bool sandbox_is_paused(const struct sandbox_info *info)
{
    return info->state == SANDBOX_PAUSED || info->state == SANDBOX_RESUMING;
}

/* Exactly one of the two is set. */
struct child_result {
    const struct sandbox_info *sandbox;
    const struct error *failure;
};

struct batch_result {
    const struct child_result *children;
    size_t count;
    int64_t pause_us; /* of the source, in a fork */
};

struct sandbox_options {
    size_t count; /* 1 to SANDBOX_MAX_BATCH */
    struct sandbox_spec spec;
    struct pairs metadata; /* laid over the source's in a fork */
    struct pairs env;      /* laid over the snapshot's or the source's */
    /* May be NULL. Told of each child, or of its failure, as soon as that is stored; the result that ends the
     * batch then lists none. It may not cancel the batch. */
    void (*on_child)(void *context, const struct child_result *child, int64_t pause_us);
};

/* With a failure, no child was attempted and `result` is NULL. */
typedef void batch_callback(void *context, const struct batch_result *result, const struct error *failure);

/* Starts children of a template or snapshot. Cancelling kills those whose IDs nobody has learnt. */
struct operation *sandbox_create(struct snapshot *from, const struct sandbox_options *options,
                                 batch_callback *done, void *context, struct error *err);
/* The same from this instant of a live sandbox, which carries on. */
struct operation *sandbox_fork(struct sandbox *source, const struct sandbox_options *options,
                               batch_callback *done, void *context, struct error *err);

/* NULL unless it is running. */
struct sandbox *sandbox_find(struct core *core, const char *id);
/* The same, or one that is paused. That suits only sandbox_info and the calls below it. */
struct sandbox *sandbox_find_any(struct core *core, const char *id);
/* Running and paused sandboxes, oldest first; NULL at the end. */
struct sandbox *sandbox_first(struct core *core);
struct sandbox *sandbox_next(struct sandbox *sandbox);
/* Keeps a pointer valid. Once the sandbox has ended, it suits only sandbox_info and a release. */
void sandbox_hold(struct sandbox *sandbox);
void sandbox_release(struct sandbox *sandbox);
const struct sandbox_info *sandbox_info(const struct sandbox *sandbox);
/* Fills an empty *ret with info.env and the variables that say which sandbox this is. */
void sandbox_full_env(const struct sandbox *sandbox, struct pairs *ret);
/* The name of its node, which forks do not inherit; NULL if it has none. */
const char *sandbox_name(const struct sandbox *sandbox);
void sandbox_set_name(struct sandbox *sandbox, const char *name);

/* The deadline becomes timeout_ms from now, clamped to 0..SANDBOX_MAX_TIMEOUT_MS. Here 0 means at once.
 * It does nothing to a paused sandbox. */
void sandbox_set_timeout(struct sandbox *sandbox, int64_t timeout_ms);
/* Replaces its rules, for open connections too. EALREADY while it is paused or changing. */
int sandbox_set_egress(struct sandbox *sandbox, const struct egress_rules *rules, struct error *err);
/* It cannot be found once this returns. Its operations then fail with ERROR_SANDBOX_ENDED, and its processes
 * and files are cleared away in the background. */
void sandbox_kill(struct sandbox *sandbox);
/* Kills the running and paused sandboxes at and below any node of the tree. Snapshots stay. */
int sandbox_kill_subtree(struct core *core, const char *root_id, size_t *ret_count, struct error *err);

/* The changes below take turns, and each acts on the sandbox as it is by then. One that fails leaves it as it
 * was. One that succeeds keeps its ID and tokens, but fails its operations with ERROR_SANDBOX_ENDED.
 * Cancelling does not stop a change. */

/* Saves a sandbox and ends its processes. Answers once it is durable. */
struct operation *sandbox_pause(struct sandbox *sandbox, bool files_only, done_callback *done, void *context,
                                struct error *err);

struct resume_options {
    int64_t timeout_ms; /* 0 for the one that it was created with */
    bool files_only;    /* leaves its saved processes behind */
    bool sets_auto_pause, auto_pause;
    struct sandbox_size size; /* as in sandbox_options, but its memory never shrinks */
};

struct operation *sandbox_resume(struct sandbox *sandbox, const struct resume_options *options,
                                 done_callback *done, void *context, struct error *err);
/* Makes it run from a snapshot that was taken of it. A running sandbox keeps its deadline. */
struct operation *sandbox_roll_back(struct sandbox *sandbox, struct snapshot *to, done_callback *done,
                                    void *context, struct error *err);
/* Sets lifecycle.retention_ms. For a paused sandbox it counts from now. The answer is durable. */
struct operation *sandbox_set_retention(struct sandbox *sandbox, int64_t retention_ms, done_callback *done,
                                        void *context, struct error *err);
/* Changes nothing, and answers in its turn. */
struct operation *sandbox_await_changes(struct sandbox *sandbox, done_callback *done, void *context,
                                        struct error *err);
/* Whether any of these is under way. */
bool sandbox_is_changing(const struct sandbox *sandbox);
