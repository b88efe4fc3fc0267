/* Builds every process's private mappings inside the zygote. A mapping goes to its final address if that is
 * free, where a child need not touch it. Otherwise it waits in its process's arena for the script to move it.
 */
#include "coppice/fs.h"
#include "coppice/index.h"
#include "coppice/memory.h"
#include "engine/process/shared/kernel/maps.h"
#include "engine/process/shared/kernel/paths.h"
#include "engine/process/shared/kernel/processor.h"
#include "programs/zygote/zygote.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#ifndef MAP_DROPPABLE
#define MAP_DROPPABLE 0x08
#endif

#define PATCH_FROM_BYTES (4 * MIB)

struct placed_mapping {
    const struct saved_mapping *mapping;
    uint32_t region; /* among the zygote's owned ones */
};

struct stager {
    struct zygote *zygote;
    TABLE(struct region) used;
    TABLE(struct placed_mapping) placed; /* at their final addresses */
    struct index placed_by_start;
    int view_fd;
    uint32_t open_node;
    int open_node_fd;
    bool may_patch;
};

static void stager_done(struct stager *stager)
{
    free(stager->used.rows);
    free(stager->placed.rows);
    index_free(&stager->placed_by_start);
    close_fd(&stager->open_node_fd);
}

bool mapping_is_staged(const struct saved_mapping *mapping)
{
    /* A child maps its own files, and copies in the pages that the source had written. */
    return mapping->kind == MAPPING_ANONYMOUS || mapping->kind == MAPPING_CODE ||
           (mapping->kind == MAPPING_PRIVATE_FILE && mapping->extents.count);
}

static int read_own_mappings(struct stager *stager, struct error *err)
{
    struct zygote *zygote = stager->zygote;
    scoped_buffer struct buffer maps = {0};
    int r = read_file_at(AT_FDCWD, "/proc/self/maps", MIB, &maps, err);
    char *rest = maps.data;
    for (char *text; r == 0 && (text = strsep(&rest, "\n"));) {
        struct maps_line line;
        if (!maps_parse_line(text, &line) || line.end > USER_ADDRESS_END)
            continue;
        struct region region = {line.start, line.end - line.start};
        *table_add(stager->used) = region;
        if (maps_is_vdso_part(line.name) && zygote->vdso_parts < MAX_VDSO_PARTS)
            zygote->vdso[zygote->vdso_parts++] = region;
    }
    return r;
}

