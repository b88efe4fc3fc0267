/* The agent's file work. Transfers move one bounded chunk at a time on the loop; whatever may take longer is
 * a job on another thread. None of it is in the table: it belongs to requests, and children drop those. */
#pragma once

#include "coppice/list.h"
#include "coppice/pairs.h"
#include "coppice/wire_files.h"
#include "programs/agent/agent.h"

#include <sys/stat.h>

/* Opening a FIFO or a terminal must not hang the agent, or become its terminal. */
#define OPEN_FLAGS (O_CLOEXEC | O_NONBLOCK | O_NOCTTY)
#define METADATA_PREFIX "user.e2b."
/* An upload bears such a name for an instant, and no watcher reports it. */
#define DRAFT_PREFIX ".coppice-upload-"

/* jobs.c */

struct job {
    struct list link;
    void (*run)(struct job *job);    /* on another thread, which must leave `outgoing` alone */
    void (*finish)(struct job *job); /* on the loop, afterwards */
};

void job_submit(struct job *job);
/* For a last reference whose release may be slow. Marks *fd closed. */
void job_close(int *fd);
/* A job changes files only between these two. A capture sees all of such a change, or none of it. */
void change_begin(void);
void change_end(void);
/* Sends the records, a frame on each turn of the loop, and then WIRE_REPLY. Takes them. */
void send_records(uint64_t id, struct buffer *records);

/* entries.c */

/* Remembers the last owner and group that it named. A zeroed struct is ready. */
struct describer {
    struct known_name {
        unsigned id;
        char name[LOGIN_NAME_MAX];
    } owner, group;
};

/* Appends the fields of an entry, or returns -1 with errno and appends nothing. */
int describe_entry(struct describer *describer, const char *path, struct buffer *out, mode_t *ret_mode);
int64_t modified_ms(const struct stat *status);
/* Reports errno, in the words that clients look for when the path is missing. */
int path_error(struct error *err, const char *action, const char *path);
/* Fails unless the path leads to a folder. */
int check_folder(const char *path, struct error *err);
int check_regular(mode_t mode, const char *path, struct error *err);
/* Creates the missing folders above `path`, for the user. */
int make_parents(const char *path, const struct user *user, struct error *err);
/* Appends "/name", unless the result would be too long. */
bool path_append(char path[static PATH_MAX], const char *name);

/* draft.c */

/* An upload, in a file without a name until it is published. */
struct draft {
    int fd;
    struct user user;
    char target[PATH_MAX]; /* with a link in the last component followed */
    mode_t mode;
    bool needs_folder;
    struct pairs metadata;
};

int draft_open(struct draft *draft, const char *path, struct error *err);
/* Belongs in a job. Freeing a large file is slow, so the caller gets the old one to close, if there was one.
 */
int draft_publish(struct draft *draft, int *ret_old_fd, struct error *err);

/* watchers.c */

int watchers_add(uint64_t request_id, uint64_t watcher_id, const char *path, unsigned flags,
                 struct error *err);
int watchers_take_events(uint64_t request_id, uint64_t watcher_id, bool wait, struct error *err);
int watchers_remove(uint64_t request_id, uint64_t watcher_id, struct error *err);

/* observer.c */

/* Turns what inotify says about a folder into event records. Both calls belong in a job. */
struct observer {
    int fd;
    unsigned flags;
    char *root;
    void *folders; /* a search tree, by watch descriptor */
    uint32_t draft_cookie;
    struct buffer events;
};

int observer_start(struct observer *observer, struct error *err);
/* Appends to `events` whatever has happened. */
int observer_catch_up(struct observer *observer, struct error *err);
void observer_free(struct observer *observer);
