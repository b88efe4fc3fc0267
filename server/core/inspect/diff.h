/* Until a sandbox's first pause or rollback, its parent's files lie beneath its own. From then on the engine
 * keeps them as a baseline, under the sandbox's ID, until it ends. */
#pragma once

struct change;
struct sandbox;

/* A change that will replace the runtime calls the first on the loop, then the second on a worker. */
void baseline_prepare(struct change *change);
void baseline_keep(struct change *change);
void baseline_discard_if_ended(struct sandbox *sandbox);
