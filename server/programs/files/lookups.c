/* Which inodes the kernel holds. It counts how often it was told of each, and gives the count back when it
 * lets go. An inode without a name is freed then. Counts are kept in runs, since files come in runs. */
#include "coppice/memory.h"
#include "programs/files/daemon.h"

#include <search.h>

#define RUN_LENGTH 64

struct run {
    uint64_t index;
    uint32_t held; /* counts that are not zero */
    uint32_t counts[RUN_LENGTH];
};

static int compare_runs(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static struct run *find_run(const struct served *served, uint64_t inode)
{
    struct run **found = tfind(&(uint64_t){inode / RUN_LENGTH}, &served->lookups, compare_runs);
    return found ? *found : NULL;
}

void lookups_add(struct served *served, uint64_t inode)
{
    struct run *run = find_run(served, inode);
    if (!run) {
        run = xcalloc(1, sizeof *run);
        run->index = inode / RUN_LENGTH;
        if (!tsearch(run, &served->lookups, compare_runs))
            abort();
    }
    run->held += !run->counts[inode % RUN_LENGTH]++;
}

bool lookups_hold(const struct served *served, uint64_t inode)
{
    const struct run *run = find_run(served, inode);
    return run && run->counts[inode % RUN_LENGTH];
}

void lookups_free(struct served *served)
{
    tdestroy(served->lookups, free);
}

/* One that cannot be freed now is found again by the next restore. */
static void destroy_if_orphan(struct served *served, uint64_t number)
{
    struct inode inode;
    if (!served->is_restoring && inode_load(served->volume, number, &inode) == 0 && !inode.names &&
        inode_destroy(served->volume, &inode) == 0)
        inode_list_remove(&served->spoilt, number);
}

void orphans_destroy(struct served *served)
{
    for (uint64_t inode = 0; orphan_next(served->volume, inode + 1, &inode) == 0 && !(inode >> INODE_BITS);)
        if (!lookups_hold(served, inode))
            destroy_if_orphan(served, inode);
}

static void forget(uint64_t id, uint64_t count)
{
    scoped(served_leave) struct served *served = served_enter((uint32_t)(id >> INODE_BITS));
    uint64_t inode = node_inode(id);
    struct run *run = served ? find_run(served, inode) : NULL;
    if (!run || (run->counts[inode % RUN_LENGTH] -= (uint32_t)count))
        return;
    if (!--run->held) {
        tdelete(run, &served->lookups, compare_runs);
        free(run);
    }
    destroy_if_orphan(served, inode);
}

int serve_forget(struct request *request)
{
    forget(request->header->nodeid, ((const struct fuse_forget_in *)(const void *)request->body)->nlookup);
    return NO_ANSWER;
}

int serve_batch_forget(struct request *request)
{
    const struct fuse_batch_forget_in *in = (const void *)request->body;
    const struct fuse_forget_one *nodes = (const void *)(in + 1);
    for (uint32_t i = 0; i < in->count; i++)
        forget(nodes[i].nodeid, nodes[i].nlookup);
    return NO_ANSWER;
}
