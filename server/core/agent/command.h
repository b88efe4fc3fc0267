#pragma once

#include "core/state.h"

struct command {
    struct command_info info; /* its texts point into encoded_config */
    struct buffer encoded_config;
    struct sandbox *sandbox;
    struct list link;
    struct exchange exchange;
    struct list watchers;
    bool is_interpreter;
    bool is_unrecorded;
    bool inherited;
    uint64_t lineage_id;
    int64_t started_at_ms;
    size_t uncredited_bytes;
    uint64_t earlier_memory_kills; /* in its sandbox, before it started */
    struct command_exit exit;
    uint64_t ended_at_ms; /* on the loop's clock */
};

static inline uint64_t terminal_size_encode(struct terminal_size size)
{
    return size.columns * WIRE_SIZE_BASE + size.rows;
}
