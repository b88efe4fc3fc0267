/* Takes the inventory of an upper folder, and copies each changed file into a staging folder:
 *
 *   RUNNING   read everything, then whatever the journal reports, until little is left
 *   FROZEN    read what is left, and the files that could have been written through a mapping
 *
 * A write through a mapping raises no event, and moves the change time only if the page was clean. But the
 * file stays open for writing as long as it is mapped, so it is either still open when frozen, or the journal
 * has seen it closed. Between captures there is no journal, and only the change time of a `provable` file
 * counts.
 *
 * The folder is hostile and in motion: everything is reached through descriptors, and no link is followed. */
#pragma once

#include "engine/process/layers/inventory.h"
#include "engine/process/layers/writers.h"

struct change {
    struct dir_entry *folder; /* NULL for the root itself */
    char *name;
    bool deep; /* if it is a folder, what it holds may differ too */
};

struct changes {
    TABLE(struct change) list;
};

struct scan {
    const struct inventory *earlier; /* NULL before the first capture */
    struct inventory *inventory;
    int upper_fd, staging_fd, journal_fd;
    bool trusts_times;
    struct writers writers;

    struct changes changes;
    bool lost_track;    /* everything must be looked at again */
    bool has_unwatched; /* and again when frozen */
    TABLE(struct inode *) restless;
    uint32_t visits;

    uint32_t freezes;
    bool frozen;
    struct timespec frozen_at;

    struct file_key index_key;
    bool index_watched, index_changed;
};

struct staged_name {
    char text[12];
};
struct staged_name staged_name(const struct inode *inode);

/* Takes over both descriptors. */
void scan_begin(struct scan *scan, const struct inventory *earlier, int upper_fd, int staging_fd,
                pid_t agent);
void scan_end(struct scan *scan);

/* Has `index_changed` follow the overlay's index. */
void scan_watch_index(struct scan *scan, int index_fd);
void scan_read_journal(struct scan *scan);
int scan_catch_up(struct scan *scan, struct error *err);

void scan_freeze(struct scan *scan);
/* Each takes effect in the next scan_catch_up, and needs one before it. */
void scan_note_writable(struct scan *scan, const char *path);
void scan_find_writable(struct scan *scan);

/* Hands over the inventory, for the next capture to compare with. */
struct inventory *scan_take_inventory(struct scan *scan);
