/* A thread's seccomp filters are stored as one run of instructions. In front of each filter stands a heading,
 * whose constant is the filter's length.
 *
 * A restore must make a few calls after it has installed them, so it puts a prelude in front of each, which
 * lets those through from its script. A capture takes that off again. */
#pragma once

#include <linux/filter.h>

/* A prelude's first instruction loads this number plus the prelude's length. */
#define PRELUDE_MARK 0xc0991ce0
#define MAX_PRELUDE_LENGTH 31
