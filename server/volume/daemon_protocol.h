/* How the server runs coppice-files, the FUSE daemon that serves every sandbox's volume. Both ends are one
 * build, so this has no version.
 *
 *   coppice-files WORKING_DIR SEALED_DIR MOUNTS_DIR FIRST_ID
 *
 * The server mounts, and sends each connection's descriptor as a message. When the server hangs up, the
 * daemon commits every volume and exits. The top folder of a mount has each volume's root under its number,
 * and takes the calls below as ioctls. Sandboxes get only their own root, so they cannot reach it. */
#pragma once

#include "coppice/error.h"
#include "coppice/limits.h"
#include "volume/volume.h"

#include <sys/ioctl.h>

/* The descriptors that it starts with. */
enum {
    FILES_SERVER_FD = 3,
    FILES_LOCK_FD, /* held until it exits, so that the next server waits for its last commits */
    FILES_PROGRAM_FD,
};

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
};

#define FILES_CALL _IOWR('C', 1, struct files_call)

/* A volume that is restoring changes no times and frees no inode, until FILES_END_RESTORE. Both calls go to
 * its root. After this one, the next file that is created with an inode's type is that inode, under one more
 * name. That is how a deleted file is opened again, and how a socket is bound to its old file. */
#define FILES_REUSE_INODE _IOW('C', 2, uint64_t)
#define FILES_END_RESTORE _IO('C', 3)

/* The message that brings the connection of sys_files.h. The server's folders of cgroups follow that, where
 * it has them. A volumes' connection comes with a single byte. */
struct sys_setup {
    struct limits limits;
    bool has_memory_cgroups, has_pids_cgroups;
};

#define SYS_NAME_SIZE 16

/* To the top folder of that mount: a slot's limits, and the use that no cgroup counts. */
struct sys_report {
    char name[SYS_NAME_SIZE];
    struct limits limits;
    uint64_t used_bytes, processes;
};

#define SYS_FILES_REPORT _IOW('C', 4, struct sys_report)
