/* Forks the saved processes under their own PIDs and puts each into its session and group. */
#include "engine/process/shared/kernel/processor.h"
#include "programs/zygote/nesting/nesting.h"

#include <limits.h>
#include <linux/futex.h>
#include <linux/sched.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

/* Returns like fork. The init of a new PID namespace must end the turn itself. */
static pid_t fork_with_pid(const struct zygote *zygote, pid_t pid, uint64_t flags, int exit_signal)
{
    bool may_choose = !current_namespace(NAMESPACE_USER);
    struct clone_args arguments = {.flags = flags,
                                   .exit_signal = (uint64_t)exit_signal,
                                   .set_tid = may_choose ? (uintptr_t)&pid : 0,
                                   .set_tid_size = may_choose};
    if (!may_choose) {
        turn_begin(zygote);
        if (registrar_ask(zygote, (struct registrar_request){pid, current_namespace(NAMESPACE_PID), false}) <
            0)
            return -1;
    }
    pid_t child = (pid_t)syscall(SYS_clone3, &arguments, sizeof arguments);
    if (child == 0 && !may_choose && !(flags & CLONE_NEWPID))
        turn_end(zygote);
    return child;
}

static int await_child(pid_t pid, int options, struct error *err)
{
    siginfo_t info;
    if (waitid(P_PID, (id_t)pid, &info, options | __WALL) < 0)
        return error_errno(err, "wait for process %d", pid);
    return 0;
}

