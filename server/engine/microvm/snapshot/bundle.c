/* The microvm engine's entries: machine, the image's disk, the snapshot's disk, raw, and its parts. `machine`
 * is a row of wire fields: what can run its memory, RAM's size, the agent's table and the agent's
 * descriptors. */
#include "engine/bundle/bundle.h"
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

/* A guest remembers where things lie on this disk, so the tree that it was made from would not do. */
#define IMAGE_PART "root.ext4"
#define MACHINE_MAX_BYTES (32 * MIB)

static const char *last_name(const char *path)
{
    return strrchr(path, '/') + 1;
}

/* By way of a file, since an entry's holes are listed before its data. */
static int put_disk(const struct engine_snapshot *snapshot, struct bundle_writer *writer, struct error *err)
{
    scoped_fd int fd = open(snapshot->engine->dir, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (fd < 0 || map_write_raw(snapshot->disk, fd) < 0)
        return error_errno(err, "gather the disk");
    return bundle_put_runs(writer, DISK_NAME, fd, NULL, err);
}

int microvm_pack(struct engine_snapshot *snapshot, struct bundle_writer *writer, struct error *err)
{
    scoped_buffer struct buffer machine = {0};
    scoped_free char *runner = describe_runner(snapshot), *root_disk = NULL;
    wire_put_text(&machine, runner);
    wire_put_number(&machine, snapshot->ram_bytes);
    wire_put_blob(&machine, snapshot->table.data, snapshot->table.length);
    wire_put_blob(&machine, snapshot->agent_fds.length ? snapshot->agent_fds.data : "",
                  snapshot->agent_fds.length);
    if (assets_ensure_root(snapshot->image_dir, &root_disk, err) < 0 ||
        bundle_put_bytes(writer, "machine", &machine, err) < 0 ||
        bundle_put_image(writer, snapshot->image_dir, IMAGE_PART, bundle_put_file, err) < 0 ||
        put_disk(snapshot, writer, err) < 0)
        return error_result(err);
    for (enum snapshot_part part = 0; part < snapshot_part_count(snapshot); part++) {
        scoped_free char *path = snapshot_path(snapshot, part);
        if (bundle_put_file(writer, last_name(path), AT_FDCWD, path, err) < 0)
            return error_result(err);
    }
    return 0;
}

static int read_machine(struct bundle_reader *reader, struct engine_snapshot *snapshot, struct error *err)
{
    scoped_buffer struct buffer machine = {0};
    if (bundle_get_bytes(reader, "machine", MACHINE_MAX_BYTES, &machine, err) < 0)
        return error_result(err);
    struct wire_reader in = {.next = machine.data, .left = machine.length};
    const char *runner = wire_get_text(&in);
    snapshot->ram_bytes = wire_get_number(&in, UINT64_MAX);
    struct wire_reader table = wire_get_blob(&in), fds = wire_get_blob(&in);
    if (in.failed)
        return error_set(err, EINVAL, "its description of the machine is damaged");
    buffer_append(&snapshot->table, table.next, table.left);
    buffer_append(&snapshot->agent_fds, fds.next, fds.left);

    if (snapshot_take_runner(snapshot, runner, err) < 0)
        return error_result(err);
    if (snapshot->ram_bytes > snapshot->engine->ram_bytes)
        return error_set(err, ENOTSUP, "its machine has %" PRIu64 " MiB, which is more than --memory-mib",
                         snapshot->ram_bytes / MIB);
    return 0;
}

/* Monitors read these as a user of their own. */
static int unpack_readable(struct bundle_reader *reader, const char *path, int dir_fd, const char *name,
                           struct error *err)
{
    if (bundle_get_file(reader, path, dir_fd, name, err) < 0)
        return error_result(err);
    return fchmodat(dir_fd, name, 0444, 0) < 0 ? error_errno(err, "set the mode of %s", path) : 0;
}

static int unpack_parts(struct bundle_reader *reader, struct engine_snapshot *snapshot, struct error *err)
{
    if (mkdirat(snapshot->engine->snapshots_fd, snapshot->id, 0700) < 0)
        return error_errno(err, "create the snapshot's folder");
    scoped_free char *disk = disk_path(snapshot->engine, "snapshots", snapshot->id);
    if (bundle_get_file(reader, DISK_NAME, AT_FDCWD, disk, err) < 0)
        return error_result(err);
    if (snapshot_load_disk(snapshot, err) < 0)
        return err->code == EBADMSG ? error_set(err, EINVAL, "its disk has a size that no machine's has")
                                    : error_result(err);
    for (enum snapshot_part part = 0; part < snapshot_part_count(snapshot); part++) {
        scoped_free char *path = snapshot_path(snapshot, part);
        if (part == PART_RAM && reader->entry &&
            (uint64_t)archive_entry_size(reader->entry) != snapshot->ram_bytes)
            return error_set(err, EINVAL, "its RAM is not of the size that its machine has");
        if (unpack_readable(reader, last_name(path), AT_FDCWD, path, err) < 0)
            return error_result(err);
    }
    return 0;
}

int microvm_unpack(struct bundle_reader *reader, struct engine_snapshot **ret, struct error *err)
{
    struct engine_snapshot *snapshot = xcalloc(1, sizeof *snapshot);
    snapshot->engine = reader->import->engine;
    snprintf(snapshot->id, sizeof snapshot->id, "%s", reader->import->id);
    scoped_buffer struct buffer image_id = {0};
    if (read_machine(reader, snapshot, err) < 0 ||
        bundle_get_image(reader, IMAGE_PART, unpack_readable, &image_id, &snapshot->image_dir, err) < 0 ||
        unpack_parts(reader, snapshot, err) < 0) {
        microvm_snapshot_delete(snapshot);
        return error_result(err);
    }
    *ret = snapshot;
    return 0;
}
