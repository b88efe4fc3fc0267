/* A spawner is a fork of a zygote that keeps only its anonymous memory. The zygote of a related snapshot
 * starts as a fork of the spawner, and keeps the pages that both snapshots take from the same place in the
 * same memory file. That spares loading them, and the two then share them. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "programs/zygote/zygote.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>

/* These are settled when a mapping is made. */
#define FIXED_FLAGS (MAPPING_GROWS_DOWN | MAPPING_NO_RESERVE | MAPPING_DROPPABLE | MAPPING_HUGE)
#define LINGER_MS (5 * 60 * 1000)

static bool can_be_passed_on(const struct zygote *zygote, const struct saved_mapping *mapping)
{
    return mapping->kind == MAPPING_ANONYMOUS && mapping->extents.count &&
           !(mapping->flags & (MAPPING_GROWS_DOWN | MAPPING_DROPPABLE)) &&
           zygote->staged_at[table_index(zygote->state.mappings, mapping)] == mapping->start;
}

static void drop_the_rest(const struct zygote *zygote)
{
    table_for_each (file, zygote->deferred) {
        close(file->pages_fd);
        close(file->file_fd);
    }
    table_for_each (mapping, zygote->state.mappings) {
        uint64_t address = zygote->staged_at[table_index(zygote->state.mappings, mapping)];
        if (address && !can_be_passed_on(zygote, mapping))
            munmap((void *)address, mapping->size);
    }
    for (uint32_t i = 0; i < zygote->state.memory_files.count; i++)
        munmap((void *)zygote->memory_files[i].start, zygote->memory_files[i].size);
}

/* Returns in each derived zygote, with its socket in place. */
static void serve(int spawner_fd)
{
    for (int patience_ms = -1;;) {
        char request;
        int fds[MESSAGE_MAX_FDS];
        if (poll(&(struct pollfd){.fd = spawner_fd, .events = POLLIN}, 1, patience_ms) == 0 ||
            message_receive(spawner_fd, &request, sizeof request, fds) != sizeof request)
            _exit(0);
        if (request == SPAWNER_LINGER) {
            patience_ms = LINGER_MS;
            continue;
        }
        pid_t derived = fork_sibling();
        if (derived == 0) {
            close(spawner_fd);
            if (fds[0] != ZYGOTE_REQUESTS_FD && move_fd(fds[0], ZYGOTE_REQUESTS_FD) < 0)
                _exit(1);
            return;
        }
        message_send(fds[0], &derived, sizeof derived, NULL, 0);
        close_fd(&fds[0]);
    }
}

static void list_mappings(const struct zygote *zygote, int spawner_fd)
{
    uint32_t rows[SPAWNER_MAX_LISTED], count = 0;
    table_for_each (mapping, zygote->state.mappings)
        if (count < SPAWNER_MAX_LISTED && mapping->size >= SPAWNER_LISTED_FROM_BYTES &&
            can_be_passed_on(zygote, mapping))
            rows[count++] = table_index(zygote->state.mappings, mapping);
    message_send(spawner_fd, rows, count * sizeof *rows, NULL, 0);
}

pid_t spawner_start(const struct zygote *zygote, int spawner_fd)
{
    list_mappings(zygote, spawner_fd);
    pid_t spawner = fork_sibling();
    if (spawner != 0) {
        close(spawner_fd);
        return spawner;
    }
    prctl(PR_SET_NAME, "coppice-spawner");
    close(ZYGOTE_REQUESTS_FD);
    drop_the_rest(zygote);
    serve(spawner_fd);
    return 0;
}

struct inheritance {
    const struct zygote *base;
    uint32_t *file_rows; /* for each of the derived zygote's memory files, the base's row or NO_ROW */
    TABLE(struct region) kept;
};

static void inheritance_done(struct inheritance *inheritance)
{
    free(inheritance->file_rows);
    free(inheritance->kept.rows);
}