/* Returns once every process but the agent has called it this many times. */
static void meet_the_others(const struct zygote *zygote, unsigned round)
{
    if (!zygote->processes_must_meet)
        return;
    unsigned everyone = round * (zygote->state.processes.count - 1);
    unsigned arrived = atomic_fetch_add(zygote->arrivals, 1) + 1;
    if (arrived == everyone)
        syscall(SYS_futex, zygote->arrivals, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    for (; arrived < everyone; arrived = atomic_load(zygote->arrivals))
        syscall(SYS_futex, zygote->arrivals, FUTEX_WAIT, arrived, NULL, NULL, 0);
}

static int found_group(const struct zygote *zygote, const struct saved_process *process, struct error *err)
{
    if (process->group == process->pid)
        return setpgid(0, 0) < 0 ? error_errno(err, "start its process group") : 0;

    /* The group's leader is gone, so a stand-in lends its PID. */
    pid_t stand_in = fork_with_pid(zygote, process->group, 0, 0);
    if (stand_in == 0)
        _exit(setpgid(0, 0));
    if (stand_in < 0 || await_child(stand_in, WEXITED | WNOWAIT, err) < 0 || setpgid(0, stand_in) < 0)
        return error_errno(err, "start process group %d", process->group);
    return await_child(stand_in, WEXITED, err);
}

/* One from outside its PID namespace was inherited from a gate. */
static int enter_group(const struct zygote *zygote, const struct saved_process *process, struct error *err)
{
    pid_t group = local_pid(zygote, process->group);
    if (process->group != process->session && group && setpgid(0, group) < 0)
        return error_errno(err, "join process group %d", process->group);
    return 0;
}

static _Noreturn void die_again(const struct zygote *zygote, const struct saved_process *process)
{
    uint32_t uid[3], gid[3];
    for (size_t i = 0; i < ARRAY_LENGTH(uid); i++) {
        uid[i] = local_id(zygote, process->zombie_uid[i], false);
        gid[i] = local_id(zygote, process->zombie_gid[i], true);
    }
    if (setresgid(gid[0], gid[1], gid[2]) < 0 || setresuid(uid[0], uid[1], uid[2]) < 0) {
        struct error err;
        error_errno(&err, "process %d (%.15s): set its user", process->pid, process->name);
        report_failure(zygote, &err);
    }
    prctl(PR_SET_NAME, process->name);
    /* The change of user cleared this. It decides who may read the status, and whether a core is dumped. */
    prctl(PR_SET_DUMPABLE, !WIFSIGNALED(process->wait_status));
    if (WIFSIGNALED(process->wait_status)) {
        uint64_t signal_bit = (uint64_t)1 << (WTERMSIG(process->wait_status) - 1) % SIGNAL_COUNT;
        kill(getpid(), WTERMSIG(process->wait_status));
        syscall(SYS_rt_sigprocmask, SIG_UNBLOCK, &signal_bit, NULL, sizeof signal_bit);
    }
    _exit(WEXITSTATUS(process->wait_status));
}

static void forget_signals(void)
{
    uint64_t all = UINT64_MAX;
    while (syscall(SYS_rt_sigtimedwait, &all, NULL, &(struct timespec){0}, sizeof all) > 0)
        continue;
}

/* Lets dead children finish dying, then forgets the signals that rebuilding the tree caused. */
static int settle_children(const struct zygote *zygote, const struct birth *birth,
                           const struct saved_process *process, struct error *err)
{
    if (birth->end == table_index(zygote->births.list, birth) + 1)
        return 0;
    const struct birth *births = zygote->births.list.rows;
    bool signalled = false;
    for (const struct birth *child = birth + 1; child < births + birth->end; child = births + child->end)
        signalled |= child->is_relay;
    table_for_each (child, zygote->state.processes) {
        signalled |= child->parent_pid == process->pid && child->continued;
        if (child->parent_pid != process->pid || child->state != PROCESS_ZOMBIE)
            continue;
        int r = await_child(local_pid(zygote, child->pid), WEXITED | WNOWAIT, err);
        if (r < 0)
            return r;
        signalled = true;
    }
    if (signalled)
        forget_signals();
    return 0;
}

/* What a process does between its forks and its script. */
static int take_place(const struct zygote *zygote, const struct birth *birth,
                      const struct saved_process *process, struct error *err)
{
    /* A stand-in's exit must not count as the death of its parent. */
    while (getppid() != local_pid(zygote, process->parent_pid))
        sched_yield();
    /* Its files in /proc belong to the host's root until then. */
    prctl(PR_SET_DUMPABLE, 1);
    meet_the_others(zygote, 1);
    int r;
    if ((r = enter_group(zygote, process, err)) < 0 || (r = terminal_settle(zygote, process, err)) < 0 ||
        (r = process_join_namespaces(zygote, process, err)) < 0 ||
        (r = late_files_open(zygote, process, err)) < 0 ||
        (r = sqlite_keys_relocate(zygote, process, err)) < 0 ||
        (process->oom_score_adjustment && (r = write_number(zygote->nesting.root, "proc/self/oom_score_adj",
                                                            process->oom_score_adjustment, err)) < 0))
        return r;
    meet_the_others(zygote, 2);
    if ((r = settle_children(zygote, birth, process, err)) < 0 ||
        (r = process_enter_user_namespace(zygote, process, err)) < 0)
        return r;
    return process_enter_folder(zygote, process, err);
}

/* Its group may be founded by a process that is yet to get that far. */
static int pass_gate(const struct zygote *zygote, const struct birth *gate, struct error *err)
{
    while (gate->outer_group && setpgid(0, local_pid(zygote, gate->outer_group)) < 0)
        sched_yield();
    return gate_enter(zygote, &zygote->state.processes.rows[gate[1].process], err);
}

static int fork_children(const struct zygote *zygote, uint32_t index, struct error *err);

static _Noreturn void live(const struct zygote *zygote, uint32_t index)
{
    const struct birth *birth = &zygote->births.list.rows[index];
    const struct saved_process *process = table_at(zygote->state.processes, birth->process);
    struct error err;
    if (birth[-1].is_gate) {
        if (init_settle(zygote, process, &err) < 0)
            report_failure(zygote, &err);
        turn_end(zygote);
    }
    /* Its parent continues it, and so has that to collect again. */
    if (process && process->continued) {
        kill(getpid(), SIGSTOP);
        forget_signals();
    }
    if ((birth->is_gate && pass_gate(zygote, birth, &err) < 0) || fork_children(zygote, index, &err) < 0)
        report_failure(zygote, &err);
    if (!process)
        _exit(0);

    if (take_place(zygote, birth, process, &err) < 0) {
        error_prefix(&err, "process %d (%.15s)", process->pid, process->name);
        report_failure(zygote, &err);
    }
    if (process->state == PROCESS_ZOMBIE)
        die_again(zygote, process);
    if (birth->end > index + 1 && dontfork_except(zygote, index, index + 1, &err) < 0)
        report_failure(zygote, &err);
    const struct process_plan *plan = &zygote->plans[birth->process];
    processor_run_script(plan->arena.start, plan->first_step, zygote->report_fd);
}

/* A relay's forks are its parent's children, and end with the same signal as it does. It is waited for, which
 * keeps them in order. */
static pid_t fork_birth(const struct zygote *zygote, const struct birth *parent, const struct birth *birth)
{
    const struct saved_process *process = table_at(zygote->state.processes, birth[birth->is_gate].process);
    int exit_signal = process ? process->exit_signal : birth->is_relay ? SIGCHLD : 0;
    uint64_t flags = (parent->is_relay ? CLONE_PARENT : 0) | (parent->is_gate ? CLONE_NEWPID : 0) |
                     (birth->is_relay ? CLONE_VFORK : 0) |
                     (process && process->shares_folders ? CLONE_FS : 0);
    return fork_with_pid(zygote, birth->pid, flags, parent->is_relay ? 0 : exit_signal);
}

static int reap_relays(const struct birth *births, uint32_t first, uint32_t end, struct error *err)
{
    int r = 0;
    for (uint32_t i = first; r == 0 && i < end; i = births[i].is_relay ? i + 1 : births[i].end)
        r = births[i].is_relay ? await_child(births[i].pid, WEXITED, err) : 0;
    return r;
}

/* A child inherits its parent's session and group as they are at that moment. */
enum moment {
    BEFORE_SESSION,
    BEFORE_GROUP,
    AFTER_GROUP,
    AT_LAST
};

static enum moment moment_of(const struct birth *birth, const struct saved_process *process)
{
    if (process && process->shares_folders)
        return AT_LAST;
    return birth->early ? BEFORE_SESSION : birth->outer_group ? AFTER_GROUP : BEFORE_GROUP;
}

static int fork_some_children(const struct zygote *zygote, uint32_t parent, enum moment moment,
                              struct error *err)
{
    const struct birth *births = zygote->births.list.rows;
    for (uint32_t i = parent + 1; i < births[parent].end; i = births[i].end) {
        const struct saved_process *process = table_at(zygote->state.processes, births[i].process);
        if (moment_of(&births[i], process) != moment)
            continue;
        /* Neither could enter them afterwards. */
        if (moment == AT_LAST && (process_join_namespaces(zygote, process, err) < 0 ||
                                  process_enter_user_namespace(zygote, process, err) < 0))
            return error_result(err);
        if (dontfork_except(zygote, i, births[i].end, err) < 0)
            return error_result(err);
        pid_t pid = fork_birth(zygote, &births[parent], &births[i]);
        if (pid == 0)
            live(zygote, i);
        if (pid < 0)
            return error_errno(err, "create process %d", births[i].pid);
        int r = process || births[i].is_relay ? 0 : await_child(pid, WEXITED, err);
        if (process && process->continued && (r = await_child(pid, WSTOPPED, err)) == 0)
            kill(pid, SIGCONT);
        if (r < 0)
            return r;
    }
    return 0;
}

static int fork_children(const struct zygote *zygote, uint32_t index, struct error *err)
{
    const struct birth *births = zygote->births.list.rows, *birth = &births[index];
    int r = fork_some_children(zygote, index, BEFORE_SESSION, err);
    if (r < 0)
        return r;
    if (birth->leads_session && setsid() < 0)
        return error_errno(err, "start session %d", birth->pid);
    const struct saved_process *process = table_at(zygote->state.processes, birth->process);
    if (process && process->session == process->pid && (r = terminal_take_control(zygote, process, err)) < 0)
        return r;
    if ((r = fork_some_children(zygote, index, BEFORE_GROUP, err)) < 0 ||
        (process && birth->founds_group && (r = found_group(zygote, process, err)) < 0) ||
        (r = fork_some_children(zygote, index, AFTER_GROUP, err)) < 0 ||
        (r = fork_some_children(zygote, index, AT_LAST, err)) < 0 || birth->is_relay)
        return r;
    return reap_relays(births, index + 1, birth->end, err);
}

int tree_create(const struct zygote *zygote, struct error *err)
{
    int r = registrar_start(zygote, err);
    return r < 0 || (r = fork_children(zygote, 0, err)) < 0 ? r : registrar_await(zygote, err);
}
