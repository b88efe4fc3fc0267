/* The steps of an image build. Each blocks, and fails with -ECANCELED soon after image_cancel. */
#pragma once

#include "coppice/error.h"

#include <sys/types.h>

#define RECIPE_NAME_SIZE 17
#define BOOTSTRAP_TARBALL "root.tar"
/* How long a step may wait before it looks for a cancellation. */
#define CANCEL_CHECK_MS 100

int image_check_cancelled(struct error *err);

/* A short hash of what goes into the image. */
void recipe_name(char ret_name[RECIPE_NAME_SIZE]);

/* Makes BOOTSTRAP_TARBALL in work_dir, an empty folder. No process or mount outlives the call. */
int bootstrap_tarball(const char *work_dir, struct error *err);

/* Fills root_dir, an empty folder, adding first_id to every owner. /dev is made afresh, not unpacked. */
int unpack_tarball(const char *tarball, const char *root_dir, uid_t first_id, struct error *err);
