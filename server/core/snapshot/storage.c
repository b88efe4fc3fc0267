/* The cap on stored snapshots. Counting them is dear, so between counts it goes by what captures report. */
#include "coppice/clock.h"
#include "coppice/engine.h"
#include "core/snapshot/disk.h"

#include <inttypes.h>

/* Below the cap, counting gets at most one part in so many of the time. */
#define COST_RATIO 100

void storage_open(struct storage *storage, uint64_t cap_bytes)
{
    *storage = (struct storage){.cap_bytes = cap_bytes, .lock = PTHREAD_MUTEX_INITIALIZER};
}

int storage_check_room(struct storage *storage, struct error *err)
{
    if (!storage->cap_bytes)
        return 0;
    pthread_mutex_lock(&storage->lock);
    int64_t started_us = monotonic_us();
    if (storage->bytes >= storage->cap_bytes || started_us >= storage->stale_at_us) {
        storage->bytes = engine_measure_storage();
        storage->stale_at_us = started_us + COST_RATIO * (monotonic_us() - started_us);
    }
    uint64_t bytes = storage->bytes;
    pthread_mutex_unlock(&storage->lock);
    if (bytes < storage->cap_bytes)
        return 0;
    return error_set(err, ENOSPC,
                     "snapshots take %" PRIu64 " MiB, and --storage-mib is %" PRIu64
                     "; delete some, and end the sandboxes that build on them",
                     bytes / MIB, storage->cap_bytes / MIB);
}

void storage_add(struct storage *storage, uint64_t bytes)
{
    pthread_mutex_lock(&storage->lock);
    storage->bytes += bytes;
    pthread_mutex_unlock(&storage->lock);
}
