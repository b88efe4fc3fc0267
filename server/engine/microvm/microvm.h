/* The microvm engine's objects, which live in coppice-machines. On disk, under DATA/microvm:
 *
 *   socket, machines.lock   the daemon's; see protocol.h
 *   initrd                  the guest's init, agent and modules; made at each start
 *   objects/, unsealed/     the layers that all disks are made of; see disk/layer.h
 *   snapshots/ID/           `ram` and `devices`, never changed; and its disk and `record`, once it is durable
 *   sandboxes/ID.SERIAL/    a running machine's disk as of its last flush, and `vm`, its monitor's folder
 *   baselines/ID            the disk that a paused or rolled-back sandbox first started with
 *
 * Each of those disks is as disk/stored.h says. No snapshot refers to another, and a child holds what it
 * needs of its own. */
#pragma once

#include "coppice/wire.h"
#include "engine/engines.h"
#include "engine/microvm/disk/fuse.h"
#include "engine/microvm/disk/stored.h"
#include "engine/microvm/guest_protocol.h"
#include "engine/microvm/machine/monitor.h"
#include "engine/microvm/sparse.h"
#include "engine/remains.h"
#include "host/cgroups/cgroups.h"

#include <pthread.h>
#include <stdatomic.h>

/* Within the sandboxes' range, beside the gateways'. */
#define MONITOR_ID 65533
#define FOLDER_NAME_SIZE (ENGINE_MAX_ID_LENGTH + 16)

/* What this host will run machines with. */
struct platform {
    const struct monitor_driver *driver;
    char *program;
    bool uses_kvm;
    char *description; /* of these, and why */
    char *kernel, *initrd;
};

struct microvm {
    char *dir;
    int snapshots_fd, sandboxes_fd, baselines_fd;
    struct remains remains;
    struct platform platform;
    struct layers *layers;
    struct disk_map *blank_disk;
    uint64_t reserve_bytes;
    uint64_t ram_bytes, disk_bytes;
    atomic_uint serial;
    struct cgroups *cgroups;
};

/* Of a guest that the last release booted. */
enum guest_shortcoming {
    GUEST_NEVER_FLUSHES = 1 << 0, /* it takes each write for durable; see once_hid_flushes */
    GUEST_CANNOT_REJOIN = 1 << 1, /* its agent keeps no journal, and ends with its server */
    GUEST_ALL_SHORTCOMINGS = (1 << 2) - 1,
};

/* The files that hold a snapshot's memory. */
enum snapshot_part {
    PART_RAM,
    PART_DEVICES,
    PART_COUNT,
};

struct microvm_snapshot {
    struct microvm *engine;
    char id[ENGINE_MAX_ID_LENGTH + 1];
    char *image_dir;
    struct disk_map *disk;
    uint64_t ram_bytes; /* 0 if it has files alone */
    unsigned shortcomings;
    struct buffer table;
    struct buffer agent_fds; /* as wire numbers */
    atomic_bool is_durable;
};

struct vm;

struct microvm_sandbox {
    struct microvm *engine;
    char name[FOLDER_NAME_SIZE]; /* of its folder and its cgroup */
    char *image_dir;
    struct microvm_probe *probe; /* which has its disks */
    struct disk_file *disk_files[MAX_DISKS];
    int origin_ram_fd; /* what its unwritten pages hold; -1 after a boot */
    unsigned shortcomings;
    struct mark mark;
    struct machine machine;
    struct vm *vm;
};

/* A sandbox's one probe, which lasts until it and all who opened the probe have let go. */
struct microvm_probe {
    struct microvm *engine;
    atomic_uint users;
    pid_t pid;
    struct disk *disks[MAX_DISKS];
    struct disk_map *origin_disk; /* what the first started as; NULL if a baseline stands in for that */
};

/* As struct parked_agent. */
struct microvm_agent {
    bool files_only;
    struct wire_reader table, fds;
    void (*thawed)(void *context);
    void *context;
};

/* As struct engine_comparison, with empty IDs for none. */
struct microvm_comparison {
    struct microvm *engine;
    const struct microvm_probe *probe;
    const char *snapshot_id, *baseline_id;
    const struct microvm_snapshot *captured;
    int64_t allowed_us;
};

/* Calls that begin with microvm_ are as their namesakes in coppice/engine.h. */

/* engine.c */
int microvm_open(const char *dir, const struct limits *limits, struct microvm **ret, struct error *err);
void microvm_close(struct microvm *engine);

/* inspect.c */
struct microvm_probe *microvm_probe_open(const struct microvm_sandbox *sandbox);
void microvm_probe_close(struct microvm_probe *probe);
struct usage microvm_measure(const struct microvm_probe *probe);

/* diff.c: puts a frame to the init of a machine that has both disks, and gives its answer. */
int microvm_compare(const struct microvm_comparison *comparison, struct wire_reader request,
                    struct buffer *answer, struct error *err);

/* capture.c */
int microvm_capture(struct microvm_sandbox *sandbox, const char *snapshot_id,
                    const struct microvm_agent *agent, struct microvm_snapshot **ret,
                    struct capture_report *ret_report, struct error *err);

/* transfer.c */
/* Returns a raw copy of its disk. */
int microvm_export(const struct microvm_snapshot *snapshot, struct buffer *machine, struct error *err);
/* Gives a snapshot with an empty folder, and neither an image nor a disk. */
int microvm_import(struct microvm *engine, const char *id, struct wire_reader machine,
                   struct microvm_snapshot **ret, struct error *err);

