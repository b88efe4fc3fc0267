/* Requests about names. */
#include "programs/files/daemon.h"

#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

/* A listing can bring its files' attributes along. That spares `grep -r` a request for each, but costs `find`
 * the kernel's work of caching them. So each file that is looked up earns this many in the next listings. */
#define CREDIT_PER_LOOKUP 16
#define MAX_CREDIT 256

static int answer_entry(struct request *request, const struct inode *inode)
{
    describe_entry(request->served, inode, answer_add(request, struct fuse_entry_out));
    return 0;
}

int serve_lookup(struct request *request)
{
    struct inode found;
    int r = name_find(request->served->volume, request->inode.number, request->body, &found);
    if (r == 0 && !S_ISDIR(found.mode))
        request->served->prefetch_credit =
            MIN(request->served->prefetch_credit + CREDIT_PER_LOOKUP, MAX_CREDIT);
    if (r == -ENOENT) /* so that the kernel remembers */
        answer_add(request, struct fuse_entry_out)->entry_valid = FOR_EVER_S;
    return r == -ENOENT ? 0 : r < 0 ? r : answer_entry(request, &found);
}

static bool take_reused_inode(struct served *served, mode_t mode, struct inode *out)
{
    if (!served->reused_inode || inode_load(served->volume, served->reused_inode, out) < 0 ||
        (out->mode ^ mode) & S_IFMT || (S_ISDIR(mode) && out->names))
        return false;
    served->reused_inode = 0;
    return true;
}

/* What a request asks to have made. */
struct recipe {
    mode_t mode, umask;
    const char *name;   /* NULL for O_TMPFILE */
    const char *target; /* of a symbolic link */
};

static int make_inode(struct request *request, const struct recipe *recipe, struct inode *out)
{
    struct volume *volume = request->served->volume;
    const struct inode *folder = &request->inode;
    bool takes_group = folder->mode & S_ISGID;
    uint32_t uid = request->header->uid - settings.first_id, gid = request->header->gid - settings.first_id;
    if (uid >= VOLUME_ID_COUNT || gid >= VOLUME_ID_COUNT)
        return -EOVERFLOW;
    *out = (struct inode){.mode = recipe->mode | (takes_group && S_ISDIR(recipe->mode) ? S_ISGID : 0),
                          .uid = (uint16_t)uid,
                          .gid = takes_group ? folder->gid : (uint16_t)gid};
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    for (enum time_kind kind = 0; kind < TIME_KINDS; kind++)
        inode_set_time(out, kind, now);
    int r = inode_create(volume, out);
    if (r < 0)
        return r;
    return recipe->target ? target_write(volume, out, recipe->target)
                          : acl_inherit(volume, folder, out, recipe->umask);
}

static int create(struct request *request, struct recipe recipe)
{
    struct volume *volume = request->served->volume;
    struct inode file;
    bool is_reused = take_reused_inode(request->served, recipe.mode, &file);
    int r = is_reused ? 0 : make_inode(request, &recipe, &file);
    if (r == 0 && recipe.name)
        r = name_add(volume, &request->inode, recipe.name, &file);
    if (r < 0) {
        orphans_destroy(request->served);
        return r;
    }
    return answer_entry(request, &file);
}

int serve_mknod(struct request *request)
{
    const struct fuse_mknod_in *in = (const void *)request->body;
    if (!S_ISREG(in->mode) && !S_ISFIFO(in->mode) && !S_ISSOCK(in->mode))
        return -EPERM;
    return create(request, (struct recipe){in->mode, in->umask, .name = (const char *)(in + 1)});
}

int serve_mkdir(struct request *request)
{
    const struct fuse_mkdir_in *in = (const void *)request->body;
    return create(request, (struct recipe){S_IFDIR | in->mode, in->umask, .name = (const char *)(in + 1)});
}

int serve_symlink(struct request *request)
{
    const char *name = request->body;
    return create(request, (struct recipe){S_IFLNK | ACCESSPERMS, .name = name, name + strlen(name) + 1});
}

int serve_tmpfile(struct request *request)
{
    const struct fuse_create_in *in = (const void *)request->body;
    int r = create(request, (struct recipe){.mode = in->mode, .umask = in->umask});
    answer_add(request, struct fuse_open_out)->open_flags = FOPEN_KEEP_CACHE;
    return r;
}

