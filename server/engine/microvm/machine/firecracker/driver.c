/* Drives an unpatched Firecracker through its API. The jail stands in for its jailer, and its own seccomp
 * filters stay on. */
#include "coppice/memory.h"
#include "engine/microvm/machine/firecracker/firecracker.h"

#include <cjson/cJSON.h>
#include <inttypes.h>
#include <string.h>

/* Earlier ones can lose a vsock connection that is made just after a restore. */
#define OLDEST_VERSION "1.16.1"

/* Firecracker exits when the keyboard controller resets the machine, and has little else of that controller.
 */
#define KERNEL_ARGUMENTS \
    GUEST_KERNEL_ARGUMENTS " reboot=k pci=off swiotlb=noforce i8042.noaux i8042.nomux i8042.dumbkbd"

struct firecracker {
    bool was_booted;
    bool has_snapshot; /* of this pause */
};

static int check_version(const struct machine *machine, struct error *err)
{
    scoped_buffer struct buffer answer = {0};
    if (firecracker_call(machine, "GET", "/version", NULL, &answer, err) < 0)
        return error_result(err);
    cJSON *object = cJSON_ParseWithLength(answer.data, answer.length);
    const char *version = cJSON_GetStringValue(cJSON_GetObjectItem(object, "firecracker_version"));
    int r = 0;
    if (!version || strverscmp(version, OLDEST_VERSION) < 0)
        r = error_set(err, ENOTSUP, "Firecracker %.20s is too old: use " OLDEST_VERSION " or later",
                      version ? version : "without a version");
    cJSON_Delete(object);
    return r;
}

/* With any other cache, a guest's flush does nothing. */
#define DRIVE(id, path, is_read_only) \
    "{\"drive_id\":\"" id "\",\"path_on_host\":\"" path \
    "\",\"cache_type\":\"Writeback\",\"is_root_device\":false,\"is_read_only\":" is_read_only "}"

static int boot(const struct machine *machine, struct error *err)
{
    scoped_free char *size =
        xasprintf("{\"vcpu_count\":1,\"mem_size_mib\":%" PRIu64 ",\"track_dirty_pages\":true}",
                  machine->ram_bytes / MIB);
    const char *const steps[][2] = {
        {"/machine-config", size},
        {"/boot-source", "{\"kernel_image_path\":\"" JAIL_KERNEL "\",\"initrd_path\":\"" JAIL_INITRD "\","
                         "\"boot_args\":\"" KERNEL_ARGUMENTS "\"}"},
        {"/drives/root", DRIVE("root", JAIL_ROOT_DISK, "true")},
        {"/drives/own", DRIVE("own", JAIL_FOLDER "/" DISK_NAME, "false")},
        {"/drives/second",
         machine->has_second_disk ? DRIVE("second", JAIL_FOLDER "/" SECOND_DISK_NAME, "false") : NULL},
        {"/network-interfaces/link",
         "{\"iface_id\":\"link\",\"host_dev_name\":\"" FIRECRACKER_TAP "\",\"guest_mac\":\"" GUEST_MAC "\"}"},
        {"/vsock", "{\"guest_cid\":3,\"uds_path\":\"" JAIL_FOLDER "/" FIRECRACKER_VSOCK_NAME "\"}"},
        {"/actions", "{\"action_type\":\"InstanceStart\"}"},
    };
    int r = check_version(machine, err);
    for (size_t i = 0; r == 0 && i < ARRAY_LENGTH(steps); i++)
        if (steps[i][1])
            r = firecracker_call(machine, "PUT", steps[i][0], steps[i][1], NULL, err);
    return r;
}

/* Without tracking, a later snapshot would write every page that is in the host's cache. */
static int restore(const struct machine *machine, struct error *err)
{
    return firecracker_call(machine, "PUT", "/snapshot/load",
                            "{\"snapshot_path\":\"" JAIL_DEVICES "\","
                            "\"mem_backend\":{\"backend_type\":\"File\",\"backend_path\":\"" JAIL_RAM "\"},"
                            "\"track_dirty_pages\":true,\"resume_vm\":true}",
                            NULL, err);
}

static int start(struct machine *machine, struct error *err)
{
    struct firecracker *state = machine->driver_state = xcalloc(1, sizeof *state);
    state->was_booted = machine->kernel != NULL;
    scoped_fd int network_fd = firecracker_make_link(machine, err);
    if (network_fd < 0)
        return error_result(err);

    static char api_path[] = JAIL_FOLDER "/" FIRECRACKER_API_NAME;
    struct jail_plan plan = {
        .arguments = (char *[]){"firecracker", "--api-sock", api_path, "--level", "Error", NULL},
        .stdin_fd = -1,
        .network_fd = network_fd,
    };
    if (jail_start(machine, &plan, err) < 0)
        return error_result(err);
    return state->was_booted ? boot(machine, err) : restore(machine, err);
}

/* Its disks are synchronous, so no write is under way once it has answered. */
static int pause_guest(struct machine *machine, struct error *err)
{
    return firecracker_call(machine, "PATCH", "/vm", "{\"state\":\"Paused\"}", NULL, err);
}

static int create_snapshot(struct machine *machine, struct error *err)
{
    struct firecracker *state = machine->driver_state;
    state->has_snapshot = true;
    int r = firecracker_call(machine, "PUT", "/snapshot/create",
                             "{\"snapshot_type\":\"Diff\","
                             "\"snapshot_path\":\"" JAIL_FOLDER "/" SAVED_DEVICES_NAME "\","
                             "\"mem_file_path\":\"" JAIL_FOLDER "/" FIRECRACKER_DIFF_NAME "\"}",
                             NULL, err);
    if (!state->was_booted)
        unlinkat(machine->folder_fd, FIRECRACKER_DIFF_NAME, 0);
    return r;
}

/* Saving the devices writes to the guest's memory, so the pages are read afterwards. */
static int save(struct machine *machine, struct pages *out, struct error *err)
{
    const struct firecracker *state = machine->driver_state;
    if (create_snapshot(machine, err) < 0)
        return error_result(err);
    return state->was_booted ? firecracker_read_booted(machine, out, err)
                             : firecracker_read_restored(machine, out, err);
}

/* After any resume, 1.16.1 delivers nothing over vsock until the guest acknowledges a reset, which only a
 * snapshot sends. It does so before it writes a file, so one that fails will do. */
static int resume_guest(struct machine *machine, struct error *err)
{
    struct firecracker *state = machine->driver_state;
    if (!state->has_snapshot)
        create_snapshot(machine, &(struct error){0});
    state->has_snapshot = false;
    return firecracker_call(machine, "PATCH", "/vm", "{\"state\":\"Resumed\"}", NULL, err);
}

static void release(struct machine *machine)
{
    free(take_pointer(&machine->driver_state));
}

const struct monitor_driver firecracker_driver = {
    .name = "firecracker",
    .start = start,
    .connect = firecracker_connect,
    .pause_breaks_stream = true,
    .once_hid_flushes = true,
    .pause = pause_guest,
    .save = save,
    .resume = resume_guest,
    .release = release,
};
