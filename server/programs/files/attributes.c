/* Requests about what a file has besides its names and contents. */
#include "programs/files/daemon.h"

#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#define SECTORS_PER_BLOCK (BLOCK_BYTES / 512)

void describe(const struct inode *inode, struct fuse_attr *out)
{
    bool is_folder = S_ISDIR(inode->mode);
    *out = (struct fuse_attr){.ino = inode->number,
                              .size = is_folder ? BLOCK_BYTES : inode->size,
                              .blocks = (is_folder ? 1 : inode->blocks) * SECTORS_PER_BLOCK,
                              .atime = (uint64_t)inode->seconds[TIME_ACCESSED],
                              .mtime = (uint64_t)inode->seconds[TIME_MODIFIED],
                              .ctime = (uint64_t)inode->seconds[TIME_CHANGED],
                              .atimensec = inode->nanoseconds[TIME_ACCESSED],
                              .mtimensec = inode->nanoseconds[TIME_MODIFIED],
                              .ctimensec = inode->nanoseconds[TIME_CHANGED],
                              .mode = inode->mode,
                              .nlink = inode_links(inode),
                              .uid = settings.first_id + inode->uid,
                              .gid = settings.first_id + inode->gid,
                              .rdev = inode->device,
                              .blksize = BLOCK_BYTES};
}

void describe_entry(struct served *served, const struct inode *inode, struct fuse_entry_out *out)
{
    *out = (struct fuse_entry_out){
        .nodeid = node_id(served, inode->number), .entry_valid = FOR_EVER_S, .attr_valid = FOR_EVER_S};
    describe(inode, &out->attr);
    lookups_add(served, inode->number);
}

static int answer_attributes(struct request *request, const struct inode *inode)
{
    struct fuse_attr_out *out = answer_add(request, struct fuse_attr_out);
    out->attr_valid = FOR_EVER_S;
    describe(inode, &out->attr);
    return 0;
}

int serve_getattr(struct request *request)
{
    return answer_attributes(request, &request->inode);
}

static struct statx_timestamp time_of(const struct inode *inode, enum time_kind kind)
{
    return (struct statx_timestamp){.tv_sec = inode->seconds[kind], .tv_nsec = inode->nanoseconds[kind]};
}

int serve_statx(struct request *request)
{
    const struct inode *inode = &request->inode;
    struct fuse_attr basic;
    describe(inode, &basic);
    struct statx status = {.stx_mask = STATX_BASIC_STATS | STATX_BTIME,
                           .stx_blksize = basic.blksize,
                           .stx_nlink = basic.nlink,
                           .stx_uid = basic.uid,
                           .stx_gid = basic.gid,
                           .stx_mode = (uint16_t)basic.mode,
                           .stx_ino = basic.ino,
                           .stx_size = basic.size,
                           .stx_blocks = basic.blocks,
                           .stx_atime = time_of(inode, TIME_ACCESSED),
                           .stx_btime = time_of(inode, TIME_BORN),
                           .stx_ctime = time_of(inode, TIME_CHANGED),
                           .stx_mtime = time_of(inode, TIME_MODIFIED),
                           .stx_rdev_major = major(basic.rdev),
                           .stx_rdev_minor = minor(basic.rdev)};
    struct fuse_statx_out *out = answer_add(request, struct fuse_statx_out);
    _Static_assert(sizeof out->stat == sizeof status, "the kernel lays the two out alike");
    out->attr_valid = FOR_EVER_S;
    memcpy(&out->stat, &status, sizeof status);
    return 0;
}

void drop_set_id_bits(struct inode *inode)
{
    if (!S_ISDIR(inode->mode))
        inode->mode &= ~(uint32_t)(inode->mode & S_IXGRP ? S_ISUID | S_ISGID : S_ISUID);
}

static void set_times(const struct fuse_setattr_in *in, struct inode *inode)
{
    struct timespec now = {inode->seconds[TIME_CHANGED], inode->nanoseconds[TIME_CHANGED]};
    if (in->valid & FATTR_ATIME)
        inode_set_time(inode, TIME_ACCESSED,
                       in->valid & FATTR_ATIME_NOW ? now
                                                   : (struct timespec){(time_t)in->atime, in->atimensec});
    if (in->valid & FATTR_MTIME)
        inode_set_time(inode, TIME_MODIFIED,
                       in->valid & FATTR_MTIME_NOW ? now
                                                   : (struct timespec){(time_t)in->mtime, in->mtimensec});
}

