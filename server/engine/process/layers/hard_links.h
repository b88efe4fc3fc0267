/* When a file with several names is written, the overlay copies it into its index and links only the name
 * that was used into the upper folder. The other names find the copy through the index, which a layer does
 * not have. So each of them is touched, and the overlay links it too. That takes a walk of the whole tree,
 * but only once for each such file. */
#pragma once

/* Returns 1 if it had to walk, 0 if not, or -1 with errno set. A walk of a running sandbox may miss names. */
int hard_links_join(int index_fd, int root_fd);
