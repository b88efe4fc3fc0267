/* A guess, while a sandbox runs, at the files that it has open or mapped for writing. A wrong one costs only
 * time. */
#pragma once

#include "coppice/buffer.h"

#include <stdbool.h>
#include <sys/types.h>

struct writers {
    pid_t agent;
    struct buffer paths; /* each between newlines; empty until first needed */
};

bool writers_include(struct writers *writers, const char *path);
void writers_free(struct writers *writers);
