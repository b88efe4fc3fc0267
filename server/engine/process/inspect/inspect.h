/* Looking at sandboxes from outside. Their files are hostile and may change at any moment: everything is
 * reached by descriptor, one name at a time, and only folders and regular files are opened. */
#pragma once

#include "engine/process/layers/view.h"

struct engine_probe {
    struct engine_snapshot *origin; /* holds a reference */
    char id[SANDBOX_FOLDER_SIZE];
    pid_t pid;
};

/* usage.c: returns like open. */
int probe_open_upper(const struct engine_probe *probe);

/* baselines.c */
/* A snapshot with a baseline's layers over the image of `sibling`. */
int baseline_open(const struct engine_snapshot *sibling, const char *id, struct engine_snapshot **ret,
                  struct error *err);

/* sides.c */

enum side {
    BEFORE,
    AFTER,
    SIDES
};

/* One folder on both sides. A side that has no such folder has no parts. */
struct folder_pair {
    struct view views[SIDES];
};

/* The two roots, and what keeps their layers in place. It must not move. */
struct sides {
    struct folder_pair root;
    struct engine_snapshot *snapshots[SIDES];
};

/* One name on both sides. */
struct file_pair {
    int handles[SIDES]; /* O_PATH; -1 if it is absent */
    struct stat status[SIDES];
};

#define FILE_PAIR_NONE \
    { \
        .handles = { -1, -1 } \
    }

/* Close each of the three whatever the outcome. The calls without `err` return -1 and set errno. */
int sides_open(const struct engine_comparison *comparison, struct sides *out, struct error *err);
void sides_close(struct sides *sides);
int folder_pair_enter(const struct folder_pair *parent, const char *name, struct folder_pair *out);
void folder_pair_close(struct folder_pair *pair);
int file_pair_open(const struct folder_pair *parent, const char *name, struct file_pair *out);
void file_pair_close(struct file_pair *pair);

/* Fails with ETIMEDOUT at the deadline. */
int file_pair_compare(const struct file_pair *pair, int64_t deadline_us, enum change_kind *ret);
/* Appends up to `length` bytes of a regular file, or of a link's target. */
int file_pair_read(const struct file_pair *pair, enum side side, off_t offset, size_t length,
                   struct buffer *out);
