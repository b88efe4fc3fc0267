/* A fork copies one entry for a huge page and 512 for the same memory in small ones. Even when a huge page is
 * mapped in parts, the fork counts its references once for each part instead of once for each 4 KiB. */
#include "programs/zygote/zygote.h"

#include <malloc.h>
#include <sys/mman.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define ADVISE_FROM_BYTES (32 * MIB)
#define PACK_FROM_BYTES (128 * KIB)

bool mapping_is_large_and_dense(const struct zygote *zygote, const struct saved_mapping *mapping)
{
    uint64_t bytes = mapping_staged_bytes(zygote, mapping);
    return bytes >= ADVISE_FROM_BYTES && bytes >= mapping->size / 2;
}

static bool is_worth_packing(const struct zygote *zygote, const struct saved_mapping *mapping)
{
    const uint32_t special = MAPPING_GROWS_DOWN | MAPPING_NO_RESERVE | MAPPING_DROPPABLE;
    if (mapping->kind != MAPPING_ANONYMOUS || mapping->flags & special ||
        !zygote->staged_at[table_index(zygote->state.mappings, mapping)] || mapping->size < PACK_FROM_BYTES ||
        mapping_is_large_and_dense(zygote, mapping))
        return false;
    range_for_each (extent, zygote->state.extents, mapping->extents)
        if (zygote->inherited[table_index(zygote->state.extents, extent)])
            return false;
    return mapping_staged_bytes(zygote, mapping) >= mapping->size / 4 * 3;
}

int large_pages_pack(const struct zygote *zygote, struct error *err)
{
    uint64_t size = 0;
    table_for_each (mapping, zygote->state.mappings)
        size += is_worth_packing(zygote, mapping) ? mapping->size : 0;
    if (size < HUGE_PAGE_BYTES)
        return 0;
    char *area =
        mmap(NULL, size + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED)
        return 0;
    char *first = area + -(uintptr_t)area % HUGE_PAGE_BYTES, *end = area + size + HUGE_PAGE_BYTES;

    /* Unlike MADV_HUGEPAGE, this leaves no flag on the mappings. Where it fails, the pages stay small. */
    uint64_t whole = size - size % HUGE_PAGE_BYTES;
    for (uint64_t offset = 0; offset < whole; offset += HUGE_PAGE_BYTES)
        madvise(first + offset, PAGE_BYTES, MADV_POPULATE_WRITE);
    madvise(first, whole, MADV_COLLAPSE);

    char *next = first;
    table_for_each (mapping, zygote->state.mappings) {
        if (!is_worth_packing(zygote, mapping))
            continue;
        void *address = (void *)zygote->staged_at[table_index(zygote->state.mappings, mapping)];
        if (mremap(next, mapping->size, mapping->size, MREMAP_MAYMOVE | MREMAP_FIXED, address) == MAP_FAILED)
            return error_errno(err, "move large pages to %#lx", mapping->start);
        next += mapping->size;
    }
    munmap(area, (size_t)(first - area));
    munmap(next, (size_t)(end - next));
    return 0;
}

static char *heap_start;

void large_pages_gather_heap(void)
{
    mallopt(M_MMAP_MAX, 0);
    heap_start = sbrk(0);
}

void large_pages_collapse_heap(void)
{
    malloc_trim(0);
    char *first = heap_start + -(uintptr_t)heap_start % HUGE_PAGE_BYTES, *end = sbrk(0);
    for (; first + HUGE_PAGE_BYTES <= end; first += HUGE_PAGE_BYTES)
        madvise(first, HUGE_PAGE_BYTES, MADV_COLLAPSE);
}
