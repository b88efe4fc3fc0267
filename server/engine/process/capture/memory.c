/* Finds a process's private pages and hands them to the page store. */
#include "coppice/fs.h"
#include "engine/process/capture/capture.h"
#include "engine/process/capture/page_store.h"

#define PAGEMAP_PRESENT ((uint64_t)1 << 63)
#define PAGEMAP_SWAPPED ((uint64_t)1 << 62)
#define PAGEMAP_FILE ((uint64_t)1 << 61)
#define PAGEMAP_BATCH 2048

struct reader {
    struct capture *capture;
    int memory_fd, pagemap_fd;
};

static bool is_private(uint64_t entry)
{
    return entry & (PAGEMAP_PRESENT | PAGEMAP_SWAPPED) && !(entry & PAGEMAP_FILE);
}

static int save_mapping(const struct reader *reader, struct saved_mapping *mapping, struct error *err)
{
    struct page_store *store = reader->capture->pages;
    page_store_begin(store, mapping->kind == MAPPING_ANONYMOUS);

    uint64_t entries[PAGEMAP_BATCH];
    uint64_t end = mapping->start + mapping->size;
    for (uint64_t address = mapping->start; address < end; address += PAGEMAP_BATCH * PAGE_BYTES) {
        size_t count =
            (end - address) / PAGE_BYTES < PAGEMAP_BATCH ? (end - address) / PAGE_BYTES : PAGEMAP_BATCH;
        /* The pagemap of a dead process is empty. */
        if (pread_all(reader->pagemap_fd, entries, count * sizeof *entries,
                      (off_t)(address / PAGE_BYTES * sizeof *entries)) < 0)
            return error_set(err, ESRCH, "it was killed while its memory was read");

        for (size_t first = 0, next; first < count; first = next + 1) {
            for (next = first; next < count && is_private(entries[next]);)
                next++;
            /* Not process_vm_readv, which would unshare every copy-on-write page that it touched. */
            int r = page_store_copy(store, reader->memory_fd, address + first * PAGE_BYTES,
                                    (next - first) * PAGE_BYTES, err);
            if (r < 0)
                return r == -ENODATA ? error_set(err, ESRCH, "it was killed while its memory was read") : r;
        }
    }
    mapping->extents = page_store_end(store);
    return 0;
}

int memory_save(struct capture *capture, pid_t pid, uint32_t process, enum which_pages which,
                struct error *err)
{
    scoped_fd int memory_fd = procfs_open(pid, "mem", O_RDONLY);
    scoped_fd int pagemap_fd = procfs_open(pid, "pagemap", O_RDONLY);
    if (memory_fd < 0 || pagemap_fd < 0)
        return error_errno(err, "open its memory");
    struct reader reader = {capture, memory_fd, pagemap_fd};

    const struct saved_process *saved = &capture->state.processes.rows[process];
    page_store_compare_with_process(capture->pages, saved->pid);
    range_for_each (mapping, capture->state.mappings, saved->mappings) {
        bool inherited = !(mapping->flags & MAPPING_DONT_FORK);
        if (!capture->mapping_has_pages.rows[table_index(capture->state.mappings, mapping)] ||
            (which != PAGES_ALL && inherited != (which == PAGES_INHERITED)))
            continue;
        int r = save_mapping(&reader, mapping, err);
        if (r < 0)
            return r;
    }
    return 0;
}
