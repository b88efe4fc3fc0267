/* Stands in for the memory controller where the server has none. A thread adds up each sandbox's processes in
 * turn, and kills the largest in one that is over the limit. Every call accepts a NULL watch. */
#pragma once

#include "coppice/error.h"
#include "coppice/list.h"

#include <stdatomic.h>
#include <stdint.h>
#include <sys/types.h>

struct engine;
struct memory_watch;
struct state;

struct watched_memory {
    struct list link;
    pid_t agent;
    int agent_pidfd; /* borrowed; may be -1 */
    const char *slot_name;
    uint64_t inherited_bytes;
    _Atomic uint64_t kills;
};

/* Gives NULL if there is no limit, or if cgroups keep it. */
int memory_watch_start(const struct engine *engine, struct memory_watch **ret, struct error *err);
void memory_watch_stop(struct memory_watch *watch);

/* Borrows it until it is removed, which must come before the agent is reaped. */
void memory_watch_add(struct memory_watch *watch, struct watched_memory *sandbox);
/* Accepts one that was never added. */
void memory_watch_remove(struct memory_watch *watch, struct watched_memory *sandbox);
