/* A thread that another thread of the sandbox traces. Part of the stored format: see state.h. */
#pragma once

#include <stdint.h>

#define DEBUG_REGISTER_COUNT 8

enum tracee_stop {
    TRACEE_AT_SIGNAL,
    TRACEE_AT_ENTRY, /* of a system call */
    TRACEE_AT_EMULATED_ENTRY,
    TRACEE_AT_EXIT,
    TRACEE_AT_INTERRUPT, /* PTRACE_EVENT_STOP, outside a group-stop */
};

/* One that was running has a stop too, which its tracer never sees: it is brought there and resumed. */
struct saved_tracee {
    int32_t tid, tracer_tid;
    uint32_t seized, options;
    uint32_t stop;
    uint32_t resumed_by; /* a ptrace request, or 0 if it stays at the stop */
    uint32_t uncollected;
    uint32_t has_pending_stop, has_pending_interrupt; /* which no mask would hold back */
    uint32_t unused;
    uint8_t signal_info[128];
    uint64_t debug_registers[DEBUG_REGISTER_COUNT];
};
