/* The order of forks that rebuilds a process tree. A session can only be inherited, so an orphan is born to a
 * stand-in inside its session, which exits at once and leaves it to PID 1. A capture plans too, in order to
 * refuse a tree that no order can rebuild.
 *
 * A fork takes time for the mappings of all who are yet to be born. So a parent of many leaves each share of
 * its children to a relay, which forks them on its behalf and exits.
 *
 * A PID namespace belongs to the user namespace of whoever makes it. So its init is forked by a relay of its
 * own, a gate, which enters that one first. */
#pragma once

#include "engine/process/shared/state/state.h"

struct birth {
    int32_t pid;
    uint32_t process; /* NO_ROW for a stand-in or a relay */
    uint32_t end;     /* its descendants are the births that follow it, up to here */
    bool early;       /* born before its parent starts a session */
    bool is_relay;
    bool is_gate;
    int32_t outer_group; /* a gate joins it for those behind, who cannot name it; 0 if they inherit theirs */
    bool leads_session;
    bool founds_group; /* creates its process group, which the other members then join */
};

/* Depth first, starting with the agent. */
struct births {
    TABLE(struct birth) list;
    int32_t spare_pids[2]; /* for the registrar, if there are nested namespaces */
};

int births_plan(const struct state *state, struct births *ret, struct error *err);
void births_free(struct births *births);
