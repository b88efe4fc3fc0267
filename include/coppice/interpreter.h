/* Runs code in a sandbox's Python interpreter, which is started on first use unless the template has one.
 * Runs take turns and share their globals. The rules in core.h apply. */
#pragma once

#include "coppice/core.h"
#include "coppice/pairs.h"

#include <stdint.h>

#define CODE_MAX_BYTES (4 * MIB)
#define CODE_MAX_QUEUED 64 /* runs in one sandbox */

struct sandbox;

struct code_exception {
    const char *name;
    const char *value;
    const char *traceback;
};

/* At most one of the two is set. Each text is cut at a million characters, with a note that says so. */
struct code_outcome {
    const char *result;                     /* the repr of the last expression, unless that is None */
    const struct code_exception *exception; /* also "InterpreterDied", after which the globals are lost */
};

struct code_watcher {
    void (*on_start)(void *context, int64_t execution_count); /* first, unless the run never began */
    output_callback *on_output;
    void (*on_end)(void *context, const struct code_outcome *outcome, const struct error *failure); /* last */
};

/* `env` may be NULL, and lasts for this run. Cancelling interrupts the run and keeps the globals. */
struct operation *code_run(struct sandbox *sandbox, const char *code, const struct pairs *env,
                           const struct code_watcher *watcher, void *context, struct error *err);
