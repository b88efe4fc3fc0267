/* Commands in a sandbox. The rules in core.h apply.
 *
 * A command ends once it has exited and its stdout and stderr are closed; a signal or its deadline cuts the
 * wait for the streams short. It outlives its watchers, and carries on in the children of a branch.
 *
 * One that runs in a terminal has only stdin and stdout, and ends when it exits, which hangs the terminal up.
 */
#pragma once

#include "coppice/core.h"
#include "coppice/pairs.h"

#include <stdint.h>

#define COMMAND_MAX_RUNNING 256 /* in one sandbox */
#define COMMAND_MAX_ARGUMENTS 4096
#define COMMAND_MAX_CONFIG_BYTES MIB
#define COMMAND_MAX_PENDING_INPUT (16 * MIB) /* in one sandbox, given but not yet taken by its commands */
/* An ended command can be found and watched for this long, if it is among its sandbox's last 256. */
#define COMMAND_RETENTION_MS 30000

struct sandbox;
struct command;

#define TERMINAL_MAX_SIDE UINT16_MAX

struct terminal_size {
    uint16_t columns;
    uint16_t rows;
};

struct command_config {
    /* argv[0] is looked up in PATH. If it cannot be run, the command says why and exits with 127 or 126. */
    const char *const *argv;
    size_t argc;
    struct pairs env;
    const char *cwd;    /* NULL or empty for the template's, else the home; a missing folder is EINVAL */
    const char *user;   /* NULL or empty for the template's, else "user" */
    const char *tag;    /* may be NULL */
    bool open_stdin;    /* a pipe, rather than /dev/null */
    bool has_terminal;  /* instead of pipes */
    bool is_unrecorded; /* it gets no row in this sandbox's lineage; command_info does not give it */
    struct terminal_size terminal_size; /* to start with; command_info does not give it */
    /* It is killed after this long, watched or not, in children too. 0 for no deadline. */
    int64_t timeout_ms;
};

struct command_exit {
    int code;           /* -1 after a signal */
    int signal;         /* 0 after an exit */
    bool timed_out;     /* its deadline passed first */
    bool out_of_memory; /* it, or the program that its shell ran last, was killed for that */
};

struct command_info {
    int32_t pid;
    struct command_config config;
    bool ended;
};

struct command_watcher {
    void (*on_start)(void *context, int32_t pid); /* first, unless it could not be started */
    output_callback *on_output;
    void (*on_end)(void *context, const struct command_exit *exit, const struct error *failure); /* last */
};

/* Starts a command and watches it. Cancelling stops the watching only; pausing stalls the command. */
struct operation *command_start(struct sandbox *sandbox, const struct command_config *config,
                                const struct command_watcher *watcher, void *context, struct error *err);
/* Watches from now on; nothing is replayed. One that has ended gives on_start and on_end. */
struct operation *command_watch(struct command *command, const struct command_watcher *watcher, void *context,
                                struct error *err);

/* These find recently ended commands too, preferring the newest. NULL if there is none. */
struct command *command_find(struct sandbox *sandbox, int32_t pid);
struct command *command_find_tag(struct sandbox *sandbox, const char *tag);
/* Running commands, oldest first; NULL at the end. */
struct command *command_first(struct sandbox *sandbox);
struct command *command_next(struct command *command);
const struct command_info *command_info(const struct command *command);

/* These take effect in the order of the calls, even if cancelled. A write is done once its bytes are in the
 * pipe. Ending stdin may be repeated. A signal does not wait for input. It goes to the one process, but
 * SIGKILL, like a deadline, also ends all that the command has started. */
struct operation *command_write_stdin(struct command *command, const void *bytes, size_t length,
                                      done_callback *done, void *context, struct error *err);
struct operation *command_end_stdin(struct command *command, const void *last_bytes, size_t length,
                                    done_callback *done, void *context, struct error *err);
struct operation *command_signal(struct command *command, int signal, done_callback *done, void *context,
                                 struct error *err);
/* Only a terminal can be resized, and its stdin cannot be closed (EINVAL). */
struct operation *command_resize(struct command *command, struct terminal_size size, done_callback *done,
                                 void *context, struct error *err);
