/* The steps of an image build. Each blocks, and fails with -ECANCELED soon after image_cancel. */
#pragma once

#include "coppice/error.h"

#include <stdbool.h>
#include <sys/types.h>

#define TARBALL_PATH "%s/tarballs/%s.tar"
#define BOOTSTRAP_TARBALL "root.tar"
/* How long a step may wait before it looks for a cancellation. */
#define CANCEL_CHECK_MS 100

int image_check_cancelled(struct error *err);

/* progress.c: logs a line, and keeps it for image_progress. NULL says that the build is over. */
void image_report(const char *line);

struct stock_image;

struct recipe_file {
    const char *name, *text;
};

/* How one image is made from the one below it. */
struct recipe {
    char *name; /* that of the one below and "+", if there is one; then a hash of the files */
    struct recipe *below;
    struct recipe_file
        files[10]; /* up to one without a name; the first is the script that runs in the tree */
    char *package_list;
};

/* Does not block. */
int recipe_make(const struct stock_image *image, struct recipe *ret, struct error *err);
void recipe_free(struct recipe *recipe);

/* sweep.c: keeps the image, and the tarballs that it comes from, in the cache for another month. */
void image_note_use(const char *cache_dir, const struct recipe *recipe, const char *image_dir);

/* Makes BOOTSTRAP_TARBALL in work_dir, an empty folder. `below` is the tarball of recipe->below, or NULL. No
 * process or mount outlives the call. */
int bootstrap_tarball(const struct recipe *recipe, const char *below, const char *work_dir,
                      struct error *err);

/* Makes /dev, which must not exist. */
int make_dev(int root_fd, uid_t first_id, struct error *err);
/* The device that make_dev puts at a path such as "dev/null", or 0. */
dev_t standard_device(const char *path);
/* Gives a finished tree its ID, and its name. */
int image_publish(const char *draft, const char *image_dir, struct error *err);

struct archive_budget;
/* Lays one OCI layer over the tree, adding first_id to every owner. */
int layer_apply(int layer_fd, int root_fd, uid_t first_id, struct archive_budget *budget, struct error *err);
/* Adds what a sandbox needs in order to boot. */
int layers_finish(int root_fd, uid_t first_id, struct error *err);

/* Fills root_dir, an empty folder, adding first_id to every owner. /dev is made afresh, not unpacked. */
int unpack_tarball(const char *tarball, const char *root_dir, uid_t first_id, struct error *err);
