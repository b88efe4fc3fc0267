/* An import has three steps, and nothing can see it before the last: read the whole bundle into places that
 * nothing refers to; give its image a name; keep the snapshot, as a branch does. */
#include "coppice/fs.h"
#include "coppice/json_text.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "core/build/build.h"
#include "core/snapshot/disk.h"
#include "core/snapshot/stock.h"
#include "core/transfer/transfer.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#define HIGH_WATER_BYTES MIB

struct import {
    struct transfer transfer;
    const struct import_writer *writer;
    char name[BUNDLE_TEXT_SIZE];
    char *draft_dir;
    struct bundle_import bundle;
    struct captured captured;
    uv_shutdown_t shutdown;
    bool drain_due;
};

struct piece {
    uv_write_t request;
    char bytes[];
};

static void end(void *context, const struct snapshot_info *snapshot, const struct error *failure)
{
    struct import *import = context;
    struct operation *operation = &import->transfer.operation;
    operation->core->transfer_count--;
    free(import->draft_dir);
    if (operation_end(operation))
        import->writer->on_end(operation->context, snapshot, failure);
}

static int adopt_image(struct import *import, struct error *err)
{
    const struct bundle_import *bundle = &import->bundle;
    if (!*bundle->image_name)
        return 0;
    return images_adopt(bundle->images_dir, bundle->image_name, bundle->has_draft ? import->draft_dir : NULL,
                        bundle->id, err);
}

static void settle_on_worker(void *job)
{
    struct import *import = job;
    struct error err;
    if (!import->transfer.failure.code && adopt_image(import, &err) < 0)
        error_describe(&import->transfer.failure, err.code == ENOSPC ? ENOSPC : EIO, "%s", err.message);
    if (import->transfer.failure.code && import->bundle.snapshot)
        engine_snapshot_delete(import->bundle.snapshot);
    if (remove_tree_at(AT_FDCWD, import->draft_dir, &err) < 0)
        log_error("%s", err.message);
}

static void on_settled(void *job)
{
    struct import *import = job;
    struct core *core = import->transfer.operation.core;
    if (import->transfer.failure.code) {
        end(import, NULL, &import->transfer.failure);
        return;
    }
    const struct bundle_import *bundle = &import->bundle;
    scoped_buffer struct buffer metadata = {0};
    buffer_append_text(&metadata, "{\"imported_from\":");
    json_quote(&metadata, bundle->label.id, strlen(bundle->label.id));
    buffer_append_text(&metadata, "}");
    struct node node = {.id = bundle->id,
                        .kind = NODE_SNAPSHOT,
                        .state = NODE_READY,
                        .metadata = metadata.data,
                        .memory_bytes = bundle->label.memory_bytes,
                        .stored_bytes = bundle->stored_bytes};
    import->captured.engine = bundle->snapshot;
    snapshot_keep(snapshot_new(core, tree_add(core, NULL, &node), &import->captured), import->name, end,
                  import);
}

static void on_closed(uv_handle_t *stream)
{
    struct import *import = stream->data;
    struct transfer *transfer = &import->transfer;
    struct core *core = transfer->operation.core;
    if (!*import->name)
        memcpy(import->name, import->bundle.label.name, sizeof import->name);
    struct branch_options options = {.name = *import->name ? import->name : NULL};
    if (!transfer->failure.code && branch_check_options(core, &options, &transfer->failure) < 0)
        error_prefix(&transfer->failure, "the archive cannot be imported under its own tag");
    workers_submit(core->captures, settle_on_worker, on_settled, import);
}

static int read_bundle(struct import *import, struct error *err)
{
    images_await_sweep();
    struct storage *storage = &import->transfer.operation.core->disk->storage;
    if (storage_check_room(storage, err) < 0 ||
        bundle_import(&import->bundle, import->transfer.worker_fd, err) < 0)
        return error_result(err);
    storage_add(storage, import->bundle.stored_bytes);
    size_t size = 0;
    const void *table = engine_snapshot_agent_table(import->bundle.snapshot, &size);
    int r = manifest_decode(table, size, &import->captured.manifest, err);
    if (r < 0 && err->code != ENOTSUP)
        err->code = EINVAL;
    return r;
}

static void read_on_worker(void *job)
{
    struct import *import = job;
    struct error err;
    if (read_bundle(import, &err) < 0)
        error_describe(&import->transfer.failure, err.code, "the archive cannot be imported: %s",
                       err.message);
}

static void on_read(void *job)
{
    transfer_close(job, on_closed);
}

struct operation *snapshot_import(struct core *core, const char *name, const struct import_writer *writer,
                                  void *context, struct error *err)
{
    static const struct operation_type type = {.on_cancel = transfer_hang_up};
    if (branch_check_options(core, &(struct branch_options){.name = name}, err) < 0)
        return NULL;
    struct import *import = transfer_new(sizeof *import, core, &type, context, err);
    if (!import)
        return NULL;
    import->writer = writer;
    snprintf(import->name, sizeof import->name, "%s", name ? name : "");
    make_id('s', import->captured.id);
    /* Among the images, where the next start removes what a crash leaves, since no node stands on it. */
    import->draft_dir = xasprintf("%s/.%s", core->builds->images_dir, import->captured.id);
    import->bundle = (struct bundle_import){.id = import->captured.id,
                                            .stock_image_dir = core->stock->image_dir,
                                            .images_dir = core->builds->images_dir,
                                            .draft_dir = import->draft_dir,
                                            .reserve_bytes = core->disk->reserve_bytes,
                                            .max_bytes = core->disk->storage.cap_bytes};
    workers_submit(core->captures, read_on_worker, on_read, import);
    return &import->transfer.operation;
}

static void on_piece_sent(uv_write_t *request, int status)
{
    (void)status;
    struct import *import = request->handle->data;
    const struct operation *operation = &import->transfer.operation;
    bool has_drained = uv_stream_get_write_queue_size(request->handle) < HIGH_WATER_BYTES / 2;
    free(request);
    if (import->drain_due && has_drained && !operation->silent) {
        import->drain_due = false;
        import->writer->on_drain(operation->context);
    }
}

/* Once the worker has stopped reading, which it does early only after a failure, bytes are dropped. */
bool import_append(struct operation *operation, const void *bytes, size_t length)
{
    struct import *import = (struct import *)operation;
    uv_stream_t *stream = (uv_stream_t *)&import->transfer.stream;
    if (import->transfer.worker_fd < 0)
        return true;
    struct piece *piece = xcalloc(1, sizeof *piece + length);
    memcpy(piece->bytes, bytes, length);
    if (uv_write(&piece->request, stream, &(uv_buf_t){piece->bytes, length}, 1, on_piece_sent) < 0) {
        free(piece);
        transfer_hang_up(operation);
    }
    import->drain_due |= uv_stream_get_write_queue_size(stream) > HIGH_WATER_BYTES;
    return !import->drain_due;
}

void import_finish(struct operation *operation)
{
    struct import *import = (struct import *)operation;
    if (import->transfer.worker_fd >= 0 &&
        uv_shutdown(&import->shutdown, (uv_stream_t *)&import->transfer.stream, NULL) < 0)
        transfer_hang_up(operation);
}
