/* What a capture does with a stopped thread's registers. */
#pragma once

#include "engine/process/shared/state/state.h"

#include <sys/types.h>
#include <sys/user.h>

struct registers {
    struct user_regs_struct general;
};

extern const uint8_t SYSCALL_INSTRUCTION[2];

/* These return like ptrace. */
int registers_get(pid_t tid, struct registers *ret);
int registers_set(pid_t tid, const struct registers *registers);

uint64_t *registers_program_counter(struct registers *registers);
int64_t registers_result(const struct registers *registers);

bool registers_are_in_call(const struct registers *registers);
/* Whether its call has one of the results by which the kernel restarts it. */
bool registers_will_restart(const struct registers *registers);
void registers_get_call(const struct registers *registers, uint64_t ret_call[7]);

/* Some calls that wait fail with EINTR when a tracer stops them. This says how one was given its timeout. */
struct timeout {
    enum {
        TIMEOUT_OTHER_CALL,
        TIMEOUT_ENDLESS,
        TIMEOUT_MILLISECONDS,
        TIMEOUT_TIMESPEC,
    } kind;
    unsigned argument; /* an index into the call */
};
struct timeout call_timeout(const uint64_t call[7]);

/* Makes those that wait without a timeout restart. See continuations.h for the others. */
void registers_hide_interruption(struct registers *registers);

/* Sets up a system call at the given instruction. */
void registers_prepare_call(struct registers *registers, uint64_t instruction, const uint64_t call[7]);
/* Swaps the call that a thread has stopped at the entry of for another. */
void registers_replace_call(struct registers *registers, const uint64_t call[7]);
void registers_prepare_script(struct registers *registers, uint64_t interpreter, uint64_t steps);

/* Saves both register sets. `earlier` is the same thread's at its last capture, or NULL. */
int registers_save(pid_t tid, int memory_fd, const struct registers *registers,
                   const struct registers *earlier, struct state *state, struct saved_thread *thread,
                   struct error *err);
/* Whether the call that they show may be seen only as restart_syscall from now on. */
bool registers_may_hide_call(const struct registers *registers);
