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
    uint64_t lineage_id;
    size_t uncredited_bytes;
    struct command_exit exit;
    uint64_t ended_at_ms; /* on the loop's clock */
};
