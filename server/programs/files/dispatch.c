/* Gives each request to its handler. The kernel is trusted to send whole ones. It stops asking for what is
 * answered with ENOSYS: opening, flushing and creating, for which it uses mknod. */
#include "programs/files/daemon.h"

#include <string.h>
#include <sys/param.h>

#define PROTOCOL_MINOR 39
#define MAX_BACKGROUND_REQUESTS 1024
/* Those who wait for a stalled daemon cannot be killed. Since Linux 6.15 the kernel ends the connection after
 * this long. Debian 12's headers lack the flag, in flags2, and the field, which is the second after that. */
#define REQUEST_TIMEOUT_S 900
#define REQUEST_TIMEOUT_FLAG (1U << (42 - 32))

#define WANTED_FLAGS \
    (FUSE_ASYNC_READ | FUSE_BIG_WRITES | FUSE_DONT_MASK | FUSE_DO_READDIRPLUS | FUSE_READDIRPLUS_AUTO | \
     FUSE_PARALLEL_DIROPS | FUSE_POSIX_ACL | FUSE_MAX_PAGES | FUSE_CACHE_SYMLINKS | \
     FUSE_EXPLICIT_INVAL_DATA | FUSE_HANDLE_KILLPRIV_V2 | FUSE_SETXATTR_EXT)

void *answer_extend(struct request *request, size_t size)
{
    request->answer_size += size;
    return memset(request->answer + request->answer_size - size, 0, size);
}

int answer_init(struct request *request, uint32_t wanted_flags)
{
    const struct fuse_init_in *in = (const void *)request->body;
    struct fuse_init_out *out = answer_add(request, struct fuse_init_out);
    *out = (struct fuse_init_out){.major = FUSE_KERNEL_VERSION,
                                  .minor = MIN(in->minor, PROTOCOL_MINOR),
                                  .max_readahead = in->max_readahead,
                                  .flags = in->flags & (wanted_flags | FUSE_INIT_EXT),
                                  .flags2 = in->flags2 & REQUEST_TIMEOUT_FLAG,
                                  .max_background = MAX_BACKGROUND_REQUESTS,
                                  .congestion_threshold = MAX_BACKGROUND_REQUESTS,
                                  .max_write = MAX_TRANSFER_BYTES,
                                  .time_gran = 1,
                                  .max_pages = MAX_TRANSFER_BYTES / BLOCK_BYTES};
    memcpy((char *)out + offsetof(struct fuse_init_out, flags2) + 2 * sizeof(uint32_t),
           &(uint16_t){REQUEST_TIMEOUT_S}, sizeof(uint16_t));
    return 0;
}

static int serve_init(struct request *request)
{
    return answer_init(request, WANTED_FLAGS);
}

static int succeed(struct request *request)
{
    (void)request;
    return 0;
}

static int find_no_xattr(struct request *request)
{
    (void)request;
    return -ENODATA;
}

static const struct operation {
    handler *in_volume, *in_top;
    handler *anywhere; /* takes no lock */
} operations[] = {
    [FUSE_INIT] = {.anywhere = serve_init},
    [FUSE_DESTROY] = {.anywhere = succeed},
    [FUSE_RELEASE] = {.anywhere = succeed},
    [FUSE_FORGET] = {.anywhere = serve_forget},
    [FUSE_BATCH_FORGET] = {.anywhere = serve_batch_forget},
    [FUSE_LOOKUP] = {serve_lookup, serve_top_lookup},
    [FUSE_GETATTR] = {serve_getattr, serve_top_getattr},
    [FUSE_IOCTL] = {serve_ioctl, serve_top_ioctl},
    [FUSE_GETXATTR] = {serve_getxattr, find_no_xattr},
    [FUSE_STATX] = {serve_statx},
    [FUSE_SETATTR] = {serve_setattr},
    [FUSE_STATFS] = {serve_statfs},
    [FUSE_LISTXATTR] = {serve_listxattr},
    [FUSE_SETXATTR] = {serve_setxattr},
    [FUSE_REMOVEXATTR] = {serve_removexattr},
    [FUSE_MKNOD] = {serve_mknod},
    [FUSE_MKDIR] = {serve_mkdir},
    [FUSE_SYMLINK] = {serve_symlink},
    [FUSE_TMPFILE] = {serve_tmpfile},
    [FUSE_LINK] = {serve_link},
    [FUSE_READLINK] = {serve_readlink},
    [FUSE_UNLINK] = {serve_remove},
    [FUSE_RMDIR] = {serve_remove},
    [FUSE_RENAME] = {serve_rename},
    [FUSE_RENAME2] = {serve_rename},
    [FUSE_READDIR] = {serve_readdir},
    [FUSE_READDIRPLUS] = {serve_readdir},
    [FUSE_READ] = {serve_read},
    [FUSE_WRITE] = {serve_write},
    [FUSE_FALLOCATE] = {serve_fallocate},
    [FUSE_LSEEK] = {serve_lseek},
    [FUSE_FSYNC] = {serve_fsync},
    [FUSE_FSYNCDIR] = {serve_fsync},
};

int volumes_serve(struct request *request)
{
    const struct fuse_in_header *header = request->header;
    const struct operation *operation =
        header->opcode < ARRAY_LENGTH(operations) ? &operations[header->opcode] : &(struct operation){0};
    if (!operation->in_volume)
        return operation->anywhere ? operation->anywhere(request) : -ENOSYS;
    if (header->nodeid == FUSE_ROOT_ID)
        return operation->in_top ? operation->in_top(request) : -EPERM;

    scoped(served_leave) struct served *served = served_enter((uint32_t)(header->nodeid >> INODE_BITS));
    if (!served)
        return -ESTALE;
    served->was_used = true;
    request->served = served;
    int r = inode_load(served->volume, node_inode(header->nodeid), &request->inode);
    r = r < 0 ? r : operation->in_volume(request);
    /* ENOSYS from the host would turn the operation off for every sandbox. */
    return r == -ENOSYS ? -EIO : r;
}
