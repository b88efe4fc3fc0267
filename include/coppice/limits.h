/* What one sandbox may use. */
#pragma once

#include <stdint.h>

/* Zero means no limit. */
struct limits {
    uint64_t memory_bytes;  /* pages that it shares with its snapshot do not count */
    uint64_t disk_bytes;    /* nor do files that it has not changed */
    uint64_t reserve_bytes; /* of the host's free space, which no sandbox's write may take */
    uint32_t millicpus;
    uint32_t processes; /* threads count too */
};

/* What one sandbox or template has asked for. The server's limits hold where it is zero, or larger. */
struct sandbox_size {
    uint32_t memory_mib;
    uint32_t cpus;
};

static inline struct limits limits_for_size(struct limits limits, struct sandbox_size size)
{
    uint64_t memory_bytes = (uint64_t)size.memory_mib << 20;
    if (memory_bytes && memory_bytes < limits.memory_bytes)
        limits.memory_bytes = memory_bytes;
    if (size.cpus && size.cpus * 1000 < limits.millicpus)
        limits.millicpus = size.cpus * 1000;
    return limits;
}

#define LIMIT_MIN_MEMORY_MIB 16
#define LIMIT_MAX_MEMORY_MIB (16 << 20)
#define LIMIT_MAX_CPUS 4096
#define LIMIT_MAX_PROCESSES (4 << 20)
#define LIMIT_MAX_DISK_MIB (1 << 30)
