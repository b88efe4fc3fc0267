/* Keeps a pulled image for as long as a template, or a snapshot or paused sandbox below one, needs it. */
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/build/build.h"
#include "core/deletions.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>

static pthread_mutex_t sweeping = PTHREAD_MUTEX_INITIALIZER; /* held by the loop */

struct sweep {
    const struct core *core;
    const char *images_dir;
    struct pairs live_roots; /* the keys */
};

static bool has_user(int images_fd, const char *image_name, const char *root_id)
{
    scoped_free char *path = xasprintf("%s/users/%s", image_name, root_id);
    return faccessat(images_fd, path, F_OK, 0) == 0;
}

static int add_user(const char *images_dir, const char *image_name, const char *template_id,
                    struct error *err)
{
    scoped_free char *users = xasprintf("%s/%s/users", images_dir, image_name);
    if (make_directories(users, 0700, err) < 0)
        return error_result(err);
    scoped_fd int users_fd = open(users, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (write_file_at(users_fd, template_id, "", 0, 0600, err) < 0)
        return error_result(err);
    scoped_fd int image_fd = openat(users_fd, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return fsync(users_fd) < 0 || fsync(image_fd) < 0 ? error_errno(err, "sync %s", users) : 0;
}

int images_note_user(const char *images_dir, const char *image_name, const char *root_id,
                     const char *template_id, struct error *err)
{
    if (!root_id)
        return add_user(images_dir, image_name, template_id, err);
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, images_dir);
    if (!dir)
        return error_errno(err, "list %s", images_dir);
    for (struct dirent *entry; (entry = next_entry(dir));)
        if (has_user(dirfd(dir), entry->d_name, root_id))
            return add_user(images_dir, entry->d_name, template_id, err);
    return 0;
}

int images_adopt(const char *images_dir, const char *image_name, const char *draft_dir, const char *root_id,
                 struct error *err)
{
    scoped_fd int images_fd = open(images_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (images_fd < 0)
        return error_errno(err, "open %s", images_dir);
    if (draft_dir && faccessat(images_fd, image_name, F_OK, 0) < 0 &&
        (syncfs(images_fd) < 0 ||
         (renameat(AT_FDCWD, draft_dir, images_fd, image_name) < 0 && errno != ENOTEMPTY) ||
         fsync(images_fd) < 0))
        return error_errno(err, "store the image");
    return add_user(images_dir, image_name, root_id, err);
}

/* An image loses its name first, so that one that is half removed is never taken for whole. */
static int remove_image(int images_fd, const char *name, struct error *err)
{
    if (remove_tree_at(images_fd, "work", err) < 0)
        return error_result(err);
    if (!text_equal(name, "work") && renameat(images_fd, name, images_fd, "work") < 0)
        return error_errno(err, "remove image %s", name);
    return remove_tree_at(images_fd, "work", err);
}

static void sweep_on_worker(void *job)
{
    struct sweep *sweep = job;
    scoped_fd int lock_fd = deletions_begin(sweep->core);
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, sweep->images_dir);
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        bool used = false;
        for (size_t i = 0; i < sweep->live_roots.count && !used; i++)
            used = has_user(dirfd(dir), entry->d_name, sweep->live_roots.items[i].key);
        struct error err;
        if (!used && remove_image(dirfd(dir), entry->d_name, &err) < 0)
            log_error("%s", err.message);
    }
    pairs_free(&sweep->live_roots);
}

static void on_swept(void *job)
{
    free(job);
    pthread_mutex_unlock(&sweeping);
}

void images_await_sweep(void)
{
    pthread_mutex_lock(&sweeping);
    pthread_mutex_unlock(&sweeping);
}

void images_sweep(struct core *core)
{
    pthread_mutex_lock(&sweeping);
    struct sweep *sweep = xcalloc(1, sizeof *sweep);
    sweep->core = core;
    sweep->images_dir = core->builds->images_dir;
    list_for_each (struct tree_node, entry, &core->tree->nodes, link)
        if (!entry->node.ended_at_ms)
            pairs_set(&sweep->live_roots, entry->node.root_id, "");
    workers_submit(core->builds->pulls, sweep_on_worker, on_swept, sweep);
}
