/* The process engine's own view of its objects. On disk, under DATA/engine:
 *
 *   objects/NAME.blocks     a sealed segment of files: see volume/format.h
 *   objects/NAME.memory     immutable pages
 *   snapshots/ID/           only for durable snapshots: `state`, and `uses`, which lists its objects
 *   baselines/ID            the files that a paused or rolled-back sandbox started with
 *   slots/SERIAL/          an empty folder for a sandbox to come
 *   sandboxes/ID.SERIAL/    the segments that a running sandbox has made, and its last commit
 *   mounts/                 the mounts of coppice-files, which only the server sees
 *   origins/, remains/      see engine/remains.h
 *
 * A sandbox refers to snapshots and a snapshot to objects; whatever loses its last reference is removed. */
#pragma once

#include "coppice/engine.h"
#include "coppice/list.h"
#include "engine/engines.h"
#include "engine/process/confinement/memory_watch.h"
#include "engine/process/files/files.h"
#include "engine/process/shared/state/state.h"
#include "engine/process/shared/zygote_protocol.h"
#include "engine/process/slots/slots.h"
#include "engine/remains.h"
#include "host/cgroups/cgroups.h"

#include <pthread.h>
#include <stdatomic.h>

struct survivor {
    struct engine_sandbox *sandbox;
    int channel_fd;
};

struct engine {
    char *dir;
    int objects_fd, snapshots_fd, baselines_fd, slots_fd, sandboxes_fd;
    int agent_program_fd, zygote_program_fd, filter_fd, nesting_filter_fd;
    struct supervisor *supervisor; /* NULL if nesting is off */
    uint64_t cookie;               /* see zygote/filters.c */
    unsigned forkservers;
    bool makes_links;
    atomic_uint sandbox_serial, sandbox_count;
    TABLE(struct survivor) survivors; /* by the names of their slots, until they are taken */
    struct cgroups *cgroups;
    struct memory_watch *memory_watch; /* may be NULL */
    struct files *files;
    uint64_t disk_bytes, reserve_bytes;
    struct slots *slots;
    struct remains remains;

    pthread_mutex_t objects_lock;
    void *objects; /* a tsearch tree */

    pthread_mutex_t bases_lock;
    struct list bases;

    pthread_mutex_t baselines_lock;
    pthread_mutex_t migration_lock; /* recursive */
    TABLE(struct conversion) conversions;
};

/* Rows of a snapshot's mappings. */
struct spawner_mappings {
    uint32_t *rows;
    size_t count;
};

struct engine_snapshot {
    enum engine_kind kind;
    struct engine *engine;
    char id[ENGINE_MAX_ID_LENGTH + 1];
    atomic_uint references;
    struct state state;
    bool is_trial; /* see trial.c */
    bool is_bare_image;

    pthread_mutex_t origin_lock;
    char origin_name[24];           /* in origins/, once it has had a child */
    struct code_view *_Atomic view; /* NULL until it is offered or needs one */

    pthread_mutex_t zygote_lock;
    size_t known_children; /* 0 unless it serves a single fork */
    int zygote_fd;         /* -1 while cold */
    pid_t zygote_pids[ZYGOTE_MAX_FORKSERVERS];
    unsigned generation; /* how many zygotes its own descends from */
    int spawner_fd;      /* -1 unless it is a base; this and the rest are under bases_lock */
    pid_t spawner_pid;   /* until it is reaped */
    struct spawner_mappings spawner_mappings;
    uint64_t lingering_bytes;
    struct list base_link;
};

struct engine_sandbox {
    enum engine_kind kind;
    struct engine *engine;
    char id[SANDBOX_FOLDER_SIZE]; /* ID.SERIAL, since the caller's IDs may repeat */
    char cgroup[SLOT_NAME_SIZE];
    struct mark mark;
    struct sandbox_size size;
    pid_t pid;
    int pidfd; /* -1 unless it was adopted: a child's number is not reused until it is reaped */
    struct network network;
    struct engine_snapshot *origin; /* whose files it started with */
    struct engine_snapshot *latest; /* the origin or its own last capture: where unchanged pages are found */
    TABLE(ino_t) peeked_sockets;    /* see socket_queue.c */
    bool has_notes;                 /* see capture/notes.c */
    struct volume_handle volume;
    struct version published; /* its files at its last capture, or its origin's; holds a reference */
    struct watched_memory watched;
    uint64_t survived_memory_kills;
};

