/* The tree is walked from the top, again and again, until a whole walk finds nothing that is not already
 * frozen or dead. A parent is frozen before its children are touched, so a vfork child runs on to its exec.
 */
#include "engine/process/capture/freeze.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "engine/process/capture/seize.h"
#include "engine/process/shared/kernel/procfs.h"
#include "engine/process/shared/kernel/vdso.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#define STOP_TIMEOUT_US (5 * 1000 * 1000)
#define SCRIPT_TIMEOUT_US (60 * 1000 * 1000)
#define SPIN_US 300
#define MAX_VDSO_STOPS 1000

struct process_label process_label(pid_t host_pid)
{
    struct process_label label = {"a process"};
    scoped_buffer struct buffer status = {0};
    if (procfs_read(host_pid, "status", &status, &(struct error){0}) == 0) {
        const char *name = procfs_field(status.data, "Name");
        snprintf(label.text, sizeof label.text, "process %d (%.*s)", procfs_inner_id(status.data, "NSpid"),
                 (int)strcspn(name, "\n"), name);
    }
    return label;
}

struct task *freezer_find(struct freezer *freezer, pid_t tid)
{
    index_for_each (entry, &freezer->tasks_by_tid, (uint64_t)tid)
        if (freezer->tasks.rows[entry->row].state != TASK_GONE)
            return &freezer->tasks.rows[entry->row];
    return NULL;
}

/* waitpid takes no deadline. Most stops come within microseconds, so spin before sleeping. */
static void pause_briefly(int64_t since_us)
{
    int64_t waited_us = monotonic_us() - since_us;
    if (waited_us < SPIN_US)
        sched_yield();
    else
        usleep(waited_us < 16000 ? (useconds_t)waited_us / 16 : 1000);
}

/* 'Z' for a zombie, 0 once it is gone. */
static char scheduler_state(pid_t tid, bool *ret_traced)
{
    scoped_buffer struct buffer status = {0};
    if (procfs_read(tid, "status", &status, &(struct error){0}) < 0)
        return 0;
    *ret_traced = procfs_number(status.data, "TracerPid", 10) != 0;
    return *procfs_field(status.data, "State");
}

/* The vDSO's code reads the kernel's data, so it could not be finished under another kernel. */
static bool is_in_vdso(struct task *task)
{
    uint64_t address = *registers_program_counter(&task->registers) / sizeof(long) * sizeof(long);
    if (registers_are_in_call(&task->registers))
        return false;
    long word = ptrace(PTRACE_PEEKTEXT, task->tid, address, 0);
    struct vdso vdso = vdso_of_this_kernel();
    for (size_t at = address % PAGE_BYTES; at + sizeof word <= vdso.size; at += PAGE_BYTES)
        if (memcmp(vdso.bytes + at, &word, sizeof word) == 0)
            return true;
    return false;
}

static void note_frozen(struct task *task, int status)
{
    task->job_stopped = WSTOPSIG(status) != SIGTRAP;
    if (registers_get(task->tid, &task->registers) < 0 ||
        ptrace(PTRACE_GETSIGMASK, task->tid, sizeof task->blocked_signals, &task->blocked_signals) < 0)
        return; /* it was killed, which is reported next */
    if (!task->job_stopped && task->vdso_stops++ < MAX_VDSO_STOPS && is_in_vdso(task)) {
        ptrace(PTRACE_CONT, task->tid, 0, 0);
        usleep(1);
        ptrace(PTRACE_INTERRUPT, task->tid, 0, 0);
        return;
    }
    if (!task->job_stopped)
        registers_hide_interruption(&task->registers);
    task->state = TASK_FROZEN;
}

/* Asking for any tracee's report takes time for each tracee. But a leader's comes only after its threads'. */
static pid_t whom_to_ask(const struct task *task, int64_t since_us)
{
    return monotonic_us() - since_us < SPIN_US ? task->tid : -1;
}

/* Takes one report, if there is one. Reports of `awaited` are left to the caller. */
static pid_t take_report(struct freezer *freezer, pid_t whom, const struct task *awaited, int *ret_status)
{
    pid_t tid = waitpid(whom, ret_status, WNOHANG | __WALL | __WNOTHREAD);
    struct task *task = tid > 0 ? freezer_find(freezer, tid) : NULL;
    if (!task)
        return tid;
    if (!WIFSTOPPED(*ret_status)) {
        task->state = TASK_GONE;
    } else if (task == awaited) {
        return tid;
    } else if (*ret_status >> 16 == PTRACE_EVENT_STOP) {
        note_frozen(task, *ret_status);
    } else {
        /* A signal got there first: deliver it, and stop at its handler. */
        ptrace(PTRACE_INTERRUPT, tid, 0, 0);
        ptrace(PTRACE_CONT, tid, 0, *ret_status >> 16 ? 0 : WSTOPSIG(*ret_status));
    }
    return tid;
}

