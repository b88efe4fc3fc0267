/* Warm pools: children of a template that are restored ahead of their request. Until one is taken its agent
 * has not been greeted, and it is in neither the list nor the lineage. A pool follows its name to a new
 * build. */
#pragma once

#include "coppice/core.h"

struct pools;
struct snapshot;
struct started_sandbox;

/* `sizes` has passed core_check_pools. Given NULL this returns NULL, which the other calls accept. */
struct pools *pools_open(struct core *core, const char *sizes);
/* Ends the children and frees the pools, in work that core_close waits for. */
void pools_close(struct pools *pools);

/* False if the snapshot has no child ready. Any call puts off refilling. */
bool pools_take(struct pools *pools, const struct snapshot *snapshot, struct started_sandbox *ret);
size_t pools_count_ready(const struct pools *pools);
