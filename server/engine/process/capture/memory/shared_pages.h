/* A restored process shares the pages that it has not written with a spawner: see bases.c. Where the kernel
 * shows page frames, as it does to root, that proves them unchanged without reading them. */
#pragma once

#include "engine/process/process_engine.h"

struct shared_pages {
    const struct state *state;          /* the base's */
    TABLE(struct saved_extent) extents; /* parts of that one's, ascending */
};

/* Finds them for the twin of the process that has this PID in the sandbox. It may miss any. */
void shared_pages_find(struct engine_snapshot *base, int32_t pid, int twin_pagemap_fd,
                       struct shared_pages *out);
void shared_pages_free(struct shared_pages *pages);
