/* What one sandbox may use. */
#pragma once

#include <stdint.h>

/* Zero means no limit. */
struct limits {
    uint64_t memory_bytes; /* pages that it shares with its snapshot do not count */
    uint32_t millicpus;
    uint32_t processes; /* threads count too */
};

#define DEFAULT_LIMITS \
    ((struct limits){.memory_bytes = (uint64_t)4 << 30, .millicpus = 2000, .processes = 2048})
