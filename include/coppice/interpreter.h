/* Runs code in a sandbox. Runs in one context take turns and share their globals; contexts work side by side,
 * and carry on in the children of a branch. The rules in core.h apply. */
#pragma once

#include "coppice/core.h"
#include "coppice/pairs.h"

#include <stdint.h>

#define CODE_MAX_BYTES (4 * MIB)
#define CODE_MAX_QUEUED 64   /* runs in one context */
#define CODE_MAX_CONTEXTS 32 /* in one sandbox, beside the default one of each language */

struct sandbox;
struct code_context;

/* Snapshots store these numbers. */
enum language {
    LANGUAGE_PYTHON,
    LANGUAGE_JAVASCRIPT,
    LANGUAGE_BASH,
    LANGUAGE_TYPESCRIPT,
    LANGUAGE_R,
    LANGUAGE_JAVA,
    LANGUAGE_COUNT,
};

struct code_context_info {
    const char *id; /* the language's name for its default context */
    enum language language;
    const char *cwd; /* NULL for where commands start */
};

/* Something that the code displayed, or the value of its last expression. */
struct code_result {
    bool is_main;
    const char *text; /* may be NULL */
    /* NULL, or the members of a JSON object without its braces: "png", "html" and so on. It is printable
     * ASCII, but the server does not parse it, so it is only as well formed as the sandbox made it. */
    const char *formats;
};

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
    /* May be NULL. A main result that comes this way is left out of the outcome. */
    void (*on_result)(void *context, const struct code_result *result);
};

typedef void context_callback(void *argument, struct code_context *context, const struct error *failure);

int language_parse(const char *name, enum language *ret, struct error *err);
const char *language_name(enum language language);

/* `env` may be NULL, and lasts for this run. Cancelling interrupts the run and keeps the globals. */
struct operation *code_run_in(struct code_context *context, const char *code, const struct pairs *env,
                              const struct code_watcher *watcher, void *argument, struct error *err);
/* In the default Python context. */
struct operation *code_run(struct sandbox *sandbox, const char *code, const struct pairs *env,
                           const struct code_watcher *watcher, void *argument, struct error *err);

/* A default context always exists, and costs nothing until code runs in it. */
struct code_context *code_context_default(struct sandbox *sandbox, enum language language);
/* NULL if there is none, and at the end. The walk has the default contexts of Python and JavaScript, and the
 * other defaults once they have been asked for. */
struct code_context *code_context_find(struct sandbox *sandbox, const char *id);
struct code_context *code_context_first(struct sandbox *sandbox);
struct code_context *code_context_next(struct code_context *context);
const struct code_context_info *code_context_info(const struct code_context *context);
/* Where it starts, for display. The caller frees the result. */
char *code_context_folder(const struct code_context *context);

/* These two are done once the context can run code. `cwd` may be NULL. */
struct operation *code_context_create(struct sandbox *sandbox, enum language language, const char *cwd,
                                      context_callback *done, void *argument, struct error *err);
/* This and the next end the context's runs with the exception ContextRestarted or ContextRemoved. */
struct operation *code_context_restart(struct code_context *context, context_callback *done, void *argument,
                                       struct error *err);
int code_context_remove(struct code_context *context, struct error *err);
