/* Snapshots. One is durable exactly when it has a `record`: a row of wire fields, which are RECORD_VERSION,
 * the image's folder and ID, the agent's table, what can run its memory (see describe_runner), RAM's size,
 * the agent's descriptors and a checksum for the disk and each part; then a CRC-32 of all that. Version 1 has
 * the same fields, and was stored with a raw disk. */
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>
#include <stdio.h>
#include <zlib.h>

#define RECORD_VERSION 2
#define RECORD_MAX_BYTES (64 * MIB)

char *snapshot_path(const struct microvm_snapshot *snapshot, enum snapshot_part part)
{
    static const char *const names[] = {[PART_RAM] = "ram", [PART_DEVICES] = "devices"};
    return xasprintf("%s/snapshots/%s/%s", snapshot->engine->dir, snapshot->id, names[part]);
}

int snapshot_load_disk(struct microvm_snapshot *snapshot, struct error *err)
{
    scoped_free char *path = disk_path(snapshot->engine, "snapshots", snapshot->id);
    return stored_disk_load(snapshot->engine->layers, path, &snapshot->disk, err);
}

static char *describe(const struct platform *platform, unsigned shortcomings)
{
    return xasprintf(
        "%s on %s (guest version %d.%d)%s%s", platform->driver->name, platform->uses_kvm ? "kvm" : "tcg",
        GUEST_VERSION, WIRE_VERSION,
        platform->driver->once_hid_flushes && !(shortcomings & GUEST_NEVER_FLUSHES) ? " with flushes" : "",
        shortcomings & GUEST_CANNOT_REJOIN ? "" : " with a journal");
}

char *describe_runner(const struct microvm_snapshot *snapshot)
{
    return describe(&snapshot->engine->platform, snapshot->shortcomings);
}

int snapshot_take_runner(struct microvm_snapshot *snapshot, const char *runner, struct error *err)
{
    for (snapshot->shortcomings = 0; snapshot->shortcomings <= GUEST_ALL_SHORTCOMINGS;
         snapshot->shortcomings++) {
        scoped_free char *known = describe_runner(snapshot);
        if (!snapshot->ram_bytes || text_equal(runner, known))
            return 0;
    }
    scoped_free char *ours = describe(&snapshot->engine->platform, 0);
    return error_set(err, ENOTSUP, "it was made by %.100s, and this server runs %s", runner, ours);
}

static int checksum_part(const struct microvm_snapshot *snapshot, enum snapshot_part part, bool syncs,
                         uint32_t *ret, struct error *err)
{
    scoped_free char *path = snapshot_path(snapshot, part);
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || (syncs && sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE) < 0) ||
        sparse_checksum(fd, ret) < 0 || (syncs && fsync(fd) < 0))
        return error_errno(err, "%s %s", syncs ? "store" : "read", path);
    return 0;
}

static int store_disk(const struct microvm_snapshot *snapshot, uint32_t *ret_checksum, struct error *err)
{
    scoped_free char *path = disk_path(snapshot->engine, "snapshots", snapshot->id);
    if (map_checksum(snapshot->disk, false, ret_checksum) < 0)
        return error_errno(err, "read the disk");
    return stored_disk_save(snapshot->engine->layers, path, snapshot->disk, err);
}

static int check_disk(struct microvm_snapshot *snapshot, uint64_t expected, struct error *err)
{
    uint32_t checksum = 0;
    if (snapshot_load_disk(snapshot, err) < 0)
        return error_result(err);
    if (map_checksum(snapshot->disk, true, &checksum) < 0)
        return error_errno(err, "read the layers of its disk");
    if (checksum != expected)
        return error_set(err, EBADMSG, "its disk is truncated or damaged: the checksum is wrong");
    return 0;
}

