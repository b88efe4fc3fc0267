/* Copies saved pages out of the snapshot's memory files. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/holder/holder.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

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

int contents_load_mapping(const struct holder *holder, const struct saved_mapping *mapping, uint64_t address,
                          struct error *err)
{
    range_for_each (extent, holder->state.extents, mapping->extents) {
        uint64_t offset = extent->position - mapping->start;
        if (offset > mapping->size || extent->size > mapping->size - offset)
            return error_set(err, EBADMSG, "saved pages lie outside their mapping");
        /* One call costs less than a fault a page, and fails where a fault would kill. */
        void *target = (void *)(address + offset);
        if (madvise(target, extent->size, MADV_POPULATE_WRITE) < 0)
            return error_errno(err, "allocate the pages at %#lx", extent->position);
        memcpy(target, extent_bytes(holder, extent), extent->size);
    }
    return 0;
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
