/* Brings every tracee to a stop, once its tracer is frozen. Resuming a tracee overwrites how it was last
 * resumed, so that must show before its first stop: a call that is interrupted ends in a system-call stop
 * under PTRACE_SYSCALL, in a trap under PTRACE_SINGLESTEP, and otherwise in neither.
 *
 * One that was not seized can be stopped only by a signal, which its tracer would see if it ran into fork or
 * exec first. So the signal is sent while a cgroup freezer holds it. */
#include "coppice/clock.h"
#include "engine/process/capture/tracing/tracee.h"
#include "host/cgroups/cgroup_freezer.h"

#include <stdlib.h>

#define LOOK_TIMEOUT_US (200 * 1000)
#define HALT_TIMEOUT_US (5 * 1000 * 1000)
#define POLL_US 50
/* Far more than the way from a stop to the program's code, or than one step. */
#define BUSY_FROM_NS (1000 * 1000)

struct task_view task_view(pid_t tid)
{
    scoped_buffer struct buffer status = {0};
    if (procfs_read(tid, "status", &status, &(struct error){0}) < 0)
        return (struct task_view){0};
    return (struct task_view){*procfs_field(status.data, "State"), procfs_number(status.data, "SigPnd", 16),
                              procfs_number(status.data, "ShdPnd", 16),
                              procfs_number(status.data, "SigBlk", 16)};
}

struct position {
    bool is_known;           /* not while it runs */
    int64_t call;            /* negative outside one */
    uint64_t stack, counter; /* only outside a call */
};

static struct position position_of(pid_t tid)
{
    scoped_buffer struct buffer text = {0};
    if (procfs_read(tid, "syscall", &text, &(struct error){0}) < 0 || !text.length || *text.data == 'r')
        return (struct position){.call = -1};
    char *next;
    struct position position = {.is_known = true, .call = strtoll(text.data, &next, 10)};
    position.stack = strtoull(next, &next, 16);
    position.counter = strtoull(next, NULL, 16);
    return position;
}

static bool has_ended(struct task_view view)
{
    return !view.state || view.state == 'Z' || view.state == 'X';
}

/* The first reading may be a tick old, so counting starts at the next. */
static bool is_busy(struct tracee *tracee, pid_t tid)
{
    scoped_buffer struct buffer text = {0};
    if (procfs_read(tid, "schedstat", &text, &(struct error){0}) < 0 || !text.length)
        return false;
    uint64_t run_ns = strtoull(text.data, NULL, 10);
    if (!tracee->first_run_ns)
        tracee->first_run_ns = run_ns;
    if (!tracee->later_run_ns && run_ns != tracee->first_run_ns)
        tracee->later_run_ns = run_ns;
    return tracee->later_run_ns && run_ns - tracee->later_run_ns >= BUSY_FROM_NS;
}

static bool is_asleep(pid_t tid)
{
    /* The state is read last, since a stop has a position too. */
    return position_of(tid).call >= 0 && task_view(tid).state == 'S';
}

static int look_at(struct tracee *tracee, struct error *err)
{
    pid_t tid = task_of(&tracee->lender)->tid;
    struct task_view view = task_view(tid);
    int64_t call = view.state == 'D' ? position_of(tid).call : -1;
    if (has_ended(view))
        return tracee_refuse(tracee, err, "its debugger or tracer has yet to collect the end of a thread");
    if (call == SYS_vfork || call == SYS_clone || call == SYS_clone3)
        return tracee_refuse(tracee, err, "it is in vfork under a debugger or tracer");
    /* A capture's SIGSTOP would cancel the first, and be mistaken for the second. */
    if ((view.pending | view.shared_pending) & SIGNAL_BIT(SIGCONT) ||
        view.shared_pending & SIGNAL_BIT(SIGSTOP))
        return tracee_refuse(tracee, err, "it is being stopped or continued under a debugger or tracer");
    if (view.state == 't')
        return tracee_read_stop(tracee, err);
    if (view.state == 'S' && is_asleep(tid))
        tracee->phase = TRACEE_ASLEEP;
    else if (view.state == 'R' && is_busy(tracee, tid))
        tracee->phase = TRACEE_BUSY;
    return 0;
}

int tracees_look(struct tracing *tracing, struct error *err)
{
    for (int64_t start_us = monotonic_us();; usleep(POLL_US)) {
        bool is_late = monotonic_us() - start_us > LOOK_TIMEOUT_US;
        struct tracee *unsettled = NULL;
        table_for_each (tracee, tracing->tracees) {
            int r = tracee->phase == TRACEE_UNSETTLED ? look_at(tracee, err) : 0;
            if (r < 0)
                return r;
            unsettled = tracee->phase == TRACEE_UNSETTLED ? tracee : unsettled;
        }
        if (!unsettled)
            return 0;
        if (is_late)
            return tracee_refuse(unsettled, err, "it does not come to rest under its debugger or tracer");
    }
}

static bool runs(const struct tracee *tracee)
{
    return tracee->phase == TRACEE_ASLEEP || tracee->phase == TRACEE_BUSY;
}

/* This fails without effect unless it was seized. */
static bool interrupt(struct tracee *tracee)
{
    tracee->was_interrupted = proxy_call(tracee->tracer, (uint64_t[7]){SYS_ptrace, PTRACE_INTERRUPT,
                                                                       (uint64_t)tracee->saved.tid}) == 0;
    return tracee->was_interrupted;
}

