/* Files are deleted even if the end of their node could not be written, since a full disk needs the space
 * before it can take the row. An empty file, which needs no block, tells the next run if this one dies first.
 * Files that are merely missing prove nothing: they may yet come back from a backup. */
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/lineage/tree.h"
#include "core/parts.h"

#define PREFIX "ended."
#define REASON "ended while the lineage could not be written"

void tombstone_leave(const struct core *core, const char *id)
{
    scoped_free char *name = xasprintf(PREFIX "%s", id);
    struct error err;
    if (write_file_at(core->data_fd, name, "", 0, 0600, &err) < 0)
        log_error("%s", err.message);
    else
        fsync(core->data_fd);
}

/* Each stays until a start finds the end recorded. */
void tombstones_apply(struct core *core)
{
    scoped_dir DIR *dir = open_dir_at(core->data_fd, ".");
    for (struct dirent *file; dir && (file = next_entry(dir));) {
        const char *id = text_after(file->d_name, PREFIX);
        struct tree_node *entry = id ? tree_lookup(core, id) : NULL;
        if (entry && !entry->node.ended_at_ms) {
            tree_hold(core, entry);
            tree_end(core, entry, entry->node.kind == NODE_SANDBOX ? NODE_ENDED : NODE_DELETED, REASON);
            tree_release(core, entry);
        } else if (id) {
            unlinkat(dirfd(dir), file->d_name, 0);
        }
    }
}