static int compare_regions(const void *left, const void *right)
{
    const struct region *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

void regions_sort(struct region *regions, size_t count)
{
    qsort(regions, count, sizeof *regions, compare_regions);
}

/* The middle half of the widest gap that neither the zygote nor any process uses, where nothing grows into
 * it. */
static struct region find_free_addresses(struct stager *stager)
{
    table_for_each (mapping, stager->zygote->state.mappings)
        *table_add(stager->used) = (struct region){mapping->start, mapping->size};
    *table_add(stager->used) = (struct region){USER_ADDRESS_END, 0};
    regions_sort(stager->used.rows, stager->used.count);

    struct region widest = {0};
    uint64_t end = 0;
    table_for_each (region, stager->used) {
        if (region->start > end && region->start - end > widest.size)
            widest = (struct region){end, region->start - end};
        if (region->start + region->size > end)
            end = region->start + region->size;
    }
    return (struct region){(widest.start + widest.size / 4) & ~(HUGE_PAGE_BYTES - 1), widest.size / 2};
}

static int open_path_node(struct stager *stager, const char *path, struct error *err)
{
    /* The zygote is privileged, so it looks before it opens. */
    scoped_fd int handle = open_in_root(stager->view_fd, path, O_PATH);
    struct stat status;
    if (handle < 0 || fstat(handle, &status) < 0)
        return error_errno(err, "open mapped file %s", path);
    if (!S_ISREG(status.st_mode))
        return error_set(err, EINVAL, "mapped file %s is not a regular file", path);
    int fd = reopen(handle, O_RDONLY);
    return fd < 0 ? error_errno(err, "open mapped file %s", path) : fd;
}

static int open_nameless_node(struct stager *stager, const struct saved_node *node, struct error *err)
{
    scoped_fd int fd = memfd_create("deleted", MFD_CLOEXEC);
    if (fd < 0)
        return error_errno(err, "create a memfd");
    int r = contents_fill_node(stager->zygote, node, fd, err);
    return r < 0 ? r : take_fd(&fd);
}

/* The descriptor is borrowed until the next call. A library's mappings come one after another. */
static int open_node(struct stager *stager, uint32_t index, struct error *err)
{
    const struct state *state = &stager->zygote->state;
    const struct saved_node *node = table_at(state->nodes, index);
    if (!node)
        return error_set(err, EBADMSG, "a mapping has no file");
    if (stager->open_node != index) {
        close_fd(&stager->open_node_fd);
        stager->open_node = index;
        stager->open_node_fd = node->kind == NODE_PATH
                                   ? open_path_node(stager, state_text(state, node->path), err)
                                   : open_nameless_node(stager, node, err);
    }
    return stager->open_node_fd;
}

uint64_t mapping_staged_bytes(const struct zygote *zygote, const struct saved_mapping *mapping)
{
    const struct patch *patch = patch_of(zygote, mapping);
    if (patch)
        return patch->bytes;
    uint64_t total = 0;
    range_for_each (extent, zygote->state.extents, mapping->extents)
        total += extent->size;
    return total;
}

static bool map_at(uint64_t address, const struct saved_mapping *mapping, int fd)
{
    int flags = MAP_FIXED_NOREPLACE | (fd < 0 ? MAP_ANONYMOUS : 0) |
                (mapping->flags & MAPPING_DROPPABLE ? MAP_DROPPABLE : MAP_PRIVATE) |
                (mapping->flags & MAPPING_GROWS_DOWN ? MAP_GROWSDOWN : 0) |
                (mapping->flags & MAPPING_NO_RESERVE ? MAP_NORESERVE : 0);
    int protection = mapping->extents.count ? PROT_READ | PROT_WRITE : (int)mapping->protection;
    off_t offset = fd < 0 ? 0 : (off_t)mapping->file_offset;
    if (mmap((void *)address, mapping->size, protection, flags, fd, offset) != MAP_FAILED)
        return true;
    /* The kernel joins neighbouring allocations into a mapping larger than it would grant at once. */
    return errno == ENOMEM &&
           mmap((void *)address, mapping->size, protection, flags | MAP_NORESERVE, fd, offset) != MAP_FAILED;
}

static int load_pages(const struct zygote *zygote, struct error *err)
{
    const struct state *state = &zygote->state;
    int r = contents_load_staged(zygote, err);
    table_for_each (mapping, state->mappings) {
        void *address = (void *)zygote->staged_at[table_index(state->mappings, mapping)];
        if (r < 0 || !address || !mapping->extents.count || patch_of(zygote, mapping))
            continue;
        /* The pages stay huge, but those that a child adds are small, as the program expects. */
        if (mapping_is_large_and_dense(zygote, mapping) && !(mapping->flags & MAPPING_HUGE))
            madvise(address, mapping->size, MADV_NOHUGEPAGE);
        if (mapping->kind != MAPPING_PRIVATE_FILE &&
            mprotect(address, mapping->size, (int)mapping->protection) < 0)
            r = error_errno(err, "protect the mapping at %#lx", mapping->start);
    }
    return r;
}

static bool are_alike(const struct state *state, const struct saved_mapping *a, const struct saved_mapping *b)
{
    struct range ours = range_clamp(a->extents, state->extents.count);
    struct range theirs = range_clamp(b->extents, state->extents.count);
    return memcmp(a, b, offsetof(struct saved_mapping, extents)) == 0 && ours.count == theirs.count &&
           (!ours.count || memcmp(state->extents.rows + ours.first, state->extents.rows + theirs.first,
                                  ours.count * sizeof *state->extents.rows) == 0);
}

/* Forks of one program have many mappings in common, down to the stored pages. Each is staged once. */
static bool share_mapping(struct stager *stager, const struct saved_mapping *mapping, uint32_t birth)
{
    struct zygote *zygote = stager->zygote;
    const struct state *state = &zygote->state;
    const struct index_entry *entry = index_next(&stager->placed_by_start, mapping->start, NULL);
    const struct placed_mapping *placed = entry ? &stager->placed.rows[entry->row] : NULL;
    if (!placed || !are_alike(state, placed->mapping, mapping))
        return false;
    zygote->owned.rows[placed->region].last_birth = birth;
    zygote->staged_at[table_index(state->mappings, mapping)] = mapping->start;
    range_for_each (extent, state->extents, mapping->extents)
        zygote->inherited[table_index(state->extents, extent)] = true;
    return true;
}

/* Whether the process is to inherit a mapping that another has placed here, and patch it. */
static bool patch_mapping(struct stager *stager, const struct saved_mapping *mapping, uint32_t birth)
{
    struct zygote *zygote = stager->zygote;
    if (mapping->kind != MAPPING_ANONYMOUS || mapping_staged_bytes(zygote, mapping) < PATCH_FROM_BYTES ||
        !stager->may_patch)
        return false;
    table_for_each (placed, stager->placed) {
        const struct saved_mapping *base = placed->mapping;
        if (!lies_within(mapping->start, mapping->size, base->start, base->size) ||
            base->kind != mapping->kind || base->flags != mapping->flags)
            continue;
        struct patch *patch = patch_between(&zygote->state, base, mapping);
        if (patch)
            zygote->owned.rows[placed->region].last_birth = birth;
        zygote->patches[table_index(zygote->state.mappings, mapping)] = patch;
        return patch;
    }
    return false;
}

static void note_placed(struct stager *stager, const struct saved_mapping *mapping, uint32_t birth)
{
    index_add(&stager->placed_by_start, mapping->start, stager->placed.count);
    *table_add(stager->placed) = (struct placed_mapping){mapping, stager->zygote->owned.count};
    *table_add(stager->zygote->owned) =
        (struct owned_region){mapping->start, mapping->start + mapping->size, birth, birth};
}

static int stage_mapping(struct stager *stager, const struct saved_mapping *mapping,
                         struct process_plan *plan, struct error *err)
{
    struct zygote *zygote = stager->zygote;
    if (share_mapping(stager, mapping, plan->birth))
        return 0;
    int fd = -1;
    if (mapping->kind == MAPPING_CODE && (fd = open_node(stager, mapping->source, err)) < 0)
        return fd;

    uint64_t address = mapping->start;
    bool is_inherited = zygote->staged_at[table_index(zygote->state.mappings, mapping)];
    if (is_inherited || (mapping->kind != MAPPING_PRIVATE_FILE &&
                         !patch_mapping(stager, mapping, plan->birth) && map_at(address, mapping, fd))) {
        note_placed(stager, mapping, plan->birth);
    } else {
        /* After a gap, so that it merges with nothing; a large one keeps its place within a huge page. */
        address = plan->arena.start + plan->arena.size + PAGE_BYTES;
        if (mapping->size >= HUGE_PAGE_BYTES)
            address += (mapping->start - address) % HUGE_PAGE_BYTES;
        plan->arena.size = address + mapping->size - plan->arena.start;
        if (!map_at(address, mapping, fd))
            return error_errno(err, "map %lu bytes for %#lx", mapping->size, mapping->start);
    }
    zygote->staged_at[table_index(zygote->state.mappings, mapping)] = address;
    if (mapping_is_large_and_dense(zygote, mapping))
        madvise((void *)address, mapping->size, MADV_HUGEPAGE);
    return 0;
}

int stage_memory(struct zygote *zygote, const struct zygote *base, int view_fd, struct error *err)
{
    const struct state *state = &zygote->state;
    scoped(stager_done) struct stager stager = {
        .zygote = zygote, .view_fd = view_fd, .open_node = NO_ROW, .open_node_fd = -1};
    stager.may_patch = !sqlite_keys_may_be_stale(state); /* the search for those reads every staged page */
    zygote->staged_at = xcalloc(state->mappings.count, sizeof *zygote->staged_at);
    zygote->patches = xcalloc(state->mappings.count, sizeof(struct patch *));
    zygote->plans = xcalloc(state->processes.count, sizeof *zygote->plans);
    zygote->inherited = xcalloc(state->extents.count, sizeof *zygote->inherited);

    int r;
    if ((base && (r = spawner_inherit(zygote, base, err)) < 0) || (r = read_own_mappings(&stager, err)) < 0)
        return r;
    struct region free_addresses = find_free_addresses(&stager);
    uint64_t next = free_addresses.start;

    table_for_each (birth, zygote->births.list) {
        const struct saved_process *process = table_at(state->processes, birth->process);
        if (!process)
            continue;
        struct process_plan *plan = &zygote->plans[birth->process];
        *plan = (struct process_plan){.arena = {next, SCRIPT_MAX_BYTES},
                                      .birth = table_index(zygote->births.list, birth)};
        range_for_each (mapping, state->mappings, process->mappings)
            if (mapping_is_staged(mapping) && stage_mapping(&stager, mapping, plan, err) < 0)
                return error_wrap(err, "process %d (%.15s)", process->pid, process->name);
        *table_add(zygote->owned) =
            (struct owned_region){next, next + plan->arena.size, plan->birth, plan->birth};
        next += plan->arena.size + PAGE_BYTES;
    }
    dontfork_join_neighbours(zygote);
    if (next - free_addresses.start > free_addresses.size)
        return error_set(err, ENOMEM, "the processes' mappings do not fit into one address space");
    if ((zygote->is_lasting && (r = large_pages_pack(zygote, err)) < 0) || (r = load_pages(zygote, err)) < 0)
        return r;

    /* Drops the page tables of what was read; the files stay mapped for each child's nameless nodes. */
    for (uint32_t i = 0; i < state->memory_files.count; i++)
        madvise((void *)zygote->memory_files[i].start, zygote->memory_files[i].size, MADV_DONTNEED);
    return 0;
}
