/* The images that stored state stands on belong with the data, so that the cache can go at any time.
 *
 *   DATA/images/ID/           the files of a stock image, linked or copied from the cache; not its tree
 *   DATA/images/adopted       says that this was done for what the last release stored
 *   DATA/builds/images/NAME/  a pulled or imported image. Its ID is only a claim, so it is found by its name
 *
 * Stored state names its image by a path, which may be stale, and by its ID. */
#include "coppice/fs.h"
#include "coppice/image.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/pairs.h"
#include "coppice/text.h"
#include "engine/engines.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <uv.h>

#define PULLED_FOLDER "/builds/images/"
#define ADOPTED_MARK "adopted"
#define STORED_MAX_BYTES (1024 * MIB)
/* A copy may take one part in so many of the free space. */
#define COPY_SHARE 10

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct pairs in_use; /* the IDs that this run has located */

static bool has_id(const char *image_dir, const char *id)
{
    scoped_buffer struct buffer found = {0};
    return image_read_id(image_dir, &found, &(struct error){0}) == 0 && text_equal(found.data, id);
}

bool image_is_whole(const char *image_dir, const char *part, const char *id)
{
    scoped_free char *path = xasprintf("%s/%s", image_dir, part);
    return access(path, F_OK) == 0 && has_id(image_dir, id);
}

/* NULL if there is none. */
static char *find_in_cache(const char *id)
{
    scoped_free char *folder = xasprintf("%s/images", engine_options()->cache_dir);
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, folder);
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        scoped_free char *image_dir = xasprintf("%s/%s", folder, entry->d_name);
        if (has_id(image_dir, id))
            return take_pointer(&image_dir);
    }
    return NULL;
}

static int copy_file(const char *from, const char *to, const char *to_dir, struct error *err)
{
    struct stat file;
    struct statvfs disk;
    if (stat(from, &file) < 0 || statvfs(to_dir, &disk) < 0)
        return error_errno(err, "measure %s", from);
    if ((uint64_t)file.st_size > disk.f_bavail * disk.f_frsize / COPY_SHARE)
        return error_set(err, ENOSPC, "a copy would take over a tenth of the free space");
    scoped_free char *draft = xasprintf("%s.draft", to);
    scoped(uv_fs_req_cleanup) uv_fs_t request;
    errno = -uv_fs_copyfile(NULL, &request, from, draft, UV_FS_COPYFILE_FICLONE, NULL);
    scoped_fd int fd = errno ? -1 : open(draft, O_RDONLY | O_CLOEXEC);
    return fd < 0 || fsync(fd) < 0 || rename(draft, to) < 0 ? error_errno(err, "copy %s", from) : 0;
}

