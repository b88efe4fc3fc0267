/* Copying and comparing single files. Each call returns -1 and sets errno on failure. */
#pragma once

#include "engine/overlay/view.h"

#include <stdbool.h>
#include <sys/stat.h>

/* Makes `name` a copy of anything but a folder. `handle` may be O_PATH. A file that changes meanwhile gives a
 * useless copy, but no error. */
int copy_create(int handle, int dir_fd, const char *name);
/* The same where `name` is an earlier copy: of a large file, only the parts that differ are written. */
int copy_update(int handle, int dir_fd, const char *name);
/* Whether two regular files have the same attributes and contents. False if they cannot be read. */
bool copy_is_faithful(int handle, int other_handle);

int whiteout_create(int dir_fd, const char *name);
/* Returns the new folder, open. */
int folder_create(int dir_fd, const char *name);
