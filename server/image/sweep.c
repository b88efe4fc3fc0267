/* Removes from the cache what no server has used for a month. Other data folders may share it, so an image
 * goes only if each of them that stands on it has a link or a copy: one without the mark of a use is the last
 * release's, which made none, and one that could not be copied is pinned. */
#include "coppice/fs.h"
#include "coppice/image.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "image/steps.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>

#define UNUSED_FOR_S ((time_t)30 * 24 * 3600)
#define USED_MARK "used"

/* Failures do not matter: a cache that cannot be written is not swept either. */
void image_note_use(const char *cache_dir, const struct recipe *recipe, const char *image_dir)
{
    scoped_free char *mark = xasprintf("%s/" USED_MARK, image_dir);
    scoped_fd int fd = open(mark, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    futimens(fd, NULL);
    for (; recipe; recipe = recipe->below) {
        scoped_free char *tarball = xasprintf(TARBALL_PATH, cache_dir, recipe->name);
        utimensat(AT_FDCWD, tarball, NULL, 0);
    }
}

/* A host without a network could not build these again. */
static bool is_offered(struct stock_image image, const char *name, size_t length)
{
    for (image.layer = 0; image.layer < LAYER_COUNT; image.layer++) {
        scoped_free char *offered = image_name(&image);
        if (strncmp(offered, name, length) == 0 && strchr("+", offered[length]))
            return true;
    }
    return false;
}

static bool is_old(int dir_fd, const char *path)
{
    struct stat status;
    return fstatat(dir_fd, path, &status, 0) == 0 && status.st_mtime < time(NULL) - UNUSED_FOR_S;
}

static bool image_may_go(int dir_fd, const char *name)
{
    scoped_free char *used = xasprintf("%s/" USED_MARK, name), *pin = xasprintf("%s/" IMAGE_PIN, name);
    return is_old(dir_fd, used) && faccessat(dir_fd, pin, F_OK, 0) < 0;
}

/* It is renamed first, since whatever has its name is whole. */
static int discard(int dir_fd, const char *name, const char *work_dir, struct error *err)
{
    if (remove_tree_at(AT_FDCWD, work_dir, err) < 0)
        return error_result(err);
    if (renameat(dir_fd, name, AT_FDCWD, work_dir) < 0)
        return error_errno(err, "move %s", name);
    return remove_tree_at(AT_FDCWD, work_dir, err);
}

static void sweep(const struct stock_image *stock, const char *folder, bool (*may_go)(int, const char *))
{
    scoped_free char *path = xasprintf("%s/%s", stock->cache_dir, folder),
                     *work_dir = xasprintf("%s/work", stock->cache_dir);
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, path);
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        const char *name = entry->d_name;
        if (is_offered(*stock, name, strcspn(name, "-.")) || !may_go(dirfd(dir), name))
            continue;
        log_info("removing %s/%s, which has not been used for a month", path, name);
        struct error err;
        if (discard(dirfd(dir), name, work_dir, &err) < 0)
            log_error("%s", err.message);
    }
}

void images_sweep_cache(const struct stock_image *stock)
{
    scoped_free char *lock = xasprintf("%s/lock", stock->cache_dir);
    scoped_fd int fd = open(lock, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) < 0)
        return;
    sweep(stock, "images", image_may_go);
    sweep(stock, "tarballs", is_old);
}
