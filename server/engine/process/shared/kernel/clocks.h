/* A sandbox's monotonic clocks are the host's plus the offsets of its time namespace. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

struct clock_offsets {
    int64_t monotonic_ns, boottime_ns;
};

/* Zero where the kernel has no time namespaces. */
struct clock_offsets clock_offsets_of(pid_t pid);