int freezer_await(struct freezer *freezer, struct task *task, struct error *err)
{
    for (int64_t start_us = monotonic_us(); monotonic_us() - start_us < SCRIPT_TIMEOUT_US;) {
        int status;
        pid_t tid = take_report(freezer, whom_to_ask(task, start_us), task, &status);
        if (task->state == TASK_GONE || tid < 0)
            return error_set(err, ESRCH, "it was killed");
        if (tid == task->tid)
            return status;
        if (tid == 0)
            pause_briefly(start_us);
    }
    return error_set(err, ETIMEDOUT, "it does not respond");
}

static int await_stops(struct freezer *freezer, uint32_t first, struct error *err)
{
    range_for_each (task, freezer->tasks, table_since(freezer->tasks, first))
        for (int64_t start_us = monotonic_us(); task->state == TASK_STOPPING;) {
            int status;
            if (take_report(freezer, whom_to_ask(task, start_us), NULL, &status) > 0)
                continue;
            if (monotonic_us() > freezer->deadline_us)
                return error_set(err, ETIMEDOUT, "%s did not stop within 5 seconds",
                                 process_label(task->pid).text);
            /* No report comes from a leader that exited before its threads, or a thread that exec renamed. */
            bool traced = false;
            if (monotonic_us() - start_us > 1000 && (scheduler_state(task->tid, &traced) == 'Z' || !traced) &&
                take_report(freezer, -1, NULL, &status) <= 0)
                return error_set(err, EAGAIN, "%s keeps changing", process_label(task->pid).text);
            pause_briefly(start_us);
        }
    return 0;
}

static int attach(struct freezer *freezer, pid_t pid, pid_t tid, struct error *err)
{
    if (freezer->tasks.count >= MAX_TASKS)
        return error_set(err, ENOTSUP, "the sandbox has more than %d threads", MAX_TASKS);
    freezer->seizing_pid = pid;
    pthread_mutex_unlock(&freezer->tasks_lock);
    long result = seize(tid, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACESECCOMP);
    int failure = errno;
    struct task task = {.tid = tid, .pid = pid, .state = TASK_STOPPING, .sleep = sleep_observe(tid)};
    pthread_mutex_lock(&freezer->tasks_lock);
    freezer->seizing_pid = 0;

    if (result < 0 && failure == EDEADLK) {
        freezer->traced_count++;
        return error_set(err, EAGAIN, "%s: a debugger or tracer holds up its exec", process_label(pid).text);
    }
    if (result < 0) {
        bool traced = false;
        char state = scheduler_state(tid, &traced);
        if (failure == ESRCH || !state || state == 'X')
            task.state = TASK_GONE;
        else if (traced)
            task.state = TASK_TRACED;
        else if (state == 'Z')
            task.state = tid == pid ? TASK_ZOMBIE : TASK_GONE;
        else
            return error_set(err, EAGAIN,
                             "%s cannot be traced: %s (see the setting kernel.yama.ptrace_scope)",
                             process_label(pid).text, strerror(failure));
    } else {
        ptrace(PTRACE_INTERRUPT, tid, 0, 0);
    }
    freezer->traced_count += task.state == TASK_TRACED;
    index_add(&freezer->tasks_by_tid, (uint64_t)tid, freezer->tasks.count);
    index_add(&freezer->tasks_by_pid, (uint64_t)pid, freezer->tasks.count);
    *table_add(freezer->tasks) = task;
    return 0;
}

static int freeze_threads(struct freezer *freezer, pid_t pid, struct error *err)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, path);
    if (!dir)
        return errno == ENOENT || errno == ESRCH ? attach(freezer, pid, pid, err)
                                                 : error_errno(err, "list %s", path);
    for (;;) {
        uint32_t known = freezer->tasks.count;
        int r = 0;
        for (struct dirent *entry; r == 0 && (entry = next_entry(dir));) {
            pid_t tid = (pid_t)strtol(entry->d_name, NULL, 10);
            r = freezer_find(freezer, tid) ? 0 : attach(freezer, pid, tid, err);
        }
        if (r < 0 || (r = await_stops(freezer, known, err)) < 0 || freezer->tasks.count == known)
            return r;
        if (freezer->tasks.rows[freezer->tasks.count - 1].state == TASK_GONE)
            usleep(50);
        rewinddir(dir);
    }
}

static int list_children(struct freezer *freezer, pid_t pid, pid_t tid, uint32_t parent, struct error *err)
{
    scoped_buffer struct buffer text = {0};
    if (procfs_read_children(pid, tid, &text, err) < 0)
        return error_set(err, EAGAIN, "a process ended during the capture");
    char *next = text.data;
    for (pid_t child; (child = (pid_t)strtol(next, &next, 10)) > 0;)
        *table_add(freezer->processes) = (struct frozen_process){.pid = child, .parent = parent};
    return 0;
}

