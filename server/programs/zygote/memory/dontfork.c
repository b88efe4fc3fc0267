/* The zygote has every process's mappings, and a fork pays for each one that it copies. So on the way down
 * the tree, a fork gets only the mappings of the births that will come from it. */
#include "programs/zygote/zygote.h"

#include <sys/mman.h>

/* The births whose mappings a fork of this process would get. PID 1 changes this in the forkserver's memory,
 * and may be killed meanwhile. */
static volatile struct {
    uint32_t first, end;
    bool is_changing;
} passed_on = {.end = UINT32_MAX};

static int compare_starts(const void *left, const void *right)
{
    const struct owned_region *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

void dontfork_join_neighbours(struct zygote *zygote)
{
    qsort(zygote->owned.rows, zygote->owned.count, sizeof *zygote->owned.rows, compare_starts);
    uint32_t count = 0;
    table_for_each (region, zygote->owned) {
        struct owned_region *last = count ? &zygote->owned.rows[count - 1] : NULL;
        if (last && last->end == region->start && last->first_birth == region->first_birth &&
            last->last_birth == region->last_birth)
            last->end = region->end;
        else
            zygote->owned.rows[count++] = *region;
    }
    zygote->owned.count = count;
}

static bool is_needed(const struct owned_region *region, uint32_t first, uint32_t end)
{
    return region->first_birth < end && region->last_birth >= first;
}

int dontfork_except(const struct zygote *zygote, uint32_t first, uint32_t end, struct error *err)
{
    uint32_t old_first = passed_on.first, old_end = passed_on.end;
    bool is_known = !passed_on.is_changing;
    passed_on.is_changing = true;
    table_for_each (region, zygote->owned) {
        bool needed = is_needed(region, first, end);
        if (is_known && needed == is_needed(region, old_first, old_end))
            continue;
        /* ENOMEM only says that an arena has gaps. */
        if (madvise((void *)region->start, region->end - region->start,
                    needed ? MADV_DOFORK : MADV_DONTFORK) < 0 &&
            errno != ENOMEM)
            return error_errno(err, "hand on the mappings at %#lx", region->start);
    }
    passed_on.first = first;
    passed_on.end = end;
    passed_on.is_changing = false;
    return 0;
}
