/* A position in a folder means nothing in a child, whose layers differ. So a listing in progress is saved as
 * the names still to come, and goes on from the first of them: none is missed, even where the order has
 * changed. */
#pragma once

#include "coppice/buffer.h"

#include <stddef.h>
#include <stdint.h>

/* Both return like lseek. This one gives sorted hashes, and leaves the position as it was. */
int listing_read_rest(int fd, struct buffer *hashes);
/* For a folder that was just opened. Allocates nothing. */
int listing_seek_to_rest(int fd, const uint32_t *hashes, size_t count);
