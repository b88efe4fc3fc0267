/* Brings the host in line with the lineage: at the start, when either may have been cut short at any instant,
 * and every few seconds from then on. */
#pragma once

#include "core/parts.h"

/* Blocks, and runs the loop until the sandboxes that it has adopted can be used. */
void reconciler_open(struct core *core, const struct core_config *config);
void reconciler_stop(struct core *core);
/* Once no measurement is under way. */
void reconciler_close(struct core *core);
