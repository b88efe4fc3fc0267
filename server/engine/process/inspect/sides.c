/* Two stacks of layers, looked at side by side. */
#include "coppice/clock.h"
#include "engine/process/inspect/inspect.h"
#include "engine/process/shared/paths.h"

#include <string.h>

#define COMPARED_AT_ONCE_BYTES (256 * KIB)

static int lay_upper_over(struct view *root, const struct engine_probe *probe)
{
    errno = E2BIG;
    int fd = root->count < ARRAY_LENGTH(root->parts) ? probe_open_upper(probe) : -1;
    if (fd < 0)
        return -1;
    for (unsigned i = root->count++; i > 0; i--)
        root->parts[i] = (struct view_part){i, root->parts[i - 1].fd};
    root->parts[0].fd = fd;
    return 0;
}

int sides_open(const struct engine_comparison *comparison, struct sides *out, struct error *err)
{
    struct engine_snapshot **snapshots = out->snapshots;
    if (comparison->probe)
        snapshots[AFTER] = snapshot_ref(comparison->probe->origin);
    else if (engine_snapshot_open_files(comparison->engine, comparison->snapshot_id, &snapshots[AFTER], err) <
             0)
        return error_result(err);
    if (!comparison->baseline_id)
        snapshots[BEFORE] = snapshot_ref(snapshots[AFTER]);
    else if (baseline_open(snapshots[AFTER], comparison->baseline_id, &snapshots[BEFORE], err) < 0)
        return error_result(err);

    for (enum side side = BEFORE; side < SIDES; side++)
        if (view_open(comparison->engine, &snapshots[side]->state, 0, &out->root.views[side]) < 0)
            return error_errno(err, "open the layers");
    if (comparison->probe && lay_upper_over(&out->root.views[AFTER], comparison->probe) < 0)
        return error_errno(err, "open the upper folder");
    return 0;
}

void sides_close(struct sides *sides)
{
    folder_pair_close(&sides->root);
    for (enum side side = BEFORE; side < SIDES; side++)
        if (sides->snapshots[side])
            snapshot_unref(sides->snapshots[side]);
}

int folder_pair_enter(const struct folder_pair *parent, const char *name, struct folder_pair *out)
{
    for (enum side side = BEFORE; side < SIDES; side++)
        if (view_enter(&parent->views[side], name, &(struct marks){0}, &out->views[side]) < 0)
            return -1;
    return 0;
}

void folder_pair_close(struct folder_pair *pair)
{
    view_close(&pair->views[BEFORE]);
    view_close(&pair->views[AFTER]);
}

int file_pair_open(const struct folder_pair *parent, const char *name, struct file_pair *out)
{
    for (enum side side = BEFORE; side < SIDES; side++) {
        int handle = out->handles[side] = view_open_file(&parent->views[side], name, &out->status[side]);
        /* Once more, since the name may have been given to something else in between. */
        if (handle < 0 ? errno != ENOENT : fstat(handle, &out->status[side]) < 0)
            return -1;
    }
    return 0;
}

void file_pair_close(struct file_pair *pair)
{
    close_fd(&pair->handles[BEFORE]);
    close_fd(&pair->handles[AFTER]);
}

int file_pair_read(const struct file_pair *pair, enum side side, off_t offset, size_t length,
                   struct buffer *out)
{
    char *room = buffer_reserve(out, length);
    ssize_t size = 0;
    if (S_ISLNK(pair->status[side].st_mode) && !offset) {
        size = readlinkat(pair->handles[side], "", room, length);
    } else if (S_ISREG(pair->status[side].st_mode)) {
        scoped_fd int fd = reopen(pair->handles[side], O_RDONLY | O_NOATIME | O_NONBLOCK);
        size = fd < 0 ? -1 : pread(fd, room, length, offset);
    }
    buffer_commit(out, size < 0 ? 0 : (size_t)size);
    return size < 0 ? -1 : 0;
}

static int compare_contents(const struct file_pair *pair, int64_t deadline_us, enum change_kind *ret)
{
    scoped_buffer struct buffer before = {0}, after = {0};
    *ret = CHANGE_NONE;
    for (off_t offset = 0; offset < pair->status[BEFORE].st_size && *ret == CHANGE_NONE;
         offset += (off_t)COMPARED_AT_ONCE_BYTES) {
        buffer_clear(&before);
        buffer_clear(&after);
        errno = ETIMEDOUT;
        if (monotonic_us() > deadline_us ||
            file_pair_read(pair, BEFORE, offset, COMPARED_AT_ONCE_BYTES, &before) < 0 ||
            file_pair_read(pair, AFTER, offset, COMPARED_AT_ONCE_BYTES, &after) < 0)
            return -1;
        if (before.length != after.length || memcmp(before.data, after.data, before.length) != 0)
            *ret = CHANGE_MODIFIED;
    }
    return 0;
}

int file_pair_compare(const struct file_pair *pair, int64_t deadline_us, enum change_kind *ret)
{
    const struct stat *before = &pair->status[BEFORE], *after = &pair->status[AFTER];
    bool has_contents = S_ISREG(after->st_mode) || S_ISLNK(after->st_mode);
    *ret = CHANGE_NONE;
    if (pair->handles[AFTER] < 0)
        *ret = pair->handles[BEFORE] < 0 ? CHANGE_NONE : CHANGE_DELETED;
    else if (pair->handles[BEFORE] < 0)
        *ret = CHANGE_ADDED;
    else if (before->st_mode != after->st_mode || before->st_uid != after->st_uid ||
             before->st_gid != after->st_gid || (has_contents && before->st_size != after->st_size))
        *ret = CHANGE_MODIFIED;
    else if (has_contents && (before->st_ino != after->st_ino || before->st_dev != after->st_dev))
        return compare_contents(pair, deadline_us, ret);
    return 0;
}
