/* Threads that a debugger or strace in the sandbox traces. A thread has only one tracer, so the capture never
 * attaches to them. It freezes their tracer, and has that make each ptrace call in its place:
 *
 *   look      Wait until each tracee is at a stop, asleep in a call, or busy. Nothing is disturbed yet.
 *   halt      Stop those that run. How they stop shows how they had been resumed, which the kernel does not
 * tell. take      Move each from its stop, and learn its options from the events that a few calls cause. It
 * is now TASK_FROZEN, and is saved like any other. put back  Bring each to a stop like the one that it left,
 * and resume those that ran.
 *
 * A stop inside fork, exec or exit cannot be made again. It is left alone, and the capture is tried again.
 * Like ptrace, all of this belongs to the capture's thread. */
#pragma once

#include "engine/process/capture/capture.h"

#include <sys/ptrace.h>

/* Once everything else is frozen. Whatever it returns, tracing_thaw must follow. */
int tracing_freeze(struct capture *capture, struct error *err);
/* Before a process is saved: removes what acting for the capture has left in it. */
int tracing_settle(struct capture *capture, pid_t pid, struct error *err);
/* Before freezer_thaw. */
void tracing_thaw(struct capture *capture);

/* ptrace, for any frozen task: the requests that read or write its registers, signals and rseq. */
long trace_request(enum __ptrace_request request, pid_t tid, uintptr_t address, void *data);
/* Lets a borrowed tracee run to its next system-call stop, or to the end of its script. */
int tracee_run(struct tracee *tracee, bool whole_script, struct error *err);
