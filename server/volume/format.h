/* How a volume is stored. All of a sandbox's files are records in one copy-on-write B-tree. The tree's nodes
 * and the files' contents are blocks in segments, which are files of the host. A volume writes only to its
 * newest segment, and a capture seals that for good. So a version of the files is a root and a list of
 * segments, and a segment is the difference between one version and the next.
 *
 * These records are a stored format, numbered by STATE_VERSION. IDs are the ones seen inside the sandbox. */
#pragma once

#include <stdint.h>

#define BLOCK_BYTES 4096
#define MAX_SEGMENTS 64
#define SEGMENT_SUFFIX ".blocks"
/* Segment 0, which lies in the image's folder. */
#define IMAGE_SEGMENT_NAME "root" SEGMENT_SUFFIX

#define ROOT_INODE 2
#define INODE_BITS 36 /* numbers are never used twice */
#define VOLUME_ID_COUNT 65536

/* A node refers only to its own segment and to earlier ones. */
struct block_address {
    uint32_t segment; /* its number */
    uint32_t block;
};

struct segment {
    uint64_t id;            /* names its file; the image's is its checksum */
    uint32_t number;        /* rises along a lineage */
    uint32_t live_blocks;   /* those that this version uses */
    uint32_t stored_blocks; /* set when it is sealed */
    uint32_t unused;
};

struct version {
    struct block_address root;
    uint64_t next_inode;
    uint32_t next_segment, segment_count;
    struct segment segments[MAX_SEGMENTS]; /* oldest first */
};

/* A version as a running volume or an image records it, in a block of its own. */
struct head {
    uint32_t checksum; /* CRC-32 of the rest */
    uint32_t unused;
    uint64_t serial;
    struct version version;
};

enum record_kind {
    RECORD_INODE,  /* struct inode, after its number */
    RECORD_PARENT, /* index: a folder. A uint32_t: how many names the inode has there */
    RECORD_XATTRS, /* index: a piece. For each attribute, its name, a NUL, a uint32_t size and its value */
    RECORD_TARGET, /* index: a piece of a symbolic link's target */
    RECORD_NAME,   /* index: the name's hash. struct stored_name */
    RECORD_EXTENT, /* index: its last block in the file. struct stored_extent */
    RECORD_ORPHAN, /* of inode 0. index: an inode that has no name, and may still be open */
};

struct key {
    uint64_t item; /* the inode, shifted by a byte, and the kind */
    uint64_t index;
};

#define MAX_VALUE_BYTES 1000

enum time_kind {
    TIME_ACCESSED,
    TIME_MODIFIED,
    TIME_CHANGED,
    TIME_BORN,
    TIME_KINDS,
};

struct inode {
    uint64_t number;
    uint64_t size, blocks;
    int64_t seconds[TIME_KINDS];
    uint32_t nanoseconds[TIME_KINDS];
    uint32_t mode, device;
    uint32_t names;
    union {
        uint32_t subfolders;
        uint32_t was_linked_in; /* of a file that was made without a name */
    };
    uint32_t xattr_bytes;
    uint16_t uid, gid;
};

struct stored_name {
    uint64_t inode;
    uint8_t type;   /* as in struct dirent */
    char name[256]; /* stored without its NUL */
};

struct stored_extent {
    struct block_address address;
    uint32_t count;
};

/* Slots follow the header, in the order of their keys. Their values are packed from the end of the block
 * downwards, so each ends where the one before it starts. Above the leaves a value is a child's address, and
 * the first key is zero. */
struct __attribute__((packed, aligned(4))) node_slot {
    uint64_t item, index;
    uint32_t start;
};

union node_block {
    struct {
        uint32_t checksum; /* CRC-32 of the rest, starting from the block's number */
        uint16_t level, count;
        struct node_slot slots[(BLOCK_BYTES - 8) / sizeof(struct node_slot)];
    };
    char bytes[BLOCK_BYTES];
};
