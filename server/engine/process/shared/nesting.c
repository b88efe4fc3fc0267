#include "engine/process/shared/nesting.h"

#include <sched.h>

const struct namespace_type NAMESPACE_TYPES[NAMESPACE_KINDS] = {
    [NAMESPACE_USER] = {"ns/user", "user", CLONE_NEWUSER},
    [NAMESPACE_PID] = {"ns/pid", "PID", CLONE_NEWPID},
    [NAMESPACE_MOUNT] = {"ns/mnt", "mount", CLONE_NEWNS},
    [NAMESPACE_NETWORK] = {"ns/net", "network", CLONE_NEWNET},
    [NAMESPACE_IPC] = {"ns/ipc", "IPC", CLONE_NEWIPC},
    [NAMESPACE_UTS] = {"ns/uts", "UTS", CLONE_NEWUTS},
    [NAMESPACE_CGROUP] = {"ns/cgroup", "cgroup", CLONE_NEWCGROUP},
};

const struct saved_namespace *state_namespace(const struct state *state, uint32_t ns)
{
    return table_at(state->namespaces, ns - 1);
}

unsigned pid_namespace_depth(const struct state *state, uint32_t ns)
{
    const struct saved_namespace *level = state_namespace(state, ns);
    return level ? 1 + pid_namespace_depth(state, level->parent) : 0;
}

int nested_ids_compare(const void *left, const void *right)
{
    const struct saved_nested_id *a = left, *b = right;
    return a->id != b->id ? (a->id > b->id) - (a->id < b->id) : (a->ns > b->ns) - (a->ns < b->ns);
}

int32_t id_seen_in(const struct state *state, int32_t id, uint32_t ns)
{
    if (!ns || !state->nested_ids.count)
        return ns ? 0 : id;
    const struct saved_nested_id key = {.id = id, .ns = ns};
    const struct saved_nested_id *found =
        bsearch(&key, state->nested_ids.rows, state->nested_ids.count, sizeof *found, nested_ids_compare);
    return found ? found->number : 0;
}

const struct saved_process *namespace_init(const struct state *state, uint32_t pid_namespace)
{
    table_for_each (process, state->processes)
        if (process->namespaces[NAMESPACE_PID] == pid_namespace && process_is_init(state, process))
            return process;
    return NULL;
}

/* Among the first `count`. */
static bool is_of_kind(const struct state *state, uint32_t ns, enum namespace_kind kind, uint32_t count)
{
    return !ns || (ns <= count && state->namespaces.rows[ns - 1].kind == kind);
}

bool nesting_is_valid(const struct state *state)
{
    bool fits = true;
    table_for_each (ns, state->namespaces) {
        uint32_t row = table_index(state->namespaces, ns);
        fits = fits && ns->kind < NAMESPACE_KINDS && (ns->owner || ns->kind == NAMESPACE_USER) &&
               is_of_kind(state, ns->owner, NAMESPACE_USER, row) &&
               is_of_kind(state, ns->parent, NAMESPACE_PID, row) &&
               pid_namespace_depth(state, row + 1) <= MAX_NESTING_DEPTH;
    }
    uint32_t count = state->namespaces.count;
    table_for_each (process, state->processes) {
        fits &= is_of_kind(state, process->children_pid_namespace, NAMESPACE_PID, count);
        for (enum namespace_kind kind = 0; kind < NAMESPACE_KINDS; kind++)
            fits &= is_of_kind(state, process->namespaces[kind], kind,
                               process == state->processes.rows ? 0 : count);
    }
    table_for_each (node, state->nodes)
        fits &= is_of_kind(state, node->mount_namespace, NAMESPACE_MOUNT, count);
    table_for_each (socket, state->sockets)
        fits &= is_of_kind(state, socket->network, NAMESPACE_NETWORK, count) &&
                socket->tmpfs <= state->file_systems.count;
    table_for_each (system, state->file_systems)
        fits &= system->kind <= FILE_SYSTEM_DEVPTS &&
                is_of_kind(state, system->pid_namespace, NAMESPACE_PID, count);
    return fits;
}
