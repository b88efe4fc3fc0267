/* A sandbox with tracers is released in two stages, through a socket in the place of the release pipe:
 *
 *   reported   Every task has given up the restore's capabilities. Each tracee is parked in its script.
 *   attaching  On a byte from the forkserver, each tracer attaches, brings its tracees to their stops and
 * reports. released   The forkserver hangs up. Tracers resume the tracees that were running, and all return
 * to their programs.
 *
 * So a tracer has no more power over a task than its program would, and no program meets a tracee half made.
 */
#pragma once

#include "programs/zygote/zygote.h"

#include <sys/user.h>

/* What a thread needs for its last steps, once it is set up. */
struct traced_ending {
    const struct saved_thread *thread; /* NULL for a leader that has exited */
    uint64_t ready;                    /* its own flag; 0 in the leader, which reports for the process */
    uint64_t released;                 /* the process's flag */
};

/* compile_tracing.c */
int compile_traced_ending(struct compiler *compiler, struct traced_ending ending, struct buffer *steps);
/* Also places the steps. */
int compile_traced_leader(struct compiler *compiler, uint64_t released, struct buffer *steps,
                          struct process_plan *plan);
uint32_t count_tracers(const struct state *state);

/* resume_x86_64.c */
/* Gives a thread its vector registers and signal stack, and has it go on with the steps at `next`. */
int compile_parking(struct compiler *compiler, const struct saved_thread *thread, uint64_t next,
                    struct buffer *steps);
/* The registers that its tracer gives it. */
int resume_registers_of_tracee(struct compiler *compiler, const struct saved_thread *thread,
                               struct user_regs_struct *ret);