/* platform.c */
/* Writes the initrd into `dir`, and tries KVM there. The caller frees a zeroed *out whatever the outcome. */
int platform_choose(const char *dir, struct platform *out, struct error *err);
void platform_free(struct platform *platform);
/* Fills in what every machine has, for a boot. */
struct machine platform_machine(const struct platform *platform, uint64_t ram_bytes);

/* assets.c: each builds what is missing, logging progress. The caller frees the paths. */
int assets_ensure_guest(const char *cache_dir, char **ret_dir, struct error *err);
int assets_ensure_root(const char *image_dir, char **ret_path, struct error *err);
int assets_write_initrd(const char *guest_dir, const char *path, struct error *err);
/* Replaces the file with a raw disk that has an empty file system. */
int assets_make_blank(const char *dir, const char *name, uint64_t size_bytes, struct error *err);

/* disks.c */
/* Sets the engine's layers, blank_disk and disk_bytes. Follows remains_open. */
int disks_open(struct microvm *engine, uint64_t limit_bytes, struct error *err);
/* Of stored disks; the caller frees them. `folder` is "snapshots", "sandboxes" or "remains". */
char *disk_path(const struct microvm *engine, const char *folder, const char *name);
/* Drops a suffix from the name. */
char *baseline_path(const struct microvm *engine, const char *name);

/* vm.c: a running machine, and the thread that attends it. */
/* Returns once init has answered `request`, a frame or NULL, and set its clock. Either way *ret is for
 * vm_destroy, which the machine must outlast. */
int vm_start(const struct monitor_driver *driver, struct machine *machine, int64_t deadline_us,
             struct buffer *request, struct vm **ret, struct error *err);
/* The agent's channel, once. When that is closed, the agent is told so, and another is offered if it answers.
 */
bool vm_offers_channel(const struct vm *vm);
int vm_take_channel(struct vm *vm);
/* Between these two the stream is the caller's. It must be idle. */
void vm_borrow_stream(struct vm *vm);
void vm_return_stream(struct vm *vm);
int vm_ask(struct vm *vm, enum guest_request type, struct error *err);
int vm_reconnect(struct vm *vm, struct error *err);
/* Ends it for this reason. */
void vm_fail(struct vm *vm, const char *reason);
/* Closes a borrowed stream, which ends the machine for the reason that its exit gives. */
void vm_hang_up(struct vm *vm);
const char *vm_fault(struct vm *vm);
void vm_destroy(struct vm *vm);

/* sandbox.c */
/* A snapshot without an ID is a bare image. */
int microvm_restore(struct microvm_snapshot *snapshot, const char *id, bool has_link,
                    struct microvm_sandbox **ret, struct error *err);
void microvm_sandbox_destroy(struct microvm_sandbox *sandbox);
int machine_make_folder(struct machine *machine, struct error *err);
/* Puts a small file of zeros in that folder, for a disk to be mounted on. */
int machine_add_disk(const struct machine *machine, const char *name, struct error *err);
/* Boots a machine without an agent on copies of a snapshot's disk and another. Its channel leads to init, and
 * it is destroyed like a sandbox. */
int comparer_start(const struct microvm_snapshot *snapshot, const struct disk_map *second_disk,
                   struct microvm_sandbox **ret, struct error *err);

/* baselines.c */
int microvm_baseline_keep(const struct microvm_probe *probe, const char *id, struct error *err);
void microvm_baseline_discard(struct microvm *engine, const char *id);
bool baseline_exists(const struct microvm *engine, const char *id);
/* Gives the disk that is to be compared with. */
int baseline_load(const struct microvm_comparison *comparison, struct disk_map **ret, struct error *err);

static inline enum snapshot_part snapshot_part_count(const struct microvm_snapshot *snapshot)
{
    return snapshot->ram_bytes ? PART_COUNT : 0;
}

/* remains.c */
void microvm_remains_discard(struct microvm *engine, const char *id);
int microvm_remains_store(struct microvm *engine, const char *id, const char *snapshot_id,
                          const struct origin *origin, struct error *err);
/* Makes it recoverable, durably. */
int machine_mark(struct microvm_sandbox *sandbox, const struct microvm_snapshot *origin, struct error *err);

/* snapshot.c */
int microvm_snapshot_open(struct microvm *engine, const char *id, bool files_only,
                          struct microvm_snapshot **ret, struct error *err);
int microvm_snapshot_sync(struct microvm_snapshot *snapshot, struct error *err);
void microvm_snapshot_close(struct microvm_snapshot *snapshot);
void microvm_snapshot_delete(struct microvm_snapshot *snapshot);
void microvm_snapshot_discard(struct microvm *engine, const char *id);
/* The caller frees it. */
char *snapshot_path(const struct microvm_snapshot *snapshot, enum snapshot_part part);
/* Sets its disk from the stored one. */
int snapshot_load_disk(struct microvm_snapshot *snapshot, struct error *err);
/* What can run a snapshot's memory. The caller frees it. */
char *describe_runner(const struct microvm_snapshot *snapshot);
/* Fails unless this server can run memory with that description. Sets its shortcomings. */
int snapshot_take_runner(struct microvm_snapshot *snapshot, const char *runner, struct error *err);
int snapshots_remove_drafts(struct microvm *engine, struct error *err);