int serve_link(struct request *request)
{
    const struct fuse_link_in *in = (const void *)request->body;
    struct volume *volume = request->served->volume;
    struct inode file;
    if (in->oldnodeid >> INODE_BITS != request->served->number)
        return -EXDEV;
    int r = inode_load(volume, node_inode(in->oldnodeid), &file);
    if (r < 0)
        return r;
    /* A file of O_TMPFILE can be linked in only once. The kernel knows that, but not after a restore. */
    if (!file.names && file.was_linked_in)
        return -ENOENT;
    file.was_linked_in |= !file.names;
    if ((r = name_add(volume, &request->inode, (const char *)(in + 1), &file)) < 0)
        return r;
    return answer_entry(request, &file);
}

int serve_readlink(struct request *request)
{
    scoped_buffer struct buffer target = {0};
    int r = target_read(request->served->volume, &request->inode, &target);
    if (r == 0 && target.length)
        memcpy(answer_extend(request, target.length), target.data, target.length);
    return r;
}

int serve_remove(struct request *request)
{
    struct volume *volume = request->served->volume;
    struct inode file;
    int r = name_find(volume, request->inode.number, request->body, &file);
    if (r < 0 || (r = folder_check_empty(volume, &file)) < 0)
        return r;
    return name_remove(volume, &request->inode, request->body, &file);
}

/* The kernel does not know that a folder's listing changes, in "..", when it moves. */
static void drop_listing(struct request *request, uint64_t parent, const char *name)
{
    struct inode moved;
    if (name_find(request->served->volume, parent, name, &moved) == 0 && S_ISDIR(moved.mode))
        drop_cached_pages(request, moved.number, 0, 0);
}

int serve_rename(struct request *request)
{
    const struct fuse_rename2_in *in = (const void *)request->body;
    bool has_flags = request->header->opcode == FUSE_RENAME2;
    const char *name = request->body + (has_flags ? sizeof *in : sizeof(struct fuse_rename_in));
    if (in->newdir >> INODE_BITS != request->served->number)
        return -EXDEV;
    const char *new_name = name + strlen(name) + 1;
    uint64_t from = request->inode.number, to = node_inode(in->newdir);
    int r = name_move(request->served->volume, from, name, to, new_name, has_flags ? in->flags : 0);
    if (r == 0 && from != to) {
        drop_listing(request, from, name);
        drop_listing(request, to, new_name);
    }
    return r;
}

/* The two positions before the first name's are those of "." and "..". */
static int entry_next(const struct request *request, uint64_t position, struct folder_entry *out)
{
    struct volume *volume = request->served->volume;
    uint64_t folder = request->inode.number;
    if (position >= FIRST_NAME_POSITION)
        return name_next(volume, folder, position, out);
    *out = (struct folder_entry){position, {folder, DT_DIR, "."}};
    if (position == 0)
        return 0;
    strcpy(out->stored.name, "..");
    int r = parent_next(volume, folder, 0, &out->stored.inode);
    return r == -ENOENT ? 0 : r;
}

static bool is_worth_prefetching(struct served *served, const struct folder_entry *entry)
{
    if (entry->stored.type == DT_DIR)
        return entry->position >= FIRST_NAME_POSITION;
    bool has_credit = served->prefetch_credit;
    served->prefetch_credit -= has_credit;
    return has_credit;
}

int serve_readdir(struct request *request)
{
    const struct fuse_read_in *in = (const void *)request->body;
    bool with_attributes = request->header->opcode == FUSE_READDIRPLUS;
    struct folder_entry entry;
    int r;
    for (uint64_t position = in->offset; (r = entry_next(request, position, &entry)) == 0;) {
        size_t length = strlen(entry.stored.name), size = FUSE_DIRENT_ALIGN(FUSE_NAME_OFFSET + length);
        if (request->answer_size + with_attributes * sizeof(struct fuse_entry_out) + size >
            MIN(in->size, MAX_TRANSFER_BYTES))
            break;
        struct fuse_entry_out *known = with_attributes ? answer_add(request, struct fuse_entry_out) : NULL;
        struct inode file;
        if (known && is_worth_prefetching(request->served, &entry) &&
            inode_load(request->served->volume, entry.stored.inode, &file) == 0)
            describe_entry(request->served, &file, known);
        position = entry.position + 1;
        struct fuse_dirent *out = answer_extend(request, size);
        *out = (struct fuse_dirent){entry.stored.inode, position, (uint32_t)length, entry.stored.type};
        memcpy(out->name, entry.stored.name, length);
    }
    return r == -ENOENT || request->answer_size ? 0 : r;
}
