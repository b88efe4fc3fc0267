/* How the server starts a zygote and asks it for children. Both ends are one build, so this has no version.
 *
 *   coppice-zygote ENGINE_DIR FIRST_ID
 *
 * Or it asks a spawner for one.
 */
#pragma once

#include "coppice/descriptors.h"
#include "coppice/engine.h"

#include <stddef.h>
#include <sys/types.h>

/* The user and group IDs of a sandbox. */
#define SANDBOX_ID_COUNT 65536
/* The ID at which they start when an ordinary user runs the server, who is 0 in its own namespace. */
#define ROOTLESS_FIRST_ID 1

/* The descriptors that a zygote starts with. */
enum {
    ZYGOTE_REQUESTS_FD = 3, /* SOCK_SEQPACKET; a zygote_order comes first, which one zygote_reply answers */
    ZYGOTE_AGENT_FD,
    ZYGOTE_FILTER_FD,
    ZYGOTE_NESTING_FILTER_FD,
    ZYGOTE_PROGRAM_FD,
    ZYGOTE_FD_END,
};

/* The descriptors that come with an order. */
enum {
    ORDER_STATE_FD,
    ORDER_VIEW_FD,    /* a mount of the files from which it maps code */
    ORDER_SPAWNER_FD, /* optional: where its spawner is to take requests */
};

/* The first message on a spawner's socket comes from it: the rows of the mappings that it has, loaded and at
 * their own addresses. Small ones are left out, and those beyond this many. */
#define SPAWNER_MAX_LISTED 4096
#define SPAWNER_LISTED_FROM_BYTES (128 * KIB)

/* A request to a spawner is one of these bytes. */
enum {
    SPAWNER_DERIVE, /* with a socket, on which it answers with the PID of a new zygote */
    SPAWNER_LINGER, /* from now on, it exits when it has not been asked for some minutes */
};

struct zygote_order {
    unsigned forkservers;
    size_t deferred_count;
    uint64_t cookie;
    bool allows_nesting; /* the reply then brings the listener of the second filter */
    bool is_lasting;     /* it may serve many children, so it should spend time to make each cheaper */
};

#define ZYGOTE_MAX_DEFERRED 8

/* A memory file that has its size but not yet its pages. A message for each follows the order: the row, with
 * the two descriptors. */
struct deferred_file {
    uint32_t row;
    int pages_fd; /* the memory of a twin, where each extent lies at its position */
    int file_fd;
};

/* An ID, a dot and a number. */
#define SANDBOX_FOLDER_SIZE (ENGINE_MAX_ID_LENGTH + 17)

/* The descriptors that come with a request. */
enum {
    REQUEST_REPLY_FD,
    REQUEST_CHANNEL_FD, /* the agent's end */
    REQUEST_NETWORK_FD, /* the slot's namespace */
    REQUEST_ROOT_FD,    /* a detached mount of the child's files */
    REQUEST_SYS_FD,     /* and one of its /sys */
    REQUEST_CGROUP_FDS, /* and up to two more: the doors that cgroups.h describes, the unified one first */
};

struct zygote_request {
    char sandbox_id[SANDBOX_FOLDER_SIZE];
    unsigned serial; /* counts the sandboxes of this server */
    bool has_unified_cgroup;
    bool is_trial; /* its processes are killed where they would be released */
};

#define ZYGOTE_MAX_FORKSERVERS 8

/* Every process named here is a child of the server, which must reap it. */
struct zygote_reply {
    pid_t pids[ZYGOTE_MAX_FORKSERVERS]; /* PID 1 and its trampoline, even after a failure; or the other
                                     forkservers and the spawner */
    pid_t writers[ZYGOTE_MAX_DEFERRED]; /* one for each deferred file, which exits 0 once that is whole */
    struct error error;                 /* its code is 0 on success */
};

_Static_assert(REQUEST_CGROUP_FDS + 3 == MESSAGE_MAX_FDS, "a request's descriptors fill a message");
