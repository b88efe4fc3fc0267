/* A pause, a resume or a rollback. A sandbox's changes run one at a time. */
#pragma once

#include "core/snapshot/snapshot.h"

/* The first member of its owner. */
struct change {
    struct operation operation;
    void (*begin)(struct change *change);
    done_callback *done;
    struct sandbox *sandbox;     /* held */
    struct snapshot *snapshot;   /* held; may be NULL */
    struct engine_probe *origin; /* between the two calls for a baseline */
    bool is_for_stop;            /* the only kind that begins while the server is stopping */
    struct error failure;        /* its code is 0 while all is well */
};

/* Allocates a zeroed owner of this size, or refuses. `begin` is called on a later turn of the loop, unless
 * the sandbox has ended by then, and must lead to change_finish. */
void *change_queue(size_t size, struct sandbox *sandbox, void (*begin)(struct change *change),
                   done_callback *done, void *context, struct error *err);
/* Whether it has failed, which it has if the sandbox has ended meanwhile. */
bool change_has_failed(struct change *change);
void change_finish(struct change *change);
