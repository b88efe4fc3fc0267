/* A sandbox's start and end. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

/* Emulated boots on a busy host take this long. */
#define START_DEADLINE_S 180
#define PLACEHOLDER_BYTES MIB
#define COMPARER_RAM_BYTES (256 * MIB)

int machine_make_folder(struct machine *machine, struct error *err)
{
    if (mkdir(machine->folder, 0700) < 0 ||
        (machine->folder_fd = open(machine->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0 ||
        fchown(machine->folder_fd, machine->user, machine->user) < 0)
        return error_errno(err, "create %s", machine->folder);
    return 0;
}

int machine_add_disk(const struct machine *machine, const char *name, struct error *err)
{
    scoped_fd int fd = openat(machine->folder_fd, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0 || ftruncate(fd, PLACEHOLDER_BYTES) < 0 || fchown(fd, machine->user, machine->user) < 0)
        return error_errno(err, "create the disk's file");
    return 0;
}

struct launch {
    const struct microvm_snapshot *origin; /* without an ID, a bare image */
    const char *id;
    uint64_t ram_bytes;
    const struct disk_map *second_disk; /* a comparer's; or NULL */
    struct buffer *request;             /* the first for init, or NULL */
};

static void make_disks(struct microvm_sandbox *sandbox, const struct launch *launch)
{
    struct microvm *engine = sandbox->engine;
    struct microvm_probe *probe = sandbox->probe;
    const struct disk_map *origin = *launch->origin->id ? launch->origin->disk : engine->blank_disk;
    if (launch->second_disk) {
        probe->disks[0] = disk_new(engine->layers, origin, DISK_MAX_BYTES, NULL);
        probe->disks[1] = disk_new(engine->layers, launch->second_disk, DISK_MAX_BYTES, NULL);
        return;
    }
    scoped_free char *path = disk_path(engine, "sandboxes", sandbox->name);
    probe->disks[0] = disk_new(engine->layers, origin, engine->disk_bytes, path);
    /* Only builders boot an image, and a server whose disk is nearly full must still build its templates. */
    disk_keep_reserve(probe->disks[0], *launch->origin->id ? engine->reserve_bytes : 0);
    /* Only a diff needs it, and it would hold on to whatever a resumed guest deletes. */
    if (!baseline_exists(engine, launch->id))
        probe->origin_disk = map_copy(origin);
}

/* Only a disk that was made under a higher limit gets here. Its guest believes that there is room, and would
 * lose writes that it has long acknowledged. */
static void end_for_disk(void *context)
{
    vm_fail(((struct microvm_sandbox *)context)->vm, "out of disk");
}

static int furnish_folder(struct microvm_sandbox *sandbox, struct error *err)
{
    static const char *const names[MAX_DISKS] = {DISK_NAME, SECOND_DISK_NAME};
    struct machine *machine = &sandbox->machine;
    struct disk **disks = sandbox->probe->disks;
    if (mkdirat(sandbox->engine->sandboxes_fd, sandbox->name, 0700) < 0)
        return error_errno(err, "create the sandbox's folder");
    if (machine_make_folder(machine, err) < 0)
        return error_result(err);
    machine->has_second_disk = disks[1];
    for (size_t i = 0; i < MAX_DISKS && disks[i]; i++) {
        struct disk_file_plan plan = {disks[i], machine->user, sandbox->shortcomings & GUEST_NEVER_FLUSHES,
                                      end_for_disk, sandbox};
        if (machine_add_disk(machine, names[i], err) < 0 ||
            disk_file_open(&plan, &sandbox->disk_files[i], &machine->disk_mount_fds[i], err) < 0)
            return error_result(err);
    }
    return 0;
}

static int start_machine(struct microvm_sandbox *sandbox, const struct launch *launch, struct error *err)
{
    const struct microvm_snapshot *origin = launch->origin;
    struct microvm *engine = sandbox->engine;
    struct machine *machine = &sandbox->machine;
    scoped_free char *folder = xasprintf("%s/sandboxes/%s/vm", engine->dir, sandbox->name), *root_disk = NULL;
    scoped_free char *ram = snapshot_path(origin, PART_RAM), *devices = snapshot_path(origin, PART_DEVICES);
    if (assets_ensure_root(origin->image_dir, &root_disk, err) < 0)
        return error_result(err);
    machine->root_disk = root_disk;
    machine->folder = folder;
    machine->cgroups = engine->cgroups;
    machine->cgroup = sandbox->name;
    if (origin->ram_bytes) {
        machine->kernel = machine->initrd = NULL;
        machine->ram = ram;
        machine->devices = devices;
        if ((sandbox->origin_ram_fd = open(ram, O_RDONLY | O_CLOEXEC)) < 0)
            return error_errno(err, "open %s", ram);
    }
    if (furnish_folder(sandbox, err) < 0 || cgroup_create(engine->cgroups, sandbox->name, err) < 0)
        return error_result(err);
    return vm_start(engine->platform.driver, machine, monotonic_us() + (int64_t)START_DEADLINE_S * 1000000,
                    launch->request, &sandbox->vm, err);
}

static int start(const struct launch *launch, struct microvm_sandbox **ret, struct error *err)
{
    struct microvm *engine = launch->origin->engine;
    struct microvm_sandbox *sandbox = xcalloc(1, sizeof *sandbox);
    *sandbox = (struct microvm_sandbox){.engine = engine,
                                        .image_dir = xstrdup(launch->origin->image_dir),
                                        .probe = xcalloc(1, sizeof *sandbox->probe),
                                        .origin_ram_fd = -1,
                                        .shortcomings = launch->origin->shortcomings,
                                        .machine = platform_machine(&engine->platform, launch->ram_bytes)};
    snprintf(sandbox->name, sizeof sandbox->name, "%s.%u", launch->id, engine->serial++);
    *sandbox->probe = (struct microvm_probe){.engine = engine, .users = 1};
    make_disks(sandbox, launch);
    int r = start_machine(sandbox, launch, err);
    for (size_t i = 0; i < MAX_DISKS; i++)
        close_fd(&sandbox->machine.disk_mount_fds[i]);
    sandbox->probe->pid = sandbox->machine.pid;
    if (r < 0) {
        microvm_sandbox_destroy(sandbox);
        return error_result(err);
    }
    *ret = sandbox;
    return 0;
}

int comparer_start(const struct microvm_snapshot *snapshot, const struct disk_map *second_disk,
                   struct microvm_sandbox **ret, struct error *err)
{
    return start(&(struct launch){snapshot, "comparer", COMPARER_RAM_BYTES, second_disk, NULL}, ret, err);
}

static void put_wake_request(struct buffer *out, const struct microvm_snapshot *origin, const char *id,
                             bool has_link)
{
    char seed[GUEST_SEED_BYTES];
    arc4random_buf(seed, sizeof seed);
    size_t frame = wire_begin(out, (enum wire_type)GUEST_WAKE, 0);
    wire_put_blob(out, seed, sizeof seed);
    wire_put_text(out, id);
    wire_put_number(out, has_link);
    buffer_append(out, origin->agent_fds.data, origin->agent_fds.length);
    wire_end(out, frame);
}

int microvm_restore(struct microvm_snapshot *snapshot, const char *id, bool has_link,
                    struct microvm_sandbox **ret, struct error *err)
{
    scoped_buffer struct buffer request = {0};
    put_wake_request(&request, snapshot, id, has_link);
    uint64_t ram_bytes = snapshot->ram_bytes ? snapshot->ram_bytes : snapshot->engine->ram_bytes;
    if (id_check(id, err) < 0 ||
        start(&(struct launch){snapshot, id, ram_bytes, NULL, &request}, ret, err) < 0)
        return error_result(err);
    if (machine_mark(*ret, snapshot, err) < 0) {
        microvm_sandbox_destroy(take_pointer(ret));
        return error_result(err);
    }
    return 0;
}

void microvm_sandbox_destroy(struct microvm_sandbox *sandbox)
{
    if (sandbox->vm)
        vm_fail(sandbox->vm, "it was destroyed");
    for (size_t i = 0; i < MAX_DISKS; i++)
        disk_file_close(sandbox->disk_files[i]);
    vm_destroy(sandbox->vm);
    struct error err;
    if (mark_remove(&sandbox->engine->remains, &sandbox->mark)) {
        scoped_free char *path = disk_path(sandbox->engine, "sandboxes", sandbox->name);
        stored_disk_remove(sandbox->engine->layers, path);
        folder_discard(sandbox->engine->sandboxes_fd, sandbox->name);
    } else if (disk_flush(sandbox->probe->disks[0], &err) < 0) {
        log_error("sandbox %s leaves its files as of their last flush: %s", sandbox->name, err.message);
    }
    microvm_probe_close(sandbox->probe);
    cgroup_remove(sandbox->engine->cgroups, sandbox->name);
    close_fd(&sandbox->machine.folder_fd);
    close_fd(&sandbox->origin_ram_fd);
    free(sandbox->image_dir);
    free(sandbox);
}
