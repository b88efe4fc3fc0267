/* A berth is the part of a sandbox that does not depend on its snapshot: a user and a network namespace, a
 * cgroup, a /sys and an empty folder. Making one is a quarter of a restore, so a stock is made while the
 * server is idle. */
#pragma once

#include "engine/process/network.h"

#define BERTH_NAME_SIZE 16

struct engine;
struct berths;

struct berth {
    char name[BERTH_NAME_SIZE]; /* of its folder and its cgroup */
    struct network network;
};

int berths_open(struct engine *engine, struct berths **ret, struct error *err);
/* Accepts NULL. */
void berths_close(struct berths *berths);

/* From the stock, or else made now. Its folder becomes sandboxes/ID.NAME. The caller owns all its parts. */
int berth_take(struct berths *berths, const char *id, struct berth *ret, struct error *err);
/* Once for each berth taken, when its processes are all gone. Takes the network, which may be closed. Making
 * and ending one are costly, so one that cannot be told from a new one goes into another berth. Cgroups and
 * folders never do. */
void berths_vacate(struct berths *berths, struct network *network);
/* Removes its cgroup and its /sys now. */
void berth_forget(const struct engine *engine, const char *name);
/* Takes the folder and the cgroup of such a sandbox, to remove them while the server is idle. False, with
 * nothing done, if it has files, whose space should not wait. */
bool berths_retire(struct berths *berths, const char *folder, const char *name);
