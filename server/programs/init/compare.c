/* In a guest that runs no sandbox: compares the files on its two disks. */
#include "engine/overlay/compare.h"
#include "coppice/clock.h"
#include "engine/microvm/guest_protocol.h"
#include "programs/init/guest.h"

#include <fcntl.h>

static void open_stacks(struct folder_pair *root)
{
    static const char *const uppers[] = {[BEFORE] = SECOND_MOUNT "/upper", [AFTER] = OWN_MOUNT "/upper"};
    static const char *const indexes[] = {
        [BEFORE] = SECOND_MOUNT "/work/index", [AFTER] = OWN_MOUNT "/work/index"};
    static struct copies copies[SIDES]; /* the guest ends after one comparison */
    root->copies = copies;
    mount_disks();
    for (enum side side = BEFORE; side < SIDES; side++) {
        view_begin(&root->views[side]);
        must(view_add_layer(&root->views[side], AT_FDCWD, uppers[side]) == 0 &&
                 view_add_layer(&root->views[side], AT_FDCWD, IMAGE_MOUNT) == 0 &&
                 copies_open(AT_FDCWD, indexes[side], &copies[side]) == 0,
             "open the layers");
    }
}

static bool put_change(void *context, const struct file_change *change)
{
    struct buffer *changes = context;
    wire_put_text(changes, change->path);
    wire_put_number(changes, change->kind);
    wire_put_number(changes, change->type);
    wire_put_number(changes, change->size_bytes);
    return changes->length < GUEST_MAX_ANSWER_BYTES / 2;
}

static int list_changes(const struct folder_pair *root, int64_t deadline_us, struct buffer *out,
                        struct error *err)
{
    scoped_buffer struct buffer changes = {0};
    bool truncated = false;
    if (stacks_list_changes(root, deadline_us, put_change, &changes, &truncated, err) < 0)
        return error_result(err);
    wire_put_number(out, truncated);
    buffer_append(out, changes.data, changes.length);
    return 0;
}

static int read_versions(const struct folder_pair *root, int64_t deadline_us, struct wire_reader *in,
                         struct buffer *out, struct error *err)
{
    const char *path = wire_get_text(in);
    size_t max_bytes = wire_get_number(in, GUEST_MAX_ANSWER_BYTES / 4);
    struct file_versions versions = {0};
    int r = stacks_read_versions(root, deadline_us, path, max_bytes, &versions, err);
    wire_put_number(out, versions.kind);
    wire_put_number(out, versions.too_large);
    wire_put_number(out, versions.has_before);
    wire_put_blob(out, versions.before.data, versions.before.length);
    wire_put_number(out, versions.has_after);
    wire_put_blob(out, versions.after.data, versions.after.length);
    buffer_free(&versions.before);
    buffer_free(&versions.after);
    return r;
}

void compare_disks(struct wire_frame *request, struct buffer *out)
{
    scoped(folder_pair_close) struct folder_pair root = {0};
    open_stacks(&root);
    int64_t deadline_us = monotonic_us() + (int64_t)wire_get_number(&request->payload, INT32_MAX);
    scoped_buffer struct buffer answer = {0};
    struct error err;
    int r = request->type == GUEST_LIST_CHANGES
                ? list_changes(&root, deadline_us, &answer, &err)
                : read_versions(&root, deadline_us, &request->payload, &answer, &err);
    size_t frame = wire_begin(out, r < 0 ? WIRE_FAILURE : WIRE_REPLY, 0);
    if (r < 0) {
        wire_put_number(out, (uint64_t)err.code);
        wire_put_text(out, err.message);
    } else {
        buffer_append(out, answer.data, answer.length);
    }
    wire_end(out, frame);
}
