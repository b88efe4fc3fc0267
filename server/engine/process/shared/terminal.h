/* A terminal's queues cannot be peeked at, so a capture empties the source's and refills them in the same way
 * that a restore fills a child's. */
#pragma once

#include "engine/process/shared/state/state.h"

#include <asm/termbits.h>

#define MAX_TERMINALS 256

/* Puts the unread bytes into an empty terminal, and sets its modes. Both descriptors must be non-blocking.
 * Returns like ioctl; allocates nothing. */
int terminal_refill(const struct state *state, const struct saved_terminal *terminal, int master_fd,
                    int slave_fd);
