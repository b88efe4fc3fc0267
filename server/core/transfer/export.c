/* An export ends when its worker has, and the loop has passed on all that the worker wrote. */
#include "core/transfer/transfer.h"

#include <stdio.h>
#include <sys/socket.h>

struct export
{
    struct transfer transfer;
    const struct export_reader *reader;
    struct snapshot *snapshot; /* held */
    struct bundle_label label;
    bool with_image, is_written;
    char chunk[64 * KIB];
};

static void on_closed(uv_handle_t *stream)
{
    struct export *export = stream->data;
    struct transfer *transfer = &export->transfer;
    transfer->operation.core->transfer_count--;
    snapshot_release(export->snapshot, "deleted");
    if (operation_end(&transfer->operation))
        export->reader->on_end(transfer->operation.context,
                               transfer->failure.code ? &transfer->failure : NULL);
}

static void end(struct export *export)
{
    if (!uv_is_closing((uv_handle_t *)&export->transfer.stream))
        transfer_close(&export->transfer, on_closed);
}

static void lend_chunk(uv_handle_t *stream, size_t suggested, uv_buf_t *buffer)
{
    (void)suggested;
    struct export *export = stream->data;
    *buffer = uv_buf_init(export->chunk, sizeof export->chunk);
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer)
{
    struct export *export = stream->data;
    const struct operation *operation = &export->transfer.operation;
    if (size > 0 && !operation->silent)
        export->reader->on_bytes(operation->context, buffer->base, (size_t)size);
    if (size < 0 && export->is_written)
        end(export);
}

static void on_pause_change(struct operation *operation)
{
    uv_stream_t *stream = (uv_stream_t *)&((struct transfer *)operation)->stream;
    if (operation->paused)
        uv_read_stop(stream);
    else if (!uv_is_closing((uv_handle_t *)stream))
        uv_read_start(stream, lend_chunk, on_read);
}

static void on_cancel(struct operation *operation)
{
    struct export *export = (struct export *)operation;
    transfer_hang_up(operation);
    if (export->is_written)
        end(export);
}

static void write_on_worker(void *job)
{
    struct export *export = job;
    struct error err;
    if (bundle_export(export->snapshot->engine, &export->label, export->with_image,
                      export->transfer.worker_fd, &err) < 0)
        error_describe(&export->transfer.failure, EIO, "export %s: %s", export->label.id, err.message);
}

static void on_written(void *job)
{
    struct export *export = job;
    export->is_written = true;
    if (export->transfer.failure.code || export->transfer.operation.silent)
        end(export);
    else
        shutdown(export->transfer.worker_fd, SHUT_WR);
}

static void on_opened(void *context, const struct error *failure)
{
    struct export *export = context;
    if (failure) {
        export->transfer.failure = *failure;
        on_written(export);
        return;
    }
    workers_submit(export->snapshot->core->captures, write_on_worker, on_written, export);
}

struct operation *snapshot_export(struct snapshot *snapshot, bool with_image,
                                  const struct export_reader *reader, void *context, struct error *err)
{
    static const struct operation_type type = {on_cancel, on_pause_change};
    struct export *export = transfer_new(sizeof *export, snapshot->core, &type, context, err);
    if (!export)
        return NULL;
    const struct snapshot_info *info = &snapshot->info;
    export->reader = reader;
    export->snapshot = snapshot;
    export->with_image = with_image;
    export->label.memory_bytes = info->memory_bytes;
    snprintf(export->label.id, sizeof export->label.id, "%s", info->id);
    snprintf(export->label.name, sizeof export->label.name, "%s", info->name ? info->name : "");
    snapshot_hold(snapshot);
    on_pause_change(&export->transfer.operation);
    snapshot_open(snapshot, on_opened, export);
    return &export->transfer.operation;
}
