/* /proc/PID/pagemap has a word for each page. */
#pragma once

#include "coppice/fs.h"
#include "engine/process/shared/state/state.h"

#define PAGEMAP_PRESENT ((uint64_t)1 << 63)
#define PAGEMAP_SWAPPED ((uint64_t)1 << 62)
#define PAGEMAP_FILE ((uint64_t)1 << 61)
#define PAGEMAP_FRAME (((uint64_t)1 << 55) - 1) /* zero except for root */
#define PAGEMAP_BATCH 2048

/* Fails if the process has died. */
static inline int pagemap_read(int fd, uint64_t address, uint64_t *entries, size_t count)
{
    return pread_all(fd, entries, count * sizeof *entries, (off_t)(address / PAGE_BYTES * sizeof *entries));
}
