/* Counts the disk that a tree of files takes. The tree may be hostile, and may change meanwhile. */
#pragma once

#include <stdint.h>
#include <sys/stat.h>

/* One name's share of a file's blocks. Even an empty file counts for a block, since inodes run out too. */
uint64_t disk_bytes_of_name(const struct stat *status);

/* Of all that is in a folder, at any depth, following no links. At the deadline, which is on the monotonic
 * clock, it gives what it has so far. A missing folder takes nothing. */
uint64_t disk_bytes_in_folder(int parent_fd, const char *path, int64_t deadline_us);
