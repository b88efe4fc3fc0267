#include "engine/process/capture/memory/comparison.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/shared/kernel/processor.h"
#include "engine/process/shared/state/state.h"

#include <pthread.h>
#include <string.h>
#include <sys/param.h>

#define SLICE_PAGES 32
#define MAX_ASSISTANTS 3
#define SLICES_FOR_AN_ASSISTANT 16

struct slice {
    uint64_t address;
    const char *stored; /* NULL if all are known to be unchanged; there may then be any number */
    uint64_t size;
    uint32_t unchanged; /* a bit for each page */
    _Atomic bool is_compared;
};

struct comparison {
    int memory_fd;
    TABLE(struct slice) slices;
    _Atomic uint32_t next_to_compare;
    pthread_t assistants[MAX_ASSISTANTS];
    size_t assistant_count;
    char *askers_pages;
    uint32_t next_to_ask;
};

struct comparison *comparison_new(int memory_fd)
{
    struct comparison *comparison = xcalloc(1, sizeof *comparison);
    comparison->memory_fd = memory_fd;
    comparison->askers_pages = xreallocarray(NULL, SLICE_PAGES, PAGE_BYTES);
    return comparison;
}

void comparison_add(struct comparison *comparison, uint64_t address, const char *stored, uint64_t size)
{
    for (uint64_t at = 0; at < size; at += SLICE_PAGES * PAGE_BYTES)
        *table_add(comparison->slices) = (struct slice){
            .address = address + at, .stored = stored + at, .size = MIN(size - at, SLICE_PAGES * PAGE_BYTES)};
}

void comparison_add_unchanged(struct comparison *comparison, uint64_t address, uint64_t size)
{
    *table_add(comparison->slices) = (struct slice){.address = address, .size = size};
}

/* False once every slice has been taken. */
static bool compare_next_slice(struct comparison *comparison, char *pages)
{
    uint32_t taken = comparison->next_to_compare++;
    struct slice *slice = table_at(comparison->slices, taken);
    if (!slice)
        return false;
    if (!slice->stored)
        return true;
    /* The memory may have been unmapped since. */
    ssize_t size = pread(comparison->memory_fd, pages, slice->size, (off_t)slice->address);
    for (size_t page = 0; size > 0 && page < (size_t)size / PAGE_BYTES; page++)
        if (memcmp(pages + page * PAGE_BYTES, slice->stored + page * PAGE_BYTES, PAGE_BYTES) == 0)
            slice->unchanged |= 1U << page;
    slice->is_compared = true;
    return true;
}

static void *assist(void *comparison)
{
    scoped_free char *pages = xreallocarray(NULL, SLICE_PAGES, PAGE_BYTES);
    while (compare_next_slice(comparison, pages))
        continue;
    return NULL;
}

void comparison_start(struct comparison *comparison)
{
    cpu_set_t others = processor_others();
    size_t wanted = MIN(MIN((size_t)CPU_COUNT(&others), MAX_ASSISTANTS),
                        comparison->slices.count / SLICES_FOR_AN_ASSISTANT);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setaffinity_np(&attributes, sizeof others, &others);
    while (comparison->assistant_count < wanted &&
           pthread_create(&comparison->assistants[comparison->assistant_count], &attributes, assist,
                          comparison) == 0)
        comparison->assistant_count++;
    pthread_attr_destroy(&attributes);
}

static void await_assistants(struct comparison *comparison)
{
    while (comparison->assistant_count)
        pthread_join(comparison->assistants[--comparison->assistant_count], NULL);
}

static bool is_unchanged(struct comparison *comparison, uint64_t address)
{
    const struct slice *slice;
    while ((slice = table_at(comparison->slices, comparison->next_to_ask)) &&
           slice->address + slice->size <= address)
        comparison->next_to_ask++;
    if (!slice || slice->address > address)
        return false;
    if (!slice->stored)
        return true;
    /* The asker helps only while it must wait, so the assistants work on while it stores what has changed. */
    while (!slice->is_compared)
        if (!compare_next_slice(comparison, comparison->askers_pages))
            await_assistants(comparison);
    return slice->unchanged >> (address - slice->address) / PAGE_BYTES & 1;
}

uint64_t comparison_next_run(struct comparison *comparison, uint64_t address, uint64_t size,
                             bool *ret_unchanged)
{
    *ret_unchanged = false;
    if (!comparison)
        return size;
    *ret_unchanged = is_unchanged(comparison, address);
    uint64_t length = PAGE_BYTES;
    while (length < size && is_unchanged(comparison, address + length) == *ret_unchanged)
        length += PAGE_BYTES;
    return length;
}

void comparison_free(struct comparison **slot)
{
    scoped_free struct comparison *comparison = take_pointer(slot);
    if (!comparison)
        return;
    comparison->next_to_compare = comparison->slices.count;
    await_assistants(comparison);
    free(comparison->askers_pages);
    free(comparison->slices.rows);
}
