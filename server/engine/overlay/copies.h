/* When an inherited file with several names is written, the overlay copies it into its index and links only
 * the name that was used into the upper folder. This finds the copy for the other names, and touches nothing.
 */
#pragma once

#include "coppice/buffer.h"

#include <dirent.h>
#include <stdbool.h>

/* Zeroed, it has none. */
struct copies {
    DIR *index;
    struct buffer names; /* in the index, as sorted pointers */
    size_t count;
};

/* Whether an entry of the index has names that the upper folder lacks. */
bool copy_has_stray_names(int index_fd, const struct dirent *entry);

/* Lists those. The index need not exist. Returns -1 and sets errno; close it whatever the outcome. */
int copies_open(int dir_fd, const char *index_path, struct copies *out);
void copies_close(struct copies *copies);
/* The name in the index of what stands for a file of a layer, or NULL. An empty `name` means `fd` itself. */
const char *copies_find(const struct copies *copies, int fd, const char *name);
