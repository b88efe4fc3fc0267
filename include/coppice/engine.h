/* An engine boots, captures and restores sandboxes. It knows nothing of commands, HTTP or lineage.
 *
 * Every call may block and belongs on a worker, unless it says otherwise. Calls may run in parallel, many
 * restores of one snapshot included, except that a sandbox takes one capture at a time and nothing may be
 * using an object while it is destroyed, closed or deleted.
 *
 * The agent starts as PID 1 and root, with every signal blocked, /dev/null on descriptors 0 to 2 and its
 * channel on ENGINE_AGENT_CHANNEL_FD. In a restored sandbox it is a fresh process that also holds the
 * descriptors it listed when it parked, under the same numbers and not close-on-exec. Its children are back,
 * already running or waiting to be reaped. When it exits, the sandbox ends.
 *
 * An agent whose channel ends offers the end of a new one as ENGINE_AGENT_OFFER_FD, and exits if its files go
 * before the next server comes. In a machine it keeps its channel, and is told with WIRE_ALONE. */
#pragma once

#include "coppice/buffer.h"
#include "coppice/engine_kind.h"
#include "coppice/error.h"
#include "coppice/fs.h"
#include "coppice/inspection.h"
#include "coppice/limits.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define ENGINE_AGENT_CHANNEL_FD 3
#define ENGINE_AGENT_OFFER_FD 0
/* Sandbox and snapshot IDs name folders: lowercase letters and digits, at most this many. */
#define ENGINE_MAX_ID_LENGTH 31

struct engine;
struct engine_sandbox;
struct engine_snapshot;

/* What the agent reported when it parked. It stays parked until `thawed`, or the capture returns. */
struct parked_agent {
    const void *table; /* opaque here; kept with the snapshot */
    size_t table_size;
    bool files_only;    /* no process is saved, so a child starts with a new agent and the files alone */
    bool is_template;   /* it begins a lineage, whatever restarts its builder went through */
    size_t children;    /* about to be restored, if known; storing may then go on behind them */
    const int32_t *fds; /* the descriptors that a child's agent needs, all above the channel */
    size_t fd_count;
    int32_t last_pid; /* the PID most recently given out in the sandbox */
    /* Optional. A capture that still has much to write once the processes run again calls this, on another
     * thread, to say that the agent may resume already. */
    void (*thawed)(void *context);
    void *context;
};

struct capture_report {
    int64_t pause_us;      /* how long the sandbox's processes stood still */
    uint64_t memory_bytes; /* private memory in the snapshot */
    uint64_t stored_bytes; /* memory and files newly written for it */
};

/* Borrowed for the life of the process. */
struct engine_options {
    bool forbids_nesting; /* the process engine's sandboxes get no namespaces, seccomp or Landlock */

    const char *cache_dir;

    /* For the microvm engine. */
    const char *firecracker; /* the program; NULL looks on PATH */
    const char *accelerator; /* "kvm" or "tcg"; NULL takes KVM if it works */
};

/* Chooses the engines of this process, the default first and with a comma between two. Otherwise there is
 * only the process engine. Does not block. */
int engine_choose(const char *names, const struct engine_options *options, struct error *err);

/* Gains the privileges that the engine needs. Call it first, while the process has one thread. An ordinary
 * user becomes root of a user namespace here. A failure names what is missing and the remedy. */
int engine_enter(struct error *err);
/* The same for a server, which joins the namespaces of any sandboxes that still run in its folder. */
int engine_enter_folder(const char *data_dir, struct error *err);
/* Call it before the server executes a new server in its own place. */
void engine_prepare_exec(void);
/* Has the sandboxes end with this server. A signal handler may call it. */
void engine_end_with_server(void);

/* coppice-machines is this program, run with that first argument. */
#define ENGINE_MACHINES_WORD "--machines"
int engine_machines_main(int argc, char **argv);

/* The owner, as this process sees it, of files that belong to root inside a sandbox. 65,536 IDs start here.
 */
uid_t engine_first_id(void);

