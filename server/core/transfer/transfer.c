#include "core/transfer/transfer.h"

#include <sys/socket.h>

void *transfer_new(size_t size, struct core *core, const struct operation_type *type, void *context,
                   struct error *err)
{
    int ends[2];
    if (core->transfer_count >= TRANSFER_MAX_OPEN) {
        error_describe(err, EAGAIN, "%d exports and imports are already under way", TRANSFER_MAX_OPEN);
        return NULL;
    }
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0) {
        error_describe_errno(err, "create a socket pair");
        return NULL;
    }
    struct transfer *transfer = operation_new(size, core, type, context);
    transfer->worker_fd = ends[0];
    uv_pipe_init(core->loop, &transfer->stream, false);
    uv_pipe_open(&transfer->stream, ends[1]);
    transfer->stream.data = transfer;
    core->transfer_count++;
    return transfer;
}

void transfer_hang_up(struct operation *operation)
{
    const struct transfer *transfer = (struct transfer *)operation;
    if (transfer->worker_fd >= 0)
        shutdown(transfer->worker_fd, SHUT_RDWR);
}

void transfer_close(struct transfer *transfer, uv_close_cb on_closed)
{
    close_fd(&transfer->worker_fd);
    uv_close((uv_handle_t *)&transfer->stream, on_closed);
}
