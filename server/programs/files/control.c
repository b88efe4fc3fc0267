/* The top folder and the ioctls of daemon_protocol.h. */
#include "programs/files/daemon.h"

#include <string.h>
#include <sys/stat.h>

/* Beyond this, a capture first commits, so that its segment does not keep what was deleted. */
#define SEALED_STALE_BYTES MIB

int serve_top_getattr(struct request *request)
{
    *answer_add(request, struct fuse_attr_out) = (struct fuse_attr_out){
        .attr_valid = FOR_EVER_S, .attr = {.ino = FUSE_ROOT_ID, .mode = S_IFDIR | S_IRWXU, .nlink = 2}};
    return 0;
}

/* The kernel asks again each time, and drops all that it has beneath a name that has gone. */
int serve_top_lookup(struct request *request)
{
    char *rest;
    scoped(served_leave) struct served *served = served_enter((uint32_t)strtoul(request->body, &rest, 10));
    uint64_t number = *rest ? strtoull(rest + 1, NULL, 10) : ROOT_INODE;
    if (!served || (*rest && !inode_list_has(&served->shown, number)))
        return -ENOENT;
    struct inode inode;
    int r = inode_load(served->volume, number, &inode);
    if (r < 0 || (inode.mode & S_IFMT) != (*rest ? S_IFREG : S_IFDIR))
        return r < 0 ? r : -ENOENT;
    struct fuse_entry_out *out = answer_add(request, struct fuse_entry_out);
    describe_entry(served, &inode, out);
    out->entry_valid = 0;
    return 0;
}

static int prepare_seal(struct request *request, struct served *served)
{
    int r = volume_merge(served->volume);
    if (r == 0 && volume_stale_bytes(served->volume) > SEALED_STALE_BYTES) {
        connection_hand_over(request->connection);
        r = commit_and_wait(served);
    }
    volume_tidy(served->volume, false);
    return r;
}

static int operate(struct request *request, struct served *served, struct files_call *call)
{
    int r = 0;
    switch ((enum files_operation)call->operation) {
    case FILES_OPEN:
        /* Damage is better reported here than by a failure to mount. */
        if ((r = inode_load(served->volume, ROOT_INODE, &request->inode)) < 0)
            served_close(served);
        else
            orphans_destroy(served);
        break;
    case FILES_ABANDON:
        connection_hand_over(request->connection);
        r = commit_and_wait(served);
        /* fallthrough */
    case FILES_CLOSE:
        served_close(served);
        break;
    case FILES_MERGE:
        return prepare_seal(request, served);
    case FILES_SEAL:
        return volume_seal(served->volume, &call->version);
    case FILES_PIN:
        return volume_pin(served->volume, &call->version);
    case FILES_UNPIN:
        volume_unpin(served->volume);
        break;
    case FILES_MEASURE:
        call->used_bytes = volume_usage(served->volume).used_bytes;
        break;
    case FILES_SHOW:
        *table_add(served->shown.numbers) = call->inode;
        break;
    case FILES_NEXT:
        return -EINVAL;
    case FILES_HIDE:
        inode_list_remove(&served->shown, call->inode);
        break;
    }
    return r;
}

static int answer_call(struct request *request, struct files_call *call)
{
    struct error *err = &call->error;
    if (call->operation == FILES_NEXT) {
        served_find_next(call);
        return 0;
    }
    if (call->operation == FILES_OPEN) {
        if (!version_is_valid(&call->version))
            return error_set(err, EBADMSG, "the list of its files' segments is damaged");
        call->volume = served_open(call);
    }
    scoped(served_leave) struct served *served = served_enter(call->volume);
    if (!served)
        return error_set(err, EPIPE, "the sandbox has ended");
    if (call->operation == FILES_SEAL && served->spoilt.numbers.count)
        return error_set(err, ENOTSUP,
                         "the file with inode %lu was written through a mapping when there was no room, and "
                         "cannot be captured; delete or empty it",
                         served->spoilt.numbers.rows[0]);
    int r = operate(request, served, call);
    return r < 0 ? volume_explain(served->volume, r, err) : 0;
}

int serve_top_ioctl(struct request *request)
{
    const struct fuse_ioctl_in *in = (const void *)request->body;
    if (in->cmd != FILES_CALL)
        return -ENOTTY;
    answer_add(request, struct fuse_ioctl_out);
    answer_call(request, memcpy(answer_add(request, struct files_call), in + 1, sizeof(struct files_call)));
    return 0;
}

int serve_ioctl(struct request *request)
{
    const struct fuse_ioctl_in *in = (const void *)request->body;
    struct served *served = request->served;
    if (served->is_restoring && in->cmd == FILES_REUSE_INODE) {
        memcpy(&served->reused_inode, in + 1, sizeof served->reused_inode);
    } else if (served->is_restoring && in->cmd == FILES_END_RESTORE) {
        served->is_restoring = false;
        served->reused_inode = 0;
        volume_keep_times(served->volume, false);
        orphans_destroy(served);
    } else {
        return -ENOTTY;
    }
    answer_add(request, struct fuse_ioctl_out);
    return 0;
}