/* Checks the kernel's features, naming any that is missing and the remedy, and clears away what an earlier
 * run left in data_dir, except its snapshots, remains and survivors. engines_close is due whatever the
 * outcome. */
int engines_open(const char *data_dir, const struct limits *limits, struct error *err);
/* The limits that this host cannot enforce, with the remedy; or NULL. Does not block. */
const char *engine_shortfall(void);
/* The disk that all snapshots take, with what only running sandboxes still use of deleted ones. */
uint64_t engine_measure_storage(void);
/* Gives every sandbox an Ethernet link, set up as coppice/egress.h says. Call it before the first starts. */
int engine_enable_links(struct error *err);
/* The next sandbox that an earlier server left running, as if it had been restored; NULL after the last.
 * Follows engine_enable_links. */
struct engine_sandbox *engine_take_survivor(char *id, size_t id_size, int *ret_channel_fd);
/* Every snapshot must have been closed or deleted. Sandboxes that were not destroyed are left for the next
 * server, in which case this process must soon exit or exec. */
void engines_close(void);

/* Starts a sandbox that runs only the agent. On success the caller owns *ret_channel_fd, a stream socket to
 * the agent, which reaches its end when the sandbox dies. A failure leaves nothing behind. */
int engine_boot(enum engine_kind kind, const char *image_dir, const char *id, struct engine_sandbox **ret,
                int *ret_channel_fd, struct error *err);
/* The same for a child of a snapshot, with its processes running. It outlives the snapshot's deletion.
 * Several sandboxes may have one ID, as when one is about to replace another. */
int engine_restore(struct engine_snapshot *snapshot, const char *id, struct engine_sandbox **ret,
                   int *ret_channel_fd, struct error *err);

/* None of these three blocks. Something stored is known by the remains that it is to be made of, if any. */
enum engine_kind engine_of_sandbox(const struct engine_sandbox *sandbox);
enum engine_kind engine_of_snapshot(const struct engine_snapshot *snapshot);
enum engine_kind engine_of_stored(const char *snapshot_id, const char *remains_id);

/* False for a machine with the last release's agent. Does not block. */
bool engine_sandbox_outlasts_server(const struct engine_sandbox *sandbox);
/* Gives lower limits to one that has just started; or does nothing, if the engine cannot. */
int engine_sandbox_shrink(struct engine_sandbox *sandbox, struct sandbox_size size, struct error *err);

/* Captures a sandbox, which then runs on whatever the outcome. State that cannot be carried is -ENOTSUP, with
 * the process and the resource in the message. */
int engine_capture(struct engine_sandbox *sandbox, const char *snapshot_id, const struct parked_agent *agent,
                   struct engine_snapshot **ret, struct capture_report *ret_report, struct error *err);

/* The agent's PID on the host. Does not block. */
pid_t engine_sandbox_pid(const struct engine_sandbox *sandbox);
/* Why it died, if the engine knows, once its channel has ended; or NULL. Borrowed. Does not block. */
const char *engine_sandbox_fault(struct engine_sandbox *sandbox);
/* How many of its processes the host has killed for want of memory. Does not block. */
uint64_t engine_sandbox_memory_kills(const struct engine_sandbox *sandbox);
/* Call now and then, so that what it has survived is not blamed for a later death. Does not block. */
void engine_sandbox_note_survival(struct engine_sandbox *sandbox);
/* The frames of its link, or -1; borrowed. Does not block. */
int engine_sandbox_link_fd(const struct engine_sandbox *sandbox);
/* Starts the end of every process. Does not block, and may be called during a capture. */
void engine_sandbox_kill(struct engine_sandbox *sandbox);
/* Kills, waits until every process is gone, removes the files and frees the sandbox. */
void engine_sandbox_destroy(struct engine_sandbox *sandbox);

/* The table that the agent wrote for this snapshot; borrowed. Does not block. */
const void *engine_snapshot_agent_table(const struct engine_snapshot *snapshot, size_t *ret_size);

