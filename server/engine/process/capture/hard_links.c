/* When a file with several names is written, the overlay copies it into its index and links only the name
 * that was used into the upper folder. The other names find the copy through the index, which a layer does
 * not have. So before the upper folder is copied, each of them is touched, and the overlay links it too. That
 * takes a walk of the whole tree, but only once for each such file. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/capture/capture.h"

#include <string.h>
#include <zlib.h>

/* An entry of the index. Its name says which lower file it is a copy of, and is never used for another. */
struct copy {
    uint64_t name_hash;
    struct stat status;
};

struct search {
    TABLE(struct copy) copies;
};

static void search_done(struct search *search)
{
    free(search->copies.rows);
}

static uint64_t hash_name(const char *name)
{
    size_t length = strlen(name);
    return (uint64_t)crc32_z(0, (const Bytef *)name, length) << 32 |
           adler32_z(1, (const Bytef *)name, length);
}

static int list_new_copies(const struct engine_sandbox *sandbox, struct search *search)
{
    scoped_free char *path = xasprintf("%s/work/index", sandbox->id);
    scoped_dir DIR *index = open_dir_at(sandbox->engine->sandboxes_fd, path);
    if (!index)
        return errno == ENOENT ? 0 : -1;
    for (struct dirent *entry; (entry = next_entry(index));) {
        struct copy copy = {.name_hash = hash_name(entry->d_name)};
        bool joined = entry->d_name[0] == '#' || entry->d_type == DT_DIR; /* the overlay's scratch */
        table_for_each (hash, sandbox->joined_links)
            joined |= *hash == copy.name_hash;
        if (joined)
            continue;
        if (fstatat(dirfd(index), entry->d_name, &copy.status, AT_SYMLINK_NOFOLLOW) < 0)
            return -1;
        *table_add(search->copies) = copy;
    }
    return errno ? -1 : 0;
}

/* Touching a name changes the copy's ctime, but not these. A false match only costs a needless copy. */
static bool looks_like(const struct stat *a, const struct stat *b)
{
    return a->st_size == b->st_size && a->st_mode == b->st_mode && a->st_uid == b->st_uid &&
           a->st_mtim.tv_sec == b->st_mtim.tv_sec && a->st_mtim.tv_nsec == b->st_mtim.tv_nsec;
}

static int touch_names(const struct search *search, int parent_fd, const char *name, unsigned depth)
{
    errno = ELOOP;
    scoped_dir DIR *dir = depth > MAX_FOLDER_DEPTH ? NULL : open_dir_at(parent_fd, name);
    if (!dir)
        return -1;
    for (struct dirent *entry; (entry = next_entry(dir));) {
        struct statx about;
        struct stat status;
        if (entry->d_type == DT_DIR) {
            if (statx(dirfd(dir), entry->d_name, AT_SYMLINK_NOFOLLOW, 0, &about) < 0 ||
                (!(about.stx_attributes & STATX_ATTR_MOUNT_ROOT) &&
                 touch_names(search, dirfd(dir), entry->d_name, depth + 1) < 0))
                return -1;
            continue;
        }
        if (fstatat(dirfd(dir), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) < 0)
            return -1;
        table_for_each (copy, search->copies)
            if (looks_like(&status, &copy->status) &&
                utimensat(dirfd(dir), entry->d_name, (struct timespec[]){status.st_atim, status.st_mtim},
                          AT_SYMLINK_NOFOLLOW) < 0)
                return -1;
    }
    return errno ? -1 : 0;
}

int hard_links_join(struct capture *capture, struct error *err)
{
    scoped(search_done) struct search search = {0};
    if (list_new_copies(capture->sandbox, &search) < 0 ||
        (search.copies.count && touch_names(&search, capture->root_fd, ".", 0) < 0))
        return error_errno(err, "gather the names of hard-linked files");
    table_for_each (copy, search.copies)
        *table_add(capture->sandbox->joined_links) = copy->name_hash;
    return 0;
}
