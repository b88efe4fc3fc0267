/* Root images: a Debian tree built once with mmdebstrap and kept in the cache folder.
 *
 *   CACHE/images/NAME/root/   the tree, with every owner shifted by the engine's first ID; never changed
 *   CACHE/images/NAME/id      random text made with the tree; snapshots record it, and refuse any other tree
 */
#pragma once

#include "coppice/error.h"

#include <sys/types.h>

/* Finds or builds the stock image, logging progress, and returns its absolute folder, which the caller frees.
 * Blocks for minutes on the first call. Safe against another server doing the same. */
int image_ensure(const char *cache_dir, uid_t first_id, char **ret_image_dir, struct error *err);

/* Makes a build that is running on another thread fail soon, leaving nothing behind. */
void image_cancel(void);