/* Makes a snapshot durable. One that was never synced is removed by the next engines_open. */
int engine_snapshot_sync(struct engine_snapshot *snapshot, struct error *err);
/* Opens a snapshot that an earlier run synced. One that is damaged or foreign is refused with the reason. */
int engine_snapshot_open(const char *id, struct engine_snapshot **ret, struct error *err);
/* Opens only its files, as if it had been captured so. That works where its processes cannot be restored. */
int engine_snapshot_open_files(const char *id, struct engine_snapshot **ret, struct error *err);

/* A warm snapshot keeps its pages in memory, shared with its children. The first restore warms it anyway. */
int engine_snapshot_warm(struct engine_snapshot *snapshot, struct error *err);
/* Lets go of that memory. Children are unaffected, and restores may be under way. */
void engine_snapshot_cool(struct engine_snapshot *snapshot);

/* Frees the handle and keeps the stored snapshot. */
void engine_snapshot_close(struct engine_snapshot *snapshot);
/* Frees the handle and removes the snapshot. Space returns once no descendant uses it. */
void engine_snapshot_delete(struct engine_snapshot *snapshot);
/* Removes a stored snapshot that is not open, even one that engine_snapshot_open refuses. */
void engine_snapshot_discard(const char *id);
/* Removes every stored snapshot but these, which it sorts. None may be open. */
void engine_snapshots_keep_only(const char **ids, size_t count);

/* Removes the data folder's stock images that neither stored state nor this run has a use for. */
void engine_remove_unused_images(void);

/* Remains are the files of a sandbox that no server could adopt, or that one abandoned. */

/* Has engine_sandbox_destroy leave its files for the next run. Does not block. */
void engine_sandbox_abandon(struct engine_sandbox *sandbox);
void engine_remains_keep_only(name_filter *is_wanted, void *context);
void engine_remains_discard(const char *id);
/* Fills *out with the agent's table for the files alone, given the one that the sandbox started with. */
typedef int table_editor(const void *table, size_t size, struct buffer *out, struct error *err);
/* Turns remains into a stored snapshot, without copying them. Does nothing if there are none. After a failure
 * or a crash it can be tried again. */
int engine_remains_store(const char *id, const char *snapshot_id, table_editor *edit, struct error *err);

/* A probe looks at a running sandbox from outside, even during a capture. The sandbox may be destroyed
 * meanwhile; what the probe then reports means nothing. */
struct engine_probe;

/* Does not block. */
struct engine_probe *engine_probe_open(const struct engine_sandbox *sandbox);
void engine_probe_close(struct engine_probe *probe);
int engine_measure(const struct engine_probe *probe, struct usage *usage, struct error *err);

/* A baseline keeps, durably, the files that a sandbox started with, so that it can be compared with them
 * after a pause or a rollback. Keeping it again does nothing. */
int engine_baseline_keep(const struct engine_probe *probe, const char *id, struct error *err);
void engine_baseline_discard(const char *id);
void engine_baselines_keep_only(name_filter *is_wanted, void *context);

struct engine_comparison {
    enum engine_kind kind;
    const struct engine_probe *probe; /* the files as they are, or NULL for those of the stored snapshot: */
    const char *snapshot_id;
    const char *baseline_id; /* what they are compared with; NULL for what the probed sandbox started with */
    const struct engine_snapshot
        *captured;       /* the probed sandbox's files, which the microvm engine needs so */
    int64_t deadline_us; /* on the monotonic clock; the engine's own preparations do not count */
};

/* Returns false to stop. */
typedef bool change_visitor(void *context, const struct file_change *change);

/* Visits each folder before its contents, in the order of their names' bytes. */
int engine_list_changes(const struct engine_comparison *comparison, change_visitor *visit, void *context,
                        bool *ret_truncated, struct error *err);
/* `path` is absolute, and no link is followed. The caller frees the buffers whatever the outcome. */
int engine_read_versions(const struct engine_comparison *comparison, const char *path, size_t max_bytes,
                         struct file_versions *out, struct error *err);
