#pragma once

#include <stdint.h>

/* IDs as the sandbox sees them, and permission bits. */
struct saved_owner {
    uint32_t uid, gid, mode;
};
