/* Work on a sandbox's files. The rules in core.h apply.
 *
 * The work is done as root. `user` (NULL or empty for "user") owns what is created, and its home is where
 * "~" and relative paths start. Transfers and watchers belong to one run of a sandbox: they carry on in the
 * source of a fork, are absent in its children, and end at a pause or a rollback. */
#pragma once

#include "coppice/core.h"
#include "coppice/pairs.h"

#include <stdint.h>
#include <sys/types.h>

struct sandbox;

/* Transfers are streams in constant memory. A folder is EISDIR; a device, socket or FIFO is EINVAL. */

struct file_reader {
    /* First, unless it cannot be opened. The file is read to its end, which need not lie at size_bytes: it
     * may be changing, or be in /proc. */
    void (*on_open)(void *context, uint64_t size_bytes);
    void (*on_data)(void *context, const char *bytes, size_t length);
    done_callback *on_end; /* last */
};

struct operation *file_read(struct sandbox *sandbox, const char *path, const char *user,
                            const struct file_reader *reader, void *context, struct error *err);
/* Starts at `offset`, which counts back from the end if it is negative. */
struct operation *file_read_from(struct sandbox *sandbox, const char *path, const char *user, int64_t offset,
                                 const struct file_reader *reader, void *context, struct error *err);
/* In milliseconds since 1970. Known from on_open. */
int64_t file_read_modified_ms(const struct operation *read);

struct file_writer {
    void (*on_drain)(void *context); /* there is room again, after file_write_append returned false */
    /* Last. A failure may come at any time; success follows file_write_finish, with the absolute path. */
    void (*on_end)(void *context, const char *path, const struct error *failure);
};

#define FILES_MAX_METADATA_BYTES 4096 /* keys and values */

struct file_write_options {
    mode_t mode;           /* of a new file; 0 for 0644 */
    bool needs_folder;     /* a missing parent is ENOENT, rather than created */
    struct pairs metadata; /* replaces the file's */
};

/* Bytes may be appended at once. Nothing in the sandbox changes before file_write_finish, so a write that is
 * cancelled leaves no trace. Links are followed, and a file that exists keeps its mode, owner and names. */
struct operation *file_write(struct sandbox *sandbox, const char *path, const char *user,
                             const struct file_writer *writer, void *context, struct error *err);
struct operation *file_write_with(struct sandbox *sandbox, const char *path, const char *user,
                                  const struct file_write_options *options, const struct file_writer *writer,
                                  void *context, struct error *err);
/* Always takes the bytes. False asks the caller to hold back until on_drain. */
bool file_write_append(struct operation *write, const void *bytes, size_t length);
void file_write_finish(struct operation *write);

/* Entries and folders. Cancelling one of these does not stop its work. */

struct file_entry {
    const char *path;   /* absolute */
    const char *name;   /* its last component */
    mode_t mode;        /* type and permissions; of a link itself */
    mode_t target_mode; /* with links followed; 0 if they lead nowhere */
    uint64_t size_bytes;
    int64_t modified_ms;
    const char *owner; /* a number if it has no name, as is the group */
    const char *group;
    const char *link_target; /* fully resolved if it can be; NULL unless this is a link */
    struct pairs metadata;
};

struct entry_reader {
    void (*on_entry)(void *context, const struct file_entry *entry); /* may be NULL */
    done_callback *on_end;                                           /* last */
};

/* Gives one entry. */
struct operation *file_stat(struct sandbox *sandbox, const char *path, const char *user,
                            const struct entry_reader *reader, void *context, struct error *err);
/* Gives what lies up to `depth` levels below a folder: by name, each folder followed by its contents. Only
 * `path` itself may be a link. A file is ENOTDIR, and over 32 MiB of entries is E2BIG. */
struct operation *file_list(struct sandbox *sandbox, const char *path, const char *user, uint32_t depth,
                            const struct entry_reader *reader, void *context, struct error *err);
/* Creates parents too, and gives the entry. A folder that exists is EEXIST, and anything else ENOTDIR. */
struct operation *file_make_folder(struct sandbox *sandbox, const char *path, const char *user,
                                   const struct entry_reader *reader, void *context, struct error *err);
/* Like rename(2), but creates the destination's parents. Gives its entry. */
struct operation *file_move(struct sandbox *sandbox, const char *path, const char *destination,
                            const char *user, const struct entry_reader *reader, void *context,
                            struct error *err);
/* Like rm -rf: a missing path succeeds. Gives no entry. */
struct operation *file_remove(struct sandbox *sandbox, const char *path, const char *user,
                              const struct entry_reader *reader, void *context, struct error *err);

/* Watchers of a folder. One whose events are not taken fast enough fails with EOVERFLOW. */

enum file_event_kind {
    FILE_CREATED,
    FILE_WRITTEN,
    FILE_REMOVED,
    FILE_RENAMED, /* under its old name; the new one is FILE_CREATED */
    FILE_ATTRIBUTES_CHANGED,
};

enum file_watch_flag {
    WATCH_RECURSIVE = 1 << 0,
    WATCH_WITH_ENTRIES = 1 << 1,
};

struct file_event {
    enum file_event_kind change;
    const char *path; /* absolute */
    const char *name; /* relative to the watched folder, which is "." */
    bool is_folder;
    const struct file_entry *entry; /* with WATCH_WITH_ENTRIES, if it still exists; otherwise NULL */
};

struct file_watcher {
    void (*on_start)(void *context); /* no later change is missed; file_watch alone calls it */
    void (*on_event)(void *context, const struct file_event *event);
    done_callback *on_end; /* last */
};

/* Reports until it is cancelled or fails. operation_pause holds it back. A file is ENOTDIR. */
struct operation *file_watch(struct sandbox *sandbox, const char *path, const char *user, unsigned flags,
                             const struct file_watcher *watcher, void *context, struct error *err);

/* A watcher that keeps its events until they are asked for. An unknown ID is ENOENT. */
struct operation *file_watcher_create(struct sandbox *sandbox, const char *path, const char *user,
                                      unsigned flags, uint64_t *ret_id, done_callback *done, void *context,
                                      struct error *err);
/* Reports every change since the last poll, up to this call, and ends. */
struct operation *file_watcher_poll(struct sandbox *sandbox, uint64_t id, const struct file_watcher *watcher,
                                    void *context, struct error *err);
struct operation *file_watcher_remove(struct sandbox *sandbox, uint64_t id, done_callback *done,
                                      void *context, struct error *err);