/* Marks the extents that the base's mapping has loaded already, and says whether there were any. */
static bool mark_extents(struct zygote *derived, const struct inheritance *inheritance,
                         const struct saved_mapping *mapping, const struct saved_mapping *old)
{
    const struct state *earlier = &inheritance->base->state;
    struct range rows = range_clamp(old->extents, earlier->extents.count);
    const struct saved_extent *loaded = earlier->extents.rows + rows.first, *end = loaded + rows.count;
    bool any = false;
    uint64_t free_from = mapping->start;
    range_for_each (extent, derived->state.extents, mapping->extents) {
        while (loaded < end && loaded->position + loaded->size <= extent->position)
            loaded++;
        bool same = loaded < end && extent->position >= free_from &&
                    lies_within(extent->position, extent->size, mapping->start, mapping->size) &&
                    lies_within(extent->position, extent->size, loaded->position, loaded->size) &&
                    inheritance->file_rows[extent->memory_file] == loaded->memory_file &&
                    extent->stored_at - extent->position == loaded->stored_at - loaded->position;
        derived->inherited[table_index(derived->state.extents, extent)] = same;
        free_from = same ? extent->position + extent->size : free_from;
        any |= same;
    }
    return any;
}

/* Makes it what a new mapping would be once the inherited extents were loaded. */
static int clear_around_extents(const struct zygote *derived, const struct saved_mapping *mapping)
{
    uint64_t from = mapping->start;
    int r = mprotect((void *)mapping->start, mapping->size, PROT_READ | PROT_WRITE);
    range_for_each (extent, derived->state.extents, mapping->extents) {
        if (!derived->inherited[table_index(derived->state.extents, extent)])
            continue;
        r |= madvise((void *)from, extent->position - from, MADV_DONTNEED);
        from = extent->position + extent->size;
    }
    return r | madvise((void *)from, mapping->start + mapping->size - from, MADV_DONTNEED);
}

static bool is_taken(const struct inheritance *inheritance, const struct saved_mapping *mapping)
{
    table_for_each (region, inheritance->kept)
        if (region->start < mapping->start + mapping->size && mapping->start < region->start + region->size)
            return true;
    return false;
}

/* Gives the derived zygote its mappings that lie within one of the base's, and unmaps what is left of that.
 */
static int divide_mapping(struct zygote *derived, struct inheritance *inheritance,
                          const struct saved_mapping *old)
{
    int r = 0;
    inheritance->kept.count = 0;
    table_for_each (mapping, derived->state.mappings) {
        if (mapping->kind != MAPPING_ANONYMOUS || (mapping->flags ^ old->flags) & FIXED_FLAGS ||
            !lies_within(mapping->start, mapping->size, old->start, old->size) ||
            is_taken(inheritance, mapping) || !mark_extents(derived, inheritance, mapping, old))
            continue;
        r |= clear_around_extents(derived, mapping);
        derived->staged_at[table_index(derived->state.mappings, mapping)] = mapping->start;
        *table_add(inheritance->kept) = (struct region){mapping->start, mapping->size};
    }

    *table_add(inheritance->kept) = (struct region){old->start + old->size, 0};
    regions_sort(inheritance->kept.rows, inheritance->kept.count);
    uint64_t from = old->start;
    table_for_each (region, inheritance->kept) {
        if (region->start > from)
            r |= munmap((void *)from, region->start - from);
        from = region->start + region->size;
    }
    return r;
}

int spawner_inherit(struct zygote *derived, const struct zygote *base, struct error *err)
{
    const struct state *state = &derived->state;
    scoped(inheritance_done) struct inheritance inheritance = {
        .base = base, .file_rows = xcalloc(state->memory_files.count, sizeof *inheritance.file_rows)};
    table_for_each (file, state->memory_files)
        inheritance.file_rows[table_index(state->memory_files, file)] =
            state_find_memory_file(&base->state, state_text(state, file->name));
    table_for_each (old, base->state.mappings)
        if (can_be_passed_on(base, old) && divide_mapping(derived, &inheritance, old) < 0)
            return error_errno(err, "inherit the mapping at %#lx", old->start);
    return 0;
}
