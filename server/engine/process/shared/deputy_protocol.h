/* How the supervisor has one call of a sandbox carried out. Both ends are one build.
 *
 * The deputy answers a call that succeeds. Otherwise it exits with an errno, which the supervisor passes on.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

enum {
    DEPUTY_LISTENER_FD = 3,
    DEPUTY_CALL_FD, /* a pipe with the struct seccomp_notif */
    DEPUTY_PROGRAM_FD,
};

/* The sizes of the two netlink requests with which bubblewrap brings a loopback up. */
#define LINK_REQUEST_BYTES 32
#define ADDRESS_REQUEST_BYTES 40
