#include "engine/process/shared/births.h"

#include "engine/process/shared/nesting.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/param.h>

#define ANY_SESSION 0
#define MAX_TREE_DEPTH 256
#define MAX_FORKS_EACH 8

struct planner {
    const struct state *state;
    struct births births;
    int32_t last_spare_pid;
    struct error *err;
};

/* Looking only at later rows keeps a damaged table from making a loop. */
#define children_for_each(child, state, parent) \
    range_for_each (child, (state)->processes, \
                    table_since((state)->processes, table_index((state)->processes, parent) + 1)) \
        if (child->parent_pid == (parent)->pid)

/* Whether it gets the orphans of a session, which it then need not be born into. */
static bool adopts_from(const struct state *state, const struct saved_process *process, int32_t session)
{
    return process_is_init(state, process) && id_seen_by(state, session, process);
}

/* The session that a process must be born into, for its own sake or for that of an early child. */
static int32_t needed_session(const struct state *state, const struct saved_process *process)
{
    if (process->session != process->pid)
        return process->session;
    children_for_each (child, state, process) {
        int32_t needed = needed_session(state, child);
        if (needed != ANY_SESSION && needed != process->session && !adopts_from(state, process, needed))
            return needed;
    }
    return ANY_SESSION;
}

static bool pid_is_taken(const struct state *state, int32_t pid)
{
    table_for_each (process, state->processes)
        if (process->pid == pid || process->group == pid || process->session == pid)
            return true;
    table_for_each (thread, state->threads)
        if (thread->tid == pid)
            return true;
    table_for_each (nested, state->nested_ids)
        if (nested->number == pid)
            return true;
    return false;
}

/* It is free in every PID namespace. */
static int32_t spare_pid(struct planner *planner)
{
    while (pid_is_taken(planner->state, ++planner->last_spare_pid))
        continue;
    return planner->last_spare_pid;
}

static int refuse(struct planner *planner, const struct saved_process *process, const char *reason)
{
    return error_set(planner->err, ENOTSUP, "process %d (%.15s): %s", process->pid, process->name, reason);
}

static int plan_process(struct planner *planner, const struct saved_process *process, bool early,
                        unsigned depth);

static int plan_orphans(struct planner *planner, const struct saved_process *init, int32_t session,
                        bool leader_lives, unsigned depth)
{
    const struct state *state = planner->state;
    uint32_t stand_in = NO_ROW;
    children_for_each (orphan, state, init) {
        if (needed_session(state, orphan) != session)
            continue;
        if (stand_in == NO_ROW) {
            stand_in = planner->births.list.count;
            *table_add(planner->births.list) = (struct birth){
                .pid = leader_lives ? spare_pid(planner) : session,
                .process = NO_ROW,
                .leads_session = !leader_lives,
            };
        }
        int r = plan_process(planner, orphan, false, depth + 2);
        if (r < 0)
            return r;
        planner->births.list.rows[stand_in].end = planner->births.list.count;
    }
    return 0;
}

static bool is_planned(const struct planner *planner, int32_t pid)
{
    table_for_each (birth, planner->births.list)
        if (birth->pid == pid)
            return true;
    return false;
}

static int plan_child(struct planner *planner, const struct saved_process *parent,
                      const struct saved_process *child, unsigned depth)
{
    int32_t needed = needed_session(planner->state, child);
    if (needed == ANY_SESSION || needed == parent->session)
        return plan_process(planner, child, false, depth + 1);
    if (adopts_from(planner->state, parent, needed)) {
        /* A leader that lives plans its session's orphans itself. */
        bool done_elsewhere = state_find_process(planner->state, needed) || is_planned(planner, needed);
        return done_elsewhere ? 0 : plan_orphans(planner, parent, needed, false, depth);
    }
    if (needed == needed_session(planner->state, parent))
        return plan_process(planner, child, true, depth + 1);
    return refuse(planner, child, "it was adopted from another session by a subreaper");
}

static int plan_relays(struct planner *planner, const struct saved_process *const *children, uint32_t count,
                       unsigned depth)
{
    uint32_t share = 1;
    while (share * MAX_FORKS_EACH < count)
        share *= MAX_FORKS_EACH;
    int r = 0;
    for (uint32_t first = 0; r == 0 && first < count; first += share) {
        if (share == 1) {
            r = plan_process(planner, children[first], false, depth + 1);
            continue;
        }
        uint32_t relay = planner->births.list.count;
        *table_add(planner->births.list) =
            (struct birth){.pid = spare_pid(planner), .process = NO_ROW, .is_relay = true};
        r = plan_relays(planner, children + first, MIN(share, count - first), depth);
        planner->births.list.rows[relay].end = planner->births.list.count;
    }
    return r;
}

