/* Between a server and coppice-machines, which runs the virtual machines of one data folder.
 *
 * A *session* is a server's connection, made at the daemon's start or through DATA/microvm/socket. The daemon
 * greets it. For each call the server then passes a socket of its own, which carries one request and its
 * reply. Both are wire frames. A request has a handle as its ID, and starts with a sandbox's or a snapshot's
 * ID; either may be empty. A reply is WIRE_FAILURE with a code and a message, or WIRE_REPLY. */
#pragma once

#include "coppice/descriptors.h"
#include "coppice/error.h"
#include "coppice/limits.h"
#include "coppice/wire.h"

#include <sys/un.h>

/* A daemon lasts as long as its machines, so it may be of an earlier release than its server. */
#define MACHINES_PROTOCOL_VERSION 1
#define MACHINES_NAME "coppice-machines"
#define MACHINES_SOCKET "socket"
#define MACHINES_LOCK "machines.lock" /* holds its PID */
#define MACHINES_FIRST_SESSION_FD 3

/* What a server starts the daemon with, in its first message. */
struct machines_setup {
    struct limits limits;
    uint32_t first_id;
    bool logs_json;
};

struct machines_greeting {
    uint32_t version;
    int32_t pid;
    struct limits limits;
    struct error failure; /* of its start */
    char shortfall[2 * ERROR_MESSAGE_SIZE];
};

/* A *sandbox* is a handle, the monitor's PID and whether it can rejoin, with its channel and its link. A
 * *snapshot* is a handle, the size of its RAM, its image's folder and the agent's table. */
enum machines_call {
    CALL_START,         /* a snapshot's handle, or else an image's folder; whether it has a link -> sandbox */
    CALL_TAKE_SURVIVOR, /* -> its ID, which is empty after the last; sandbox */
    CALL_CAPTURE, /* whether of files only, table, descriptors -> WIRE_RESUME once thawed; report, snapshot */
    CALL_FAULT,   /* -> text */
    CALL_KILL,
    CALL_DESTROY, /* whether it is abandoned. The handle lasts until CALL_RELEASE */
    CALL_RELEASE,
    CALL_MEASURE, /* -> usage */
    CALL_KEEP_BASELINE,
    CALL_COMPARE, /* a baseline's ID, a capture's handle, a request for init -> init's answer */
    CALL_OPEN,    /* whether only its files -> snapshot */
    CALL_SYNC,
    CALL_CLOSE, /* whether to delete it */
    CALL_DISCARD_SNAPSHOT,
    CALL_DISCARD_BASELINE,
    CALL_DISCARD_REMAINS,
    CALL_STORE_REMAINS, /* the snapshot's ID, its image's folder and ID, table */
    CALL_EXPORT,        /* -> its machine as a bundle has it, with a raw copy of its disk */
    CALL_BEGIN_IMPORT,  /* such a machine -> snapshot, whose folder is then the server's to fill */
    CALL_END_IMPORT,    /* its image's folder */
    CALL_COUNT,
};

/* One frame, as it is put together or once it has come. It owns its descriptors. */
struct letter {
    uint32_t type;
    uint64_t handle;
    struct buffer bytes;
    struct wire_reader in;
    int fds[MESSAGE_MAX_FDS];
    size_t fd_count;
};

#define scoped_letter scoped(letter_free)
void letter_free(struct letter *letter);
/* Both are false if the other end has gone. */
bool letter_send(int fd, const struct letter *letter);
bool letter_receive(int fd, struct letter *out);

/* The socket's address by way of its folder, so that it fits however long the path is. */
struct sockaddr_un machines_address(int dir_fd);
