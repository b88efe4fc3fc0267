/* Reading tar archives that anybody may have made. */
#pragma once

#include "coppice/buffer.h"
#include "coppice/error.h"

#include <archive.h>
#include <archive_entry.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

#define ARCHIVE_MAX_DEPTH 200

struct archive_budget {
    uint64_t max_bytes, max_entries;
    uint64_t bytes, entries;
};

/* `path` is as path_tidy leaves it. */
typedef int entry_visitor(void *context, struct archive *reader, struct archive_entry *entry,
                          const char *path, struct error *err);

/* Visits the entries of a tar that is plain, or compressed with gzip, zstd, bzip2 or xz. A failure names its
 * entry. */
int archive_visit(int fd, struct archive_budget *budget, entry_visitor *visit, void *context,
                  struct error *err);

bool archive_is_tar(int fd);

/* Appends the SHA-256 of such a tar without its compression, in hex, and rewinds the file. */
int archive_digest(int fd, struct archive_budget *budget, struct buffer *digits, struct error *err);

/* Drops "." and every needless slash, a leading one too, so the top is "". Refuses "..". */
int path_tidy(const char *path, char ret[static PATH_MAX], struct error *err);

/* Like open, with the folder as the root of the path and of every link on the way. */
int open_inside(int root_fd, const char *path, uint64_t flags);

int entry_shift_owner(struct archive_entry *entry, uid_t first_id, struct error *err);
int archive_failure(struct archive *archive, const char *subject, struct error *err);
/* Its context points to a descriptor. */
archive_write_callback archive_write_to_fd;
void free_archive(struct archive **archive);
