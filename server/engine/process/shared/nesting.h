/* Questions about nested namespaces, which a capture and a restore both ask. None allocates. */
#pragma once

#include "engine/process/shared/state/state.h"

#include <stdbool.h>

/* The kernel's limit, for user and for PID namespaces. */
#define MAX_NESTING_DEPTH 32

extern const struct namespace_type {
    const char *file; /* under /proc/PID */
    const char *name;
    int flag;
} NAMESPACE_TYPES[NAMESPACE_KINDS];

/* NULL for the sandbox's own. */
const struct saved_namespace *state_namespace(const struct state *state, uint32_t ns);
/* How many PID namespaces lie between this one and the sandbox's, counting itself. */
unsigned pid_namespace_depth(const struct state *state, uint32_t ns);

int nested_ids_compare(const void *left, const void *right);
/* The number that one of the sandbox's IDs has in a PID namespace; 0 if it cannot be seen from there. */
int32_t id_seen_in(const struct state *state, int32_t id, uint32_t ns);

static inline int32_t id_seen_by(const struct state *state, int32_t id, const struct saved_process *process)
{
    return id_seen_in(state, id, process->namespaces[NAMESPACE_PID]);
}

/* The agent is one too. */
static inline bool process_is_init(const struct state *state, const struct saved_process *process)
{
    return id_seen_by(state, process->pid, process) == 1;
}

/* NULL if it has gone. */
const struct saved_process *namespace_init(const struct state *state, uint32_t pid_namespace);

/* False if a reference leads nowhere, or to a namespace of another kind. */
bool nesting_is_valid(const struct state *state);
