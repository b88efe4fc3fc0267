/* What the server and the zygote both need to know about the processor. */
#pragma once

#include <sched.h>
#include <stddef.h>
#include <stdint.h>

/* The end of the addresses that a process gets without asking for more. */
#define USER_ADDRESS_END ((uint64_t)0x7ffffffff000)
/* The C library defines O_LARGEFILE as 0, but F_GETFL reports it. */
#define KERNEL_O_LARGEFILE 0100000
/* The kernel's own results for a call that a signal interrupted. */
#define ERESTARTSYS 512
#define ERESTARTNOINTR 513
#define ERESTARTNOHAND 514
#define ERESTART_RESTARTBLOCK 516

/* Position-independent code that runs a script. */
const void *processor_script_interpreter(size_t *ret_size);
/* Where in that a seccomp filter sees each step's call come from. */
size_t processor_script_call_end(void);

/* Leaves C for good. A step that fails is reported on report_fd. */
_Noreturn void processor_run_script(uint64_t interpreter, uint64_t steps, int report_fd);

/* Like clone3, which has no wrapper, with a function for the child to exit by. Returns its PID, or -errno. */
struct clone_args;
long processor_clone(const struct clone_args *arguments, size_t size, int (*run)(void *), void *context);

/* A bit for each instruction-set extension that a running program may have chosen to rely on. */
uint64_t processor_features(void);

/* Those that this thread may use. */
static inline size_t processor_count(void)
{
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) < 0 ? 1 : (size_t)CPU_COUNT(&allowed);
}

/* The same, less the one that it is on: where its assistants should run. The scheduler often queues a new
 * task behind its starter, and leaves it there for a good part of a job of a few milliseconds. */
static inline cpu_set_t processor_others(void)
{
    cpu_set_t others = {0};
    int here = sched_getcpu();
    if (here >= 0 && sched_getaffinity(0, sizeof others, &others) == 0)
        CPU_CLR((size_t)here, &others);
    return others;
}
