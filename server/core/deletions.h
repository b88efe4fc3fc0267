/* What a backup copies must not be deleted meanwhile. It locks the data folder itself, and whatever deletes
 * stored state waits for that lock, on workers that nothing else needs. */
#pragma once

#include "core/parts.h"

/* Blocks. The caller closes the result, which may be -1, once it is done. */
int deletions_begin(const struct core *core);
/* As workers_submit. */
void deletion_submit(struct core *core, job_function *run, job_function *done, void *job);
