/* Root images: Debian trees, each built once and kept in the cache folder.
 *
 *   CACHE/images/NAME/root/   the tree, with every owner shifted by the engine's first ID; never changed
 *   CACHE/images/NAME/id      random text made with the tree; snapshots record it, and refuse any other tree
 */
#pragma once

#include "coppice/error.h"
#include "coppice/pairs.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Whether this is a list of Debian package names, separated by commas. NULL is the empty list. */
int image_check_packages(const char *packages, struct error *err);

/* A stock image is the base, then any added packages, and then at most one of these layers. */
enum stock_layer {
    LAYER_NONE,
    LAYER_CODE_INTERPRETER,
    LAYER_DESKTOP,
    LAYER_COUNT,
};

struct stock_image {
    const char *cache_dir;
    const char *packages;
    enum stock_layer layer;
};

/* Finds or builds it, logging progress. The caller frees its absolute folder. Blocks for minutes on the first
 * call. Safe against another thread or server doing the same. */
int image_ensure(const struct stock_image *image, uid_t first_id, char **ret_image_dir, struct error *err);

/* A file in an image's folder, which says that stored state has no other copy of it. */
#define IMAGE_PIN "pinned"
/* Removes what has not been used for a month, except for the images of these packages. Blocks. */
void images_sweep_cache(const struct stock_image *stock);

/* What the build that is under way last said it was doing; empty if there is none. The caller frees it. */
char *image_progress(void);

/* A name that changes with what goes into the image, whose packages must be valid. The caller frees it. */
char *image_name(const struct stock_image *image);

/* Whether image_ensure would find that image, or the means to build it. A failure reads as in host.h. */
int image_check_available(const struct stock_image *image, struct error *err);

/* An image from a registry, or from "oci-archive:FILE" or "docker-archive:FILE" in archive_dir. */
struct image_source {
    const char *reference;
    const char *username, *password; /* both or neither */
    const char *archive_dir;         /* NULL if the operator allows none */
};

#define IMAGE_MAX_BYTES ((uint64_t)32 << 30) /* as downloaded, and as unpacked */
#define IMAGE_MAX_ENTRIES 2000000
#define IMAGE_MAX_LAYERS 256
#define IMAGE_PULL_DEADLINE_S 1800
#define IMAGE_NAME_LENGTH 64

struct pulled_image {
    char name[IMAGE_NAME_LENGTH + 1]; /* of its folder: a digest of its repository and its configuration */
    struct pairs env;
    char *user, *workdir; /* each may be NULL */
};

/* Makes images_dir/NAME an image like the stock one, unless it is there already. One call at a time. The
 * caller frees a zeroed *ret whatever the outcome. */
int image_pull(const struct image_source *source, const char *images_dir, uid_t first_id,
               struct pulled_image *ret, struct error *err);
void pulled_image_free(struct pulled_image *image);

#define COPY_MAX_BYTES ((uint64_t)8 << 30) /* unpacked */
#define COPY_MAX_ENTRIES 500000

struct copy_plan {
    const char *source;    /* the path or pattern that the archive's names match; NULL if they are arranged */
    const char *file_name; /* what a source that is one file is called afterwards; NULL keeps its name */
    uid_t uid;
    gid_t gid;
    bool keeps_owners;
    const char *mode; /* a change, for every file and folder */
};

/* A change is a mode in chmod's notation, or empty for none. Gives the new permissions, or -1 if it is not.
 */
int copy_change_mode(const char *change, mode_t mode, bool is_folder);
int copy_check_mode(const char *change, struct error *err);

/* Rewrites a client's archive as a plain tar that holds nothing but files, folders and links, named from the
 * destination and unable to leave it. Says whether the source was one file. */
int copy_repack(int upload_fd, const struct copy_plan *plan, int out_fd, bool *ret_one_file,
                struct error *err);

/* Writes what a path or a pattern names in an image, as a compressed tar in COPY_FORM_OWNED. */
int image_pack(const char *image_dir, uid_t first_id, const char *pattern, int out_fd, struct error *err);

/* Makes a build that is running on another thread fail soon, leaving nothing behind. */
void image_cancel(void);
