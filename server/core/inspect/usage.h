/* Sandboxes are measured on request, and in short rounds, so that the lineage has figures for those that
 * nobody watches. A round takes them in turn, one at a time, and the next goes on where it stopped. */
#pragma once

#include "coppice/core.h"

struct usage_rounds {
    struct core *core;
    bool under_way;
    uint64_t last_serial;
    int64_t deadline_us;
};

void usage_start_round(struct usage_rounds *rounds);
