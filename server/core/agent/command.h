#pragma once

#include "coppice/command.h"
#include "core/sandbox/runtime.h"

struct command {
    struct command_info info; /* its texts point into encoded_config */
    struct buffer encoded_config;
    struct runtime *runtime;
    struct list link;
    struct exchange exchange;
    struct list watchers;
    bool is_interpreter;
    bool is_unrecorded;
    bool inherited;
    uint64_t lineage_id;
    int64_t started_at_ms;
    size_t uncredited_bytes;
    uint64_t earlier_memory_kills; /* in its sandbox, before it started */
    struct command_exit exit;
    uint64_t ended_at_ms; /* on the loop's clock */
};

static inline uint64_t terminal_size_encode(struct terminal_size size)
{
    return size.columns * WIRE_SIZE_BASE + size.rows;
}

void commands_inherit(struct runtime *runtime, const struct manifest *manifest);
/* One that ran under the last server. `start` is its stored event, or NULL if it has none. */
void command_adopt(struct runtime *runtime, const struct wire_command *entry, const struct event *start);
/* Ends the lineage's rows of those that are running. */
void commands_cut_off(struct runtime *runtime);
void commands_free(struct runtime *runtime);
/* Starts the hidden command. Its watchers get the control socket's bytes as stream WIRE_CONTROL. */
struct command *command_start_interpreter(struct runtime *runtime, const struct command_config *config);
/* command_watch with no checks, for a command that has not ended. One that has started gets no on_start. */
struct operation *command_attach(struct command *command, const struct command_watcher *watcher,
                                 void *context);
