#include "engine/microvm/sparse.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/microvm/machine/monitor.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <zlib.h>

#define PAGE_BYTES (4 * KIB)

static const char zeros[PAGE_BYTES];

static bool is_zero_page(const char *page)
{
    return memcmp(page, zeros, PAGE_BYTES) == 0;
}

bool sparse_is_zero(const char *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += PAGE_BYTES)
        if (!is_zero_page(bytes + at))
            return false;
    return true;
}

int sparse_next_data(int fd, off_t *start, off_t *end)
{
    if ((*start = lseek(fd, *end, SEEK_DATA)) < 0)
        return errno == ENXIO ? 0 : -1;
    return (*end = lseek(fd, *start, SEEK_HOLE)) < 0 ? -1 : 1;
}

int sparse_copy_range(int from_fd, int to_fd, off_t start, off_t end)
{
    int found = 0;
    for (off_t at, stop = start; stop < end && (found = sparse_next_data(from_fd, &at, &stop)) > 0;) {
        stop = MIN(stop, end);
        if (lseek(to_fd, at, SEEK_SET) < 0)
            return -1;
        for (ssize_t size = 1; at < stop && size;)
            if ((size = sendfile(to_fd, from_fd, &at, (size_t)(stop - at))) < 0)
                return -1;
    }
    return found < 0 ? -1 : 0;
}

int sparse_copy(int from_fd, int to_fd)
{
    struct stat status;
    if (ioctl(to_fd, FICLONE, from_fd) == 0)
        return 0;
    if (fstat(from_fd, &status) < 0 || ftruncate(to_fd, status.st_size) < 0)
        return -1;
    return sparse_copy_range(from_fd, to_fd, 0, status.st_size);
}

int sparse_clear(int fd, size_t size, off_t offset)
{
    if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, (off_t)size) == 0)
        return 0;
    for (size_t done = 0; done < size; done += PAGE_BYTES)
        if (pwrite_all(fd, zeros, MIN(size - done, PAGE_BYTES), offset + (off_t)done) < 0)
            return -1;
    return 0;
}

int sparse_write_data(int fd, const char *bytes, size_t size, off_t offset)
{
    for (size_t at = 0; at < size; at += PAGE_BYTES) {
        size_t start = at;
        while (at < size && !is_zero_page(bytes + at))
            at += PAGE_BYTES;
        if (pwrite_all(fd, bytes + start, at - start, offset + (off_t)start) < 0)
            return -1;
    }
    return 0;
}

/* Only long stretches of zeros are worth a hole. */
static size_t count_zeros(const char *bytes, size_t size)
{
    size_t count = 0;
    while (count < size && is_zero_page(bytes + count))
        count += PAGE_BYTES;
    return count >= 16 * PAGE_BYTES ? count : 0;
}

int sparse_write(int fd, const struct pages *pages)
{
    const char *bytes = pages->bytes;
    const struct page_run *runs = (void *)pages->runs.data;
    for (size_t i = 0; i < pages->runs.length / sizeof *runs; i++)
        for (size_t done = 0, size; done < runs[i].size; done += size, bytes += size) {
            size_t left = runs[i].size - done;
            off_t offset = (off_t)(runs[i].offset + done);
            bool is_hole = (size = count_zeros(bytes, left)) > 0;
            while (!is_hole && size < left && !count_zeros(bytes + size, left - size))
                size += PAGE_BYTES;
            if ((is_hole ? sparse_clear(fd, size, offset) : pwrite_all(fd, bytes, size, offset)) < 0)
                return -1;
        }
    return 0;
}

uint32_t sparse_checksum_pages(const char *bytes, size_t size, off_t offset)
{
    uint32_t sum = 0;
    for (size_t at = 0; at < size; at += PAGE_BYTES)
        if (!is_zero_page(bytes + at))
            sum += (uint32_t)crc32_z((uint32_t)(((size_t)offset + at) / PAGE_BYTES),
                                     (const Bytef *)bytes + at, PAGE_BYTES);
    return sum;
}

int sparse_checksum(int fd, uint32_t *ret)
{
    scoped_free char *chunk = xcalloc(1, MIB);
    uint32_t sum = (uint32_t)lseek(fd, 0, SEEK_END);
    int found;
    for (off_t start, end = 0; (found = sparse_next_data(fd, &start, &end)) > 0;)
        for (size_t size; start < end; start += (off_t)size) {
            size = (size_t)(end - start) < MIB ? (size_t)(end - start) : MIB;
            if (pread_all(fd, chunk, size, start) < 0)
                return -1;
            memset(chunk + size, 0, -size % PAGE_BYTES);
            sum += sparse_checksum_pages(chunk, size, start);
        }
    *ret = sum;
    return found;
}

uint64_t sparse_bytes(int fd)
{
    struct stat status;
    return fstat(fd, &status) < 0 ? 0 : (uint64_t)status.st_blocks * S_BLKSIZE;
}
