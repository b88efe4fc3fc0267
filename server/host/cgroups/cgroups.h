/* A cgroup for each sandbox, which enforces its limits. They lie beneath the server's own cgroup, so whatever
 * limits the server limits them too:
 *
 *   OWN/coppice.RANDOM/NAME    in the unified hierarchy, or in one hierarchy for each controller (version 1)
 *
 * A lock on the folder, which lasts as long as its sandboxes may, tells other servers to leave it alone.
 * Every call may block briefly, and may be made on any thread. */
#pragma once

#include "coppice/error.h"
#include "coppice/limits.h"
#include "host/cgroups/cgroup_tree.h"

#include <stdbool.h>

struct cgroups;

/* Enforces as much as this host allows. It takes over the folders of an earlier server, unless that is NULL.
 */
struct cgroups *cgroups_open(const struct limits *limits, const struct cgroup_trees *inherited);
const struct cgroup_trees *cgroups_trees(const struct cgroups *cgroups);
void cgroups_keep_only(const struct cgroups *cgroups, name_filter *is_wanted, void *context);
/* Accepts NULL. Every cgroup must have been removed. */
void cgroups_close(struct cgroups *cgroups);
/* The limits that are not enforced, with the cause, what holds instead and the remedy; or NULL. Borrowed. */
const char *cgroups_shortfall(const struct cgroups *cgroups);
/* Those of a sandbox of this size, whether or not they are enforced. */
struct limits cgroups_limits(const struct cgroups *cgroups, struct sandbox_size size);
/* A limit that was asked for and that no cgroup enforces, or 0. */
uint64_t cgroups_unkept_limit(const struct cgroups *cgroups, enum controller controller);
/* A new path descriptor of the folder that has the sandboxes' cgroups; -1 without this controller. */
int cgroups_open_folder(const struct cgroups *cgroups, enum controller controller);

int cgroup_create(const struct cgroups *cgroups, const char *name, struct error *err);
/* Those that a new one has. */
int cgroup_set_limits(const struct cgroups *cgroups, const char *name, struct error *err);
bool cgroups_can_shrink(const struct cgroups *cgroups);
int cgroup_shrink(const struct cgroups *cgroups, const char *name, struct sandbox_size size,
                  struct error *err);
/* It must be empty, or never have been created. */
void cgroup_remove(const struct cgroups *cgroups, const char *name);

/* The ways into a cgroup; those that are not used are -1. */
struct cgroup_doors {
    int unified_fd;                       /* for CLONE_INTO_CGROUP */
    int task_fds[CGROUP_MAX_HIERARCHIES]; /* a thread enters by writing "0" to each */
};
#define CGROUP_NO_DOORS ((struct cgroup_doors){-1, {-1, -1, -1}})
int cgroup_open_doors(const struct cgroups *cgroups, const char *name, struct cgroup_doors *ret,
                      struct error *err);
void cgroup_close_doors(struct cgroup_doors *doors);

/* Doubles the memory limit, or puts it back: while a capture holds a copy of its pages, each one that a
 * sandbox writes counts twice. */
void cgroup_allow_for_copy(const struct cgroups *cgroups, const char *name, struct sandbox_size size,
                           bool allow);
bool cgroup_is_half_full(const struct cgroups *cgroups, const char *name, struct sandbox_size size);
/* How many of its processes the kernel has killed for want of memory. */
uint64_t cgroup_memory_kills(const struct cgroups *cgroups, const char *name);
