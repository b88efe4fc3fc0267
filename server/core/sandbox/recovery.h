/* A sandbox that no server can adopt leaves its files, which become a files-only snapshot below it. That is
 * listed at once but stored on first use, so that a start has nothing to copy or sync. */
#pragma once

#include "core/sandbox/record.h"

struct snapshot;

/* Whether the files that a sandbox of an earlier run left are wanted, in which case they have a node. */
bool recovery_claim(struct core *core, const char *id);
/* Ends a running sandbox and leaves its files for the next run. */
void recovery_abandon(struct sandbox *sandbox, const char *reason);
/* Whether a node stands for recovered files that are no longer kept. */
bool recovery_has_expired(const struct core *core, const struct tree_node *entry);
/* Both block, and do nothing for any other kind of snapshot. The first makes it ready to be opened. */
int recovery_store(const struct snapshot *snapshot, struct error *err);
void recovery_discard(const struct snapshot *snapshot);
