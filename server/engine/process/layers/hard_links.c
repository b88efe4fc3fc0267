#include "engine/process/layers/hard_links.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/overlay/copies.h"
#include "engine/process/layers/view.h"
#include "engine/process/shared/paths.h"

#include <string.h>

#define LIKENESS_FIELDS (STATX_BTIME | STATX_MTIME | STATX_SIZE | STATX_MODE | STATX_UID)

/* What every name of a copy shows, and touching leaves alone. A false match only costs a needless touch. */
struct likeness {
    int64_t born_s, born_ns, modified_s, modified_ns;
    uint64_t size, mode, uid;
};

struct search {
    TABLE(struct likeness) copies; /* sorted */
};

static void search_done(struct search *search)
{
    free(search->copies.rows);
}

static int compare_likenesses(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct likeness));
}

static struct likeness likeness_of(const struct statx *about)
{
    return (struct likeness){
        about->stx_btime.tv_sec, about->stx_btime.tv_nsec, about->stx_mtime.tv_sec, about->stx_mtime.tv_nsec,
        about->stx_size,         about->stx_mode,          about->stx_uid};
}

static int list_copies(int index_fd, struct search *search)
{
    scoped_dir DIR *index = open_dir_at(index_fd, ".");
    if (!index)
        return -1;
    for (struct dirent *entry; (entry = next_entry(index));) {
        if (!copy_has_stray_names(index_fd, entry))
            continue;
        struct statx about;
        if (statx(index_fd, entry->d_name, AT_SYMLINK_NOFOLLOW, LIKENESS_FIELDS, &about) == 0)
            *table_add(search->copies) = likeness_of(&about);
        else if (errno != ENOENT)
            return -1;
    }
    return errno ? -1 : 0;
}

static int touch_names(const struct search *search, int parent_fd, const char *name, unsigned depth);

static int touch_entry(const struct search *search, int dir_fd, const char *name, unsigned depth)
{
    struct statx about;
    if (statx(dir_fd, name, AT_SYMLINK_NOFOLLOW, LIKENESS_FIELDS | STATX_TYPE | STATX_ATIME, &about) < 0)
        return -1;
    if (about.stx_attributes & STATX_ATTR_MOUNT_ROOT)
        return 0;
    if (S_ISDIR(about.stx_mode))
        return touch_names(search, dir_fd, name, depth + 1);

    struct likeness likeness = likeness_of(&about);
    if (!bsearch(&likeness, search->copies.rows, search->copies.count, sizeof likeness, compare_likenesses))
        return 0;
    /* Setting the time of modification could undo a write's. */
    struct timespec times[] = {{about.stx_atime.tv_sec, about.stx_atime.tv_nsec}, {.tv_nsec = UTIME_OMIT}};
    return utimensat(dir_fd, name, times, AT_SYMLINK_NOFOLLOW);
}

static int touch_names(const struct search *search, int parent_fd, const char *name, unsigned depth)
{
    errno = ELOOP;
    scoped_dir DIR *dir = depth > 4 * MAX_FOLDER_DEPTH ? NULL : open_dir_at(parent_fd, name);
    if (!dir)
        return -1;
    for (struct dirent *entry; (entry = next_entry(dir));)
        if (touch_entry(search, dirfd(dir), entry->d_name, depth) < 0 && errno != ENOENT && errno != ENOTDIR)
            return -1;
    return errno ? -1 : 0;
}

int hard_links_join(int index_fd, int root_fd)
{
    scoped(search_done) struct search search = {0};
    if (list_copies(index_fd, &search) < 0)
        return -1;
    if (!search.copies.count)
        return 0;
    qsort(search.copies.rows, search.copies.count, sizeof *search.copies.rows, compare_likenesses);
    return touch_names(&search, root_fd, ".", 0) < 0 ? -1 : 1;
}
