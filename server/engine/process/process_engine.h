/* The process engine's own view of its objects. On disk, under DATA/engine:
 *
 *   objects/NAME.layer/     immutable changes to the files of the layers below
 *   objects/NAME.memory     immutable pages
 *   snapshots/ID/           only for durable snapshots: `state`, and `uses`, which lists its objects
 *   baselines/ID            the layers that a paused or rolled-back sandbox started with
 *   berths/SERIAL/          empty folders for a sandbox to come
 *   sandboxes/ID.SERIAL/    a running sandbox's upper and work folders
 *   origins/, remains/      see engine/remains.h
 *
 * A sandbox refers to snapshots and a snapshot to objects; whatever loses its last reference is removed. */
#pragma once

#include "coppice/engine.h"
#include "coppice/list.h"
#include "engine/cgroups.h"
#include "engine/engines.h"
#include "engine/process/berths.h"
#include "engine/process/quotas.h"
#include "engine/process/shared/holder_protocol.h"
#include "engine/process/shared/state.h"
#include "engine/remains.h"

#include <pthread.h>
#include <stdatomic.h>

#define MAX_FOLDER_DEPTH 256

struct engine {
    char *dir;
    int objects_fd, snapshots_fd, baselines_fd, berths_fd, sandboxes_fd;
    int agent_program_fd, holder_program_fd, filter_fd;
    unsigned lanes;
    bool makes_links;
    atomic_uint sandbox_serial;
    struct cgroups *cgroups;
    uint64_t quota_bytes; /* 0 without project quotas */
    struct berths *berths;
    struct remains remains;

    pthread_mutex_t objects_lock;
    void *objects; /* a tsearch tree */

    pthread_mutex_t donors_lock;
    struct list donors;
};

struct engine_snapshot {
    struct engine *engine;
    char id[ENGINE_MAX_ID_LENGTH + 1];
    atomic_uint references;
    struct state state;

    pthread_mutex_t origin_lock;
    char origin_name[24]; /* in origins/, once it has had a child */

    pthread_mutex_t holder_lock;
    size_t known_children; /* 0 unless it serves a single fork */
    int holder_fd;         /* -1 while cold */
    pid_t holder_pids[HOLDER_MAX_LANES + 1];
    unsigned generation; /* how many holders its own descends from */
    int seed_fd;         /* -1 unless it is a donor */
    struct list donor_link;
};

struct engine_sandbox {
    struct engine *engine;
    char id[SANDBOX_FOLDER_SIZE]; /* ID.SERIAL, since the caller's IDs may repeat */
    char cgroup[BERTH_NAME_SIZE];
    struct mark mark;
    struct sandbox_size size;
    pid_t pid;
    struct network network;
    struct engine_snapshot *origin; /* whose layers lie under its overlay */
    struct engine_snapshot *latest; /* the origin or its own last capture: where unchanged pages are found */
    TABLE(ino_t) peeked_sockets;    /* see socket_queue.c */
    struct inventory *inventory;    /* of its upper folder at its last capture */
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
int program_open_holder(struct error *err);

/* filter.c: returns a memfd with the compiled filter. */
int filter_compile(struct error *err);

/* objects.c */
#define OBJECT_NAME_SIZE 32
void object_make_name(char name[OBJECT_NAME_SIZE], const char *suffix);
void object_ref(struct engine *engine, const char *name);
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
/* The snapshot of a sandbox that has only its agent. */
int snapshot_of_image(struct engine *engine, const char *image_dir, struct engine_snapshot **ret,
                      struct error *err);

/* snapshot_store.c */
/* Adds the references that durable snapshots hold, and removes half-written ones. */
int snapshots_scan(struct engine *engine, struct error *err);

/* inspect/baselines.c: adds the references that baselines hold. */
int baselines_scan(struct engine *engine, struct error *err);

/* donors.c: under the snapshot's holder_lock. */
void donor_add(struct engine_snapshot *snapshot);
void donor_remove(struct engine_snapshot *snapshot);
/* Starts its holder as the heir of the donor that has most in common with it; -1 if there is none. */
pid_t donor_start_heir(struct engine_snapshot *snapshot, int *ret_holder_fd);

/* remains.c */
/* Adds the references that remains hold. */
int remains_scan(struct engine *engine, struct error *err);
/* Without this its files would not outlast a crash, so it must not start. */
int sandbox_mark(struct engine_sandbox *sandbox, struct error *err);

/* warm.c */
/* Warms a snapshot that nobody else knows yet, and has its deferred files written in the background. */
int holder_start_deferred(struct engine_snapshot *snapshot, const struct deferred_file *files, size_t count,
                          struct error *err);
/* Has the snapshot's holder start a sandbox. Its PID is set whenever there is a process to reap. */
int holder_start_child(struct engine_sandbox *sandbox, int channel_fd, struct error *err);

/* vdso.c: about this kernel's vDSO, which every process shares. */
uint32_t vdso_checksum(void);
/* The offset of some bytes in it, or -1. */
ssize_t vdso_find(const void *bytes, size_t size);
