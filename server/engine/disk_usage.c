#include "engine/disk_usage.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/limits.h"
#include "coppice/scope.h"

#include <fcntl.h>

/* Each level holds a descriptor, so a folder this deep is put off until those above it are closed. */
#define MAX_OPEN_LEVELS 256
#define MAX_PUT_OFF 256

struct walk {
    int64_t deadline_us;
    uint64_t bytes;
    int put_off_fds[MAX_PUT_OFF];
    size_t put_off_count;
};

uint64_t disk_bytes_of_name(const struct stat *status)
{
    uint64_t bytes = (uint64_t)status->st_blocks * S_BLKSIZE;
    uint64_t names = S_ISDIR(status->st_mode) || !status->st_nlink ? 1 : status->st_nlink;
    return (bytes > DISK_BYTES_PER_FILE ? bytes : DISK_BYTES_PER_FILE) / names;
}

static void put_off(struct walk *walk, int parent_fd, const char *name)
{
    int fd = walk->put_off_count == MAX_PUT_OFF
                 ? -1
                 : openat(parent_fd, name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd >= 0)
        walk->put_off_fds[walk->put_off_count++] = fd;
}

static void add_folder(struct walk *walk, int parent_fd, const char *name, unsigned depth)
{
    if (depth == MAX_OPEN_LEVELS) {
        put_off(walk, parent_fd, name);
        return;
    }
    scoped_dir DIR *dir = open_dir_at(parent_fd, name);
    for (struct dirent *entry; dir && monotonic_us() < walk->deadline_us && (entry = next_entry(dir));) {
        struct stat status;
        if (fstatat(dirfd(dir), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) < 0)
            continue;
        walk->bytes += disk_bytes_of_name(&status);
        if (S_ISDIR(status.st_mode))
            add_folder(walk, dirfd(dir), entry->d_name, depth + 1);
    }
}

uint64_t disk_bytes_in_folder(int parent_fd, const char *path, int64_t deadline_us)
{
    struct walk walk = {.deadline_us = deadline_us};
    add_folder(&walk, parent_fd, path, 0);
    while (walk.put_off_count) {
        scoped_fd int fd = walk.put_off_fds[--walk.put_off_count];
        add_folder(&walk, fd, ".", 0);
    }
    return walk.bytes;
}
