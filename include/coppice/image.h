/* Root images: a Debian tree built once with mmdebstrap and kept in the cache folder.
 *
 *   CACHE/images/NAME/root/   the tree, with every owner shifted by the engine's first ID; never changed
 *   CACHE/images/NAME/id      random text made with the tree; snapshots record it, and refuse any other tree
 */
#pragma once

#include "coppice/error.h"

#include <sys/types.h>

/* Whether this is a list of Debian package names, separated by commas. NULL is the empty list. */
int image_check_packages(const char *packages, struct error *err);

/* Finds or builds the stock image plus `packages`, logging progress. The caller frees its absolute folder.
 * Blocks for minutes on the first call. Safe against another server doing the same. */
int image_ensure(const char *cache_dir, const char *packages, uid_t first_id, char **ret_image_dir,
                 struct error *err);

/* Whether image_ensure would find that image, or the means to build it. A failure reads as in host.h. */
int image_check_available(const char *cache_dir, const char *packages, struct error *err);

/* Makes a build that is running on another thread fail soon, leaving nothing behind. */
void image_cancel(void);
