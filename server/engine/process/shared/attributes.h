/* What a file has besides its name and contents. A descriptor may be O_PATH, even to a symbolic link. Each
 * call returns -1 and sets errno on failure. */
#pragma once

#include "coppice/buffer.h"

#include <stdbool.h>
#include <sys/stat.h>

struct attributes {
    struct stat status;
    struct buffer extended; /* for each: the name, a NUL, a uint32_t size and the value */
};

static inline bool times_equal(struct timespec a, struct timespec b)
{
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* Where the overlay keeps its own marks, which are not among a file's attributes. */
static inline const char *overlay_prefix(bool rootless)
{
    return rootless ? "user.overlay." : "trusted.overlay.";
}

/* Replaces the contents of *out. */
int attributes_read(int fd, bool rootless, struct attributes *out);
int attributes_apply(int fd, const struct attributes *attributes);
bool attributes_extended_equal(const struct attributes *a, const struct attributes *b);
/* Leaves out the access time, and what cannot be applied. */
bool attributes_equal(const struct attributes *a, const struct attributes *b);
void attributes_free(struct attributes *attributes);
