/* Makes a tap with the guest's address and a default route. It sends nothing until a program does.
 *
 * Descriptors belong to the network namespace in which they were opened. So only the first step is taken
 * inside it, and the second by anyone who has privilege over it. */
#pragma once

#include "coppice/error.h"

struct tap {
    int frames_fd;
    int socket_fd, netlink_fd;
};

#define TAP_CLOSED \
    { \
        -1, -1, -1 \
    }

/* Returns 0 or an errno. Makes only raw system calls, so it suits a process that borrows another's memory. */
int tap_open(struct tap *tap);
int tap_create(const struct tap *tap, struct error *err);
/* Before it is up: an IPv6 address would announce itself, and so start a gateway. Returns -1 and sets errno.
 */
int tap_silence_ipv6(const struct tap *tap, const char *name);
/* Inside the namespace: the frames of a tap that was made earlier. Returns like open; ENODEV if there is
 * none. */
int tap_reopen(void);
void tap_close(struct tap *tap);
