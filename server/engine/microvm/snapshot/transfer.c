/* The daemon's part in exports and imports. A bundle's `machine` is a row of wire fields: what can run its
 * memory, RAM's size, the agent's table and the agent's descriptors. */
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>

/* The disk goes by way of a file, since an entry's holes are listed before its data. */
int microvm_export(const struct microvm_snapshot *snapshot, struct buffer *machine, struct error *err)
{
    scoped_free char *runner = describe_runner(snapshot);
    wire_put_text(machine, runner);
    wire_put_number(machine, snapshot->ram_bytes);
    wire_put_blob(machine, snapshot->table.data, snapshot->table.length);
    wire_put_blob(machine, snapshot->agent_fds.data, snapshot->agent_fds.length);
    scoped_fd int fd = open(snapshot->engine->dir, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    return fd < 0 || map_write_raw(snapshot->disk, fd) < 0 ? error_errno(err, "gather the disk")
                                                           : take_fd(&fd);
}

static int read_machine(struct wire_reader in, struct microvm_snapshot *snapshot, struct error *err)
{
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
    if (mkdirat(snapshot->engine->snapshots_fd, snapshot->id, 0700) < 0)
        return error_errno(err, "create the snapshot's folder");
    return 0;
}

int microvm_import(struct microvm *engine, const char *id, struct wire_reader machine,
                   struct microvm_snapshot **ret, struct error *err)
{
    struct microvm_snapshot *snapshot = xcalloc(1, sizeof *snapshot);
    snapshot->engine = engine;
    snprintf(snapshot->id, sizeof snapshot->id, "%s", id);
    if (read_machine(machine, snapshot, err) < 0) {
        microvm_snapshot_delete(snapshot);
        return error_result(err);
    }
    *ret = snapshot;
    return 0;
}
