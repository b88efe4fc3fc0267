/* One name in two stacks. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "engine/overlay/compare.h"

#include <fcntl.h>
#include <string.h>

#define COMPARED_AT_ONCE_BYTES (256 * KIB)

int folder_pair_enter(const struct folder_pair *parent, const char *name, struct folder_pair *out)
{
    out->copies = parent->copies;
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

static int open_side(const struct folder_pair *parent, enum side side, const char *name,
                     struct stat *ret_status)
{
    const struct copies *copies = &parent->copies[side];
    scoped_fd int handle = view_open_file(&parent->views[side], name, ret_status);
    bool has_other_names = handle >= 0 && !S_ISDIR(ret_status->st_mode) && ret_status->st_nlink > 1;
    const char *copy = has_other_names ? copies_find(copies, handle, "") : NULL;
    return copy ? openat(dirfd(copies->index), copy, O_PATH | O_NOFOLLOW | O_CLOEXEC) : take_fd(&handle);
}

int file_pair_open(const struct folder_pair *parent, const char *name, struct file_pair *out)
{
    for (enum side side = BEFORE; side < SIDES; side++) {
        int handle = out->handles[side] = open_side(parent, side, name, &out->status[side]);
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
        scoped_free char *path = xasprintf("/proc/thread-self/fd/%d", pair->handles[side]);
        scoped_fd int fd = open(path, O_RDONLY | O_NOATIME | O_NONBLOCK | O_CLOEXEC);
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

/* Also in two copies of one disk, if neither has touched it since. */
static bool is_same_file(const struct stat *one, const struct stat *other)
{
    return one->st_ino == other->st_ino &&
           (one->st_dev == other->st_dev || memcmp(&one->st_ctim, &other->st_ctim, sizeof one->st_ctim) == 0);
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
    else if (has_contents && !is_same_file(before, after))
        return compare_contents(pair, deadline_us, ret);
    return 0;
}
