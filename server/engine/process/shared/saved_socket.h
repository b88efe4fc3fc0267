/* The stored records of sockets. The rules in state.h apply. */
#pragma once

#include "engine/process/shared/saved_owner.h"
#include "engine/process/shared/table.h"

struct saved_socket_option {
    int32_t level, name;
    struct span value;
};

/* One datagram, or a stream's bytes. */
struct saved_message {
    struct span bytes;
    struct span sender; /* an address, where the socket is not connected to it */
};

enum socket_state {
    SOCKET_IDLE,
    SOCKET_LISTENING,
    SOCKET_CONNECTED,
    SOCKET_RESET, /* the other end went away without reading everything */
};

struct saved_socket {
    int32_t family, type, protocol;
    uint32_t state;
    uint32_t peer;     /* NO_ROW once the other end has closed */
    uint32_t shutdown; /* 1 for reading, 2 for writing */
    uint32_t backlog;
    struct saved_owner owner;
    struct span address, peer_address;
    struct range options, unread;
};
