/* A slot is the part of a sandbox that does not depend on its snapshot: a user and a network namespace, a
 * cgroup, a /sys and an empty folder. Making one is a quarter of a restore, so a stock is made while the
 * server is idle. */
#pragma once

#include "engine/process/slots/network.h"

#define SLOT_NAME_SIZE 16

struct engine;
struct slots;

struct slot {
    char name[SLOT_NAME_SIZE]; /* of its folder and its cgroup */
    struct network network;
};

int slots_open(struct engine *engine, struct slots **ret, struct error *err);
/* Accepts NULL. */
void slots_close(struct slots *slots);
/* For that of an adopted sandbox, before any is taken. */
void slots_occupy(struct slots *slots, const char *name);

/* From the stock, or else made now. Its folder becomes sandboxes/ID.NAME. The caller owns all its parts. */
int slot_take(struct slots *slots, const char *id, struct slot *ret, struct error *err);
/* Once for each slot taken, when its processes are all gone. Takes the network, which may be closed. Making
 * and ending one are costly, so one that cannot be told from a new one goes into another slot. Cgroups and
 * folders never do. */
void slots_vacate(struct slots *slots, struct network *network);
/* Removes its cgroup and its /sys now. */
void slot_forget(const struct engine *engine, const char *name);
/* Takes the folder and the cgroup of such a sandbox, to remove them while the server is idle. False, with
 * nothing done, if it has files, whose space should not wait. */
bool slots_retire(struct slots *slots, const char *folder, const char *name);