int microvm_snapshot_sync(struct microvm_snapshot *snapshot, struct error *err)
{
    if (snapshot->is_durable)
        return 0;
    scoped_buffer struct buffer record = {0}, image_id = {0};
    scoped_free char *runner = describe_runner(snapshot);
    uint32_t checksum = 0;
    if (image_read_id(snapshot->image_dir, &image_id, err) < 0 || store_disk(snapshot, &checksum, err) < 0)
        return error_result(err);
    wire_put_number(&record, RECORD_VERSION);
    wire_put_text(&record, snapshot->image_dir);
    wire_put_text(&record, image_id.data);
    wire_put_blob(&record, snapshot->table.data, snapshot->table.length);
    wire_put_text(&record, runner);
    wire_put_number(&record, snapshot->ram_bytes);
    wire_put_blob(&record, snapshot->agent_fds.data, snapshot->agent_fds.length);
    wire_put_number(&record, checksum);
    for (enum snapshot_part part = 0; part < snapshot_part_count(snapshot); part++) {
        if (checksum_part(snapshot, part, true, &checksum, err) < 0)
            return error_result(err);
        wire_put_number(&record, checksum);
    }
    wire_put_number(&record, crc32_z(0, (const Bytef *)record.data, record.length));

    int snapshots_fd = snapshot->engine->snapshots_fd;
    scoped_fd int dir_fd = openat(snapshots_fd, snapshot->id, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (dir_fd < 0 || fsync(snapshots_fd) < 0)
        return error_errno(err, "make the snapshot durable");
    int r = replace_file_at(dir_fd, "record", record.data, record.length, err);
    snapshot->is_durable = r == 0;
    return r;
}

static bool is_whole(const struct buffer *record)
{
    uint64_t checksum;
    if (record->length < sizeof checksum)
        return false;
    memcpy(&checksum, record->data + record->length - sizeof checksum, sizeof checksum);
    return checksum == crc32_z(0, (const Bytef *)record->data, record->length - sizeof checksum);
}

static int read_record(struct microvm_snapshot *snapshot, bool files_only, struct error *err)
{
    scoped_free char *path = xasprintf("%s/record", snapshot->id);
    scoped_buffer struct buffer record = {0}, our_image_id = {0};
    if (read_file_at(snapshot->engine->snapshots_fd, path, RECORD_MAX_BYTES, &record, err) < 0)
        return error_result(err);
    if (!is_whole(&record))
        return error_set(err, EBADMSG, "its record is truncated or damaged");
    struct wire_reader in = {.next = record.data, .left = record.length};
    if (wire_get_number(&in, UINT64_MAX) > RECORD_VERSION)
        return error_set(err, ENOTSUP, "it was made by a newer version of Coppice");
    const char *image_dir = wire_get_text(&in), *image_id = wire_get_text(&in);
    snapshot->image_dir = image_locate(ENGINE_MICROVM, image_dir, image_id);
    struct wire_reader table = wire_get_blob(&in);
    buffer_append(&snapshot->table, table.next, table.left);
    const char *runner = wire_get_text(&in);
    uint64_t ram_bytes = wire_get_number(&in, UINT64_MAX);
    struct wire_reader fds = wire_get_blob(&in);
    if (!files_only) {
        snapshot->ram_bytes = ram_bytes;
        buffer_append(&snapshot->agent_fds, fds.next, fds.left);
    }

    if (snapshot_take_runner(snapshot, runner, err) < 0)
        return error_result(err);
    if (image_read_id(snapshot->image_dir, &our_image_id, err) < 0 ||
        !text_equal(our_image_id.data, image_id))
        return error_set(err, ENOENT, "its root image %s is gone or was built anew", snapshot->image_dir);
    if (check_disk(snapshot, wire_get_number(&in, UINT32_MAX), err) < 0)
        return error_result(err);
    for (enum snapshot_part part = 0; part < snapshot_part_count(snapshot); part++) {
        uint32_t checksum = 0;
        if (checksum_part(snapshot, part, false, &checksum, err) < 0)
            return error_result(err);
        scoped_free char *part_path = snapshot_path(snapshot, part);
        if (checksum != wire_get_number(&in, UINT32_MAX))
            return error_set(err, EBADMSG, "%s is truncated or damaged: the checksum is wrong", part_path);
    }
    return 0;
}

int microvm_snapshot_open(struct microvm *engine, const char *id, bool files_only,
                          struct microvm_snapshot **ret, struct error *err)
{
    struct microvm_snapshot *snapshot = xcalloc(1, sizeof *snapshot);
    snapshot->engine = engine;
    snapshot->is_durable = true;
    snprintf(snapshot->id, sizeof snapshot->id, "%s", id);
    if (id_check(id, err) < 0 || read_record(snapshot, files_only, err) < 0) {
        microvm_snapshot_close(snapshot);
        return error_result(err);
    }
    *ret = snapshot;
    return 0;
}

void microvm_snapshot_discard(struct microvm *engine, const char *id)
{
    struct error err;
    if (id_check(id, &err) < 0)
        return;
    scoped_free char *disk = disk_path(engine, "snapshots", id);
    stored_disk_remove(engine->layers, disk);
    if (remove_tree_at(engine->snapshots_fd, id, &err) < 0)
        log_error("%s", err.message);
}

void microvm_snapshot_close(struct microvm_snapshot *snapshot)
{
    if (!snapshot->is_durable)
        microvm_snapshot_discard(snapshot->engine, snapshot->id);
    map_free(snapshot->disk);
    free(snapshot->image_dir);
    buffer_free(&snapshot->table);
    buffer_free(&snapshot->agent_fds);
    free(snapshot);
}

void microvm_snapshot_delete(struct microvm_snapshot *snapshot)
{
    snapshot->is_durable = false;
    microvm_snapshot_close(snapshot);
}

int snapshots_remove_drafts(struct microvm *engine, struct error *err)
{
    scoped_dir DIR *dir = open_dir_at(engine->snapshots_fd, ".");
    if (!dir)
        return error_errno(err, "list the stored snapshots");
    for (struct dirent *entry; (entry = next_entry(dir));) {
        scoped_free char *record = xasprintf("%s/record", entry->d_name);
        if (faccessat(engine->snapshots_fd, record, F_OK, 0) < 0 && errno == ENOENT)
            microvm_snapshot_discard(engine, entry->d_name);
    }
    return 0;
}
