/* The remains of a machine are its disk, as a power cut would leave it. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

static int write_origin(const struct microvm_sandbox *sandbox, const struct buffer *table, struct error *err)
{
    scoped_buffer struct buffer image_id = {0};
    if (image_read_id(sandbox->image_dir, &image_id, err) < 0)
        return error_result(err);
    struct origin origin = {.image_dir = sandbox->image_dir,
                            .image_id = image_id.data,
                            .table = {.next = table->data, .left = table->length}};
    return origin_write(&sandbox->engine->remains, sandbox->mark.name, &origin, err);
}

int machine_mark(struct microvm_sandbox *sandbox, const struct microvm_snapshot *origin, struct error *err)
{
    mark_choose_name(&sandbox->mark, sandbox->name);
    if (write_origin(sandbox, &origin->table, err) < 0 || disk_flush(sandbox->probe->disks[0], err) < 0)
        return error_result(err);
    /* What a guest syncs is found through these. */
    const struct microvm *engine = sandbox->engine;
    scoped_fd int fd = openat(engine->remains.origins_fd, sandbox->mark.name, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || fsync(fd) < 0 || fsync(engine->remains.origins_fd) < 0 || fsync(engine->sandboxes_fd) < 0)
        return error_errno(err, "store the sandbox's origin");
    return 0;
}

void microvm_remains_discard(struct microvm *engine, const char *id)
{
    scoped_free char *path = disk_path(engine, "remains", id);
    stored_disk_remove(engine->layers, path);
    remains_remove(&engine->remains, id);
}

int microvm_remains_store(struct microvm *engine, const char *id, const char *snapshot_id,
                          const struct origin *origin, struct error *err)
{
    scoped_buffer struct buffer image_id = {0};
    if (image_read_id(origin->image_dir, &image_id, err) < 0 || !text_equal(image_id.data, origin->image_id))
        return error_set(err, ENOENT, "its root image %s is gone or was built anew", origin->image_dir);
    if (mkdirat(engine->snapshots_fd, snapshot_id, 0700) < 0)
        return errno == EEXIST ? 0 : error_errno(err, "create the snapshot's folder");

    struct microvm_snapshot *snapshot = xcalloc(1, sizeof *snapshot);
    snapshot->engine = engine;
    snprintf(snapshot->id, sizeof snapshot->id, "%s", snapshot_id);
    snapshot->image_dir = xstrdup(origin->image_dir);
    buffer_append(&snapshot->table, origin->table.next, origin->table.left);
    scoped_free char *path = disk_path(engine, "remains", id);
    int r = stored_disk_load(engine->layers, path, &snapshot->disk, err);
    if (r == 0)
        r = microvm_snapshot_sync(snapshot, err);
    microvm_snapshot_close(snapshot);
    return r;
}
