/* The server sends the supervisor the listener of each seccomp filter, as a message of one byte. */
#pragma once

enum {
    SUPERVISOR_SERVER_FD = 3,
    SUPERVISOR_PROGRAM_FD,
};

/* The sizes of the two netlink requests with which bubblewrap brings a loopback up. */
#define LINK_REQUEST_BYTES 32
#define ADDRESS_REQUEST_BYTES 40
