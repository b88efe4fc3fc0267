/* Holds chosen processes inside the kernel with neither a signal nor ptrace, so that their own tracer sees
 * nothing. They visit a frozen cgroup of the unified hierarchy, which needs no controller. Like a stop, this
 * interrupts their calls. Every call may block for some milliseconds. */
#pragma once

#include "coppice/table.h"
#include "host/cgroups/cgroup_tree.h"

#include <sys/types.h>

struct cgroup_visitor {
    pid_t pid;
    char *way_back; /* the cgroup.procs that it came from, beneath the server's cgroup */
};

struct cgroup_freezer {
    struct cgroup_tree tree;
    TABLE(struct cgroup_visitor) visitors;
};

/* A move between cgroups waits for every processor, for 10 ms or more, unless another has just done so. This
 * is that other: it moves the server to where it is. */
void cgroup_freezer_hasten(void);

/* After a success, cgroup_freezer_close must follow. */
int cgroup_freezer_open(struct cgroup_freezer *freezer, struct error *err);
/* Takes a process only once, however often it is named. */
int cgroup_freezer_add(struct cgroup_freezer *freezer, pid_t pid, struct error *err);
/* Whether every thread is now frozen or stopped. */
bool cgroup_freezer_is_still(const struct cgroup_freezer *freezer);
/* Sends each process back, where it goes on. */
void cgroup_freezer_close(struct cgroup_freezer *freezer);
