/* Prepares the runtimes of a template: mainly so that its children share no secrets. See hook.sh. */
#pragma once

#include "coppice/command.h"

/* Starts the command that prepares a template's builder. */
struct operation *hooks_install(struct sandbox *builder, const struct command_watcher *watcher, void *context,
                                struct error *err);
