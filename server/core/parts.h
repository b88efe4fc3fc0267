/* The core is a set of parts. Each has its own header, and this one says only where to find them. */
#pragma once

#include "coppice/core.h"
#include "coppice/workers.h"

struct core {
    uv_loop_t *loop;
    int data_fd, lock_fd;
    struct limits limits;
    bool ready, closing;
    uint64_t last_serial; /* of all that can be listed */

    struct store *store;
    struct trail *trail;   /* NULL once it is closed */
    struct egress *egress; /* NULL if there is no outbound network */

    /* Separate, so that a restore never waits behind other work. */
    struct workers *restores;
    struct workers *captures; /* and everything else that is slow: boots, syncs, transfers */
    struct workers *teardowns;
    struct workers *deletions; /* see deletions.h */
    size_t restore_threads;

    struct deferrals *deferrals;
    struct inquiry_pool *inquiries;
    struct tree *tree;
    struct journal *journal;
    struct disk_space *disk;
    struct sandboxes *sandboxes;
    struct snapshots *snapshots;
    struct stock *stock;
    struct builds *builds;
    struct pools *pools; /* may be NULL */
    struct reconciler *reconciler;
    size_t transfer_count; /* exports and imports */
};
