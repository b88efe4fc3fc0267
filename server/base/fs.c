#include "coppice/fs.h"

#include "coppice/memory.h"

#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

/* Subtrees below this depth are moved to the top and removed from there, which bounds open descriptors. */
#define REMOVE_MAX_DEPTH 32

int write_all(int fd, const void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t n = write(fd, (const char *)bytes + done, length - done);
        if (n == 0)
            errno = EIO;
        if (n <= 0 && errno != EINTR)
            return -1;
        done += n > 0 ? (size_t)n : 0;
    }
    return 0;
}

int pwrite_all(int fd, const void *bytes, size_t length, off_t offset)
{
    for (size_t done = 0; done < length;) {
        ssize_t n = pwrite(fd, (const char *)bytes + done, length - done, offset + (off_t)done);
        if (n == 0)
            errno = EIO; /* as with the memory of a process that has died */
        if (n <= 0 && errno != EINTR)
            return -1;
        done += n > 0 ? (size_t)n : 0;
    }
    return 0;
}

int pread_all(int fd, void *bytes, size_t length, off_t offset)
{
    for (size_t done = 0; done < length;) {
        ssize_t n = pread(fd, (char *)bytes + done, length - done, offset + (off_t)done);
        if (n == 0)
            errno = ENODATA;
        if (n <= 0 && errno != EINTR)
            return -1;
        done += n > 0 ? (size_t)n : 0;
    }
    return 0;
}

int read_file_at(int dir_fd, const char *path, size_t max_bytes, struct buffer *out, struct error *err)
{
    scoped_fd int fd = openat(dir_fd, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_errno(err, "open %s", path);

    buffer_clear(out);
    for (;;) {
        size_t room = out->length > 4 * KIB ? out->length : 4 * KIB;
        ssize_t n = read(fd, buffer_reserve(out, room), room);
        if (n < 0 && errno == EINTR)
            continue;
        if (n < 0)
            return error_errno(err, "read %s", path);
        buffer_commit(out, (size_t)n);
        if (out->length > max_bytes)
            return error_set(err, EFBIG, "%s is larger than %zu bytes", path, max_bytes);
        if (n == 0)
            return 0;
    }
}

int write_file_at(int dir_fd, const char *path, const void *bytes, size_t length, mode_t mode,
                  struct error *err)
{
    scoped_fd int fd = openat(dir_fd, path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode);
    if (fd < 0 || write_all(fd, bytes, length) < 0)
        return error_errno(err, "write %s", path);
    return 0;
}

int replace_file_at(int dir_fd, const char *name, const void *bytes, size_t length, struct error *err)
{
    scoped_free char *draft = xasprintf("%s.new", name);
    scoped_fd int fd = openat(dir_fd, draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd < 0 || write_all(fd, bytes, length) < 0 || fsync(fd) < 0 ||
        renameat(dir_fd, draft, dir_fd, name) < 0 || fsync(dir_fd) < 0)
        return error_errno(err, "write %s", name);
    return 0;
}

bool is_on_path(const char *program, const char *folders)
{
    scoped_free char *copy = xstrdup(folders ? folders : "/usr/sbin:/usr/bin:/sbin:/bin");
    for (char *rest = copy, *folder; (folder = strsep(&rest, ":"));) {
        scoped_free char *path = xasprintf("%s/%s", *folder ? folder : ".", program);
        if (access(path, X_OK) == 0)
            return true;
    }
    return false;
}

int make_directories(const char *path, mode_t mode, struct error *err)
{
    scoped_free char *prefix = xstrdup(path);
    for (char *end = prefix + strspn(prefix, "/");; end++) {
        end = strchrnul(end, '/');
        bool last = !*end;
        *end = '\0';
        if (mkdir(prefix, mode) < 0 && errno != EEXIST)
            return error_errno(err, "create folder %s", prefix);
        if (last)
            return 0;
        *end = '/';
    }
}

DIR *open_dir_at(int dir_fd, const char *path)
{
    scoped_fd int fd = openat(dir_fd, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *dir = fd < 0 ? NULL : fdopendir(fd);
    if (dir)
        take_fd(&fd);
    return dir;
}

struct dirent *next_entry(DIR *dir)
{
    for (;;) {
        errno = 0;
        struct dirent *entry = readdir(dir);
        if (!entry || (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0))
            return entry;
    }
}

struct removal {
    int top_fd;
    unsigned long hoisted;
    void (*between)(void);
};

static int hoist(struct removal *removal, int dir_fd, const char *name)
{
    for (;;) {
        char top_name[32];
        snprintf(top_name, sizeof top_name, ".deep%lu", removal->hoisted++);
        int r = renameat2(dir_fd, name, removal->top_fd, top_name, RENAME_NOREPLACE);
        if (r == 0 || errno != EEXIST)
            return r;
    }
}

static int remove_entry(struct removal *removal, int dir_fd, const char *name, unsigned depth)
{
    if (removal->between)
        removal->between();
    if (unlinkat(dir_fd, name, 0) == 0 || errno == ENOENT)
        return 0;
    if (errno != EISDIR)
        return -1;
    if (depth > REMOVE_MAX_DEPTH)
        return hoist(removal, dir_fd, name);

    scoped_dir DIR *dir = open_dir_at(dir_fd, name);
    if (!dir)
        return -1;
    if (depth == 0)
        removal->top_fd = dirfd(dir);

    unsigned long hoisted_before;
    do {
        hoisted_before = removal->hoisted;
        rewinddir(dir);
        for (struct dirent *entry; (entry = next_entry(dir));)
            if (remove_entry(removal, dirfd(dir), entry->d_name, depth + 1) < 0)
                return -1;
    } while (depth == 0 && removal->hoisted != hoisted_before);
    return unlinkat(dir_fd, name, AT_REMOVEDIR);
}

int remove_tree_at(int dir_fd, const char *path, struct error *err)
{
    return remove_tree_in_steps(dir_fd, path, NULL, err);
}

int remove_tree_in_steps(int dir_fd, const char *path, void (*between)(void), struct error *err)
{
    struct removal removal = {.top_fd = -1, .between = between};
    if (remove_entry(&removal, dir_fd, path, 0) < 0)
        return error_errno(err, "remove %s", path);
    return 0;
}
