#include "engine/process/files/attributes.h"

#include "coppice/text.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/paths.h"
#include "volume/inodes.h"

#include <stdint.h>
#include <string.h>
#include <sys/xattr.h>

/* The calls that take a descriptor are quicker, but refuse O_PATH. Their twins go by way of /proc. */
#define on_file(by_descriptor, by_path, fd, ...) \
    __extension__({ \
        ssize_t result_ = by_descriptor(fd, __VA_ARGS__); \
        (result_ < 0 && errno == EBADF) ? by_path(fd_path(fd).text, __VA_ARGS__) : result_; \
    })

const char *overlay_prefix(void)
{
    return engine_is_rootless() ? "user.overlay." : "trusted.overlay.";
}

/* A sandbox's own attribute that looks like a mark is stored with "overlay." doubled. Returns false for a
 * mark. */
static bool unescape(const char *stored, struct buffer *name)
{
    const char *rest = text_after(stored, overlay_prefix()), *escaped = text_after(rest, "overlay.");
    buffer_clear(name);
    buffer_printf(name, "%s%s", escaped ? overlay_prefix() : "", escaped ? escaped : stored);
    return !rest || escaped;
}

int attributes_read(int fd, struct attributes *out)
{
    attributes_free(out);
    if (fstat(fd, &out->status) < 0)
        return -1;
    /* The kernel allocates as much as it is offered, and most files have none. */
    ssize_t size = on_file(flistxattr, listxattr, fd, NULL, 0);
    if (size <= 0)
        return size == 0 || errno == ENOTSUP ? 0 : -1;

    scoped_buffer struct buffer own_name = {0};
    char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
    if ((size = on_file(flistxattr, listxattr, fd, names, sizeof names)) < 0)
        return -1;
    for (const char *name = names; name < names + size; name += strlen(name) + 1) {
        if (!unescape(name, &own_name))
            continue;
        ssize_t length = on_file(fgetxattr, getxattr, fd, name, value, sizeof value);
        if (length < 0 && errno == ENODATA)
            continue;
        if (length < 0)
            return -1;
        xattr_put(&out->extended, (struct xattr){own_name.data, value, (uint32_t)length});
    }
    return 0;
}

static int apply_extended(int fd, const struct buffer *extended)
{
    struct xattr xattr;
    for (size_t at = 0; xattr_take(extended, &at, &xattr);)
        if (on_file(fsetxattr, setxattr, fd, xattr.name, xattr.value, xattr.size, 0) < 0)
            return -1;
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

void attributes_free(struct attributes *attributes)
{
    buffer_free(&attributes->extended);
}
