/* The pages that a guest has written. In a private mapping they are the anonymous ones. */
#include "coppice/memory.h"
#include "engine/microvm/machine/monitor.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/uio.h>

#define PAGE_BYTES ((uint64_t)4096)
#define AT_ONCE 4096

/* PAGEMAP_SCAN, from Linux 6.7. It skips what was never touched, so its time does not follow RAM's size. */
struct scan_request {
    uint64_t size, flags, start, end, walk_end, regions, region_count, max_pages;
    uint64_t inverted, all_of, any_of, returned;
};
struct scan_region {
    uint64_t start, end, categories;
};
#define SCAN_PAGEMAP _IOWR('f', 16, struct scan_request)
enum {
    SCAN_FILE = 1 << 2,
    SCAN_PRESENT = 1 << 3,
    SCAN_SWAPPED = 1 << 4,
};

#define ENTRY_FILE ((uint64_t)1 << 61)
#define ENTRY_SWAPPED_OR_PRESENT ((uint64_t)3 << 62)

void pages_free(struct pages *pages)
{
    buffer_free(&pages->runs);
    if (pages->bytes)
        munmap(pages->bytes, pages->size);
    *pages = (struct pages){0};
}

static void add_run(struct pages *pages, uint64_t offset, uint64_t size)
{
    struct page_run *last =
        pages->runs.length ? (struct page_run *)(void *)(pages->runs.data + pages->runs.length) - 1 : NULL;
    if (last && last->offset + last->size == offset)
        last->size += size;
    else
        buffer_append(&pages->runs, &(struct page_run){offset, size}, sizeof *last);
}

/* In both, adding `shift` to an address gives its offset. */
static int scan(struct pages *pages, int fd, uint64_t start, uint64_t end, uint64_t shift)
{
    scoped_free struct scan_region *regions = xcalloc(AT_ONCE, sizeof *regions);
    while (start < end) {
        struct scan_request request = {.size = sizeof request,
                                       .start = start,
                                       .end = end,
                                       .regions = (uintptr_t)regions,
                                       .region_count = AT_ONCE,
                                       .inverted = SCAN_FILE,
                                       .all_of = SCAN_FILE,
                                       .any_of = SCAN_PRESENT | SCAN_SWAPPED,
                                       .returned = SCAN_FILE};
        int count = ioctl(fd, SCAN_PAGEMAP, &request);
        if (count < 0)
            return -1;
        for (int i = 0; i < count; i++)
            add_run(pages, regions[i].start + shift, regions[i].end - regions[i].start);
        start = count < AT_ONCE ? end : regions[count - 1].end;
    }
    return 0;
}

static int read_entries(struct pages *pages, int fd, uint64_t start, uint64_t end, uint64_t shift)
{
    scoped_free uint64_t *entries = xcalloc(AT_ONCE, sizeof *entries);
    while (start < end) {
        ssize_t size =
            pread(fd, entries, AT_ONCE * sizeof *entries, (off_t)(start / PAGE_BYTES * sizeof *entries));
        if (size <= 0) {
            errno = size ? errno : ESRCH;
            return -1;
        }
        for (size_t i = 0; i < (size_t)size / sizeof *entries && start < end; i++, start += PAGE_BYTES)
            if ((entries[i] & ENTRY_SWAPPED_OR_PRESENT) && !(entries[i] & ENTRY_FILE))
                add_run(pages, start + shift, PAGE_BYTES);
    }
    return 0;
}

int pages_find_written(struct pages *pages, pid_t pid, uint64_t address, uint64_t offset, uint64_t size,
                       struct error *err)
{
    scoped_free char *path = xasprintf("/proc/%d/pagemap", pid);
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 ||
        (scan(pages, fd, address, address + size, offset - address) < 0 &&
         (errno != ENOTTY || read_entries(pages, fd, address, address + size, offset - address) < 0)))
        return error_errno(err, "find the guest's written pages");
    return 0;
}

int pages_allocate(struct pages *pages, struct error *err)
{
    const struct page_run *runs = (void *)pages->runs.data;
    for (size_t i = 0; i < pages->runs.length / sizeof *runs; i++)
        pages->size += runs[i].size;
    if (!pages->size)
        return 0;
    void *bytes = mmap(NULL, pages->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return error_errno(err, "make room for the guest's written pages");
    madvise(bytes, pages->size, MADV_HUGEPAGE);
    madvise(bytes, pages->size, MADV_DONTFORK);
    pages->bytes = bytes;
    return 0;
}

int pages_read(struct pages *pages, pid_t pid, uint64_t address, struct error *err)
{
    const struct page_run *run = (void *)pages->runs.data, *end = run + pages->runs.length / sizeof *run;
    /* A call moves less than 2 GiB, so it may stop inside a run. */
    for (uint64_t done = 0, done_in_run = 0; done < pages->size;) {
        struct iovec from[IOV_MAX], to = {pages->bytes + done, pages->size - done};
        size_t count = 0;
        for (uint64_t skip = done_in_run; count < IOV_MAX && run + count < end; count++, skip = 0)
            from[count] =
                (struct iovec){(void *)(address + run[count].offset + skip), run[count].size - skip};
        ssize_t size = process_vm_readv(pid, &to, 1, from, count, 0);
        if (size <= 0)
            return error_errno(err, "read the guest's written pages");
        done += (uint64_t)size;
        for (done_in_run += (uint64_t)size; run < end && done_in_run >= run->size; run++)
            done_in_run -= run->size;
    }
    return 0;
}
