#include "engine/process/shared/listing.h"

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

int listing_read_rest(int fd, struct buffer *hashes)
{
    off_t position = lseek(fd, 0, SEEK_CUR);
    struct lister lister = {.fd = fd};
    for (const struct dirent64 *entry; (entry = next(&lister));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            buffer_append(hashes, &(uint32_t){hash_of(entry)}, sizeof(uint32_t));
    bool failed = errno != 0;
    if (hashes->length)
        qsort(hashes->data, hashes->length / sizeof(uint32_t), sizeof(uint32_t), compare_hashes);
    return lseek(fd, position, SEEK_SET) < 0 || failed ? -1 : 0;
}

int listing_seek_to_rest(int fd, const uint32_t *hashes, size_t count)
{
    struct lister lister = {.fd = fd};
    off_t position = 0;
    for (const struct dirent64 *entry; (entry = next(&lister)); position = entry->d_off)
        if (bsearch(&(uint32_t){hash_of(entry)}, hashes, count, sizeof *hashes, compare_hashes))
            return lseek(fd, position, SEEK_SET) < 0 ? -1 : 0;
    return errno ? -1 : 0;
}
