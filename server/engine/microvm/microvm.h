/* The microvm engine's own view of its objects. On disk, under DATA/microvm:
 *
 *   initrd                  the guest's init, agent and modules; made at each start
 *   snapshots/ID/           `ram`, `devices` and `disk`, never changed; and `record`, once it is durable
 *   sandboxes/ID.SERIAL/    a running monitor's folder, with its disk
 *   baselines/ID            the disk that a paused or rolled-back sandbox first started with
 *
 * No snapshot refers to another, and a child keeps open what it needs of its own. */
#pragma once

#include "coppice/wire.h"
#include "engine/cgroups.h"
#include "engine/engines.h"
#include "engine/microvm/guest_protocol.h"
#include "engine/microvm/monitor.h"
#include "engine/remains.h"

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
    char *kernel, *initrd, *blank_disk;
};

struct engine {
    char *dir;
    int snapshots_fd, sandboxes_fd, baselines_fd;
    struct remains remains;
    struct platform platform;
    uint64_t ram_bytes;
    bool makes_links;
    atomic_uint serial;
    struct cgroups *cgroups;
};

enum snapshot_part {
    PART_DISK,
    PART_RAM,
    PART_DEVICES,
    PART_COUNT,
};

struct engine_snapshot {
    struct engine *engine;
    char id[ENGINE_MAX_ID_LENGTH + 1];
    char *image_dir;
    uint64_t ram_bytes; /* 0 if it has files alone */
    struct buffer table;
    struct buffer agent_fds; /* as wire numbers */
    atomic_bool is_durable;
};

struct vm;

struct engine_sandbox {
    struct engine *engine;
    char name[FOLDER_NAME_SIZE]; /* of its folder and its cgroup */
    char *image_dir;
    int disk_fd;
    int origin_disk_fd; /* what that was copied from */
    int origin_ram_fd;  /* what its unwritten pages hold; -1 after a boot */
    struct mark mark;
    struct machine machine;
    struct vm *vm;
};

struct engine_probe {
    struct engine *engine;
    pid_t pid;
    int disk_fd, origin_disk_fd;
};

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

/* vm.c: a running machine, and the thread that attends it. */
/* Returns once init has answered `request`, a frame or NULL, and set its clock. Either way *ret is for
 * vm_destroy, which the machine must outlast. */
int vm_start(const struct monitor_driver *driver, struct machine *machine, int64_t deadline_us,
             struct buffer *request, struct vm **ret, struct error *err);
/* The agent's channel, once. */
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
int machine_make_folder(struct machine *machine, struct error *err);
/* Puts a copy of a disk in that folder, and returns it open. */
int machine_add_disk(const struct machine *machine, const char *name, int from_fd, struct error *err);
/* Boots a machine without an agent on copies of a snapshot's disk and another. Its channel leads to init, and
 * it is destroyed like a sandbox. */
int comparer_start(const struct engine_snapshot *snapshot, int second_disk_fd, struct engine_sandbox **ret,
                   struct error *err);

/* baselines.c: returns the disk that is to be compared with, open. */
int baseline_open_disk(const struct engine_comparison *comparison, struct error *err);

static inline enum snapshot_part snapshot_part_count(const struct engine_snapshot *snapshot)
{
    return snapshot->ram_bytes ? PART_COUNT : PART_RAM;
}

/* remains.c */
int machine_mark(struct engine_sandbox *sandbox, const struct engine_snapshot *origin, struct error *err);

/* snapshot.c */
/* The caller frees it. */
char *snapshot_path(const struct engine_snapshot *snapshot, enum snapshot_part part);
/* What can run a snapshot's memory. The caller frees it. */
char *describe_runner(const struct engine *engine);
int snapshots_remove_drafts(struct engine *engine, struct error *err);

/* sparse.c: like system calls. */
/* Makes the empty file `to` a copy, with the same holes, that shares its blocks if the file system can. */
int sparse_copy(int from_fd, int to_fd);
/* Writes the pages over it. */
int sparse_write(int fd, const struct pages *pages);
int sparse_checksum(int fd, uint32_t *ret);
uint64_t sparse_bytes(int fd);