static int visit(struct freezer *freezer, uint32_t row, struct error *err)
{
    struct frozen_process process = freezer->processes.rows[row];
    uint32_t first_child = freezer->processes.count;
    int r = freeze_threads(freezer, process.pid, err);
    index_for_each (entry, &freezer->tasks_by_pid, (uint64_t)process.pid) {
        const struct task *task = &freezer->tasks.rows[entry->row];
        process.zombie |= task->state == TASK_ZOMBIE;
        if (r < 0 || (task->state != TASK_FROZEN && task->state != TASK_TRACED))
            continue;
        if (!process.tid || task->tid == process.pid)
            process.tid = task->tid;
        r = list_children(freezer, process.pid, task->tid, row, err);
    }
    process.zombie &= !process.tid;
    process.tid = process.tid ? process.tid : process.pid;
    process.children = table_since(freezer->processes, first_child);
    freezer->processes.rows[row] = process;
    return r;
}

static int walk(struct freezer *freezer, struct error *err)
{
    freezer->processes.count = 0;
    int r = list_children(freezer, freezer->agent_pid, freezer->agent_pid, NO_ROW, err);
    for (uint32_t row = 0; r == 0 && row < freezer->processes.count; row++)
        r = visit(freezer, row, err);
    return r;
}

int freezer_freeze(struct freezer *freezer, struct error *err)
{
    freezer->thread_id = gettid();
    seize_prepare();
    freezer->deadline_us = monotonic_us() + STOP_TIMEOUT_US;
    for (;;) {
        uint32_t known = freezer->tasks.count;
        int status;
        bool reported = take_report(freezer, -1, NULL, &status) > 0;
        int r = walk(freezer, err);
        if (r < 0)
            return r;
        if (!reported && freezer->tasks.count == known)
            return 0;
        if (monotonic_us() > freezer->deadline_us)
            return error_set(err, ETIMEDOUT, "the sandbox's processes did not all stop within 5 seconds");
    }
}

static void put_right(const struct task *task)
{
    if (task->state != TASK_FROZEN)
        return;
    registers_set(task->tid, &task->registers);
    ptrace(PTRACE_SETSIGMASK, task->tid, sizeof task->blocked_signals, &task->blocked_signals);
}

static void let_go(struct task *task)
{
    if (task->state != TASK_FROZEN)
        return;
    ptrace(PTRACE_DETACH, task->tid, 0, 0);
    task->state = TASK_GONE;
}

/* A task that runs again may signal or kill another, so all are put right before any is let go. */
void freezer_thaw(struct freezer *freezer)
{
    table_for_each (task, freezer->tasks)
        put_right(task);
    table_for_each (task, freezer->tasks)
        let_go(task);
}

static void thaw_process(struct freezer *freezer, pid_t tid)
{
    const struct task *one = freezer_find(freezer, tid);
    uint64_t pid = one ? (uint64_t)one->pid : 0;
    index_for_each (entry, &freezer->tasks_by_pid, pid)
        put_right(&freezer->tasks.rows[entry->row]);
    index_for_each (entry, &freezer->tasks_by_pid, pid)
        let_go(&freezer->tasks.rows[entry->row]);
}

void freezer_thaw_process(struct freezer *freezer, pid_t tid)
{
    const struct task *task = freezer_find(freezer, tid);
    scoped_buffer struct buffer status = {0};
    if (task && task->state == TASK_TRACED && procfs_read(tid, "status", &status, &(struct error){0}) == 0)
        thaw_process(freezer, (pid_t)procfs_number(status.data, "TracerPid", 10));
    thaw_process(freezer, tid);
}

void freezer_free(struct freezer *freezer)
{
    free(freezer->tasks.rows);
    free(freezer->processes.rows);
    index_free(&freezer->tasks_by_tid);
    index_free(&freezer->tasks_by_pid);
}

void freezer_unblock(struct freezer *freezer, pthread_t thread)
{
    if (pthread_mutex_trylock(&freezer->tasks_lock) != 0)
        return;
    table_for_each (task, freezer->tasks) {
        siginfo_t info = {0};
        bool traced = task->state == TASK_STOPPING || task->state == TASK_FROZEN;
        if (traced && task->tid != task->pid &&
            waitid(P_PID, (id_t)task->tid, &info, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0 && info.si_pid &&
            info.si_code != CLD_TRAPPED && waitpid(task->tid, NULL, __WALL) > 0)
            task->state = TASK_GONE;
    }
    if (freezer->seizing_pid)
        seize_abandon(thread, freezer->thread_id, freezer->seizing_pid);
    pthread_mutex_unlock(&freezer->tasks_lock);
}
