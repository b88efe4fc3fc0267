/* How the server runs coppice-files, the FUSE daemon that serves every sandbox's volume. It outlasts its
 * server and may meet the next release's, which must still speak every version of this that was released.
 *
 *   coppice-files WORKING_DIR SEALED_DIR MOUNTS_DIR FIRST_ID
 *
 * The server mounts, and sends each connection's descriptor as a message. When the server hangs up, the
 * daemon waits for the next, until no sandbox is left or it has had SIGTERM. It then commits every volume and
 * exits. The top folder of a mount has each volume's root under its number,
 * and takes the calls below as ioctls. Sandboxes get only their own root, so they cannot reach it. */
#pragma once

#include "coppice/error.h"
#include "coppice/limits.h"
#include "volume/volume.h"

#include <sys/ioctl.h>

/* The descriptors that it starts with. */
enum {
    FILES_SERVER_FD = 3,
    FILES_LOCK_FD, /* held until it exits, so that the next server waits for its last commits; has "PID
                      VERSION" */
    FILES_PROGRAM_FD,
    FILES_OFFER_FD = FILES_PROGRAM_FD, /* while it has no server: the other end of FILES_SERVER_FD */
};

#define FILES_PROTOCOL_VERSION 1

enum files_operation {
    FILES_OPEN,    /* a version; gives the volume's number */
    FILES_CLOSE,   /* and forget what was not committed */
    FILES_ABANDON, /* commit and close */
    FILES_MERGE,   /* does ahead what it can of a seal */
    FILES_SEAL,    /* gives a version */
    FILES_PIN,     /* likewise */
    FILES_UNPIN,
    FILES_MEASURE,
    FILES_SHOW, /* a regular file in the top folder too, as VOLUME.INODE */
    FILES_HIDE, /* once for each time that it was shown */
    FILES_NEXT, /* gives the FILES_OPEN of the volume with the next higher number, or a number of 0 */
};

struct files_call {
    uint32_t operation, volume;
    uint64_t inode, used_bytes;
    struct version version;
    struct error error; /* its code is 0 on success */

    /* For FILES_OPEN. Paths may start in its working folder. */
    uint64_t limit_bytes, reserve_bytes;
    uint32_t view; /* the volume from which its processes have their code, or 0 */
    bool is_restoring;
    char image_dir[1024];
    char own_dir[128];   /* empty if it is only read */
    char mark_path[128]; /* a file that must be durable for a commit to be found again */
    char note[128];      /* for FILES_NEXT to hand back */
};

#define FILES_CALL _IOWR('C', 1, struct files_call)

/* A volume that is restoring changes no times and frees no inode, until FILES_END_RESTORE. Both calls go to
 * its root. After this one, the next file that is created with an inode's type is that inode, under one more
 * name. That is how a deleted file is opened again, and how a socket is bound to its old file. */
#define FILES_REUSE_INODE _IOW('C', 2, uint64_t)
#define FILES_END_RESTORE _IO('C', 3)

enum files_message_type {
    FILES_MOUNT,   /* with a connection for volumes */
    FILES_SYS,     /* with that of sys_files.h, then the server's folders of cgroups where it has them */
    FILES_DEPOSIT, /* with any descriptors, which are kept for the next server */
    FILES_ATTACH,  /* a next server's first; answered with the last deposit */
};

struct files_message {
    uint32_t type;
    bool has_memory_cgroups, has_pids_cgroups;
    struct limits limits; /* with FILES_SYS and FILES_DEPOSIT */
    char deposit[256];
};

#define SYS_NAME_SIZE 16

/* To the top folder of that mount: a slot's limits, and the use that no cgroup counts. */
struct sys_report {
    char name[SYS_NAME_SIZE];
    struct limits limits;
    uint64_t used_bytes, processes;
};

#define SYS_FILES_REPORT _IOW('C', 4, struct sys_report)
