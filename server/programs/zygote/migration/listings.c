/* Only for a snapshot of format 2, which has a listing in progress as the sorted CRC-32s of the names not yet
 * read. It goes on from the first of them. */
#include "programs/zygote/zygote.h"

#include <stdbool.h>
#include <string.h>
#include <zlib.h>

struct lister {
    int fd;
    size_t at, size;
    _Alignas(struct dirent64) char entries[8 * KIB];
};

/* At the end it is NULL and errno is 0. */
static const struct dirent64 *next(struct lister *lister)
{
    if (lister->at == lister->size) {
        errno = 0;
        ssize_t size = getdents64(lister->fd, lister->entries, sizeof lister->entries);
        if (size <= 0) {
            errno = errno == ENOENT ? 0 : errno; /* the folder was deleted */
            return NULL;
        }
        lister->at = 0;
        lister->size = (size_t)size;
    }
    const struct dirent64 *entry = (const struct dirent64 *)(lister->entries + lister->at);
    lister->at += entry->d_reclen;
    return entry;
}

static uint32_t hash_of(const struct dirent64 *entry)
{
    return (uint32_t)crc32_z(0, (const Bytef *)entry->d_name, strlen(entry->d_name));
}

static int compare_hashes(const void *left, const void *right)
{
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

off_t listing_seek_to_rest(int fd, const uint32_t *hashes, size_t count)
{
    struct lister lister = {.fd = fd};
    off_t position = 0;
    for (const struct dirent64 *entry; (entry = next(&lister)); position = entry->d_off)
        if (bsearch(&(uint32_t){hash_of(entry)}, hashes, count, sizeof *hashes, compare_hashes))
            return lseek(fd, position, SEEK_SET);
    return errno ? -1 : 0;
}
