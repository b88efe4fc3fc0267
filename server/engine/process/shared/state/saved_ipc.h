/* The stored records of System V objects. The rules in state.h apply. */
#pragma once

#include "coppice/table.h"
#include "engine/process/shared/state/saved_owner.h"

struct saved_segment {
    int32_t id, key;
    struct saved_owner owner;
    uint32_t removed; /* it goes with its last mapping */
    uint64_t size;
    struct range extents;
};

struct saved_semaphore_set {
    int32_t id, key;
    struct saved_owner owner;
    struct span values; /* of uint16_t */
};

struct saved_queue {
    int32_t id, key;
    struct saved_owner owner;
    uint32_t max_bytes;
    struct range messages;
};

struct saved_queue_message {
    struct span bytes; /* a struct msgbuf: its type, then its text */
};
