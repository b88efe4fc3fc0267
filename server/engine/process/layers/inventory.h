/* What a sandbox's upper folder held at one instant: its names, and for each file enough to tell later
 * whether it has changed. A sandbox keeps the inventory of its last capture, and the next is compared with
 * that. */
#pragma once

#include "engine/process/layers/journal.h"
#include "engine/process/layers/view.h"
#include "engine/process/shared/attributes.h"

struct dir_entry;

struct folder_details {
    struct attributes attributes;
    struct marks marks;
};

struct inode {
    struct file_key key; /* first, so that a key serves to search for it */
    struct timespec changed;
    struct dir_entry *names;       /* some may have been removed */
    struct folder_details *folder; /* NULL for every other kind */

    bool known;     /* a copy as of `changed` exists: staged, or else in the last snapshot */
    bool staged;    /* in the staging folder, under `serial` */
    bool provable;  /* it cannot change without `changed` changing too */
    bool watched;   /* the journal tells of every change */
    bool suspect;   /* it may have changed since it was read */
    bool writable;  /* open or mapped for writing when the sandbox was frozen */
    bool moved;     /* one of its names is not where the last snapshot has it */
    uint8_t copies; /* made while the sandbox ran */
    uint32_t read_in_freeze;
    uint32_t serial, name_count;
};

struct dir_entry {
    const char *name; /* first, likewise */
    struct dir_entry *parent;
    struct inode *inode; /* NULL for a whiteout */
    struct dir_entry *next_name;
    void *children; /* a tsearch tree */
    uint32_t serial, last_visit;
    bool removed;
};

struct inventory {
    struct dir_entry *root;
    void *inodes; /* a tsearch tree */
    uint32_t inode_count;
    TABLE(struct dir_entry *) entries; /* removed ones too, so that pointers to them stay good */
};

void inventory_free(struct inventory *inventory);

/* `inventory` may be NULL. */
struct inode *inventory_find(const struct inventory *inventory, struct file_key key);
struct inode *inventory_add_inode(struct inventory *inventory, struct file_key key, bool folder);
/* Replaces any entry of that name. With no parent, it is the root. */
struct dir_entry *inventory_add_entry(struct inventory *inventory, struct dir_entry *parent, const char *name,
                                      struct inode *inode);
struct dir_entry *inventory_resolve(const struct inventory *inventory, const char *path);

static inline bool entry_is_folder(const struct dir_entry *entry)
{
    return entry->inode && entry->inode->folder;
}

/* `folder` may be NULL. */
struct dir_entry *entry_find(const struct dir_entry *folder, const char *name);
void entry_remove(struct dir_entry *entry);
/* Whether it can still be reached from the root. */
bool entry_is_live(const struct dir_entry *entry);
unsigned entry_depth(const struct dir_entry *entry);
/* Absolute, but empty for the root. The caller frees it. */
char *entry_path(const struct dir_entry *entry);

struct listing {
    TABLE(struct dir_entry *) entries;
};

/* `folder` may be NULL. */
struct listing entry_list(const struct dir_entry *folder);
/* Into the order in which the entries were found. */
void listing_sort_as_found(struct listing *listing);
void listing_free(struct listing *listing);
