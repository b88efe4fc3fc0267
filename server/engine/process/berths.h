/* A berth is the part of a sandbox that does not depend on its snapshot: a user and a network namespace, a
 * cgroup, and empty folders. Making one is a sixth of a restore, so a stock is made while the server is idle.
 * None is ever used twice. */
#pragma once

#include "coppice/error.h"

#define BERTH_NAME_SIZE 16

struct engine;
struct berths;

struct berth {
    char name[BERTH_NAME_SIZE]; /* of its folder and its cgroup */
    int network_fd;             /* the user namespace is its owner */
    int link_fd;                /* a tap in it, or -1 */
};

int berths_open(struct engine *engine, struct berths **ret, struct error *err);
/* Accepts NULL. */
void berths_close(struct berths *berths);

/* From the stock, or else made now. Its folder becomes sandboxes/ID.NAME. The caller owns all its parts. */
int berth_take(struct berths *berths, const char *id, struct berth *ret, struct error *err);
