/* What exports and imports share: a worker that blocks on one end of a socket, and the loop at the other. */
#pragma once

#include "coppice/bundle.h"
#include "coppice/memory.h"
#include "coppice/transfer.h"
#include "core/snapshot/snapshot.h"

/* The first member of its owner. */
struct transfer {
    struct operation operation;
    uv_pipe_t stream;
    int worker_fd;
    struct error failure;
};

/* Allocates a zeroed owner of this size, or gives NULL. */
void *transfer_new(size_t size, struct core *core, const struct operation_type *type, void *context,
                   struct error *err);
/* Makes the worker's reads find the end, and its writes fail. */
void transfer_hang_up(struct operation *operation);
/* Once the worker is done with its end. The stream's data is the transfer. */
void transfer_close(struct transfer *transfer, uv_close_cb on_closed);
