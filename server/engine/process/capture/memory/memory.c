/* Reads the flags of a process's mappings, finds their private pages and hands those to the page store. */
#include "coppice/fs.h"
#include "engine/process/capture/capture.h"
#include "engine/process/capture/memory/page_store.h"
#include "engine/process/shared/kernel/maps.h"
#include "engine/process/shared/kernel/pagemap.h"

#include <string.h>
#include <sys/ioctl.h>

/* PAGEMAP_SCAN, which came with Linux 6.7 and which older headers lack. */
struct page_scan {
    uint64_t size, flags, start, end, walk_end, regions, region_count, max_pages;
    uint64_t inverted, all_of, any_of, returned;
};
#define SCAN_PAGES _IOWR('f', 16, struct page_scan)
#define SCAN_PRESENT (1 << 3)
#define SCAN_SWAPPED (1 << 4)

struct reader {
    struct capture *capture;
    int memory_fd, pagemap_fd;
    enum which_pages which;
    struct saved_mapping *next, *end;
    struct comparison *comparison; /* may be NULL */
};

static int parse_flags(const char *mnemonics, uint32_t *flags, struct error *err)
{
    static const struct {
        char mnemonic[3];
        uint32_t flag;
        const char *refusal;
    } known[] = {
        {"gd", MAPPING_GROWS_DOWN, NULL},   {"nr", MAPPING_NO_RESERVE, NULL}, {"dc", MAPPING_DONT_FORK, NULL},
        {"wf", MAPPING_WIPE_ON_FORK, NULL}, {"dp", MAPPING_DROPPABLE, NULL},  {"dd", MAPPING_DONT_DUMP, NULL},
        {"hg", MAPPING_HUGE, NULL},         {"nh", MAPPING_NOT_HUGE, NULL},   {"lo", MAPPING_LOCKED, NULL},
        {"mw", MAPPING_MAY_WRITE, NULL},    {"ht", 0, "hugetlb pages"},       {"io", 0, "device memory"},
        {"pf", 0, "device memory"},         {"ss", 0, "a shadow stack"},      {"gu", 0, "guard regions"},
    };
    for (const char *word = mnemonics; word[0] && word[1]; word += word[2] ? 3 : 2)
        for (size_t i = 0; i < ARRAY_LENGTH(known); i++) {
            if (memcmp(word, known[i].mnemonic, 2) != 0)
                continue;
            if (known[i].refusal)
                return refuse(err, "%s cannot be captured", known[i].refusal);
            *flags |= known[i].flag;
        }
    return 0;
}

static bool is_private(uint64_t entry)
{
    return entry & (PAGEMAP_PRESENT | PAGEMAP_SWAPPED) && !(entry & PAGEMAP_FILE);
}

/* A sanitizer maps terabytes and touches little, and the pagemap has an entry for every page. The last batch
 * is never skipped, since reading it shows that the process was still alive. */
static uint64_t skip_untouched(int pagemap_fd, uint64_t address, uint64_t end)
{
    if (end - address <= PAGEMAP_BATCH * PAGE_BYTES)
        return address;
    uint64_t found[3]; /* start, end, categories */
    struct page_scan scan = {.size = sizeof scan,
                             .start = address,
                             .end = end - PAGEMAP_BATCH * PAGE_BYTES,
                             .regions = (uintptr_t)found,
                             .region_count = 1,
                             .max_pages = 1,
                             .any_of = SCAN_PRESENT | SCAN_SWAPPED};
    int count = ioctl(pagemap_fd, SCAN_PAGES, &scan);
    return count < 0 ? address : count ? found[0] : scan.end;
}

static int save_run(const struct reader *reader, uint64_t position, uint64_t size, struct error *err)
{
    for (uint64_t end = position + size, length; position < end; position += length) {
        bool unchanged;
        length = comparison_next_run(reader->comparison, position, end - position, &unchanged);
        if (unchanged) {
            page_store_refer(reader->capture->pages, position, length);
            continue;
        }
        /* Not process_vm_readv, which would unshare every copy-on-write page that it touched. */
        int r = page_store_copy(reader->capture->pages, reader->memory_fd, position, length, err);
        if (r < 0)
            return r == -ENODATA ? error_set(err, ESRCH, "it was killed while its memory was read") : r;
    }
    return 0;
}

static int save_pages(const struct reader *reader, struct saved_mapping *mapping, bool may_defer,
                      struct error *err)
{
    struct page_store *store = reader->capture->pages;
    page_store_begin(store, mapping->kind == MAPPING_ANONYMOUS);

