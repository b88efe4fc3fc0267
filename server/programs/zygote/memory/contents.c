/* Copies saved pages out of the snapshot's memory files, or out of the twins that still have them. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/shared/kernel/processor.h"
#include "programs/zygote/zygote.h"

#include <fcntl.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/wait.h>

/* The kernel puts a restored process's new mappings just below this program, so memory files go lower. */
#define MEMORY_FILES_BELOW_BYTES ((uint64_t)512 << 30)
#define MAX_LOADERS 4
#define ASSISTANT_STACK_BYTES (64 * KIB)

struct slice {
    uint64_t target;
    uint64_t source; /* an address: in the zygote, or in the twin if there is one */
    uint64_t size;
    int twin_fd;
};

int contents_open(struct zygote *zygote, struct error *err)
{
    const struct state *state = &zygote->state;
    zygote->memory_files = xcalloc(state->memory_files.count, sizeof *zygote->memory_files);
    uint64_t hint = ((uintptr_t)contents_open - MEMORY_FILES_BELOW_BYTES) & ~(HUGE_PAGE_BYTES - 1);
    table_for_each (file, state->memory_files) {
        scoped_free char *path = xasprintf("/objects/%s", state_text(state, file->name));
        scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
        struct stat status;
        if (fd < 0 || fstat(fd, &status) < 0)
            return error_errno(err, "open memory file %s", state_text(state, file->name));
        size_t size = (size_t)status.st_size;
        void *bytes = size ? mmap((void *)hint, size, PROT_READ, MAP_SHARED, fd, 0) : NULL;
        hint += size - size % HUGE_PAGE_BYTES + HUGE_PAGE_BYTES;
        if (bytes == MAP_FAILED)
            return error_errno(err, "map memory file %s", state_text(state, file->name));
        zygote->memory_files[table_index(state->memory_files, file)] =
            (struct region){(uintptr_t)bytes, size};
    }

    table_for_each (extent, state->extents) {
        uint64_t size = extent->memory_file < state->memory_files.count
                            ? zygote->memory_files[extent->memory_file].size
                            : 0;
        if (extent->stored_at > size || extent->size > size - extent->stored_at)
            return error_set(err, EBADMSG, "a memory file of the snapshot is truncated");
    }
    return 0;
}

static const void *extent_bytes(const struct zygote *zygote, const struct saved_extent *extent)
{
    return (const void *)(zygote->memory_files[extent->memory_file].start + extent->stored_at);
}

static int check_extent(const struct saved_mapping *mapping, const struct saved_extent *extent,
                        struct error *err)
{
    if (!lies_within(extent->position, extent->size, mapping->start, mapping->size))
        return error_set(err, EBADMSG, "saved pages lie outside their mapping");
    return 0;
}

static int load_slice(struct slice slice, struct error *err)
{
    /* One call costs less than a fault a page, and fails where a fault would kill. */
    if (madvise((void *)slice.target, slice.size, MADV_POPULATE_WRITE) < 0)
        return error_errno(err, "allocate the snapshot's pages");
    if (slice.twin_fd < 0)
        memcpy((void *)slice.target, (const void *)slice.source, slice.size);
    else if (pread_all(slice.twin_fd, (void *)slice.target, slice.size, (off_t)slice.source) < 0)
        return error_set(err, ESRCH, "the copy of its memory was killed before it was read");
    return 0;
}

static struct slice slice_of(const struct zygote *zygote, const struct saved_mapping *mapping,
                             uint64_t address, const struct saved_extent *extent)
{
    int twin_fd = deferred_pages_fd(zygote, extent);
    return (struct slice){address + (extent->position - mapping->start),
                          twin_fd < 0 ? (uintptr_t)extent_bytes(zygote, extent) : extent->position,
                          extent->size, twin_fd};
}

int contents_load_mapping(const struct zygote *zygote, const struct saved_mapping *mapping, uint64_t address,
                          struct error *err)
{
    int r = 0;
    range_for_each (extent, zygote->state.extents, mapping->extents)
        if (r == 0 && (r = check_extent(mapping, extent, err)) == 0)
            r = load_slice(slice_of(zygote, mapping, address, extent), err);
    return r;
}

struct shared_load {
    TABLE(struct slice) slices;
    _Atomic uint32_t next;
};

static void shared_load_done(struct shared_load *load)
{
    free(load->slices.rows);
}

/* Cut where huge pages are, so that no two processors want the same one. */
static void add_slices(struct shared_load *load, struct slice rest)
{
    while (rest.size) {
        uint64_t size = MIN(rest.size, HUGE_PAGE_BYTES - rest.target % HUGE_PAGE_BYTES);
        *table_add(load->slices) = (struct slice){rest.target, rest.source, size, rest.twin_fd};
        rest = (struct slice){rest.target + size, rest.source + size, rest.size - size, rest.twin_fd};
    }
}

static int load_slices(struct shared_load *load, struct error *err)
{
    int r = 0;
    for (uint32_t i; r == 0 && (i = load->next++) < load->slices.count;)
        r = load_slice(load->slices.rows[i], err);
    return r;
}

static int assist(void *load)
{
    return load_slices(load, &(struct error){0}) < 0;
}

/* The assistants are bare clones. Threads would leave the C library's signal handlers to every child. */
int contents_load_staged(const struct zygote *zygote, struct error *err)
{
    const struct state *state = &zygote->state;
    scoped(shared_load_done) struct shared_load load = {0};
    table_for_each (mapping, state->mappings) {
        uint64_t address = zygote->staged_at[table_index(state->mappings, mapping)];
        const struct patch *patch = patch_of(zygote, mapping);
        range_for_each (extent, state->extents, address ? mapping->extents : (struct range){0}) {
            int r = check_extent(mapping, extent, err);
            if (r < 0)
                return r;
            if (!patch && !zygote->inherited[table_index(state->extents, extent)])
                add_slices(&load, slice_of(zygote, mapping, address, extent));
        }
        if (patch)
            table_for_each (extent, patch->pages)
                add_slices(&load, slice_of(zygote, mapping, address, extent));
    }

    scoped_free char *stacks = xreallocarray(NULL, MAX_LOADERS, ASSISTANT_STACK_BYTES);
    cpu_set_t others = processor_others();
    for (size_t i = 1; i <= (size_t)CPU_COUNT(&others) && i < MIN(MAX_LOADERS, load.slices.count); i++) {
        pid_t assistant = clone(assist, stacks + i * ASSISTANT_STACK_BYTES, CLONE_VM, &load);
        if (assistant > 0)
            sched_setaffinity(assistant, sizeof others, &others);
    }
    int r = load_slices(&load, err);
    for (int status; waitpid(-1, &status, __WALL) > 0;)
        if (r == 0 && status != 0)
            r = error_set(err, ENOMEM, "the snapshot's pages could not all be loaded");
    return r;
}

int contents_fill_node(const struct zygote *zygote, const struct saved_node *node, int fd, struct error *err)
{
    range_for_each (extent, zygote->state.extents, node->extents)
        if (pwrite_all(fd, extent_bytes(zygote, extent), extent->size, (off_t)extent->position) < 0)
            return error_errno(err, "refill %s", state_text(&zygote->state, node->path));
    /* Extents are whole pages. */
    if (ftruncate(fd, (off_t)node->size) < 0)
        return error_errno(err, "size %s", state_text(&zygote->state, node->path));
    return 0;
}
