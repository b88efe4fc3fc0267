/* The cache of images.
 *
 *   CACHE/lock                   held by the one server that is building
 *   CACHE/work/                  its unfinished work, which the next builder clears away
 *   CACHE/tarballs/RECIPE.tar    what mmdebstrap made, good for any range of IDs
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

#define TARBALL_PATH "%s/tarballs/%s.tar"

struct build {
    const struct recipe *recipe;
    const char *cache_dir;
    const char *work_dir;
    const char *tarball;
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
            log_info("image: waiting for another server's build in %s", cache_dir);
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

static int build_tarball(const struct build *build, struct error *err)
{
    log_info("image: building Debian with mmdebstrap, once; this takes a minute or two");
    scoped_free char *draft = xasprintf("%s/" BOOTSTRAP_TARBALL, build->work_dir);
    if (bootstrap_tarball(build->recipe, build->work_dir, err) < 0)
        return error_result(err);
    return publish(draft, build->tarball, err);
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
    /* Private folders keep the host's users away from the tree's setuid programs. */
    scoped_free char *draft = xasprintf("%s/image", build->work_dir);
    scoped_free char *root_dir = xasprintf("%s/root", draft);
    if (make_directories(root_dir, 0700, err) < 0)
        return error_result(err);
    if (!exists(build->tarball) && build_tarball(build, err) < 0)
        return error_result(err);

    log_info("image: unpacking into %s", build->image_dir);
    if (unpack_tarball(build->tarball, root_dir, build->first_id, err) < 0)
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
    struct error cleanup;
    if (remove_tree_at(AT_FDCWD, build->work_dir, &cleanup) < 0)
        log_error("image: %s", cleanup.message);
    return r;
}

static bool apt_knows_debian(void)
{
    FILE *apt = popen("PATH=/usr/bin:/bin apt-get indextargets 'Origin: Debian' 'Identifier: Packages' "
                      "'Component: main' 2>/dev/null",
                      "re");
    if (!apt)
        return false;
    bool lists_any = fgetc(apt) != EOF;
    pclose(apt);
    return lists_any;
}

int image_check_available(const char *cache_dir, const char *packages, struct error *err)
{
    scoped(recipe_free) struct recipe recipe = {0};
    if (recipe_make(packages, &recipe, err) < 0)
        return error_result(err);
    scoped_free char *tarball = xasprintf(TARBALL_PATH, cache_dir, recipe.name);
    if (exists(tarball))
        return 0;
    if (!is_on_path("apt-get", NULL))
        return error_set(err, ENOENT,
                         "no image is cached, and this host has no apt to build one; "
                         "copy the tarballs folder of a Debian host's cache into %s",
                         cache_dir);
    if (!is_on_path("mmdebstrap", NULL))
        return error_set(err, ENOENT,
                         "no image is cached, and mmdebstrap is missing; "
                         "install it with: sudo apt-get install mmdebstrap");
    if (!apt_knows_debian())
        return error_set(
            err, ENOENT,
            "no image is cached, and apt knows no Debian package source; add one under "
            "/etc/apt and run apt-get update, or copy the tarballs folder of a Debian host's cache into %s",
            cache_dir);
    return 0;
}

int image_ensure(const char *cache_dir, const char *packages, uid_t first_id, char **ret_image_dir,
                 struct error *err)
{
    if (!*cache_dir)
        return error_set(err, EINVAL, "the cache folder's name is empty");
    if (make_directories(cache_dir, 0755, err) < 0)
        return error_result(err);
    scoped_free char *cache = realpath(cache_dir, NULL);
    if (!cache)
        return error_errno(err, "resolve %s", cache_dir);

    scoped(recipe_free) struct recipe recipe = {0};
    if (recipe_make(packages, &recipe, err) < 0)
        return error_result(err);
    scoped_free char *work_dir = xasprintf("%s/work", cache);
    scoped_free char *tarball = xasprintf(TARBALL_PATH, cache, recipe.name);
    scoped_free char *image_dir = xasprintf("%s/images/%s-%u", cache, recipe.name, first_id);
    struct build build = {&recipe, cache, work_dir, tarball, image_dir, first_id};
    if (!exists(image_dir) && build_under_lock(&build, err) < 0)
        return error_wrap(err, "build the image");

    *ret_image_dir = take_pointer(&image_dir);
    return 0;
}
