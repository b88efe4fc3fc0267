/* The records in which the agent describes files. A WIRE_DATA frame that answers WIRE_FILE_REQUEST is a row
 * of blobs, each one record:
 *
 *   entry   path, mode, target's mode, size, modified_ms, owner, group, link target (or empty), and then
 *           keys and values of metadata to the end
 *   event   kind, whether it is a folder, path, where its name starts in the path (its end, for the watched
 *           folder), and then an entry or nothing */
#pragma once

#include "coppice/wire.h"

#include <sys/socket.h>

#define WIRE_MAX_LISTING_BYTES (32 * MIB)
#define WIRE_MAX_EVENT_BYTES (8 * MIB) /* waiting in one watcher */
#define WIRE_MAX_METADATA_PAIRS 256    /* of one entry */
#define WIRE_MAX_WATCHERS 64
#define WIRE_MAX_MODIFIED_MS 253402300799999 /* the end of the year 9999 */

/* Every request has the same fields: action, user, path, second path, watcher ID, number. */
enum wire_file_action {
    WIRE_FILE_STAT,
    WIRE_FILE_LIST, /* the number is the depth */
    WIRE_FILE_MAKE_FOLDER,
    WIRE_FILE_MOVE,
    WIRE_FILE_REMOVE,
    WIRE_FILE_WATCH,  /* the number holds file_watch_flag */
    WIRE_FILE_EVENTS, /* the number says whether to wait for one */
    WIRE_FILE_UNWATCH,
    WIRE_FILE_LAST_ACTION = WIRE_FILE_UNWATCH,
};

/* Lets a transfer's whole window wait in the kernel, as far as the host allows, which spares copies and
 * wake-ups. Each end calls it for itself. */
static inline void wire_widen(int channel_fd)
{
    int bytes = 4 * WIRE_FILE_CHUNK_BYTES;
    setsockopt(channel_fd, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
}
