/* A sandbox's start and end. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

/* Emulated boots on a busy host take this long. */
#define START_DEADLINE_S 180
#define COMPARER_RAM_BYTES (256 * MIB)

int machine_make_folder(struct machine *machine, struct error *err)
{
    if (mkdir(machine->folder, 0700) < 0 ||
        (machine->folder_fd = open(machine->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0 ||
        fchown(machine->folder_fd, machine->user, machine->user) < 0)
        return error_errno(err, "create %s", machine->folder);
    return 0;
}

int machine_add_disk(const struct machine *machine, const char *name, int from_fd, struct error *err)
{
    scoped_fd int fd = openat(machine->folder_fd, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0 || sparse_copy(from_fd, fd) < 0 || fchown(fd, machine->user, machine->user) < 0)
        return error_errno(err, "copy the disk");
    return take_fd(&fd);
}

static int open_origin(const char *path, int *ret_fd, struct error *err)
{
    return (*ret_fd = open(path, O_RDONLY | O_CLOEXEC)) < 0 ? error_errno(err, "open %s", path) : 0;
}

struct launch {
    const struct engine_snapshot *origin; /* without an ID, a bare image */
    const char *id;
    uint64_t ram_bytes;
    int second_disk_fd;     /* or -1 */
    struct buffer *request; /* the first for init, or NULL */
};

static int furnish_folder(struct engine_sandbox *sandbox, const struct launch *launch, struct error *err)
{
    struct machine *machine = &sandbox->machine;
    scoped_free char *disk = *launch->origin->id ? snapshot_path(launch->origin, PART_DISK)
                                                 : xstrdup(sandbox->engine->platform.blank_disk);
    if (open_origin(disk, &sandbox->origin_disk_fd, err) < 0 || machine_make_folder(machine, err) < 0 ||
        (sandbox->disk_fd = machine_add_disk(machine, DISK_NAME, sandbox->origin_disk_fd, err)) < 0)
        return error_result(err);
    machine->has_second_disk = launch->second_disk_fd >= 0;
    if (!machine->has_second_disk)
        return 0;
    scoped_fd int fd = machine_add_disk(machine, SECOND_DISK_NAME, launch->second_disk_fd, err);
    return fd < 0 ? error_result(err) : 0;
}

static int start_machine(struct engine_sandbox *sandbox, const struct launch *launch, struct error *err)
{
    const struct engine_snapshot *origin = launch->origin;
    struct engine *engine = sandbox->engine;
    struct machine *machine = &sandbox->machine;
    scoped_free char *folder = xasprintf("%s/sandboxes/%s", engine->dir, sandbox->name), *root_disk = NULL;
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
        if (open_origin(ram, &sandbox->origin_ram_fd, err) < 0)
            return error_result(err);
    }
    if (furnish_folder(sandbox, launch, err) < 0 || cgroup_create(engine->cgroups, sandbox->name, err) < 0)
        return error_result(err);
    return vm_start(engine->platform.driver, machine, monotonic_us() + (int64_t)START_DEADLINE_S * 1000000,
                    launch->request, &sandbox->vm, err);
}

static int start(const struct launch *launch, struct engine_sandbox **ret, struct error *err)
{
    struct engine *engine = launch->origin->engine;
    struct engine_sandbox *sandbox = xcalloc(1, sizeof *sandbox);
    *sandbox = (struct engine_sandbox){.engine = engine,
                                       .image_dir = xstrdup(launch->origin->image_dir),
                                       .disk_fd = -1,
                                       .origin_disk_fd = -1,
                                       .origin_ram_fd = -1,
                                       .machine = platform_machine(&engine->platform, launch->ram_bytes)};
    snprintf(sandbox->name, sizeof sandbox->name, "%s.%u", launch->id, engine->serial++);
    if (start_machine(sandbox, launch, err) < 0) {
        microvm_sandbox_destroy(sandbox);
        return error_result(err);
    }
    *ret = sandbox;
    return 0;
}

int comparer_start(const struct engine_snapshot *snapshot, int second_disk_fd, struct engine_sandbox **ret,
                   struct error *err)
{
    return start(&(struct launch){snapshot, "comparer", COMPARER_RAM_BYTES, second_disk_fd, NULL}, ret, err);
}

static void put_wake_request(struct buffer *out, const struct engine_snapshot *origin, const char *id)
{
    char seed[GUEST_SEED_BYTES];
    arc4random_buf(seed, sizeof seed);
    size_t frame = wire_begin(out, (enum wire_type)GUEST_WAKE, 0);
    wire_put_blob(out, seed, sizeof seed);
    wire_put_text(out, id);
    wire_put_number(out, origin->engine->makes_links);
    buffer_append(out, origin->agent_fds.data, origin->agent_fds.length);
    wire_end(out, frame);
}

int microvm_restore(struct engine_snapshot *snapshot, const char *id, struct engine_sandbox **ret,
                    int *ret_channel_fd, struct error *err)
{
    scoped_buffer struct buffer request = {0};
    put_wake_request(&request, snapshot, id);
    uint64_t ram_bytes = snapshot->ram_bytes ? snapshot->ram_bytes : snapshot->engine->ram_bytes;
    if (id_check(id, err) < 0 || start(&(struct launch){snapshot, id, ram_bytes, -1, &request}, ret, err) < 0)
        return error_result(err);
    if (machine_mark(*ret, snapshot, err) < 0) {
        engine_sandbox_destroy(take_pointer(ret));
        return error_result(err);
    }
    *ret_channel_fd = vm_take_channel((*ret)->vm);
    return 0;
}

int microvm_boot(struct engine *engine, const char *image_dir, const char *id, struct engine_sandbox **ret,
                 int *ret_channel_fd, struct error *err)
{
    struct engine_snapshot image = {.engine = engine, .image_dir = (char *)image_dir};
    return microvm_restore(&image, id, ret, ret_channel_fd, err);
}

pid_t microvm_sandbox_pid(const struct engine_sandbox *sandbox)
{
    return sandbox->machine.pid;
}

const char *microvm_sandbox_fault(const struct engine_sandbox *sandbox)
{
    return vm_fault(sandbox->vm);
}

/* A machine survives none of the faults that are reported for it. */
void microvm_sandbox_note_survival(struct engine_sandbox *sandbox)
{
    (void)sandbox;
}

int microvm_sandbox_link_fd(const struct engine_sandbox *sandbox)
{
    return sandbox->engine->makes_links ? sandbox->machine.link_fd : -1;
}

void microvm_sandbox_kill(struct engine_sandbox *sandbox)
{
    vm_fail(sandbox->vm, "killed");
}

void microvm_sandbox_destroy(struct engine_sandbox *sandbox)
{
    vm_destroy(sandbox->vm);
    if (mark_remove(&sandbox->engine->remains, &sandbox->mark))
        folder_discard(sandbox->engine->sandboxes_fd, sandbox->name);
    cgroup_remove(sandbox->engine->cgroups, sandbox->name);
    close_fd(&sandbox->machine.folder_fd);
    close_fd(&sandbox->disk_fd);
    close_fd(&sandbox->origin_disk_fd);
    close_fd(&sandbox->origin_ram_fd);
    free(sandbox->image_dir);
    free(sandbox);
}
