/* The demo: a best-first search for the patches that make a small repository's tests pass. It is a client of
 * the core like any other, and all that it finds goes into the lineage. The rules in core.h apply.
 *
 * A node's metadata gets `patch`, then `score` (`tests_passing` over `tests`) and `passed`, and `expanded`
 * (its turn) if it is chosen. The root's has `demo`: "running", "solved" with `winner`, or
 * "failed" with `error`. */
#pragma once

#include "coppice/core.h"

#include <stdint.h>

#define DEMO_MAX_RUNNING 4
#define DEMO_DEFAULT_STEP_MS 700
#define DEMO_MAX_STEP_MS 60000

/* With a failure there is no root. */
typedef void demo_callback(void *context, const char *root_id, const struct error *failure);

struct demo;
struct snapshot;

/* Rests for step_ms before each fork, so that people can follow. NULL if it is refused. The handle is valid
 * until `started` begins. */
struct demo *demo_start(struct core *core, struct snapshot *base, int64_t step_ms, demo_callback *started,
                        void *context, struct error *err);
/* Gives up a demo that has not started yet. No callback follows. */
void demo_cancel(struct demo *demo);
/* Ends every demo, as failed. Call it before core_close. */
void demos_stop(void);
