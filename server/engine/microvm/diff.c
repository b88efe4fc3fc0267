/* A guest's disk is hostile, and the host never parses it. So a comparison boots a machine of its own on
 * copies of the two disks. Its init runs nothing from them, and compares them as the process engine would. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

#include <sys/socket.h>

/* Beyond the comparison's own time: for replaying the disks' journals and sending the answer. */
#define GRACE_US ((int64_t)60 * 1000000)

static int boot_on_both(const struct microvm_comparison *comparison, struct microvm_sandbox **ret,
                        struct error *err)
{
    scoped(map_drop) struct disk_map *before = NULL;
    if (baseline_load(comparison, &before, err) < 0)
        return error_result(err);
    if (comparison->captured)
        return comparer_start(comparison->captured, before, ret, err);
    struct microvm_snapshot *stored = NULL;
    if (microvm_snapshot_open(comparison->engine, comparison->snapshot_id, true, &stored, err) < 0)
        return error_result(err);
    int r = comparer_start(stored, before, ret, err);
    microvm_snapshot_close(stored);
    return r;
}

static int receive_frame(struct vm *vm, int fd, int64_t deadline_us, struct buffer *bytes, struct error *err)
{
    for (int found = 0; found <= 0;) {
        if (found < 0)
            return error_set(err, EIO, "the answer is too long");
        if (!await_ready(fd, POLLIN, deadline_us))
            return error_set(err, ETIMEDOUT, "no answer in time");
        ssize_t size = read(fd, buffer_reserve(bytes, 64 * KIB), 64 * KIB);
        if (size <= 0)
            return error_set(err, EIO, "%s", vm_fault(vm) ? vm_fault(vm) : "the machine has gone");
        buffer_commit(bytes, (size_t)size);
        struct wire_reader in = {.next = bytes->data, .left = bytes->length};
        found = wire_get_frame(&in, GUEST_MAX_ANSWER_BYTES, &(struct wire_frame){0});
    }
    return 0;
}

int microvm_compare(const struct microvm_comparison *comparison, struct wire_reader request,
                    struct buffer *answer, struct error *err)
{
    struct microvm_sandbox *comparer = NULL;
    if (boot_on_both(comparison, &comparer, err) < 0)
        return error_result(err);
    scoped_fd int fd = vm_take_channel(comparer->vm);
    /* It fits in the socket's buffer, and a failure shows as the lack of an answer. */
    send(fd, request.next, request.left, MSG_NOSIGNAL);
    int r = receive_frame(comparer->vm, fd, monotonic_us() + comparison->allowed_us + GRACE_US, answer, err);
    microvm_sandbox_destroy(comparer);
    return r < 0 ? error_wrap(err, "compare the files in a machine") : 0;
}
