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

int machine_make_folder(struct machine *machine, const char *disk, int *ret_disk_fd, struct error *err)
{
    if (mkdir(machine->folder, 0700) < 0 ||
        (machine->folder_fd = open(machine->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return error_errno(err, "create %s", machine->folder);
    scoped_fd int from_fd = open(disk, O_RDONLY | O_CLOEXEC);
    scoped_fd int fd =
        from_fd < 0 ? -1 : openat(machine->folder_fd, DISK_NAME, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0 || sparse_copy(from_fd, fd) < 0 || fchown(fd, machine->user, machine->user) < 0 ||
        fchown(machine->folder_fd, machine->user, machine->user) < 0)
        return error_errno(err, "copy the disk");
    *ret_disk_fd = take_fd(&fd);
    return 0;
}

static int wake(struct engine_sandbox *sandbox, const char *id, const struct buffer *agent_fds,
                struct error *err)
{
    char seed[GUEST_SEED_BYTES];
    arc4random_buf(seed, sizeof seed);
    scoped_buffer struct buffer request = {0};
    size_t frame = wire_begin(&request, (enum wire_type)GUEST_WAKE, 0);
    wire_put_blob(&request, seed, sizeof seed);
    wire_put_text(&request, id);
    wire_put_number(&request, sandbox->engine->makes_links);
    if (agent_fds->length)
        buffer_append(&request, agent_fds->data, agent_fds->length);
    wire_end(&request, frame);
    return vm_start(sandbox->engine->platform.driver, &sandbox->machine,
                    monotonic_us() + (int64_t)START_DEADLINE_S * 1000000, &request, &sandbox->vm, err);
}

/* An origin without an ID is a bare image. */
static int start_machine(struct engine_sandbox *sandbox, const struct engine_snapshot *origin, const char *id,
                         struct error *err)
{
    struct engine *engine = sandbox->engine;
    struct machine *machine = &sandbox->machine;
    scoped_free char *folder = xasprintf("%s/sandboxes/%s", engine->dir, sandbox->name), *root_disk = NULL;
    scoped_free char *disk =
        *origin->id ? snapshot_path(origin, PART_DISK) : xstrdup(engine->platform.blank_disk);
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
    if (machine_make_folder(machine, disk, &sandbox->disk_fd, err) < 0 ||
        cgroup_create(engine->cgroups, sandbox->name, err) < 0)
        return error_result(err);
    return wake(sandbox, id, &origin->agent_fds, err);
}

int microvm_restore(struct engine_snapshot *snapshot, const char *id, struct engine_sandbox **ret,
                    int *ret_channel_fd, struct error *err)
{
    struct engine *engine = snapshot->engine;
    if (id_check(id, err) < 0)
        return error_result(err);
    struct engine_sandbox *sandbox = xcalloc(1, sizeof *sandbox);
    *sandbox = (struct engine_sandbox){
        .engine = engine,
        .image_dir = xstrdup(snapshot->image_dir),
        .disk_fd = -1,
        .origin_ram_fd = -1,
        .machine = platform_machine(&engine->platform,
                                    snapshot->ram_bytes ? snapshot->ram_bytes : engine->ram_bytes)};
    snprintf(sandbox->name, sizeof sandbox->name, "%s.%u", id, engine->serial++);
    if (start_machine(sandbox, snapshot, id, err) < 0) {
        microvm_sandbox_destroy(sandbox);
        return error_result(err);
    }
    *ret = sandbox;
    *ret_channel_fd = vm_take_channel(sandbox->vm);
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

/* The guest's kernel does that killing, and does not tell. */
uint64_t microvm_sandbox_memory_kills(const struct engine_sandbox *sandbox)
{
    (void)sandbox;
    return 0;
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
    struct error err;
    if (remove_tree_at(sandbox->engine->sandboxes_fd, sandbox->name, &err) < 0)
        log_error("%s", err.message);
    cgroup_remove(sandbox->engine->cgroups, sandbox->name);
    close_fd(&sandbox->machine.folder_fd);
    close_fd(&sandbox->disk_fd);
    close_fd(&sandbox->origin_ram_fd);
    free(sandbox->image_dir);
    free(sandbox);
}
