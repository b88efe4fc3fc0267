/* Keeps new work out of the database's reserve (disk.c), and snapshots under their cap (storage.c). */
#pragma once

#include "coppice/core.h"

#include <pthread.h>

/* Blocks. Comes before engine_open, whose limits it completes, and opens the storage too. */
int disk_open(struct core *core, const struct core_config *config, struct error *err);
uint64_t disk_free_bytes(const struct core *core);
/* Refuses what would need space, while there is no more than the reserve. */
int disk_check_reserve(const struct core *core, struct error *err);

struct storage {
    uint64_t cap_bytes; /* 0 for none */
    pthread_mutex_t lock;
    uint64_t bytes; /* the last count and all that was stored since; deletions are not followed */
    int64_t stale_at_us;
};

struct disk_space {
    uint64_t reserve_bytes;
    struct storage storage;
};

void storage_open(struct storage *storage, uint64_t cap_bytes);
/* These two may block, and belong on a worker. */
int storage_check_room(struct storage *storage, struct error *err);
void storage_add(struct storage *storage, uint64_t bytes);
