/* How many slots are worth keeping spare. A server that has just had many sandboxes is likely to have as
 * many again, so it keeps what they used for a while. That never takes more than they did, beyond the
 * minimum. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define DEMAND_MIN_SPARE 128
#define DEMAND_MEMORY_US ((int64_t)60 * 1000 * 1000)

struct demand {
    size_t in_use;
    size_t peak;
    int64_t peak_ends_us; /* when it will be forgotten */
};

void demand_rise(struct demand *demand, int64_t now_us);
void demand_fall(struct demand *demand, int64_t now_us);
size_t demand_spare(const struct demand *demand, int64_t now_us);
