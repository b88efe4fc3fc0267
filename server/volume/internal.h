/* What the parts of a volume share. */
#pragma once

#include "coppice/list.h"
#include "coppice/scope.h"
#include "volume/space.h"
#include "volume/volume.h"

#include <sys/types.h>

#define CACHE_BUCKETS 256

struct node {
    struct block_address address;
    bool is_dirty, is_shared;
    struct node *next_in_bucket;
    struct list link; /* least recently used first */
    union node_block *block;
};

struct node_cache {
    struct node *buckets[CACHE_BUCKETS];
    struct list nodes;
    unsigned count;
};

struct volume {
    struct version version;
    int fds[MAX_SEGMENTS]; /* for each segment; opened on demand */
    char *image_dir, *sealed_dir, *own_dir;
    struct node_cache *cache; /* NULL while it is idle */
    struct error fault;
    bool shares_nodes;
    bool keeps_times; /* see inodes.h */

    bool has_open_segment; /* the last one */
    struct space space;    /* of that */
    TABLE(uint32_t) spare; /* blocks there that the host has set aside, so that no change stops halfway */

    uint32_t first_own_segment;
    uint64_t limit_blocks, reserve_bytes;
    uint64_t merged_blocks;   /* inherited ones in its own segments, which do not count against the limit */
    uint64_t admitted_blocks; /* that may be written before the host's free space is read again */

    bool has_uncommitted, is_committing;
    unsigned pins;
    uint64_t commit_serial;
    uint32_t first_unsynced_segment;
    TABLE(uint64_t) committed; /* the IDs of the segments that the last commit refers to */
};

/* volume.c */
/* Notes the first damage, and returns -EIO. */
int volume_damaged(struct volume *volume, const char *format, ...) printf_like(2);
/* Must come before each change of up to a dozen records, which then cannot run out of space. */
int volume_prepare(struct volume *volume);
/* How many of these blocks the limit and the host's reserve allow, or -ENOSPC if none. */
int64_t volume_admit(struct volume *volume, uint64_t blocks);
/* The same for the reserve alone. */
int64_t volume_admit_on_host(struct volume *volume, uint64_t blocks);

/* segments.c */
/* Borrowed until the next call. */
int segment_fd(struct volume *volume, uint32_t number);
bool segment_is_open(const struct volume *volume, uint32_t number);
int segment_begin(struct volume *volume);
void segment_seal(struct volume *volume);
void segments_close(struct volume *volume);
/* Removes the files in own_dir that nothing needs. */
void segments_sweep(struct volume *volume);
int blocks_read(struct volume *volume, struct block_address address, uint64_t offset, void *bytes,
                size_t size);
/* Takes a run of at most `count` blocks in the open segment, and returns its length. */
int64_t blocks_take(struct volume *volume, uint32_t count, struct block_address *ret);
void blocks_release(struct volume *volume, struct block_address address, uint32_t count);
int spare_refill(struct volume *volume);
int spare_take(struct volume *volume, struct block_address *ret);

/* nodes.c. A node stays valid until it is released, or the next nodes_trim. These fail with NULL, and only
 * with a fault. */
#define ANY_LEVEL (-1)
#define MAX_LEVELS 12
struct node *node_load(struct volume *volume, struct block_address address, int level);
struct node *node_create(struct volume *volume, unsigned level);
/* Moves it to a new block unless only this volume knows the one that it has. */
struct node *node_make_writable(struct volume *volume, struct node *node);
void node_release(struct volume *volume, struct node *node);
int nodes_trim(struct volume *volume);
int nodes_flush(struct volume *volume);
void nodes_forget(struct volume *volume);

/* sealed_nodes.c, for any thread. The first two give a reference; the first gives NULL if it has none. */
struct sealed_name {
    uint64_t segment_id;
    uint32_t block_number;
    const char *image_dir;
};
union node_block *sealed_node_find(struct sealed_name name);
union node_block *sealed_node_add(struct sealed_name name, const union node_block *block);
void sealed_node_release(union node_block *block);

static inline struct key slot_key(const struct node_slot *slot)
{
    return (struct key){slot->item, slot->index};
}

static inline uint32_t value_end(const union node_block *block, unsigned index)
{
    return index ? block->slots[index - 1].start : BLOCK_BYTES;
}

static inline bool key_is_before(struct key a, struct key b)
{
    return a.item < b.item || (a.item == b.item && a.index < b.index);
}

/* commit.c */
int head_create(const struct volume *volume);

/* contents.c: makes a run of a file's blocks lie at `address`; or nowhere, if that is NULL. */
int extents_replace(struct volume *volume, struct inode *file, uint64_t first, uint64_t count,
                    const struct block_address *address);
