/* Reads and writes a sandbox's regular files as streams, in constant memory. The rules in core.h apply.
 *
 * The work is done as root. `user` (NULL or empty for "user") owns what is created, and its home is where
 * "~" and relative paths start. A folder is EISDIR; a device, socket or FIFO is EINVAL. */
#pragma once

#include "coppice/core.h"

#include <stdint.h>

#define FILES_MAX_OPEN 256 /* transfers in one sandbox */

struct sandbox;

struct file_reader {
    /* First, unless it cannot be opened. The file is read to its end, which need not lie at size_bytes: it
     * may be changing, or be in /proc. */
    void (*on_open)(void *context, uint64_t size_bytes);
    void (*on_data)(void *context, const char *bytes, size_t length);
    done_callback *on_end; /* last */
};

struct operation *file_read(struct sandbox *sandbox, const char *path, const char *user,
                            const struct file_reader *reader, void *context, struct error *err);

struct file_writer {
    void (*on_drain)(void *context); /* there is room again, after file_write_append returned false */
    /* Last. A failure may come at any time; success follows file_write_finish, with the absolute path. */
    void (*on_end)(void *context, const char *path, const struct error *failure);
};

/* Creates missing parents and truncates in place. Bytes may be appended at once. Cancelling leaves what was
 * written so far. */
struct operation *file_write(struct sandbox *sandbox, const char *path, const char *user,
                             const struct file_writer *writer, void *context, struct error *err);
/* Always takes the bytes. False asks the caller to hold back until on_drain. */
bool file_write_append(struct operation *write, const void *bytes, size_t length);
void file_write_finish(struct operation *write);
