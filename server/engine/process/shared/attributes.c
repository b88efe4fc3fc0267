#include "engine/process/shared/attributes.h"

#include "coppice/scope.h"
#include "engine/process/shared/paths.h"

#include <stdint.h>
#include <string.h>
#include <sys/xattr.h>

/* The calls that take a descriptor are quicker, but refuse O_PATH. Their twins go by way of /proc. */
#define on_file(by_descriptor, by_path, fd, ...) \
    __extension__({ \
        ssize_t result_ = by_descriptor(fd, __VA_ARGS__); \
        (result_ < 0 && errno == EBADF) ? by_path(fd_path(fd).text, __VA_ARGS__) : result_; \
    })

/* A sandbox's own attribute that looks like a mark is stored with "overlay." doubled. */
static bool is_overlay_mark(const char *name, bool rootless)
{
    const char *prefix = overlay_prefix(rootless);
    return strncmp(name, prefix, strlen(prefix)) == 0 && strncmp(name + strlen(prefix), "overlay.", 8) != 0;
}

int attributes_read(int fd, bool rootless, struct attributes *out)
{
    attributes_free(out);
    if (fstat(fd, &out->status) < 0)
        return -1;
    /* The kernel allocates as much as it is offered, and most files have none. */
    ssize_t size = on_file(flistxattr, listxattr, fd, NULL, 0);
    if (size <= 0)
        return size == 0 || errno == ENOTSUP ? 0 : -1;

    char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
    if ((size = on_file(flistxattr, listxattr, fd, names, sizeof names)) < 0)
        return -1;
    for (const char *name = names; name < names + size; name += strlen(name) + 1) {
        if (is_overlay_mark(name, rootless))
            continue;
        ssize_t length = on_file(fgetxattr, getxattr, fd, name, value, sizeof value);
        if (length < 0 && errno == ENODATA)
            continue;
        if (length < 0)
            return -1;
        buffer_append(&out->extended, name, strlen(name) + 1);
        buffer_append(&out->extended, &(uint32_t){(uint32_t)length}, sizeof(uint32_t));
        buffer_append(&out->extended, value, (size_t)length);
    }
    return 0;
}

static int apply_extended(int fd, const struct buffer *extended)
{
    for (size_t at = 0; at < extended->length;) {
        const char *name = extended->data + at;
        uint32_t size;
        at += strlen(name) + 1;
        memcpy(&size, extended->data + at, sizeof size);
        at += sizeof size;
        if (on_file(fsetxattr, setxattr, fd, name, extended->data + at, size, 0) < 0)
            return -1;
        at += size;
    }
    return 0;
}

static int set_times(const char *path, const struct timespec times[2])
{
    return utimensat(AT_FDCWD, path, times, 0);
}

/* In this order, since a change of owner clears set-ID bits and file capabilities. */
int attributes_apply(int fd, const struct attributes *attributes)
{
    const struct stat *status = &attributes->status;
    const struct timespec times[] = {status->st_atim, status->st_mtim};
    if (fchownat(fd, "", status->st_uid, status->st_gid, AT_EMPTY_PATH) < 0 ||
        apply_extended(fd, &attributes->extended) < 0 ||
        (!S_ISLNK(status->st_mode) && on_file(fchmod, chmod, fd, status->st_mode & ALLPERMS) < 0))
        return -1;
    return (int)on_file(futimens, set_times, fd, times);
}

bool attributes_extended_equal(const struct attributes *a, const struct attributes *b)
{
    return a->extended.length == b->extended.length &&
           (!a->extended.length || memcmp(a->extended.data, b->extended.data, a->extended.length) == 0);
}

bool attributes_equal(const struct attributes *a, const struct attributes *b)
{
    return a->status.st_mode == b->status.st_mode && a->status.st_uid == b->status.st_uid &&
           a->status.st_gid == b->status.st_gid && times_equal(a->status.st_mtim, b->status.st_mtim) &&
           attributes_extended_equal(a, b);
}

void attributes_free(struct attributes *attributes)
{
    buffer_free(&attributes->extended);
}