static int keep(enum engine_kind kind, const char *source_dir, const char *kept_dir, struct error *err)
{
    if (engine_prepare_image(kind, source_dir, err) < 0 || make_directories(kept_dir, 0700, err) < 0)
        return error_result(err);
    const char *const names[] = {engine_image_part(kind), "id"};
    for (size_t i = 0; i < ARRAY_LENGTH(names); i++) {
        scoped_free char *from = xasprintf("%s/%s", source_dir, names[i]);
        scoped_free char *to = xasprintf("%s/%s", kept_dir, names[i]);
        if (linkat(AT_FDCWD, from, AT_FDCWD, to, AT_SYMLINK_FOLLOW) < 0 && errno != EEXIST &&
            copy_file(from, to, kept_dir, err) < 0)
            return error_result(err);
    }
    scoped_fd int fd = open(kept_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    scoped_fd int parent_fd = openat(fd, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return fsync(fd) < 0 || fsync(parent_fd) < 0 ? error_errno(err, "sync %s", kept_dir) : 0;
}

char *image_locate(enum engine_kind kind, const char *stored_dir, const char *id)
{
    const char *name = strrchr(stored_dir, '/'), *pulled = strstr(stored_dir, PULLED_FOLDER);
    if (pulled) {
        scoped_free char *own_dir = xasprintf("%s" PULLED_FOLDER "%s", engine_data_dir(), name + 1);
        return has_id(own_dir, id) ? take_pointer(&own_dir) : xstrdup(stored_dir);
    }
    if (!*id || id[strspn(id, "0123456789abcdef")])
        return xstrdup(stored_dir);

    scoped_free char *kept_dir = xasprintf("%s/images/%s", engine_data_dir(), id), *source_dir = NULL;
    struct error err;
    pthread_mutex_lock(&lock);
    bool is_new = !pairs_get(&in_use, id), is_kept = image_is_whole(kept_dir, engine_image_part(kind), id);
    pairs_set(&in_use, id, "");
    if (!is_kept)
        source_dir = has_id(stored_dir, id) && !text_equal(stored_dir, kept_dir) ? xstrdup(stored_dir)
                                                                                 : find_in_cache(id);
    if (source_dir && !(is_kept = keep(kind, source_dir, kept_dir, &err) == 0) && is_new) {
        log_info("the image %s stays in the cache alone, so keep that: %s", source_dir, err.message);
        scoped_free char *pin = xasprintf("%s/" IMAGE_PIN, source_dir);
        write_file_at(AT_FDCWD, pin, "", 0, 0644, &err);
    }
    pthread_mutex_unlock(&lock);
    return xstrdup(is_kept ? kept_dir : source_dir ? source_dir : stored_dir);
}

/* Every engine and every version writes the ID as plain text. A file that cannot be read may name any. Marks
 * come last, since a child has one before its snapshot can go. */
static bool is_named_by_stored_state(enum engine_kind kind, const char *id)
{
    bool is_machine = kind == ENGINE_MICROVM;
    const char *const places[][2] = {
        {"remains", "origin"}, {"snapshots", is_machine ? "record" : "state"}, {"origins", NULL}};
    scoped_buffer struct buffer bytes = {0};
    for (size_t i = 0; i < ARRAY_LENGTH(places); i++) {
        scoped_free char *folder =
            xasprintf("%s/%s/%s", engine_data_dir(), is_machine ? "microvm" : "engine", places[i][0]);
        scoped_dir DIR *dir = open_dir_at(AT_FDCWD, folder);
        for (struct dirent *entry; dir && (entry = next_entry(dir));) {
            scoped_free char *path =
                places[i][1] ? xasprintf("%s/%s", entry->d_name, places[i][1]) : xstrdup(entry->d_name);
            int r = read_file_at(dirfd(dir), path, STORED_MAX_BYTES, &bytes, &(struct error){0});
            if (r < 0 ? r != -ENOENT : bytes.length && memmem(bytes.data, bytes.length, id, strlen(id)))
                return true;
        }
    }
    return false;
}

void images_adopt_released(void)
{
    scoped_free char *kept = xasprintf("%s/images", engine_data_dir()),
                     *mark = xasprintf("%s/" ADOPTED_MARK, kept);
    scoped_free char *cached = xasprintf("%s/images", engine_options()->cache_dir);
    scoped_dir DIR *dir = access(mark, F_OK) == 0 ? NULL : open_dir_at(AT_FDCWD, cached);
    if (!dir)
        return;
    struct error ignored;
    for (struct dirent *entry; (entry = next_entry(dir));) {
        scoped_free char *image_dir = xasprintf("%s/%s", cached, entry->d_name);
        scoped_buffer struct buffer id = {0};
        if (image_read_id(image_dir, &id, &ignored) < 0 || !id.length)
            continue;
        for (enum engine_kind kind = 0; kind < ENGINE_KINDS; kind++)
            if (is_named_by_stored_state(kind, id.data))
                free(image_locate(kind, image_dir, id.data));
    }
    if (make_directories(kept, 0700, &ignored) == 0)
        write_file_at(AT_FDCWD, mark, "", 0, 0600, &ignored);
}

static bool was_located(const char *id)
{
    pthread_mutex_lock(&lock);
    bool is_found = pairs_get(&in_use, id);
    pthread_mutex_unlock(&lock);
    return is_found;
}

void engine_remove_unused_images(void)
{
    scoped_free char *folder = xasprintf("%s/images", engine_data_dir());
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, folder);
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        const char *id = entry->d_name;
        if (text_equal(id, ADOPTED_MARK) || was_located(id) || is_named_by_stored_state(ENGINE_PROCESS, id) ||
            is_named_by_stored_state(ENGINE_MICROVM, id))
            continue;
        struct error err;
        pthread_mutex_lock(&lock);
        if (!pairs_get(&in_use, id) && remove_tree_at(dirfd(dir), id, &err) < 0)
            log_error("%s", err.message);
        pthread_mutex_unlock(&lock);
    }
}