int serve_setattr(struct request *request)
{
    const struct fuse_setattr_in *in = (const void *)request->body;
    struct volume *volume = request->served->volume;
    struct inode *inode = &request->inode;
    int r = in->valid & FATTR_SIZE ? check_not_loaded(request) : 0;
    if (r < 0)
        return r;
    uint32_t uid = in->valid & FATTR_UID ? in->uid - settings.first_id : inode->uid;
    uint32_t gid = in->valid & FATTR_GID ? in->gid - settings.first_id : inode->gid;
    if (uid >= VOLUME_ID_COUNT || gid >= VOLUME_ID_COUNT)
        return -EINVAL;
    if (in->valid & FATTR_SIZE && (r = contents_resize(volume, inode, in->size)) < 0)
        return r;
    if (in->valid & FATTR_SIZE && !in->size)
        inode_list_remove(&request->served->spoilt, inode->number);

    inode->uid = (uint16_t)uid;
    inode->gid = (uint16_t)gid;
    /* One that asks for nothing is a chown to the same owner, or comes before a write to a set-ID file. */
    if (in->valid & FATTR_KILL_SUIDGID || !(in->valid & ~(uint32_t)(FATTR_FH | FATTR_LOCKOWNER)))
        drop_set_id_bits(inode);
    if (in->valid & FATTR_MODE) {
        inode->mode = (inode->mode & S_IFMT) | (in->mode & ALLPERMS);
        if ((r = acl_follow_mode(volume, inode)) < 0)
            return r;
    }
    inode_stamp(volume, inode, false);
    set_times(in, inode);
    return (r = inode_store(volume, inode)) < 0 ? r : answer_attributes(request, inode);
}

int serve_statfs(struct request *request)
{
    if (settings.is_ending)
        return -ESHUTDOWN;
    struct volume_usage usage = volume_usage(request->served->volume);
    uint64_t free_blocks = usage.free_bytes / BLOCK_BYTES,
             blocks = usage.used_bytes / BLOCK_BYTES + free_blocks;
    answer_add(request, struct fuse_statfs_out)->st = (struct fuse_kstatfs){.blocks = blocks,
                                                                            .bfree = free_blocks,
                                                                            .bavail = free_blocks,
                                                                            .files = blocks,
                                                                            .ffree = free_blocks,
                                                                            .bsize = BLOCK_BYTES,
                                                                            .namelen = NAME_MAX,
                                                                            .frsize = BLOCK_BYTES};
    return 0;
}

static int answer_value(struct request *request, const struct buffer *value)
{
    const struct fuse_getxattr_in *in = (const void *)request->body;
    if (!in->size)
        answer_add(request, struct fuse_getxattr_out)->size = (uint32_t)value->length;
    else if (value->length > in->size)
        return -ERANGE;
    else if (value->length)
        memcpy(answer_extend(request, value->length), value->data, value->length);
    return 0;
}

int serve_getxattr(struct request *request)
{
    scoped_buffer struct buffer value = {0};
    const char *name = request->body + sizeof(struct fuse_getxattr_in);
    int r = xattr_get(request->served->volume, &request->inode, name, settings.first_id, &value);
    return r < 0 ? r : answer_value(request, &value);
}

int serve_listxattr(struct request *request)
{
    scoped_buffer struct buffer names = {0};
    int r = xattr_list(request->served->volume, &request->inode, &names);
    return r < 0 ? r : answer_value(request, &names);
}

int serve_setxattr(struct request *request)
{
    const struct fuse_setxattr_in *in = (const void *)request->body;
    const char *name = (const char *)(in + 1);
    if (in->setxattr_flags & FUSE_SETXATTR_ACL_KILL_SGID && strcmp(name, "system.posix_acl_access") == 0)
        request->inode.mode &= ~(uint32_t)S_ISGID;
    return xattr_set(request->served->volume, &request->inode, name, name + strlen(name) + 1, in->size,
                     (int)in->flags, settings.first_id);
}

int serve_removexattr(struct request *request)
{
    return xattr_set(request->served->volume, &request->inode, request->body, NULL, 0, 0, settings.first_id);
}