static inline bool engine_is_rootless(void)
{
    return engine_first_id() == ROOTLESS_FIRST_ID;
}

/* host_check.c */
int host_check(const struct engine *engine, struct error *err);

/* programs.c: each returns a sealed memfd. */
int program_open_agent(struct error *err);
int program_open_zygote(struct error *err);
int program_open_files(struct error *err);
int program_open_supervisor(struct error *err);
/* Runs the last of `fds` in a session of its own, with all of them from 3 on. Returns like fork. */
pid_t program_spawn(char *const argv[], const int *fds, size_t count);

/* filter.c: fills in the engine's cookie and its memfds of compiled filters. */
int filters_compile(struct engine *engine, struct error *err);

/* supervisor.c */
/* supervisor_stop is due even after a failure. */
int supervisor_start(struct supervisor **ret, struct error *err);
/* Takes the listener of a zygote's filter, and answers it until the last process under that filter has gone.
 */
int supervisor_listen(struct supervisor *supervisor, int listener_fd, struct error *err);
/* Accepts NULL. */
void supervisor_stop(struct supervisor *supervisor);

/* objects.c */
#define OBJECT_NAME_SIZE 32
void object_make_name(char name[OBJECT_NAME_SIZE], const char *suffix);
void object_ref(struct engine *engine, const char *name);
/* False, with nothing done, if it has no reference. */
bool object_ref_existing(struct engine *engine, const char *name);
/* Each line starts with a name. */
void objects_visit_list(struct engine *engine, const char *lines,
                        void (*visit)(struct engine *, const char *));
void object_unref(struct engine *engine, const char *name);
/* Says that a child of the server is still writing the object. Takes over reaping it. */
void object_set_writer(struct engine *engine, const char *name, pid_t writer);
/* False if its writer failed, or, without `wait`, is still at work. */
bool object_is_whole(struct engine *engine, const char *name, bool wait);
/* Waits, and fails unless it is whole. */
int object_await(struct engine *engine, const char *name, struct error *err);
/* Makes an object durable and returns its checksum. */
int object_sync(struct engine *engine, const char *name, uint32_t *ret_checksum, struct error *err);
int object_verify(struct engine *engine, const char *name, uint32_t checksum, struct error *err);
int objects_remove_unused(struct engine *engine, struct error *err);
/* Forgets every object and leaves them on disk. */
void objects_forget(struct engine *engine);

/* snapshot.c */
/* Takes over *state, and adds a reference to each of its objects. */
struct engine_snapshot *snapshot_from_state(struct engine *engine, const char *id, struct state *state);
struct engine_snapshot *snapshot_ref(struct engine_snapshot *snapshot);
void snapshot_unref(struct engine_snapshot *snapshot);
/* The state of a sandbox that has these files and only its agent. */
struct state state_of_files(const struct engine *engine, const char *image_dir, const char *image_id,
                            const struct version *files);
/* The snapshot of one that has only an image. */
int snapshot_of_image(struct engine *engine, const char *image_dir, struct engine_snapshot **ret,
                      struct error *err);

/* snapshot_store.c */
/* Adds the references that durable snapshots hold, and removes half-written ones. */
int snapshots_scan(struct engine *engine, struct error *err);
/* Converts those that are stored as layers. One that cannot be is logged, and tried again when it is opened.
 */
void snapshots_migrate(struct engine *engine);

/* trial.c: ENOTSUP if its processes cannot be restored. */
int snapshot_try_restoring(struct engine_snapshot *snapshot, struct error *err);

/* host_fit.c: whether what was made elsewhere, or earlier, can run here. */
int image_check(const char *image_dir, const char *image_id, struct error *err);
int state_check_processes_fit(const struct state *state, struct error *err);
/* `image_dir` stands in for the state's. */
int state_check_files_fit(const struct state *state, const char *image_dir, struct error *err);
/* Mounts its device number, or gives it the server's own if no process could tell. */
int state_claim_device(struct engine *engine, struct state *state, struct error *err);

