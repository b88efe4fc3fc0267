/* A forked worker's large mapping has its parent's pages, but for a few. Instead of loading it again, the
 * worker inherits the parent's, and its script writes the difference. */
#include "coppice/memory.h"
#include "programs/zygote/zygote.h"

#include <sys/param.h>

/* Every child copies the pages that differ, whereas the zygote would load the whole mapping only once. */
#define SHARED_FOR_EACH_COPIED 8
/* Each is a step of the script. */
#define MAX_RUNS 65536

struct cursor {
    const struct saved_extent *extent, *end;
};

static struct cursor first_extent(const struct state *state, const struct saved_mapping *mapping)
{
    struct range rows = range_clamp(mapping->extents, state->extents.count);
    return (struct cursor){state->extents.rows + rows.first, state->extents.rows + rows.first + rows.count};
}

/* Gives the extent that has the page, or NULL; and lowers *until to where that answer changes. */
static const struct saved_extent *extent_at(struct cursor *cursor, uint64_t address, uint64_t *until)
{
    while (cursor->extent < cursor->end && cursor->extent->position + cursor->extent->size <= address)
        cursor->extent++;
    if (cursor->extent == cursor->end)
        return NULL;
    bool has_page = cursor->extent->position <= address;
    *until = MIN(*until, cursor->extent->position + (has_page ? cursor->extent->size : 0));
    return has_page ? cursor->extent : NULL;
}

static bool are_stored_together(const struct saved_extent *a, const struct saved_extent *b)
{
    return a->memory_file == b->memory_file && a->stored_at - a->position == b->stored_at - b->position;
}

struct patch *patch_between(const struct state *state, const struct saved_mapping *base,
                            const struct saved_mapping *mapping)
{
    struct patch patch = {0};
    struct cursor our_extents = first_extent(state, mapping), their_extents = first_extent(state, base);
    uint64_t shared_bytes = 0, end = mapping->start + mapping->size;
    for (uint64_t at = mapping->start, until; at < end; at = until) {
        until = end;
        const struct saved_extent *ours = extent_at(&our_extents, at, &until);
        const struct saved_extent *theirs = extent_at(&their_extents, at, &until);
        if (ours && theirs && are_stored_together(ours, theirs)) {
            shared_bytes += until - at;
        } else if (ours) {
            *table_add(patch.pages) = (struct saved_extent){
                at, until - at, ours->stored_at + (at - ours->position), ours->memory_file, 0};
            patch.bytes += until - at;
        } else if (theirs) {
            *table_add(patch.holes) = (struct region){at, until - at};
        }
    }
    if (patch.bytes > shared_bytes / SHARED_FOR_EACH_COPIED ||
        patch.pages.count + patch.holes.count > MAX_RUNS) {
        free(patch.pages.rows);
        free(patch.holes.rows);
        return NULL;
    }
    struct patch *kept = xcalloc(1, sizeof *kept);
    *kept = patch;
    return kept;
}

const struct patch *patch_of(const struct zygote *zygote, const struct saved_mapping *mapping)
{
    return zygote->patches[table_index(zygote->state.mappings, mapping)];
}
