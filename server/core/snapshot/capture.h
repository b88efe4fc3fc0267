#pragma once

#include "core/sandbox/runtime.h"

struct captured {
    char id[ID_LENGTH + 1];
    struct engine_snapshot *engine;
    struct manifest manifest;
    struct capture_report report;
    uint64_t branch_sequence; /* see struct node */
};

/* On success the callee owns captured->engine, and the source is still running. */
typedef void capture_callback(void *context, struct runtime *source, const struct captured *captured,
                              const struct error *failure);

enum capture_flag {
    CAPTURE_FILES_ONLY = 1 << 0,
    /* After a success the agent stays parked, and later captures wait, until capture_let_go. */
    CAPTURE_STAY_PARKED = 1 << 1,
    CAPTURE_TEMPLATE = 1 << 2,
};

/* `children` is how many will be restored from it at once; 0 for a snapshot that is kept. */
int capture_start(struct sandbox *sandbox, unsigned flags, size_t children, capture_callback *done,
                  void *context, struct error *err);
/* Due even if the source has stopped. */
void capture_let_go(struct runtime *source);
/* Deletes what was captured, on a worker. */
void capture_discard(struct core *core, struct engine_snapshot *snapshot);
