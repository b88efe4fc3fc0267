#include "engine/process/layers/copy.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/attributes.h"
#include "engine/process/shared/paths.h"

#include <linux/fs.h>
#include <string.h>
#include <sys/ioctl.h>

#define CHUNK_BYTES ((off_t)(128 * KIB))

struct run {
    off_t start, end;
};

/* Moves to the next run of data below `size`. After the last one, the run is empty and lies at `size`. */
static int next_run(int fd, off_t size, struct run *run)
{
    off_t start = run->end < size ? lseek(fd, run->end, SEEK_DATA) : size;
    off_t end = start >= 0 && start < size ? lseek(fd, start, SEEK_HOLE) : size;
    if ((start < 0 || end < 0) && errno != ENXIO)
        return -1;
    if (start < 0 || end < 0 || start > size)
        start = end = size;
    *run = (struct run){start, end < size ? end : size};
    return 0;
}

static size_t chunk_at(struct run run)
{
    return (size_t)(run.end - run.start < CHUNK_BYTES ? run.end - run.start : CHUNK_BYTES);
}

static int copy_data(int from, int to, off_t size)
{
    if (size == 0 || ioctl(to, FICLONE, from) == 0)
        return 0;
    off_t written = 0;
    for (struct run run = {0}; run.end < size;) {
        if (next_run(from, size, &run) < 0)
            return -1;
        for (ssize_t copied = 1; run.start < run.end && copied;) {
            written = run.start;
            if ((copied = copy_file_range(from, &run.start, to, &written, (size_t)(run.end - run.start), 0)) <
                0)
                return -1;
        }
    }
    return written == size ? 0 : ftruncate(to, size);
}

static int patch_run(int from, int to, struct run run, char *wanted, char *found)
{
    for (; run.start < run.end; run.start += CHUNK_BYTES) {
        size_t size = chunk_at(run);
        if (pread_all(from, wanted, size, run.start) < 0)
            return errno == ENODATA ? 0 : -1;
        if (pread_all(to, found, size, run.start) < 0 ||
            (memcmp(wanted, found, size) != 0 && pwrite_all(to, wanted, size, run.start) < 0))
            return -1;
    }
    return 0;
}

static int patch_data(int from, int to, off_t size)
{
    if (ftruncate(to, size) < 0)
        return -1;
    if (ioctl(to, FICLONE, from) == 0)
        return 0;
    scoped_free char *chunks = xcalloc(2, CHUNK_BYTES);
    for (struct run run = {0}; run.end < size;) {
        off_t hole = run.end;
        if (next_run(from, size, &run) < 0 ||
            (run.start > hole &&
             fallocate(to, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, hole, run.start - hole) < 0) ||
            patch_run(from, to, run, chunks, chunks + CHUNK_BYTES) < 0)
            return -1;
    }
    return 0;
}

static int open_contents(int handle)
{
    return reopen(handle, O_RDONLY | O_NOATIME | O_NONBLOCK);
}

static int copy_regular(int handle, int dir_fd, const char *name)
{
    scoped(attributes_free) struct attributes attributes = {0};
    scoped_fd int from = open_contents(handle);
    if (from < 0 || attributes_read(from, engine_is_rootless(), &attributes) < 0)
        return -1;
    scoped_fd int to = openat(dir_fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    return to < 0 || copy_data(from, to, attributes.status.st_size) < 0 ? -1
                                                                        : attributes_apply(to, &attributes);
}

static int copy_link(int handle, int dir_fd, const char *name)
{
    char target[PATH_MAX + 1];
    ssize_t length = readlinkat(handle, "", target, PATH_MAX);
    if (length < 0)
        return -1;
    target[length] = '\0';
    return symlinkat(target, dir_fd, name);
}

int copy_create(int handle, int dir_fd, const char *name)
{
    struct stat status;
    if (fstat(handle, &status) < 0)
        return -1;
    if (S_ISREG(status.st_mode))
        return copy_regular(handle, dir_fd, name);

    scoped(attributes_free) struct attributes attributes = {0};
    if (attributes_read(handle, engine_is_rootless(), &attributes) < 0 ||
        (S_ISLNK(status.st_mode) ? copy_link(handle, dir_fd, name)
                                 : mknodat(dir_fd, name, status.st_mode & S_IFMT, status.st_rdev)) < 0)
        return -1;
    scoped_fd int to = openat(dir_fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    return to < 0 ? -1 : attributes_apply(to, &attributes);
}

static int try_to_patch(int handle, int dir_fd, const char *name)
{
    scoped(attributes_free) struct attributes wanted = {0}, found = {0};
    if (attributes_read(handle, engine_is_rootless(), &wanted) < 0 || !S_ISREG(wanted.status.st_mode) ||
        wanted.status.st_size < CHUNK_BYTES)
        return -1;
    scoped_fd int from = open_contents(handle), to = openat(dir_fd, name, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
    if (from < 0 || to < 0 || attributes_read(to, engine_is_rootless(), &found) < 0 ||
        !attributes_extended_equal(&wanted, &found) || patch_data(from, to, wanted.status.st_size) < 0)
        return -1;
    return attributes_apply(to, &wanted);
}

int copy_update(int handle, int dir_fd, const char *name)
{
    if (try_to_patch(handle, dir_fd, name) == 0)
        return 0;
    return unlinkat(dir_fd, name, 0) < 0 ? -1 : copy_create(handle, dir_fd, name);
}

/* Holes may differ, since the overlay fills small ones when it copies a file up. */
static bool contents_equal(int a, int b, off_t size)
{
    scoped_free char *chunks = xcalloc(2, CHUNK_BYTES);
    for (struct run run = {0}; run.end < size;) {
        struct run other = run;
        if (next_run(a, size, &run) < 0 || next_run(b, size, &other) < 0)
            return false;
        if (other.start < run.start)
            run = other;
        for (; run.start < run.end; run.start += CHUNK_BYTES)
            if (pread_all(a, chunks, chunk_at(run), run.start) < 0 ||
                pread_all(b, chunks + CHUNK_BYTES, chunk_at(run), run.start) < 0 ||
                memcmp(chunks, chunks + CHUNK_BYTES, chunk_at(run)) != 0)
                return false;
    }
    return true;
}

bool copy_is_faithful(int handle, int other_handle)
{
    scoped(attributes_free) struct attributes one = {0}, other = {0};
    if (attributes_read(handle, engine_is_rootless(), &one) < 0 ||
        attributes_read(other_handle, engine_is_rootless(), &other) < 0 || !S_ISREG(one.status.st_mode) ||
        one.status.st_size != other.status.st_size || !attributes_equal(&one, &other))
        return false;
    scoped_fd int a = open_contents(handle), b = open_contents(other_handle);
    return a >= 0 && b >= 0 && contents_equal(a, b, one.status.st_size);
}

int whiteout_create(int dir_fd, const char *name)
{
    return mknodat(dir_fd, name, S_IFCHR, 0);
}

int folder_create(int dir_fd, const char *name)
{
    return mkdirat(dir_fd, name, 0700) < 0 ? -1 : openat(dir_fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}