/* For one that can make no call before it takes a signal. */
static void stop_held(struct tracee *tracee)
{
    struct task_view view = task_view(task_of(&tracee->lender)->tid);
    if (view.state != 't' && !(view.pending & ~view.blocked) && !interrupt(tracee))
        tracee->awaits_own_stop =
            proxy_call(tracee->tracer, (uint64_t[7]){SYS_tkill, (uint64_t)tracee->saved.tid, SIGSTOP}) == 0;
}

static void halt_if_seized(struct tracee *tracee)
{
    struct task *task = task_of(&tracee->lender);
    task->sleep = sleep_observe(task->tid);
    char state = task_view(task->tid).state;
    if (state == 't' || (state == 'S' && interrupt(tracee)))
        tracee->phase = TRACEE_HALTING;
}

static void halt_held(struct tracee *tracee)
{
    pid_t tid = task_of(&tracee->lender)->tid;
    struct position position = position_of(tid);
    sleep_settle(tid, &task_of(&tracee->lender)->sleep);
    if (tracee->phase == TRACEE_BUSY && position.is_known && position.call < 0 &&
        task_view(tid).state == 'S') {
        tracee->lure = (struct lure){.counter = position.counter, .stack = position.stack};
    } else {
        stop_held(tracee);
        tracee->phase = TRACEE_HALTING;
    }
}

static int hold(struct tracing *tracing, struct cgroup_freezer *freezer, struct error *err)
{
    int r = 0;
    table_for_each (tracee, tracing->tracees) {
        if (runs(tracee) && cgroup_freezer_add(freezer, task_of(&tracee->lender)->pid, err) < 0) {
            r = error_result(err);
            tracee->phase = TRACEE_LEFT;
        }
    }
    for (int64_t start_us = monotonic_us(); !cgroup_freezer_is_still(freezer); usleep(POLL_US))
        if (monotonic_us() - start_us > HALT_TIMEOUT_US)
            return error_set(err, ETIMEDOUT, "it did not stop within 5 seconds");

    table_for_each (tracee, tracing->tracees)
        if (runs(tracee))
            halt_held(tracee);
    lures_lay(tracing);
    table_for_each (tracee, tracing->tracees)
        if (tracee->lure.counter)
            tracee->phase = TRACEE_HALTING;
    return r;
}

static int halt_in_freezer(struct tracing *tracing, const struct tracee *first, struct error *err)
{
    struct cgroup_freezer freezer;
    int r = cgroup_freezer_open(&freezer, err);
    if (r == 0) {
        r = hold(tracing, &freezer, err);
        cgroup_freezer_close(&freezer);
    }
    if (r == 0)
        return 0;
    struct error cause = *err;
    return refuse_for_now(err,
                          "%s: it runs under a debugger or tracer, and no cgroup v2 freezer can hold it: %s",
                          process_label(task_of(&first->lender)->pid).text, cause.message);
}

/* PTRACE_INTERRUPT goes before the trap that ends a step. */
static int let_step_end(struct tracee *tracee, struct task_view view, struct error *err)
{
    int r = tracee_read_news(tracee, err);
    if (r < 0 || tracee->news.si_status >> 8 != PTRACE_EVENT_STOP ||
        !(view.pending & ~view.blocked & SIGNAL_BIT(SIGTRAP)))
        return r;
    proxy_call(tracee->tracer, (uint64_t[7]){SYS_ptrace, PTRACE_CONT, (uint64_t)tracee->saved.tid});
    return 1;
}

static int await_halt(struct tracee *tracee, int64_t deadline_us, struct error *err)
{
    pid_t tid = task_of(&tracee->lender)->tid;
    tracee->phase = TRACEE_LEFT;
    for (;; usleep(POLL_US)) {
        struct task_view view = task_view(tid);
        int r = view.state == 't' && tracee->was_interrupted ? let_step_end(tracee, view, err) : 0;
        if (r < 0)
            return r;
        if (view.state == 't' && r == 0)
            return tracee_read_stop(tracee, err);
        if (has_ended(view))
            return tracee_refuse(tracee, err, "it ended during the capture");
        /* It has passed the entry of the lure's call. */
        if (tracee->lure.counter && !tracee->was_interrupted && !tracee->awaits_own_stop && is_asleep(tid))
            stop_held(tracee);
        if (monotonic_us() > deadline_us)
            return error_set(err, ETIMEDOUT, "%s did not stop within 5 seconds", process_label(tid).text);
    }
}

int tracees_halt(struct tracing *tracing, struct error *err)
{
    const struct tracee *first = NULL;
    table_for_each (tracee, tracing->tracees) {
        tracee->was_running = runs(tracee);
        if (tracee->phase == TRACEE_ASLEEP)
            halt_if_seized(tracee);
        first = !first && runs(tracee) ? tracee : first;
    }
    tracing->capture->freezer.needed_cgroup = first != NULL;
    int r = first ? halt_in_freezer(tracing, first, err) : 0;

    struct error later;
    int64_t deadline_us = monotonic_us() + HALT_TIMEOUT_US;
    table_for_each (tracee, tracing->tracees) {
        struct error *to = r < 0 ? &later : err;
        int halted = tracee->phase == TRACEE_HALTING ? await_halt(tracee, deadline_us, to)
                     : runs(tracee)
                         ? tracee_refuse(tracee, to, "it runs shared code under a debugger or tracer")
                         : 0;
        r = r < 0 ? r : halted;
    }
    lures_remove(tracing);
    return r;
}
