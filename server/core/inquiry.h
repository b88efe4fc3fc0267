/* An operation that only reads, on a worker: a query, a diff or a measurement. Each kind has a few threads
 * of its own and a short queue, so no number of them can keep a fork waiting for a worker. */
#pragma once

#include "core/operation.h"

#include <stdatomic.h>

#define INQUIRY_THREADS 2
#define INQUIRY_MAX_WAITING 128

struct inquiry;
struct sandbox;

enum inquiry_kind {
    INQUIRY_QUERY,
    INQUIRY_DIFF,
    INQUIRY_USAGE,
    INQUIRY_KINDS,
};

struct inquiry_pool {
    struct workers *workers;
    size_t count; /* from inquiry_new until they finish */
};

struct inquiry_type {
    /* On a worker, unless it was cancelled first. */
    int (*run)(struct inquiry *inquiry, struct error *err);
    /* On the loop, in any case. It calls back if `wanted`, and releases what the owner holds. */
    void (*finish)(struct inquiry *inquiry, bool wanted, const struct error *failure);
};

/* The first member of its owner. */
struct inquiry {
    struct operation operation;
    const struct inquiry_type *type;
    struct inquiry_pool *pool;
    struct sandbox *sandbox;    /* held; may be NULL */
    uint64_t epoch;             /* its own at the time */
    struct engine_probe *probe; /* on that, unless it is paused */
    atomic_bool cancelled;
    struct error failure;
};

/* Allocates a zeroed owner of this size, or refuses with NULL. inquiry_submit must follow, now or later. */
void *inquiry_new(size_t size, struct core *core, enum inquiry_kind kind, const struct inquiry_type *type,
                  void *context, struct error *err);
/* Makes it about a sandbox. It fails if that has ended, paused or resumed by the time it is done. */
void inquiry_aim(struct inquiry *inquiry, struct sandbox *sandbox);
void inquiry_submit(struct inquiry *inquiry);

void inquiries_open(struct core *core);
bool inquiries_are_pending(const struct core *core);
void inquiries_close(struct core *core);
