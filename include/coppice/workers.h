/* A pool of threads for blocking work, which reports back on the loop. Pools are separate, so that slow jobs
 * in one never hold up another. Call everything from the loop thread. Workers block all signals. */
#pragma once

#include <stddef.h>
#include <uv.h>

struct workers;

typedef void job_function(void *job);

/* Threads start as they are needed, and last until the pool is closed. `name` must be static. */
struct workers *workers_open(uv_loop_t *loop, const char *name, size_t max_threads);
/* Calls run(job) on a worker, then done(job) on the loop, unless that is NULL. Jobs begin in order. */
void workers_submit(struct workers *workers, job_function *run, job_function *done, void *job);
/* Jobs that are queued, running or yet to be reported. */
size_t workers_pending(const struct workers *workers);
/* Nothing may be pending. The loop must run once more to free the pool. */
void workers_close(struct workers *workers);
