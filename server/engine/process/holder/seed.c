/* A seed is a fork of a holder that keeps only its anonymous memory. The holder of a related snapshot starts
 * as a fork of the seed, its heir, and keeps the pages that both snapshots take from the same place in the
 * same memory file. That spares loading them, and the two then share them. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/holder/holder.h"

#include <sys/mman.h>
#include <sys/prctl.h>

/* These are settled when a mapping is made. */
#define FIXED_FLAGS (MAPPING_GROWS_DOWN | MAPPING_NO_RESERVE | MAPPING_DROPPABLE | MAPPING_HUGE)

static bool can_be_passed_on(const struct holder *holder, const struct saved_mapping *mapping)
{
    return mapping->kind == MAPPING_ANONYMOUS && mapping->extents.count &&
           !(mapping->flags & (MAPPING_GROWS_DOWN | MAPPING_DROPPABLE)) &&
           holder->staged_at[table_index(holder->state.mappings, mapping)] == mapping->start;
}

static void drop_the_rest(const struct holder *holder)
{
    table_for_each (mapping, holder->state.mappings) {
        uint64_t address = holder->staged_at[table_index(holder->state.mappings, mapping)];
        if (address && !can_be_passed_on(holder, mapping))
            munmap((void *)address, mapping->size);
    }
    for (uint32_t i = 0; i < holder->state.memory_files.count; i++)
        munmap((void *)holder->memory_files[i].start, holder->memory_files[i].size);
}

/* Returns in each heir, with its socket in place. */
static void serve(int seed_fd)
{
    for (;;) {
        char request;
        int fds[MESSAGE_MAX_FDS];
        if (message_receive(seed_fd, &request, sizeof request, fds) != sizeof request)
            _exit(0);
        pid_t heir = fork_sibling();
        if (heir == 0) {
            close(seed_fd);
            if (fds[0] != HOLDER_REQUESTS_FD && move_fd(fds[0], HOLDER_REQUESTS_FD) < 0)
                _exit(1);
            return;
        }
        message_send(fds[0], &heir, sizeof heir, NULL, 0);
        close_fd(&fds[0]);
    }
}

pid_t seed_start(const struct holder *holder, int seed_fd)
{
    pid_t seed = fork_sibling();
    if (seed != 0) {
        close(seed_fd);
        return seed;
    }
    prctl(PR_SET_NAME, "coppice-seed");
    close(HOLDER_REQUESTS_FD);
    drop_the_rest(holder);
    serve(seed_fd);
    return 0;
}

struct legacy {
    const struct holder *donor;
    uint32_t *file_rows; /* for each of the heir's memory files, the donor's row or NO_ROW */
    TABLE(struct region) kept;
};

static void legacy_done(struct legacy *legacy)
{
    free(legacy->file_rows);
    free(legacy->kept.rows);
}

/* Marks the extents that the donor's mapping has loaded already, and says whether there were any. */
static bool mark_extents(struct holder *heir, const struct legacy *legacy,
                         const struct saved_mapping *mapping, const struct saved_mapping *old)
{
    const struct state *earlier = &legacy->donor->state;
    struct range rows = range_clamp(old->extents, earlier->extents.count);
    const struct saved_extent *loaded = earlier->extents.rows + rows.first, *end = loaded + rows.count;
    bool any = false;
    uint64_t free_from = mapping->start;
    range_for_each (extent, heir->state.extents, mapping->extents) {
        while (loaded < end && loaded->position + loaded->size <= extent->position)
            loaded++;
        bool same = loaded < end && extent->position >= free_from &&
                    lies_within(extent->position, extent->size, mapping->start, mapping->size) &&
                    lies_within(extent->position, extent->size, loaded->position, loaded->size) &&
                    legacy->file_rows[extent->memory_file] == loaded->memory_file &&
                    extent->stored_at - extent->position == loaded->stored_at - loaded->position;
        heir->inherited[table_index(heir->state.extents, extent)] = same;
        free_from = same ? extent->position + extent->size : free_from;
        any |= same;
    }
    return any;
}

/* Makes it what a new mapping would be once the inherited extents were loaded. */
static int clear_around_extents(const struct holder *heir, const struct saved_mapping *mapping)
{
    uint64_t from = mapping->start;
    int r = mprotect((void *)mapping->start, mapping->size, PROT_READ | PROT_WRITE);
    range_for_each (extent, heir->state.extents, mapping->extents) {
        if (!heir->inherited[table_index(heir->state.extents, extent)])
            continue;
        r |= madvise((void *)from, extent->position - from, MADV_DONTNEED);
        from = extent->position + extent->size;
    }
    return r | madvise((void *)from, mapping->start + mapping->size - from, MADV_DONTNEED);
}

static bool is_taken(const struct legacy *legacy, const struct saved_mapping *mapping)
{
    table_for_each (region, legacy->kept)
        if (region->start < mapping->start + mapping->size && mapping->start < region->start + region->size)
            return true;
    return false;
}

/* Gives the heir its mappings that lie within one of the donor's, and unmaps what is left of that. */
static int divide_mapping(struct holder *heir, struct legacy *legacy, const struct saved_mapping *old)
{
    int r = 0;
    legacy->kept.count = 0;
    table_for_each (mapping, heir->state.mappings) {
        if (mapping->kind != MAPPING_ANONYMOUS || (mapping->flags ^ old->flags) & FIXED_FLAGS ||
            !lies_within(mapping->start, mapping->size, old->start, old->size) || is_taken(legacy, mapping) ||
            !mark_extents(heir, legacy, mapping, old))
            continue;
        r |= clear_around_extents(heir, mapping);
        heir->staged_at[table_index(heir->state.mappings, mapping)] = mapping->start;
        *table_add(legacy->kept) = (struct region){mapping->start, mapping->size};
    }

    *table_add(legacy->kept) = (struct region){old->start + old->size, 0};
    regions_sort(legacy->kept.rows, legacy->kept.count);
    uint64_t from = old->start;
    table_for_each (region, legacy->kept) {
        if (region->start > from)
            r |= munmap((void *)from, region->start - from);
        from = region->start + region->size;
    }
    return r;
}

int seed_inherit(struct holder *heir, const struct holder *donor, struct error *err)
{
    const struct state *state = &heir->state;
    scoped(legacy_done) struct legacy legacy = {
        .donor = donor, .file_rows = xcalloc(state->memory_files.count, sizeof *legacy.file_rows)};
    table_for_each (file, state->memory_files)
        legacy.file_rows[table_index(state->memory_files, file)] =
            state_find_memory_file(&donor->state, state_text(state, file->name));
    table_for_each (old, donor->state.mappings)
        if (can_be_passed_on(donor, old) && divide_mapping(heir, &legacy, old) < 0)
            return error_errno(err, "inherit the mapping at %#lx", old->start);
    return 0;
}
