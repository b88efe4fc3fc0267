/* PTRACE_SEIZE waits for an exec, which may wait for a tracer in the sandbox that the capture has frozen. The
 * kernel restarts the call after any signal, so the only way out is a jump from a handler. */
#pragma once

#include <pthread.h>
#include <sys/types.h>

/* On the thread that will call seize. */
void seize_prepare(void);
/* Returns like ptrace, and with EDEADLK after seize_abandon, when the task may or may not have been seized.
 */
long seize(pid_t tid, unsigned long options);
/* From another thread. It does nothing unless `seizer` is in seize, and some thread of the process is traced
 * by a task other than `seizer_tid`. */
void seize_abandon(pthread_t seizer, pid_t seizer_tid, pid_t pid);
