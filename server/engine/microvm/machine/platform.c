/* Chooses the monitor and the accelerator. /dev/kvm can open and still be unable to run a stock kernel, as on
 * some nested hosts, so the test of KVM is a boot. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/host.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>

#define QEMU_PROGRAM "qemu-system-x86_64"
#define PROBE_RAM_BYTES (128 * MIB)
#define PROBE_DEADLINE_S 10

static char *find_program(const char *name)
{
    scoped_free char *folders = xasprintf("%s:/usr/bin", getenv("PATH") ? getenv("PATH") : "");
    char *rest = folders;
    for (const char *folder; (folder = strsep(&rest, ":"));) {
        scoped_free char *path = xasprintf("%s/%s", folder, name);
        if (*folder == '/' && access(path, X_OK) == 0)
            return take_pointer(&path);
    }
    return NULL;
}

struct machine platform_machine(const struct platform *platform, uint64_t ram_bytes)
{
    return (struct machine){.program = platform->program,
                            .uses_kvm = platform->uses_kvm,
                            .ram_bytes = ram_bytes,
                            .kernel = platform->kernel,
                            .initrd = platform->initrd,
                            .user = engine_first_id() + MONITOR_ID,
                            .disk_mount_fds = {-1, -1},
                            .folder_fd = -1,
                            .console_fd = -1,
                            .link_fd = -1};
}

/* Init answers before it looks at a disk, so any file will do for one. */
static int boot_to_init(const struct platform *platform, const char *dir, struct error *err)
{
    scoped_free char *folder = xasprintf("%s/probe", dir), *disk = xasprintf("%s/" DISK_NAME, folder);
    struct machine machine = platform_machine(platform, PROBE_RAM_BYTES);
    machine.root_disk = disk;
    machine.folder = folder;
    struct vm *vm = NULL;
    int r = remove_tree_at(AT_FDCWD, folder, err);
    if (r == 0)
        r = machine_make_folder(&machine, err);
    if (r == 0)
        r = machine_add_disk(&machine, DISK_NAME, err);
    if (r == 0)
        r = vm_start(platform->driver, &machine, monotonic_us() + (int64_t)PROBE_DEADLINE_S * 1000000, NULL,
                     &vm, err);
    vm_destroy(vm);
    close_fd(&machine.folder_fd);
    remove_tree_at(AT_FDCWD, folder, &(struct error){0});
    return r == -ETIMEDOUT ? error_set(err, ETIMEDOUT, "no guest booted on it within %d s", PROBE_DEADLINE_S)
                           : r;
}

static void take(struct platform *platform, const struct monitor_driver *driver, const char *program,
                 bool uses_kvm)
{
    free(platform->program);
    platform->driver = driver;
    platform->program = xstrdup(program);
    platform->uses_kvm = uses_kvm;
}

static int try_kvm(struct platform *platform, const struct monitor_driver *driver, const char *program,
                   const char *dir, struct error *err)
{
    if (access("/dev/kvm", R_OK | W_OK) < 0)
        return error_errno(err, "/dev/kvm");
    take(platform, driver, program, true);
    return boot_to_init(platform, dir, err);
}

static int choose(struct platform *platform, const char *dir, struct buffer *reason, struct error *err)
{
    const struct engine_options *options = engine_options();
    bool may_use_kvm = !text_equal(options->accelerator, "tcg");
    scoped_free char *firecracker =
        options->firecracker ? xstrdup(options->firecracker) : find_program("firecracker");
    if (options->firecracker && access(firecracker, X_OK) < 0)
        return error_set(err, errno, "cannot run %s (%m); correct --firecracker", firecracker);
    if (!may_use_kvm) {
        buffer_append_text(reason, "--accel asks for it");
    } else if (!firecracker) {
        buffer_append_text(reason, "firecracker is not on PATH, and ");
    } else if (try_kvm(platform, &firecracker_driver, firecracker, dir, err) == 0) {
        buffer_printf(reason, "%s booted a guest", firecracker);
        return 0;
    } else {
        buffer_printf(reason, "firecracker cannot use KVM (%s), and ", err->message);
    }

    scoped_free char *qemu = find_program(QEMU_PROGRAM);
    if (!qemu)
        return error_set(err, ENOENT,
                         "%s" QEMU_PROGRAM
                         " is missing; install it with: sudo apt-get install qemu-system-x86",
                         may_use_kvm ? reason->data : "");
    if (!may_use_kvm) {
        take(platform, &qemu_driver, qemu, false);
        return 0;
    }
    if (try_kvm(platform, &qemu_driver, qemu, dir, err) == 0) {
        buffer_append_text(reason, "QEMU booted a guest on KVM");
        return 0;
    }
    buffer_printf(reason, "QEMU cannot use KVM (%s)", err->message);
    return error_set(err, ENOTSUP, "%s; use a host with KVM, or --accel tcg to try the engine without",
                     reason->data);
}

int platform_choose(const char *dir, struct platform *out, struct error *err)
{
    scoped_free char *guest_dir = NULL;
    if (disk_file_check_host(err) < 0 ||
        assets_ensure_guest(engine_options()->cache_dir, &guest_dir, err) < 0)
        return error_result(err);
    out->kernel = xasprintf("%s/kernel", guest_dir);
    out->initrd = xasprintf("%s/initrd", dir);
    scoped_buffer struct buffer reason = {0};
    if (assets_write_initrd(guest_dir, out->initrd, err) < 0 || choose(out, dir, &reason, err) < 0)
        return error_result(err);
    out->description =
        xasprintf("%s %s, since %s", out->driver->name,
                  out->uses_kvm ? "on KVM" : "under emulation (tcg), which is slow and no security boundary",
                  reason.data);
    return 0;
}

void platform_free(struct platform *platform)
{
    free(platform->program);
    free(platform->description);
    free(platform->kernel);
    free(platform->initrd);
}

int host_check_monitor(struct error *finding)
{
    const char *cache_dir = engine_options()->cache_dir;
    scoped_free char *dir = xasprintf("%s/doctor-XXXXXX", cache_dir);
    if (make_directories(cache_dir, 0700, finding) < 0)
        return error_result(finding);
    if (!mkdtemp(dir))
        return error_errno(finding, "create %s", dir);
    scoped(platform_free) struct platform platform = {0};
    int r = platform_choose(dir, &platform, finding);
    remove_tree_at(AT_FDCWD, dir, &(struct error){0});
    if (r < 0)
        return r;
    error_describe(finding, 0, "%s%s", platform.description,
                   platform.uses_kvm ? "" : "; run code from strangers only on a host with KVM");
    return !platform.uses_kvm;
}
