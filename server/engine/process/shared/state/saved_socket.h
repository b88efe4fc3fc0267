/* The stored records of sockets. The rules in state.h apply. */
#pragma once

#include "coppice/table.h"
#include "engine/process/shared/state/saved_owner.h"

struct saved_socket_option {
    int32_t level, name;
    struct span value;
};

/* One datagram, or some of a stream's bytes. */
struct saved_message {
    struct span bytes;
    struct span sender; /* a datagram's, if it has an address */
    struct range passed_files;
};

/* A descriptor on its way through a Unix socket. */
struct saved_passed_file {
    uint32_t file;
};

/* The kernel's SCM_MAX_FD. */
#define MAX_PASSED_FILES 253

enum socket_state {
    SOCKET_IDLE,
    SOCKET_LISTENING,
    SOCKET_CONNECTED,
    SOCKET_RESET,      /* the other end went away without reading everything, or is outside the sandbox */
    SOCKET_CONNECTING, /* TCP, with no answer yet */
    SOCKET_REFUSED,    /* nobody was at the address that it connected or sent to */
    SOCKET_UNACCEPTED, /* a server's end that no descriptor has yet; these rows are in the order of arrival */
};

enum socket_flag {
    SOCKET_WAS_ACCEPTED = 1 << 0,  /* Unix: its name is a listener's */
    SOCKET_JUST_OPENED = 1 << 1,   /* TCP: a call of connect may be restarted, and must then succeed */
    SOCKET_END_RECEIVED = 1 << 2,  /* TCP: the other end has finished writing */
    SOCKET_ERROR_FETCHED = 1 << 3, /* the program has been told of the reset or the refusal */
};

enum socket_shutdown {
    SHUT_FOR_READING = 1,
    SHUT_FOR_WRITING = 2,
};

/* What SO_PEERCRED and SO_PEERGROUPS give. For a listener, that is what its clients will get. */
struct saved_peer_credentials {
    uint32_t uid, gid;
    struct span groups;
};

struct saved_socket {
    int32_t family, type, protocol;
    uint32_t state;
    uint32_t peer; /* NO_ROW if the other end has closed or is outside */
    uint32_t shutdown;
    uint32_t backlog;
    struct saved_owner owner;
    struct span address, peer_address; /* empty if there is none */
    struct range options;
    struct range unread; /* for TCP: what had arrived, then what the sender still held */
    uint32_t flags;
    uint32_t listener;          /* Unix: the one that this connection was made through, or NO_ROW */
    uint32_t send_buffer_bytes; /* TCP: as the kernel had tuned it */
    struct span path;           /* Unix: where its file is now; empty if it has none */
    struct saved_peer_credentials peer_credentials;
    struct span filter; /* of struct sock_filter */
    struct span groups; /* UDP: of struct group_req */
    uint32_t network;   /* its namespace */
    uint32_t tmpfs;     /* the row, plus one, of the nested file system that `path` lies in; or 0 */
};
