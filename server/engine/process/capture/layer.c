/* A capture's files: copied ahead while the sandbox runs, brought up to date in the pause, and made into a
 * layer after it. The draft lasts over all attempts, so a retry only catches up. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/process/capture/capture.h"
#include "engine/process/layers/copy.h"
#include "engine/process/layers/hard_links.h"
#include "engine/process/layers/stack.h"

#include <fcntl.h>

#define MAX_ROUNDS_AHEAD 8
/* Little can change during a round as short as this. */
#define SHORT_ROUND_US 1000

struct layer_draft {
    struct engine_sandbox *sandbox;
    int folder_fd; /* the sandbox's */
    int index_fd;  /* -1 in rootless mode */
    struct scan scan;
    struct new_layer layer;
};

int layer_draft_open(struct engine_sandbox *sandbox, struct layer_draft **ret, struct error *err)
{
    const int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
    scoped_fd int folder_fd = openat(sandbox->engine->sandboxes_fd, sandbox->id, flags);
    scoped_fd int upper_fd = folder_fd < 0 ? -1 : openat(folder_fd, "upper", flags);
    scoped_fd int index_fd = upper_fd < 0 ? -1 : openat(folder_fd, "work/index", flags);
    if (upper_fd < 0 || (index_fd < 0 && errno != ENOENT))
        return error_errno(err, "open the sandbox's files");
    int staging_fd = folder_create(folder_fd, "staging");
    if (staging_fd < 0)
        return error_errno(err, "create a folder for the sandbox's files");

    struct layer_draft *draft = xcalloc(1, sizeof *draft);
    *draft = (struct layer_draft){
        .sandbox = sandbox, .folder_fd = take_fd(&folder_fd), .index_fd = take_fd(&index_fd)};
    scan_begin(&draft->scan, sandbox->inventory, take_fd(&upper_fd), staging_fd, sandbox->pid);
    if (draft->index_fd >= 0)
        scan_watch_index(&draft->scan, draft->index_fd);
    *ret = draft;
    return 0;
}

void layer_draft_close(struct layer_draft **slot)
{
    scoped_free struct layer_draft *draft = take_pointer(slot);
    if (!draft)
        return;
    scan_end(&draft->scan);
    struct error err;
    if (remove_tree_at(draft->folder_fd, "staging", &err) < 0)
        log_error("%s", err.message);
    new_layer_release(draft->sandbox->engine, &draft->layer);
    close_fd(&draft->folder_fd);
    close_fd(&draft->index_fd);
}

static int catch_up(struct capture *capture, struct error *err)
{
    struct layer_draft *draft = capture->layer;
    scan_read_journal(&draft->scan);
    if (draft->index_fd >= 0 && draft->scan.index_changed) {
        int walked = hard_links_join(draft->index_fd, capture->root_fd);
        if (walked < 0)
            return error_errno(err, "gather the names of hard-linked files");
        draft->scan.index_changed = walked;
    }
    return scan_catch_up(&draft->scan, err) < 0 ? error_wrap(err, "save the sandbox's files") : 0;
}

int layer_copy_ahead(struct capture *capture, struct error *err)
{
    capture->layer->scan.frozen = false;
    int64_t last_us = INT64_MAX;
    for (unsigned round = 0; round < MAX_ROUNDS_AHEAD; round++) {
        int64_t start_us = monotonic_us();
        int r = catch_up(capture, err);
        int64_t took_us = monotonic_us() - start_us;
        bool gaining = took_us < last_us - last_us / 4;
        if (r < 0 || took_us < SHORT_ROUND_US || !gaining)
            return r;
        last_us = took_us;
    }
    return 0;
}

/* A shared mapping that may be written has a row among the files too. */
static void note_writable_files(struct scan *scan, const struct state *state)
{
    table_for_each (file, state->files) {
        const struct saved_node *node = file->kind == FILE_NODE ? table_at(state->nodes, file->object) : NULL;
        if (node && node->kind == NODE_PATH && (file->flags & O_ACCMODE) != O_RDONLY)
            scan_note_writable(scan, state_text(state, node->path));
    }
}

int layer_save(struct capture *capture, struct error *err)
{
    struct scan *scan = &capture->layer->scan;
    scan_freeze(scan);
    int r = catch_up(capture, err);
    if (r < 0)
        return r;
    if (capture->agent->files_only)
        scan_find_writable(scan);
    else
        note_writable_files(scan, &capture->state);
    return scan_catch_up(scan, err) < 0 ? error_wrap(err, "save the sandbox's files") : 0;
}

int layer_finish(struct capture *capture, struct error *err)
{
    struct layer_draft *draft = capture->layer;
    struct engine_sandbox *sandbox = capture->sandbox;
    struct state *state = &capture->state;
    state->sandbox.rows->root_folder =
        owner_of(&draft->scan.inventory->root->inode->folder->attributes.status);
    if (stack_add_changes(sandbox, &draft->scan, state, &draft->layer, err) < 0 ||
        (draft->layer.name[0] &&
         stack_compact(sandbox->engine, state, draft->scan.staging_fd, &draft->layer, err) < 0))
        return error_wrap(err, "save the sandbox's files");
    capture->report.stored_bytes += draft->layer.data_bytes;
    return 0;
}

void layer_draft_commit(struct layer_draft *draft)
{
    inventory_free(draft->sandbox->inventory);
    draft->sandbox->inventory = scan_take_inventory(&draft->scan);
}
