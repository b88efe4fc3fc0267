/* What every operation shares. A callback may cancel any operation, even one whose neighbour in a list is
 * being visited, so memory is never released on the spot: it goes at the start of the loop's next turn. */
#pragma once

#include "coppice/core.h"
#include "coppice/list.h"

/* Each may be NULL. */
struct operation_type {
    void (*on_cancel)(struct operation *operation);
    void (*on_pause_change)(struct operation *operation);
};

/* The first member of its owner, which it frees. */
struct operation {
    const struct operation_type *type;
    struct core *core;
    struct list link; /* for the owner's use; removed when the memory goes */
    void *context;
    bool silent; /* cancelled or released: no callback may follow */
    bool paused;
    bool released;
};

/* Allocates a zeroed owner of this size. */
void *operation_new(size_t size, struct core *core, const struct operation_type *type, void *context);
/* Ends the operation, and says whether its last callback is due. May be repeated, and then says no. */
bool operation_end(struct operation *operation);

/* Calls `function` soon, from the top of the loop. */
void core_defer(struct core *core, void (*function)(void *argument), void *argument);
void deferrals_open(struct core *core);
bool deferrals_are_pending(const struct core *core);
void deferrals_close(struct core *core);

/* Closes a libuv handle that is the first member of an allocation, and then frees that. */
void close_and_free(void *handle);