    uint64_t entries[PAGEMAP_BATCH];
    uint64_t end = mapping->start + mapping->size;
    for (uint64_t address = mapping->start; address < end; address += PAGEMAP_BATCH * PAGE_BYTES) {
        address = skip_untouched(reader->pagemap_fd, address, end);
        size_t count =
            (end - address) / PAGE_BYTES < PAGEMAP_BATCH ? (end - address) / PAGE_BYTES : PAGEMAP_BATCH;
        if (pagemap_read(reader->pagemap_fd, address, entries, count) < 0)
            return error_set(err, ESRCH, "it was killed while its memory was read");

        for (size_t first = 0, next; first < count; first = next + 1) {
            for (next = first; next < count && is_private(entries[next]);)
                next++;
            uint64_t position = address + first * PAGE_BYTES, size = (next - first) * PAGE_BYTES;
            if (may_defer && page_store_defer(store, reader->memory_fd, position, size))
                continue;
            int r = save_run(reader, position, size, err);
            if (r < 0)
                return r;
        }
    }
    mapping->extents = page_store_end(store);
    return 0;
}

/* One entry of smaps may span several saved mappings, if the probe's scratch area has joined them in a twin.
 */
static int save_entry(struct reader *reader, const struct maps_line *line, const char *mnemonics,
                      uint64_t own_bytes, struct error *err)
{
    /* Deferred pages are not looked at, so a mapping that is mostly the shared page of zeros must be copied.
     */
    bool may_defer = reader->which == PAGES_OF_TWIN_OR_DEFERRED && own_bytes >= (line->end - line->start) / 2;
    for (; reader->next < reader->end && reader->next->start < line->end; reader->next++) {
        struct saved_mapping *mapping = reader->next;
        if (mapping->start < line->start || mapping->kind == MAPPING_KERNEL)
            continue;
        if (parse_flags(mnemonics, &mapping->flags, err) < 0)
            return error_wrap(err, "the mapping at %#lx", mapping->start);
        /* Pages that a fork would wipe are wiped in a child too. */
        bool wanted = own_bytes && !line->shared &&
                      !(mapping->flags & (MAPPING_WIPE_ON_FORK | MAPPING_DROPPABLE)) &&
                      (reader->which != PAGES_NOT_INHERITED || mapping->flags & MAPPING_DONT_FORK);
        int r = wanted ? save_pages(reader, mapping, may_defer, err) : 0;
        if (r < 0)
            return r;
    }
    return 0;
}

int memory_save(struct capture *capture, pid_t pid, uint32_t process, enum which_pages which,
                struct error *err)
{
    const struct saved_process *saved = &capture->state.processes.rows[process];
    scoped_fd int memory_fd = procfs_open(pid, "mem", O_RDONLY);
    scoped_fd int pagemap_fd = procfs_open(pid, "pagemap", O_RDONLY);
    scoped_buffer struct buffer smaps = {0};
    if (memory_fd < 0 || pagemap_fd < 0)
        return error_errno(err, "open its memory");
    page_store_compare_with_process(capture->pages, saved);
    /* That reads pages which may no longer be there, and only a twin does not mind. */
    bool is_twin = which == PAGES_OF_TWIN || which == PAGES_OF_TWIN_OR_DEFERRED;
    scoped(shared_pages_free) struct shared_pages shared = {0};
    if (is_twin && capture->base)
        shared_pages_find(capture->base, saved->pid, pagemap_fd, &shared);
    scoped(comparison_free) struct comparison *comparison =
        is_twin ? page_store_compare_ahead(capture->pages, memory_fd, &shared) : NULL;
    int r = procfs_read(pid, "smaps", &smaps, err);
    if (r == 0 && !smaps.length)
        return error_set(err, ESRCH, "it was killed before its memory was read");

    struct saved_mapping *mappings = capture->state.mappings.rows + saved->mappings.first;
    struct reader reader = {
        capture, memory_fd, pagemap_fd, which, mappings, mappings + saved->mappings.count, comparison};
    struct maps_line line = {0};
    uint64_t own_bytes = 0;
    char *rest = smaps.data;
    for (char *text; r == 0 && (text = strsep(&rest, "\n"));) {
        if (maps_parse_line(text, &line))
            own_bytes = 0;
        else if (strncmp(text, "Anonymous:", 10) == 0 || strncmp(text, "Swap:", 5) == 0)
            own_bytes += (procfs_number(text, "Anonymous", 10) + procfs_number(text, "Swap", 10)) * KIB;
        else if (strncmp(text, "VmFlags:", 8) == 0) /* always an entry's last line */
            r = save_entry(&reader, &line, procfs_field(text, "VmFlags"), own_bytes, err);
    }
    return r;
}
