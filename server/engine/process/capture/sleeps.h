/* Some calls that wait with a timeout keep no record of what is left of it when they are interrupted. The
 * scheduler does know when the task last ran, which is when it went to sleep. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct sleep {
    int64_t
        began_ns; /* by its processor's clock; 0 if it is not in such a call, or the kernel does not tell */
    uint64_t switches;
    int processor;
    bool is_settled;
};

/* Just before a task is interrupted. */
struct sleep sleep_observe(pid_t tid);
/* Once it has stopped, if it must run again before its sleep is measured. */
void sleep_settle(pid_t tid, struct sleep *sleep);
/* Once it has stopped. Errs on the short side, by the time that the processor spent on interrupts and other
 * machines, so that no timeout ends early. */
int64_t sleep_length_ns(pid_t tid, struct sleep sleep);
