/* Shared by contexts.c, which keeps a sandbox's contexts and their processes, and interpreter.c, which takes
 * runs through them. */
#pragma once

#include "core/agent/command.h"
#include "core/code/message.h"

struct code_context {
    struct code_context_info info;
    struct sandbox *sandbox;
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
struct code_context *context_add(struct sandbox *sandbox, enum language language, const char *cwd,
                                 struct error *err);
/* It must have no kernel and no runs. Its memory lasts until the loop's next turn. */
void context_drop(struct code_context *context);
void context_start_kernel(struct code_context *context);
int context_kill_kernel(struct code_context *context, struct error *err);
void context_forget_kernel(struct code_context *context);

/* Its callbacks take the kernel's context. */
extern const struct command_watcher kernel_watcher;
