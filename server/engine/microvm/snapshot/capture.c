/* RUNNING -> PAUSED -> RUNNING -> MERGED
 * RUNNING: the guest flushes its files.
 * PAUSED: devices and written pages are saved, and the disk's map is copied.
 * MERGED: the pages lie over a copy of the RAM that the sandbox started from, since a monitor maps one file.
 * A machine that cannot be brought back from a failed capture is ended, with the reason. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#define MAX_DEVICES_BYTES (16 * MIB)

struct capture {
    struct microvm_sandbox *sandbox;
    bool files_only;
    struct disk_map **ret_disk;
    int fds[PART_COUNT];
    struct pages pages;
    struct capture_report report;
    int64_t merge_us;
};

static void capture_done(struct capture *capture)
{
    for (size_t i = 0; i < PART_COUNT; i++)
        close_fd(&capture->fds[i]);
    pages_free(&capture->pages);
}

/* By copying, since the monitor owns the file. */
static int take_devices(const struct capture *capture, struct error *err)
{
    scoped_fd int fd = openat(capture->sandbox->machine.folder_fd, SAVED_DEVICES_NAME,
                              O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return error_errno(err, "open the saved devices");
    if (!S_ISREG(status.st_mode) || (size_t)status.st_size > MAX_DEVICES_BYTES)
        return error_set(err, EIO, "the saved devices are not a file of at most %zu MiB",
                         MAX_DEVICES_BYTES / MIB);
    return sparse_copy(fd, capture->fds[PART_DEVICES]) < 0 ? error_errno(err, "copy the saved devices") : 0;
}

static int lose(struct microvm_sandbox *sandbox, const struct error *cause, struct error *err)
{
    *err = *cause;
    error_prefix(err, "its machine was lost in a capture");
    /* A monitor that has died leaves a better reason. */
    if (cause->code == ETIMEDOUT)
        vm_fail(sandbox->vm, err->message);
    else
        vm_hang_up(sandbox->vm);
    return error_result(err);
}

static int save_in_pause(struct capture *capture, struct error *err)
{
    struct microvm_sandbox *sandbox = capture->sandbox;
    const struct monitor_driver *driver = sandbox->engine->platform.driver;
    unlinkat(sandbox->machine.folder_fd, SAVED_DEVICES_NAME, 0);
    int64_t start_us = monotonic_us();
    int r = driver->pause(&sandbox->machine, err);
    if (r == 0 && !capture->files_only)
        r = driver->save(&sandbox->machine, &capture->pages, err);
    if (r == 0)
        r = disk_capture(sandbox->probe->disks[0], capture->ret_disk, &capture->report.stored_bytes, err);
    struct error cause;
    if (driver->resume(&sandbox->machine, &cause) < 0)
        return lose(sandbox, &cause, err);
    capture->report.pause_us = monotonic_us() - start_us;

    if ((driver->pause_breaks_stream && vm_reconnect(sandbox->vm, &cause) < 0) ||
        vm_ask(sandbox->vm, GUEST_SET_CLOCK, &cause) < 0)
        return lose(sandbox, &cause, err);
    return r;
}

static int save(struct capture *capture, struct error *err)
{
    const struct monitor_driver *driver = capture->sandbox->engine->platform.driver;
    struct error cause;
    /* Memory would carry unwritten files, but any snapshot may later be opened for its files alone. */
    if ((driver->prepare_pause && driver->prepare_pause(&capture->sandbox->machine, &cause) < 0) ||
        vm_ask(capture->sandbox->vm, GUEST_SYNC, &cause) < 0)
        return lose(capture->sandbox, &cause, err);
    return save_in_pause(capture, err);
}

static int merge(struct capture *capture, struct error *err)
{
    const struct microvm_sandbox *sandbox = capture->sandbox;
    int64_t start_us = monotonic_us();
    int fd = capture->fds[PART_RAM];
    if (take_devices(capture, err) < 0)
        return error_result(err);
    if ((sandbox->origin_ram_fd >= 0 && sparse_copy(sandbox->origin_ram_fd, fd) < 0) ||
        sparse_write(fd, &capture->pages) < 0 || ftruncate(fd, (off_t)sandbox->machine.ram_bytes) < 0)
        return error_errno(err, "write the RAM file");
    capture->merge_us = monotonic_us() - start_us;
    capture->report.memory_bytes = sparse_bytes(fd);
    return 0;
}

static int create_parts(struct capture *capture, const struct microvm_snapshot *snapshot, struct error *err)
{
    for (enum snapshot_part part = 0; part < snapshot_part_count(snapshot); part++) {
        scoped_free char *path = snapshot_path(snapshot, part);
        if ((capture->fds[part] = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600)) < 0 ||
            fchmod(capture->fds[part], 0644) < 0)
            return error_errno(err, "create %s", path);
    }
    return 0;
}

static struct microvm_snapshot *describe(const struct microvm_sandbox *sandbox, const char *id,
                                         const struct microvm_agent *agent)
{
    struct microvm_snapshot *snapshot = xcalloc(1, sizeof *snapshot);
    snapshot->engine = sandbox->engine;
    snprintf(snapshot->id, sizeof snapshot->id, "%s", id);
    snapshot->image_dir = xstrdup(sandbox->image_dir);
    snapshot->ram_bytes = agent->files_only ? 0 : sandbox->machine.ram_bytes;
    snapshot->shortcomings = agent->files_only ? 0 : sandbox->shortcomings;
    buffer_append(&snapshot->table, agent->table.next, agent->table.left);
    buffer_append(&snapshot->agent_fds, agent->fds.next, agent->fds.left);
    return snapshot;
}

int microvm_capture(struct microvm_sandbox *sandbox, const char *snapshot_id,
                    const struct microvm_agent *agent, struct microvm_snapshot **ret,
                    struct capture_report *ret_report, struct error *err)
{
    if (id_check(snapshot_id, err) < 0)
        return error_result(err);
    if (mkdirat(sandbox->engine->snapshots_fd, snapshot_id, 0700) < 0)
        return error_errno(err, "create the snapshot's folder");
    struct microvm_snapshot *snapshot = describe(sandbox, snapshot_id, agent);
    scoped(capture_done) struct capture capture = {sandbox, agent->files_only, &snapshot->disk,
                                                   .fds = {-1, -1}};
    int r = create_parts(&capture, snapshot, err);
    if (r == 0) {
        vm_borrow_stream(sandbox->vm);
        r = save(&capture, err);
        vm_return_stream(sandbox->vm);
    }
    if (r == 0)
        agent->thawed(agent->context);
    if (r < 0 || (!agent->files_only && merge(&capture, err) < 0)) {
        microvm_snapshot_delete(snapshot);
        return error_result(err);
    }
    for (enum snapshot_part part = 0; part < snapshot_part_count(snapshot); part++)
        capture.report.stored_bytes += sparse_bytes(capture.fds[part]);
    if (!agent->files_only)
        log_info("snapshot %s: paused %.1f ms for %.1f MiB of written pages; merged in %.1f ms into %.1f MiB "
                 "on disk",
                 snapshot_id, (double)capture.report.pause_us / 1000, (double)capture.pages.size / MIB,
                 (double)capture.merge_us / 1000, (double)capture.report.stored_bytes / MIB);
    *ret = snapshot;
    *ret_report = capture.report;
    return 0;
}
