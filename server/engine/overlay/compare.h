/* Compares two stacks of layers, in the server or in a guest. Their files are hostile and may change at any
 * moment: everything is reached by descriptor, one name at a time, and only folders and regular files are
 * opened. */
#pragma once

#include "coppice/engine.h"
#include "engine/overlay/copies.h"
#include "engine/overlay/view.h"

enum side {
    BEFORE,
    AFTER,
    SIDES
};

/* One folder on both sides. A side that has no such folder has no parts. */
struct folder_pair {
    struct view views[SIDES];
    const struct copies *copies; /* one for each side; borrowed */
};

/* One name on both sides. */
struct file_pair {
    int handles[SIDES]; /* O_PATH; -1 if it is absent */
    struct stat status[SIDES];
};

#define FILE_PAIR_NONE \
    { \
        .handles = { -1, -1 } \
    }

/* pairs.c: close both kinds whatever the outcome. Each call returns -1 and sets errno on failure. */

int folder_pair_enter(const struct folder_pair *parent, const char *name, struct folder_pair *out);
void folder_pair_close(struct folder_pair *pair);
int file_pair_open(const struct folder_pair *parent, const char *name, struct file_pair *out);
void file_pair_close(struct file_pair *pair);

/* Fails with ETIMEDOUT at the deadline. */
int file_pair_compare(const struct file_pair *pair, int64_t deadline_us, enum change_kind *ret);
/* Appends up to `length` bytes of a regular file, or of a link's target. */
int file_pair_read(const struct file_pair *pair, enum side side, off_t offset, size_t length,
                   struct buffer *out);

/* changes.c: as engine_list_changes and engine_read_versions. */

int stacks_list_changes(const struct folder_pair *root, int64_t deadline_us, change_visitor *visit,
                        void *context, bool *ret_truncated, struct error *err);
int stacks_read_versions(const struct folder_pair *root, int64_t deadline_us, const char *path,
                         size_t max_bytes, struct file_versions *out, struct error *err);
