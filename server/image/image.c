/* The cache of images.
 *
 *   CACHE/lock                   held by the one server that is building
 *   CACHE/work/                  its unfinished work, which the next builder clears away
 *   CACHE/tarballs/RECIPE.tar    what its recipe made, good for any range of IDs
 *   CACHE/images/RECIPE-FIRSTID  the tarball unpacked for one range
 *
 * A tarball or an image is synced and then renamed into place, so whatever has its name is whole. */
#include "coppice/image.h"

#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "image/steps.h"

#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>

struct build {
    const struct recipe *recipe;
    const char *cache_dir;
    const char *work_dir;
    const char *image_dir;
    uid_t first_id;
};

static bool exists(const char *path)
{
    return access(path, F_OK) == 0;
}

static int lock_cache(const char *cache_dir, int *ret_fd, struct error *err)
{
    scoped_free char *path = xasprintf("%s/lock", cache_dir);
    scoped_fd int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        return error_errno(err, "open %s", path);

    for (bool told = false; flock(fd, LOCK_EX | LOCK_NB) < 0; told = true) {
        if (errno != EWOULDBLOCK)
            return error_errno(err, "lock %s", path);
        if (!told)
            image_report("waiting for another build in the same cache");
        if (image_check_cancelled(err) < 0)
            return error_result(err);
        poll(NULL, 0, CANCEL_CHECK_MS);
    }
    *ret_fd = take_fd(&fd);
    return 0;
}

static int publish(const char *draft, const char *path, struct error *err)
{
    scoped_free char *folder = xstrndup(path, (size_t)(strrchr(path, '/') - path));
    if (make_directories(folder, 0755, err) < 0)
        return error_result(err);
    scoped_fd int folder_fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder_fd < 0 || syncfs(folder_fd) < 0 || rename(draft, path) < 0 || fsync(folder_fd) < 0)
        return error_errno(err, "publish %s", path);
    return 0;
}

/* Makes the tarballs below it too, each in an empty work folder. */
static int ensure_tarball(const struct build *build, const struct recipe *recipe, char **ret_path,
                          struct error *err)
{
    *ret_path = xasprintf(TARBALL_PATH, build->cache_dir, recipe->name);
    if (exists(*ret_path))
        return 0;
    scoped_free char *below = NULL;
    if (recipe->below && ensure_tarball(build, recipe->below, &below, err) < 0)
        return error_result(err);
    log_info("image: running %s, once; this takes a minute or two", recipe->files[0].name);
    scoped_free char *draft = xasprintf("%s/" BOOTSTRAP_TARBALL, build->work_dir);
    if (make_directories(build->work_dir, 0700, err) < 0 ||
        bootstrap_tarball(recipe, below, build->work_dir, err) < 0 || publish(draft, *ret_path, err) < 0)
        return error_result(err);
    return remove_tree_at(AT_FDCWD, build->work_dir, err);
}

static int write_random_id(const char *image_dir, struct error *err)
{
    uint64_t bits[2];
    if (getrandom(bits, sizeof bits, 0) != sizeof bits)
        return error_errno(err, "make an ID");
    scoped_free char *id = xasprintf("%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
    scoped_free char *path = xasprintf("%s/id", image_dir);
    return write_file_at(AT_FDCWD, path, id, strlen(id), 0644, err);
}

int image_publish(const char *draft, const char *image_dir, struct error *err)
{
    return write_random_id(draft, err) < 0 ? error_result(err) : publish(draft, image_dir, err);
}

static int build_image(const struct build *build, struct error *err)
{
    scoped_free char *tarball = NULL;
    if (ensure_tarball(build, build->recipe, &tarball, err) < 0)
        return error_result(err);
    /* Private folders keep the host's users away from the tree's setuid programs. */
    scoped_free char *draft = xasprintf("%s/image", build->work_dir);
    scoped_free char *root_dir = xasprintf("%s/root", draft);
    if (make_directories(root_dir, 0700, err) < 0)
        return error_result(err);

    image_report("unpacking the image");
    if (unpack_tarball(tarball, root_dir, build->first_id, err) < 0)
        return error_result(err);
    return image_publish(draft, build->image_dir, err);
}

static int build_under_lock(const struct build *build, struct error *err)
{
    scoped_fd int lock_fd = -1;
    if (lock_cache(build->cache_dir, &lock_fd, err) < 0)
        return error_result(err);
    if (exists(build->image_dir))
        return 0;
    if (remove_tree_at(AT_FDCWD, build->work_dir, err) < 0)
        return error_result(err);

    int r = build_image(build, err);
    image_report(NULL);
    struct error cleanup;
    if (remove_tree_at(AT_FDCWD, build->work_dir, &cleanup) < 0)
        log_error("image: %s", cleanup.message);
    return r;
}

int image_check_available(const struct stock_image *image, struct error *err)
{
    const struct stock_image base = {.cache_dir = image->cache_dir};
    scoped_free char *name = image_name(&base), *tarball = xasprintf(TARBALL_PATH, image->cache_dir, name);
    if (exists(tarball) || is_on_path("mmdebstrap", NULL) || is_on_path("debootstrap", NULL))
        return image_check_packages(image->packages, err);
    return error_set(err, ENOENT,
                     "no image is cached, and mmdebstrap is missing; install it with: "
                     "sudo apt-get install mmdebstrap debian-archive-keyring, or on Fedora: "
                     "sudo dnf install debootstrap debian-keyring");
}

int image_ensure(const struct stock_image *image, uid_t first_id, char **ret_image_dir, struct error *err)
{
    if (!*image->cache_dir)
        return error_set(err, EINVAL, "the cache folder's name is empty");
    if (make_directories(image->cache_dir, 0755, err) < 0)
        return error_result(err);
    scoped_free char *cache = realpath(image->cache_dir, NULL);
    if (!cache)
        return error_errno(err, "resolve %s", image->cache_dir);

    scoped(recipe_free) struct recipe recipe = {0};
    if (recipe_make(image, &recipe, err) < 0)
        return error_result(err);
    scoped_free char *work_dir = xasprintf("%s/work", cache);
    scoped_free char *image_dir = xasprintf("%s/images/%s-%u", cache, recipe.name, first_id);
    struct build build = {&recipe, cache, work_dir, image_dir, first_id};
    if (!exists(image_dir) && build_under_lock(&build, err) < 0)
        return error_wrap(err, "build the image");

    image_note_use(cache, &recipe, image_dir);
    *ret_image_dir = take_pointer(&image_dir);
    return 0;
}
