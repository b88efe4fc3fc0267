/* The kernel tells nobody whether a task is under Landlock. So the supervisor marks a process that restricts
 * itself, by lowering the hard limit on POSIX message queues, which it cannot have. Like the restriction,
 * that is inherited and cannot be undone. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Returns like prlimit. */
int landlock_mark(pid_t pid);
/* True also if the process has lowered that limit itself, or it cannot be read. */
bool landlock_is_marked(pid_t pid);
