/* The loopback of the calling thread's network namespace. Both return -1 on failure. */
#pragma once

#define LOOPBACK_INDEX 1

int loopback_is_up(void);
int loopback_bring_up(void);
