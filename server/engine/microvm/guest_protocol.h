/* Between the engine and a guest's init. The stream carries the agent's frames (coppice/wire.h), which init
 * passes on. It keeps the types below for itself, and answers each with the one byte GUEST_DONE. The engine
 * sends them only while the agent is parked or absent, so that byte cannot land inside a frame. */
#pragma once

#include "coppice/buffer.h"

/* A snapshot holds a running init and agent, so one with another version is refused. */
#define GUEST_VERSION 1
#define GUEST_VSOCK_PORT 1024
#define GUEST_SEED_BYTES 64
#define GUEST_DONE '.'
#define GUEST_MAX_REQUEST_BYTES 16384
#define GUEST_MAX_ANSWER_BYTES (8 * MIB)
/* On the console, before init's last words. */
#define GUEST_LAST_WORDS "coppice-init: "

enum guest_request {
    GUEST_SET_CLOCK = 128, /* nanoseconds since 1970 */
    GUEST_WAKE,            /* seed blob, ID, whether it has a link, the agent's descriptors */
    GUEST_SYNC,

    /* Either may be sent once to a guest that has a second disk and was never woken. They hold the
     * microseconds allowed, a path and the most bytes to read, and are answered with a frame: WIRE_FAILURE,
     * or WIRE_REPLY with */
    GUEST_LIST_CHANGES,  /* whether it is truncated, then each change's path, kind, type and size */
    GUEST_READ_VERSIONS, /* the kind, whether it is too large, then for each side whether it exists and a blob
                          */
};
