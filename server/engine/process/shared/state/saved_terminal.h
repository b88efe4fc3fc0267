/* The stored record of a pseudo-terminal. The rules in state.h apply. */
#pragma once

#include "coppice/table.h"
#include "engine/process/shared/state/saved_owner.h"

struct saved_terminal {
    uint32_t number; /* in /dev/pts */
    struct saved_owner owner;
    uint32_t packet_mode, exclusive;
    uint16_t size[4];  /* struct winsize */
    struct span modes; /* struct termios2 */
    /* Input is as already processed. In canonical mode a NUL stands for each end-of-file mark, as in the
     * kernel. */
    struct span input, output;
};
