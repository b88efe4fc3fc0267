/* contexts.c keeps a sandbox's contexts and their processes, and interpreter.c takes
 * runs through them. */
#pragma once

#include "coppice/interpreter.h"
#include "core/agent/command.h"
#include "core/code/message.h"

/* A prelude that begins so gives the sandbox's Python contexts IPython's semantics. Snapshots store it. */
#define NOTEBOOK_PRELUDE "# notebook\n"

struct code_context {
    struct code_context_info info;
    struct runtime *runtime;
    struct list link;
    struct command *kernel; /* NULL until it is started, and after it dies */
    struct operation *watch;
    char *loss; /* how the kernel died, until somebody has been told */
    bool knows_env;
    struct list queue;
    size_t queued;
    struct run *current;
    struct message_reader messages;
};

/* Checks the limit and the arguments. */
struct code_context *context_add(struct runtime *runtime, enum language language, const char *cwd,
                                 struct error *err);
/* It must have no kernel and no runs. Its memory lasts until the loop's next turn. */
void context_drop(struct code_context *context);
void context_start_kernel(struct code_context *context);
int context_kill_kernel(struct code_context *context, struct error *err);
void context_forget_kernel(struct code_context *context);

/* Its callbacks take the kernel's context. */
extern const struct command_watcher kernel_watcher;

void contexts_encode(const struct runtime *runtime, struct buffer *out);
/* Follows its commands. */
void contexts_inherit(struct runtime *runtime, const struct manifest *manifest);
void contexts_free(struct runtime *runtime);
/* Fails what is still queued, once the runtime has stopped. */
void interpreter_close(struct runtime *runtime, const struct error *reason);
/* An empty run that readies the interpreter to be the parent of many, and starts its count again. */
struct operation *interpreter_settle(struct sandbox *sandbox, const struct code_watcher *watcher,
                                     void *argument, struct error *err);