static int plan_children(struct planner *planner, const struct saved_process *parent, unsigned depth)
{
    TABLE(const struct saved_process *) children = {0};
    bool relays_will_do = true;
    children_for_each (child, planner->state, parent) {
        int32_t needed = needed_session(planner->state, child);
        relays_will_do &= (needed == ANY_SESSION || needed == parent->session) &&
                          child->exit_signal == SIGCHLD && !child->continued && !child->shares_folders &&
                          !process_is_init(planner->state, child);
        *table_add(children) = child;
    }
    int r = relays_will_do ? plan_relays(planner, children.rows, children.count, depth) : 0;
    for (uint32_t i = 0; r == 0 && !relays_will_do && i < children.count; i++)
        r = plan_child(planner, parent, children.rows[i], depth);
    free(children.rows);
    return r;
}

/* A group whose leader is gone is founded by its first member. */
static const struct saved_process *group_founder(const struct state *state, int32_t group)
{
    const struct saved_process *leader = state_find_process(state, group);
    table_for_each (member, state->processes)
        if (!leader && member->group == group)
            return member;
    return leader;
}

static int plan_birth(struct planner *planner, const struct saved_process *process, bool early,
                      unsigned depth)
{
    const struct state *state = planner->state;
    if (depth > MAX_TREE_DEPTH)
        return refuse(planner, process, "the process tree is more than 256 deep");
    const struct saved_process *founder =
        process->group == process->session ? NULL : group_founder(state, process->group);
    if (founder && founder->group != process->group)
        return refuse(planner, process, "the leader of its process group has moved to another group");
    if (founder == process && !id_seen_by(state, process->group, process))
        return refuse(planner, process,
                      "the leader of its process group has gone, and was outside its PID namespace");

    if (process->shares_folders && (early || process->parent_pid == 1 || process_is_init(state, process)))
        return refuse(planner, process, "no order of forks lets it share its parent's working folder");

    uint32_t index = planner->births.list.count;
    *table_add(planner->births.list) = (struct birth){
        .pid = process->pid,
        .process = table_index(state->processes, process),
        .early = early,
        .leads_session = process->session == process->pid,
        .founds_group = founder == process,
    };
    int r = plan_children(planner, process, depth);
    const struct saved_process *init =
        process->session == process->pid ? namespace_init(state, process->namespaces[NAMESPACE_PID]) : NULL;
    if (r == 0 && init && init != process)
        r = plan_orphans(planner, init, process->session, true, depth);
    planner->births.list.rows[index].end = planner->births.list.count;
    return r;
}

/* All behind a gate who are in a group from outside inherit that from it. */
static int choose_outer_group(struct planner *planner, struct birth *gate, const struct saved_namespace *ns)
{
    const struct state *state = planner->state;
    const struct saved_process *first = NULL;
    range_for_each (birth, planner->births.list,
                    table_since(planner->births.list, table_index(planner->births.list, gate))) {
        const struct saved_process *member = table_at(state->processes, birth->process);
        if (!member || id_seen_in(state, member->group, table_index(state->namespaces, ns) + 1))
            continue;
        first = first ? first : member;
        if (member->group != first->group || (gate->early && member->group != member->session))
            return refuse(planner, member,
                          "no order of forks gives it its group from outside its PID namespace");
    }
    if (first && first->group != first->session && id_seen_in(state, first->group, ns->parent))
        gate->outer_group = first->group;
    return 0;
}

static int plan_process(struct planner *planner, const struct saved_process *process, bool early,
                        unsigned depth)
{
    const struct state *state = planner->state;
    uint32_t own = process->namespaces[NAMESPACE_PID];
    const struct saved_namespace *ns = state_namespace(state, own);
    const struct saved_process *parent = ns ? state_find_process(state, process->parent_pid) : NULL;
    if (!parent || parent->namespaces[NAMESPACE_PID] == own)
        return plan_birth(planner, process, early, depth);
    if (!process_is_init(state, process) || parent->namespaces[NAMESPACE_PID] != ns->parent)
        return refuse(planner, process, "it was started in a PID namespace from outside, as by nsenter");

    uint32_t gate = planner->births.list.count;
    *table_add(planner->births.list) = (struct birth){
        .pid = spare_pid(planner), .process = NO_ROW, .early = early, .is_relay = true, .is_gate = true};
    int r = plan_birth(planner, process, false, depth);
    planner->births.list.rows[gate].end = planner->births.list.count;
    return r < 0 ? r : choose_outer_group(planner, &planner->births.list.rows[gate], ns);
}

int births_plan(const struct state *state, struct births *ret, struct error *err)
{
    struct planner planner = {.state = state, .last_spare_pid = 1, .err = err};
    int r = plan_process(&planner, state->processes.rows, false, 0);
    table_for_each (process, state->processes)
        if (r == 0 && !is_planned(&planner, process->pid))
            r = refuse(&planner, process, "no order of forks gives it both its parent and its session");
    for (size_t i = 0; state->namespaces.count && i < ARRAY_LENGTH(planner.births.spare_pids); i++)
        planner.births.spare_pids[i] = spare_pid(&planner);
    if (r < 0)
        births_free(&planner.births);
    else
        *ret = planner.births;
    return r;
}

void births_free(struct births *births)
{
    free(births->list.rows);
    *births = (struct births){0};
}
