/* The core owns sandboxes, snapshots and their lineage. It knows neither HTTP nor how an engine works.
 *
 * Rules shared by this header, sandbox.h, snapshot.h, command.h, files.h, interpreter.h and events.h:
 * - Everything runs on the loop thread, and nothing but core_open blocks.
 * - Arguments are copied, except handler tables, which must be static. A pointer that the core hands out,
 *   as a result or to a callback, is borrowed until control returns to the loop: keep IDs, not pointers.
 * - A call that starts an operation returns NULL and fills *err if it is refused at once. Otherwise its last
 *   callback comes exactly once, with a NULL `failure` on success, unless it is cancelled first.
 * - No call runs the callbacks of its own operation before it returns. A callback may make any call.
 * - Bytes and text that come from a sandbox, error messages included, need not be valid UTF-8.
 *
 * Error codes that callers tell apart, beside those of files (EISDIR, ENOTDIR, ENOSPC and so on):
 *   EINVAL   a bad argument                     E2BIG    a size is over its limit
 *   ENOENT   no such file                       EEXIST   the name is taken
 *   EAGAIN   too many of something at once      ENOTSUP  the sandbox holds state that cannot be captured
 *   EPIPE    the command's stdin is closed      ESRCH    the command has ended
 *   EALREADY it is already paused, or running */
#pragma once

#include "coppice/engine_kind.h"
#include "coppice/error.h"
#include "coppice/limits.h"

#include <errno.h>
#include <stdbool.h>
#include <uv.h>

#define ERROR_SANDBOX_ENDED EHOSTDOWN
#define ERROR_UNKNOWN_USER EUSERS

struct core;

typedef void done_callback(void *context, const struct error *failure);

enum network_mode {
    NETWORK_IF_POSSIBLE,
    NETWORK_ON,
    NETWORK_OFF,
};

struct network_config {
    enum network_mode mode;
    const char *allow, *deny; /* as in struct egress_config; may be NULL */
};

struct core_config {
    const char *data_dir; /* must exist */
    const char *cache_dir;
    const char *packages; /* added to the image, separated by commas; may be NULL */
    const char *pools;    /* the warm pools, as TEMPLATE=N separated by commas; may be NULL */
    struct limits limits; /* of each sandbox */
    size_t max_sandboxes;
    uint64_t storage_bytes; /* for all snapshots; 0 for no limit */
    int64_t reserve_mib;    /* of free space, for the database; negative for what suits the disk */
    /* Called once, when the templates can be started or never will be. Not called after core_close. */
    done_callback *on_ready;
    void *context;
    int64_t retention_days;  /* for the history of ended nodes; 0 keeps it for ever */
    uint64_t lineage_bytes;  /* beyond this, the oldest output of ended sandboxes goes; 0 for no limit */
    int64_t audit_days;      /* for the audit trail; 0 records nothing */
    const char *archive_dir; /* image archives that builds may name; NULL allows none */
    struct network_config network;
    int64_t stop_seconds;   /* how long core_close may take to pause the running sandboxes; 0 ends them */
    int64_t recovery_hours; /* how long the files of a sandbox that could not be adopted are kept */
};

int core_check_pools(const char *sizes, struct error *err);

/* Locks the data folder, opens the engine and the lineage, and runs the loop to adopt what is running. It
 * then prepares the templates in the background. engine_enter must have been called, SIGPIPE must be ignored
 * and the descriptor limit raised. */
int core_open(uv_loop_t *loop, const struct core_config *config, struct core **ret, struct error *err);
/* Until this holds there are no templates, and nothing can be created. */
bool core_is_ready(const struct core *core);
/* Whether sandboxes have an outbound network. */
bool core_has_network(const struct core *core);
const struct limits *core_limits(const struct core *core);
uv_loop_t *core_loop(struct core *core);
/* Pauses or ends every running sandbox, lets operations end, writes out the lineage, closes the core's
 * handles and frees it. The loop must run on until `done`, which may be NULL. Only operation_cancel is
 * allowed after this. Before a restart, sandboxes that can outlast the server are left running. */
void core_close(struct core *core, bool is_restarting, done_callback *done, void *context);

/* Something under way for a caller. The handle is valid until its last callback begins or it is cancelled. */
struct operation;

/* Removes cached build steps, uploads and unused images. */
struct operation *core_prune(struct core *core, done_callback *done, void *context, struct error *err);

/* No callback follows. Allowed inside any of its callbacks but the last. Accepts NULL. */
void operation_cancel(struct operation *operation);
/* Back-pressure on command output, code output and file reads: after a pause, at most 512 KiB more arrives
 * (plus one result, for code). Both calls may be repeated, and do nothing to other operations or to NULL. */
void operation_pause(struct operation *operation);
void operation_resume(struct operation *operation);

enum output_stream {
    OUTPUT_STDOUT = 1,
    OUTPUT_STDERR = 2,
};

typedef void output_callback(void *context, enum output_stream stream, const char *bytes, size_t length);
