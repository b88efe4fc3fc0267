/* Requests about contents.
 *
 * A store into a mapping cannot fail, so the kernel may later bring a page for which there is no room. Only
 * msync would hear of that. The file is then spoilt: reading it from here fails, and so does a capture, until
 * it is emptied or deleted. */
#include "programs/files/daemon.h"

#include <sys/param.h>

int serve_read(struct request *request)
{
    const struct fuse_read_in *in = (const void *)request->body;
    if (inode_list_has(&request->served->spoilt, request->inode.number))
        return -EIO;
    ssize_t size = contents_read(request->served->volume, &request->inode, in->offset, request->answer,
                                 MIN(in->size, MAX_TRANSFER_BYTES));
    request->answer_size = size < 0 ? 0 : (size_t)size;
    return size < 0 ? (int)size : 0;
}

int serve_write(struct request *request)
{
    const struct fuse_write_in *in = (const void *)request->body;
    struct served *served = request->served;
    ssize_t size = check_not_loaded(request);
    if (in->write_flags & FUSE_WRITE_KILL_SUIDGID)
        drop_set_id_bits(&request->inode);
    if (size == 0)
        size = contents_write(served->volume, &request->inode, in->offset, in + 1, in->size);
    if (in->write_flags & FUSE_WRITE_CACHE && size != in->size) {
        if (!inode_list_has(&served->spoilt, request->inode.number))
            *table_add(served->spoilt.numbers) = request->inode.number;
        return size < 0 ? (int)size : -ENOSPC;
    }
    answer_add(request, struct fuse_write_out)->size = (uint32_t)size;
    return size < 0 ? (int)size : 0;
}

int serve_fallocate(struct request *request)
{
    const struct fuse_fallocate_in *in = (const void *)request->body;
    int r = check_not_loaded(request);
    return r < 0 ? r
                 : contents_allocate(request->served->volume, &request->inode, in->mode, in->offset,
                                     in->length);
}

/* The first hole from an offset on. It is empty if that is the end of the file. */
static int find_hole(struct request *request, uint64_t offset, int64_t *ret_start, int64_t *ret_end)
{
    struct volume *volume = request->served->volume;
    int r = inode_load(volume, request->inode.number, &request->inode);
    if (r < 0 || (*ret_start = contents_seek(volume, &request->inode, offset, SEEK_HOLE)) < 0)
        return r < 0 ? r : (int)*ret_start;
    if ((*ret_end = contents_seek(volume, &request->inode, (uint64_t)*ret_start, SEEK_DATA)) == -ENXIO)
        *ret_end = (int64_t)request->inode.size;
    return *ret_end < 0 ? (int)*ret_end : 0;
}

/* The kernel may have pages in a hole that were written through a mapping, and does not bring them before it
 * asks. So a hole is reported only once those have had their chance to fill it. */
int serve_lseek(struct request *request)
{
    const struct fuse_lseek_in *in = (const void *)request->body;
    int64_t offset = (int64_t)in->offset, start = -1, end = -1;
    for (int64_t settled = -1;; settled = end) {
        int r = find_hole(request, (uint64_t)offset, &start, &end);
        if (r < 0)
            return r;
        if (start == end || start < settled || (in->whence == SEEK_DATA && start > offset))
            break;
        drop_cached_pages(request, request->inode.number, (uint64_t)start, (uint64_t)(end - start));
    }
    offset = in->whence == SEEK_HOLE ? start : start > offset ? offset : end;
    answer_add(request, struct fuse_lseek_out)->offset = (uint64_t)offset;
    return in->whence == SEEK_DATA && (uint64_t)offset == request->inode.size ? -ENXIO : 0;
}
