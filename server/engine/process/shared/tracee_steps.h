/* The steps by which a tracer brings a stopped tracee to a saved stop. A capture has the source's tracer take
 * them after borrowing the tracee, and a restore has the child's take them after attaching. */
#pragma once

#include "engine/process/shared/script.h"
#include "engine/process/shared/state/saved_tracing.h"

#include <sys/user.h>

struct tracee_steps {
    struct script *script; /* the tracer's */
    struct buffer *steps;
    enum step_check check;
    const struct saved_tracee *saved;
    struct user_regs_struct registers;
    uint64_t blocked_signals;
    uint64_t instruction; /* any that makes a system call, in the tracee */
};

/* From nothing to a stop, with the saved options. */
void tracee_steps_attach(const struct tracee_steps *plan);
/* Has the tracee make a call. It must not be at the entry of another. */
void tracee_steps_call(const struct tracee_steps *plan, const uint64_t call[7]);
/* From any stop. No code of the program runs. */
void tracee_steps_stop(const struct tracee_steps *plan);
void tracee_steps_set_debug_registers(const struct tracee_steps *plan);
/* Lets it go on if it was running. */
void tracee_steps_resume(const struct saved_tracee *saved, struct buffer *steps);
/* Takes away the SIGCHLD that such steps cause. */
void tracee_steps_forget_signal(struct script *script, struct buffer *steps, uint64_t check);