/* files/code_views.c */
/* `call` has the rest of what FILES_OPEN takes. */
int snapshot_open_volume(const struct engine_snapshot *snapshot, struct files_call *call,
                         struct volume_handle *ret, struct error *err);
/* To a snapshot that nobody else knows yet. Accepts NULL, as code_view_unref does. */
void code_view_offer(struct code_view *view, struct engine_snapshot *snapshot);
/* Borrowed; NULL on failure. */
const struct volume_handle *code_view_of(struct engine_snapshot *snapshot, struct error *err);
struct code_view *code_view_ref(struct code_view *view);
/* Of a volume that is open. The caller owns a reference. */
struct code_view *code_view_adopt(struct engine *engine, const struct version *version,
                                  struct volume_handle handle);
void code_view_unref(struct code_view *view);

/* sandbox.c */

/* The caller frees it. */
char *sandbox_dir(const struct engine *engine, const char *folder);
/* It has nothing yet but references to its origin and to that one's files. */
struct engine_sandbox *sandbox_new_from(struct engine_snapshot *origin);
void sandbox_watch_memory(struct engine_sandbox *sandbox);
/* Kills a process and waits until it has gone, whoever its parent is. */
void process_end(int pidfd);

/* survivors.c */

/* Fills in engine->survivors from the daemon that was attached, and closes every other volume. */
int survivors_find(struct engine *engine, struct error *err);
/* Of the engine, given the name of a folder or of a cgroup. */
name_filter survivors_include;
/* Puts them under this server's limits. */
int survivors_confine(struct engine *engine, struct error *err);
int survivors_reopen_links(struct engine *engine, struct error *err);

/* capture/notes.c */

int capture_notes_save(struct engine_sandbox *sandbox, const struct state *state, struct error *err);
void capture_notes_load(struct engine_sandbox *sandbox);

/* capture/memory/twins.c: ends those that a killed server had yet to read. */
void twins_end_strays(pid_t agent_pid);

/* inspect/baselines.c: adds the references that baselines hold. */
int baselines_scan(struct engine *engine, struct error *err);

/* bases.c */
/* Whether a new zygote of this snapshot is to start a spawner. */
bool bases_want(struct engine_snapshot *snapshot);
bool snapshot_is_large(const struct engine_snapshot *snapshot);
/* Takes the spawner's socket, and the duty to reap it. */
void bases_add(struct engine_snapshot *snapshot, int spawner_fd, pid_t spawner_pid);
/* Says that its zygote has gone, so that the spawner may go too, for age or for room. */
void bases_let_linger(struct engine_snapshot *snapshot);
/* Accepts one that is no base. */
void bases_remove(struct engine_snapshot *snapshot);
void bases_remove_all(struct engine *engine);
/* A reference to the base that has most in common with it, or NULL. */
struct engine_snapshot *bases_take_closest(const struct engine_snapshot *snapshot);
/* Opens the pagemap of its spawner, and says which mappings that has. Returns like open. The caller frees the
 * rows. */
int bases_open_pagemap(struct engine_snapshot *snapshot, struct spawner_mappings *ret);
/* Starts its zygote from the base that has most in common with it; -1 if there is none. */
pid_t bases_derive_zygote(struct engine_snapshot *snapshot, int *ret_zygote_fd);

/* remains.c */
/* Adds the references that remains hold. */
int remains_scan(struct engine *engine, struct error *err);
/* Without this its files would not outlast a crash, so it must not start. */
int sandbox_mark(struct engine_sandbox *sandbox, struct error *err);

/* warm.c */
/* Warms a snapshot that nobody else knows yet, and has its deferred files written in the background. */
int zygote_start_deferred(struct engine_snapshot *snapshot, const struct deferred_file *files, size_t count,
                          struct error *err);
/* Has the snapshot's zygote start a sandbox. Its PID is set whenever there is a process to reap. */
int zygote_start_child(struct engine_sandbox *sandbox, int channel_fd, int root_fd, int sys_fd,
                       struct error *err);
