/* Copies saved pages out of the snapshot's memory files. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/holder/holder.h"

#include <fcntl.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define SLICE_BYTES (8 * MIB)
#define ASSISTANT_STACK_BYTES (64 * KIB)

int contents_open(struct holder *holder, struct error *err)
{
    const struct state *state = &holder->state;
    holder->memory_files = xcalloc(state->memory_files.count, sizeof *holder->memory_files);
    table_for_each (file, state->memory_files) {
        scoped_free char *path = xasprintf("data/objects/%s", state_text(state, file->name));
        scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
        struct stat status;
        if (fd < 0 || fstat(fd, &status) < 0)
            return error_errno(err, "open memory file %s", state_text(state, file->name));
        size_t size = (size_t)status.st_size;
        void *bytes = size ? mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0) : NULL;
        if (bytes == MAP_FAILED)
            return error_errno(err, "map memory file %s", state_text(state, file->name));
        holder->memory_files[table_index(state->memory_files, file)] =
            (struct region){(uintptr_t)bytes, size};
    }

    table_for_each (extent, state->extents) {
        uint64_t size = extent->memory_file < state->memory_files.count
                            ? holder->memory_files[extent->memory_file].size
                            : 0;
        if (extent->stored_at > size || extent->size > size - extent->stored_at)
            return error_set(err, EBADMSG, "a memory file of the snapshot is truncated");
    }
    return 0;
}

static const void *extent_bytes(const struct holder *holder, const struct saved_extent *extent)
{
    return (const void *)(holder->memory_files[extent->memory_file].start + extent->stored_at);
}

/* Those of a mapping's pages that lie in [from, to), as the saved process counts addresses. */
static int load_part(const struct holder *holder, const struct saved_mapping *mapping, uint64_t address,
                     uint64_t from, uint64_t to, struct error *err)
{
    range_for_each (extent, holder->state.extents, mapping->extents) {
        uint64_t offset = extent->position - mapping->start;
        if (offset > mapping->size || extent->size > mapping->size - offset)
            return error_set(err, EBADMSG, "saved pages lie outside their mapping");
        uint64_t start = MAX(extent->position, from), end = MIN(extent->position + extent->size, to);
        if (start >= end)
            continue;
        /* One call costs less than a fault a page, and fails where a fault would kill. */
        void *target = (void *)(address + start - mapping->start);
        if (madvise(target, end - start, MADV_POPULATE_WRITE) < 0)
            return error_errno(err, "allocate the pages at %#lx", start);
        memcpy(target, (const char *)extent_bytes(holder, extent) + (start - extent->position), end - start);
    }
    return 0;
}

int contents_load_mapping(const struct holder *holder, const struct saved_mapping *mapping, uint64_t address,
                          struct error *err)
{
    return load_part(holder, mapping, address, 0, UINT64_MAX, err);
}

struct shared_load {
    const struct holder *holder;
    const struct saved_mapping *mapping;
    uint64_t address;
    _Atomic uint64_t next_slice;
};

static int load_slices(struct shared_load *load, struct error *err)
{
    int r = 0;
    for (uint64_t from;
         r == 0 && (from = load->next_slice++ * SLICE_BYTES) < load->mapping->start + load->mapping->size;)
        r = load_part(load->holder, load->mapping, load->address, from, from + SLICE_BYTES, err);
    return r;
}

static int assist(void *load)
{
    return load_slices(load, &(struct error){0}) < 0;
}

/* The assistants are bare clones. Threads would leave the C library's signal handlers to every child. */
int contents_load_large_mapping(const struct holder *holder, const struct saved_mapping *mapping,
                                uint64_t address, struct error *err)
{
    struct shared_load load = {holder, mapping, address, mapping->start / SLICE_BYTES};
    scoped_free char *stacks = xreallocarray(NULL, HOLDER_MAX_LANES, ASSISTANT_STACK_BYTES);
    for (size_t i = 1; i < holder->lanes / 2; i++)
        clone(assist, stacks + i * ASSISTANT_STACK_BYTES, CLONE_VM, &load);

    int r = load_slices(&load, err);
    for (int status; waitpid(-1, &status, __WALL) > 0;)
        if (r == 0 && status != 0)
            r = error_set(err, ENOMEM, "the pages at %#lx could not all be loaded", mapping->start);
    return r;
}

int contents_fill_node(const struct holder *holder, const struct saved_node *node, int fd, struct error *err)
{
    range_for_each (extent, holder->state.extents, node->extents)
        if (pwrite_all(fd, extent_bytes(holder, extent), extent->size, (off_t)extent->position) < 0)
            return error_errno(err, "refill %s", state_text(&holder->state, node->path));
    /* Extents are whole pages. */
    if (ftruncate(fd, (off_t)node->size) < 0)
        return error_errno(err, "size %s", state_text(&holder->state, node->path));
    return 0;
}
