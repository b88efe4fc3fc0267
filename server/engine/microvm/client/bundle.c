/* The microvm engine's entries: machine (see snapshot/transfer.c), the image's disk, the snapshot's disk,
 * raw, and its RAM and devices, unless it has files alone. A guest remembers where things lie on the image's
 * disk, so the tree that it was made from would not do. */
#include "engine/bundle/bundle.h"
#include "coppice/memory.h"
#include "engine/microvm/client/client.h"

#include <fcntl.h>

#define MACHINE_MAX_BYTES (32 * MIB)

static int open_folder(const struct engine_snapshot *snapshot, struct error *err)
{
    scoped_free char *path = xasprintf("%s/snapshots/%s", machines()->dir, snapshot->id);
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return fd < 0 ? error_errno(err, "open %s", path) : fd;
}

int machines_pack(struct engine_snapshot *snapshot, struct bundle_writer *writer, struct error *err)
{
    scoped_letter struct letter letter = machines_request(CALL_EXPORT, snapshot->handle, NULL);
    if (machines_prepare_image(snapshot->image_dir, err) < 0 || machines_ask(&letter, NULL, err) < 0 ||
        bundle_put_bytes(writer, "machine", &letter.bytes, err) < 0 ||
        bundle_put_image(writer, snapshot->image_dir, ROOT_DISK, bundle_put_file, err) < 0 ||
        bundle_put_runs(writer, "disk", letter.fds[0], NULL, err) < 0)
        return error_result(err);
    letter_free(&letter);
    if (!snapshot->ram_bytes)
        return 0;
    scoped_fd int dir_fd = open_folder(snapshot, err);
    if (dir_fd < 0 || bundle_put_file(writer, "ram", dir_fd, "ram", err) < 0)
        return error_result(err);
    return bundle_put_file(writer, "devices", dir_fd, "devices", err);
}

/* Monitors read these as a user of their own. */
static int unpack_readable(struct bundle_reader *reader, const char *path, int dir_fd, const char *name,
                           struct error *err)
{
    if (bundle_get_file(reader, path, dir_fd, name, err) < 0)
        return error_result(err);
    return fchmodat(dir_fd, name, 0444, 0) < 0 ? error_errno(err, "set the mode of %s", path) : 0;
}

static int fill(struct bundle_reader *reader, struct engine_snapshot *snapshot, struct error *err)
{
    scoped_buffer struct buffer image_id = {0};
    free(take_pointer(&snapshot->image_dir));
    scoped_fd int dir_fd = open_folder(snapshot, err);
    if (dir_fd < 0 ||
        bundle_get_image(reader, ROOT_DISK, unpack_readable, &image_id, &snapshot->image_dir, err) < 0 ||
        bundle_get_file(reader, "disk", dir_fd, "disk", err) < 0)
        return error_result(err);
    scoped_letter struct letter letter = machines_request(CALL_END_IMPORT, snapshot->handle, NULL);
    wire_put_text(&letter.bytes, snapshot->image_dir);
    if (machines_ask(&letter, NULL, err) < 0)
        return err->code == EBADMSG ? error_set(err, EINVAL, "its disk has a size that no machine's has")
                                    : error_result(err);
    if (!snapshot->ram_bytes)
        return 0;
    if (reader->entry && (uint64_t)archive_entry_size(reader->entry) != snapshot->ram_bytes)
        return error_set(err, EINVAL, "its RAM is not of the size that its machine has");
    if (unpack_readable(reader, "ram", dir_fd, "ram", err) < 0)
        return error_result(err);
    return unpack_readable(reader, "devices", dir_fd, "devices", err);
}

int machines_unpack(struct bundle_reader *reader, struct engine_snapshot **ret, struct error *err)
{
    scoped_buffer struct buffer machine = {0};
    if (bundle_get_bytes(reader, "machine", MACHINE_MAX_BYTES, &machine, err) < 0)
        return error_result(err);
    scoped_letter struct letter letter = machines_request(CALL_BEGIN_IMPORT, 0, reader->import->id);
    wire_put_blob(&letter.bytes, machine.data, machine.length);
    if (machines_ask(&letter, NULL, err) < 0)
        return error_result(err);
    struct engine_snapshot *snapshot = machines_take_snapshot(&letter.in, reader->import->id);
    if (fill(reader, snapshot, err) < 0) {
        machines_snapshot_delete(snapshot);
        return error_result(err);
    }
    *ret = snapshot;
    return 0;
}
