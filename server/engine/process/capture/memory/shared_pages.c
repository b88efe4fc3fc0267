#include "engine/process/capture/memory/shared_pages.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/shared/kernel/pagemap.h"

#include <sys/param.h>

struct search {
    int spawner_fd, twin_fd; /* their pagemaps */
    struct shared_pages *found;
    uint64_t before[PAGEMAP_BATCH], twin[PAGEMAP_BATCH], after[PAGEMAP_BATCH];
};

static uint64_t frame_of(uint64_t entry)
{
    return (entry & (PAGEMAP_PRESENT | PAGEMAP_FILE)) == PAGEMAP_PRESENT ? entry & PAGEMAP_FRAME : 0;
}

/* The kernel may move a page and reuse its frame, so the spawner's is read before and after the twin's. */
static bool is_shared(const struct search *search, size_t page)
{
    uint64_t frame = frame_of(search->twin[page]);
    return frame && frame == frame_of(search->before[page]) && frame == frame_of(search->after[page]);
}

static void add_page(struct shared_pages *found, const struct saved_extent *extent, uint64_t address)
{
    struct saved_extent *last = table_at(found->extents, found->extents.count - 1);
    uint64_t stored_at = extent->stored_at + (address - extent->position);
    if (last && last->position + last->size == address && last->memory_file == extent->memory_file &&
        last->stored_at + last->size == stored_at)
        last->size += PAGE_BYTES;
    else if (!last || last->position + last->size <= address)
        *table_add(found->extents) =
            (struct saved_extent){address, PAGE_BYTES, stored_at, extent->memory_file, 0};
}

static void search_extent(struct search *search, const struct saved_extent *extent)
{
    for (uint64_t done = 0; done < extent->size; done += PAGEMAP_BATCH * PAGE_BYTES) {
        uint64_t address = extent->position + done;
        size_t count = MIN((extent->size - done) / PAGE_BYTES, PAGEMAP_BATCH);
        if (!count || pagemap_read(search->spawner_fd, address, search->before, count) < 0 ||
            !frame_of(search->before[0]) || pagemap_read(search->twin_fd, address, search->twin, count) < 0 ||
            pagemap_read(search->spawner_fd, address, search->after, count) < 0)
            return;
        for (size_t page = 0; page < count; page++)
            if (is_shared(search, page))
                add_page(search->found, extent, address + page * PAGE_BYTES);
    }
}

void shared_pages_find(struct engine_snapshot *base, int32_t pid, int twin_pagemap_fd,
                       struct shared_pages *out)
{
    const struct state *state = out->state = &base->state;
    const struct saved_process *process = state_find_process(state, pid);
    struct spawner_mappings held = {0};
    scoped_fd int spawner_fd = process ? bases_open_pagemap(base, &held) : -1;
    scoped_free uint32_t *rows = held.rows;
    if (spawner_fd < 0)
        return;
    struct search search = {spawner_fd, twin_pagemap_fd, .found = out};
    for (size_t i = 0; i < held.count; i++) {
        const struct saved_mapping *mapping = table_at(state->mappings, rows[i]);
        if (!mapping || rows[i] - process->mappings.first >= process->mappings.count)
            continue;
        range_for_each (extent, state->extents, mapping->extents)
            if ((extent->position | extent->size) % PAGE_BYTES == 0)
                search_extent(&search, extent);
    }
}

void shared_pages_free(struct shared_pages *pages)
{
    free(pages->extents.rows);
}
