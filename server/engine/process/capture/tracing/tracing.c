#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/capture/continuations.h"
#include "engine/process/capture/tracing/tracee.h"
#include "engine/process/shared/tracee_steps.h"

#include <string.h>
#include <sys/uio.h>

static int32_t inner_tid(pid_t tid, pid_t *ret_tracer)
{
    scoped_buffer struct buffer status = {0};
    bool found = procfs_read(tid, "status", &status, &(struct error){0}) == 0;
    *ret_tracer = found ? (pid_t)procfs_number(status.data, "TracerPid", 10) : 0;
    return found ? procfs_inner_id(status.data, "NSpid") : 0;
}

static int find_tracer(struct tracing *tracing, struct tracee *tracee, pid_t tid, struct error *err)
{
    struct freezer *freezer = &tracing->capture->freezer;
    const struct task *task = freezer_find(freezer, tid);
    if (!tid)
        return tracee_refuse(tracee, err, "a debugger or tracer keeps attaching to it");
    if (!task || task->state != TASK_FROZEN || task->job_stopped)
        return tracee_refuse(tracee, err, "its debugger or tracer is stopped, is traced itself, or is PID 1");
    table_for_each (tracer, tracing->tracers)
        if (task_of(&tracer->lender) == task) {
            tracee->tracer = tracer;
            return 0;
        }
    tracee->tracer = &tracing->tracers.rows[tracing->tracers.count++];
    *tracee->tracer = (struct tracer){
        .lender = {tracing->capture, table_index(freezer->tasks, task), .subject.memory_fd = -1},
        .inner_tid = inner_tid(tid, &(pid_t){0}),
        .keeps_child_signal = true};
    struct lender *lender = &tracee->tracer->lender;
    int r = lender_open(lender, err);
    return r < 0 ? r : rseq_save(&lender->subject, task_of(lender), &(struct saved_thread){0}, err);
}

static bool descends_from_tracer(const struct tracee *tracee)
{
    const struct freezer *freezer = &tracee->lender.capture->freezer;
    table_for_each (process, freezer->processes) {
        if (process->pid != task_of(&tracee->lender)->pid)
            continue;
        for (uint32_t row = process->parent; row != NO_ROW; row = freezer->processes.rows[row].parent)
            if (freezer->processes.rows[row].pid == task_of(&tracee->tracer->lender)->pid)
                return true;
    }
    return false;
}

/* Yama lets a tracer keep a process that has since become an orphan, but not attach to one. */
static bool only_ancestors_may_attach(void)
{
    scoped_buffer struct buffer scope = {0};
    return read_file_at(AT_FDCWD, "/proc/sys/kernel/yama/ptrace_scope", KIB, &scope, &(struct error){0}) ==
               0 &&
           scope.length && *scope.data != '0';
}

/* Reading a tracee's memory takes the same right as attaching, which a child's tracer must do. */
static int check_right(struct tracee *tracee, struct error *err)
{
    struct tracer *tracer = tracee->tracer;
    int r = proxy_begin(tracer, err);
    if (r < 0)
        return r;
    uint64_t nowhere = script_add(&tracer->loan.script, &(struct iovec){NULL, 1}, sizeof(struct iovec));
    uint64_t result = proxy_add(
        tracer, (uint64_t[7]){SYS_process_vm_readv, (uint64_t)tracee->saved.tid, nowhere, 1, nowhere, 1});
    if ((r = proxy_run(tracer, err)) == 0 && (proxy_result(tracer, result) == -EPERM ||
                                              (!descends_from_tracer(tracee) && only_ancestors_may_attach())))
        return tracee_refuse(tracee, err,
                             "its debugger or tracer would not be allowed to attach to it again");
    return r;
}

/* Its calls would meet its filters, which only its own tracer could suspend, or name other tasks. */
static bool is_confined(struct capture *capture, pid_t tid)
{
    scoped_buffer struct buffer status = {0};
    return procfs_read(tid, "status", &status, &(struct error){0}) == 0 &&
           (has_own_filters(capture, status.data) || procfs_nested_id(status.data, "NSpid", 1));
}

static int admit(struct tracing *tracing, struct task *task, struct error *err)
{
    struct tracee *tracee = &tracing->tracees.rows[tracing->tracees.count++];
    pid_t tracer_tid;
    *tracee = (struct tracee){.lender = {tracing->capture, table_index(tracing->capture->freezer.tasks, task),
                                         .subject.memory_fd = -1},
                              .saved.tid = inner_tid(task->tid, &tracer_tid)};
    if (is_confined(tracing->capture, task->tid) || is_confined(tracing->capture, tracer_tid))
        return tracee_refuse(tracee, err,
                             "it or its tracer has a seccomp filter, or is in a nested PID namespace");
    int r = find_tracer(tracing, tracee, tracer_tid, err);
    if (r < 0)
        return r;
    index_for_each (entry, &tracing->capture->freezer.tasks_by_pid, (uint64_t)task->pid)
        if (tracing->capture->freezer.tasks.rows[entry->row].job_stopped)
            return tracee_refuse(tracee, err, STOPPED_JOB);
    tracee->saved.tracer_tid = tracee->tracer->inner_tid;
    task->tracee = tracee;
    return 0;
}

/* A call that the halt cut short goes on unseen. One that ended by itself has a stop for the tracer. */
static void hide_halt(struct tracee *tracee)
{
    struct saved_tracee *saved = &tracee->saved;
    const struct task *task = task_of(&tracee->lender);
    if (task->keeps_result || saved->resumed_by || !registers_will_restart(&task->registers))
        return;
    saved->resumed_by = saved->stop == TRACEE_AT_EXIT ? PTRACE_SYSCALL : PTRACE_SINGLESTEP;
    saved->stop = saved->stop == TRACEE_AT_EXIT ? TRACEE_AT_ENTRY : TRACEE_AT_SIGNAL;
    saved->uncollected = false;
}

static int take_all(struct tracing *tracing, struct error *err)
{
    table_for_each (tracer, tracing->tracers) {
        struct task_view view = task_view(task_of(&tracer->lender)->tid);
        tracer->keeps_child_signal = (view.pending | view.shared_pending) & SIGNAL_BIT(SIGCHLD);
    }
    int r = tracees_halt(tracing, err);
    struct error later;
    table_for_each (tracee, tracing->tracees) {
        if (tracee->phase != TRACEE_STOPPED)
            continue;
        struct task *task = task_of(&tracee->lender);
        sleep_settle(task->tid, &task->sleep);
        int taken = tracee_take(tracee, r < 0 ? &later : err);
        r = r < 0 ? r : taken;
        task->state = taken == 0 ? TASK_FROZEN : TASK_TRACED;
    }
    /* A tracee may have had children since the last walk. */
    if (r == 0)
        r = freezer_freeze(&tracing->capture->freezer, err);
    continuations_begin(tracing->capture);
    table_for_each (tracee, tracing->tracees)
        if (tracee->phase == TRACEE_TAKEN)
            hide_halt(tracee);
    return r;
}

/* Nothing but the tracer's death shows this option. Debuggers set it for the programs that they start. */
static bool seems_to_die_with_tracer(const struct tracee *tracee)
{
    return !tracee->saved.seized && tracee->saved.options & PTRACE_O_TRACEVFORKDONE &&
           descends_from_tracer(tracee);
}

static int save_all(struct tracing *tracing, struct error *err)
{
    table_for_each (task, tracing->capture->freezer.tasks)
        if (task->state == TASK_TRACED)
            return refuse_for_now(err, "%s keeps changing", process_label(task->pid).text);
    table_for_each (tracee, tracing->tracees) {
        if (tracee_learn_options(tracee, err) < 0)
            return error_wrap(err, "%s", process_label(task_of(&tracee->lender)->pid).text);
        if (seems_to_die_with_tracer(tracee))
            tracee->saved.options |= PTRACE_O_EXITKILL;
        *table_add(tracing->capture->state.tracees) = tracee->saved;
    }
    return 0;
}

int tracing_freeze(struct capture *capture, struct error *err)
{
    struct freezer *freezer = &capture->freezer;
    if (!freezer->traced_count)
        return 0;
    struct tracing *tracing = freezer->tracing = xcalloc(1, sizeof *tracing);
    tracing->capture = capture;
    /* Sized once, since tasks and tracees point into them. */
    tracing->tracers.rows = xcalloc(freezer->traced_count, sizeof *tracing->tracers.rows);
    tracing->tracees.rows = xcalloc(freezer->traced_count, sizeof *tracing->tracees.rows);
    proxy_serve(tracing);

    int r = 0;
    table_for_each (task, freezer->tasks)
        if (r == 0 && task->state == TASK_TRACED)
            r = admit(tracing, task, err);
    if (r == 0)
        r = tracees_look(tracing, err);
    table_for_each (tracee, tracing->tracees)
        if (r == 0 && (r = lender_open(&tracee->lender, err)) == 0)
            r = check_right(tracee, err);
    return r < 0 || (r = take_all(tracing, err)) < 0 ? r : save_all(tracing, err);
}

/* A tracee that stopped or ended by itself after the tracer's signals were noted. */
static const struct tracee *find_news(struct tracing *tracing, pid_t tracer_pid)
{
    table_for_each (tracee, tracing->tracees) {
        if (!tracee->was_running || task_of(&tracee->tracer->lender)->pid != tracer_pid)
            continue;
        if (tracee->phase == TRACEE_TAKEN
                ? tracee->saved.uncollected
                : tracee_read_news(tracee, &(struct error){0}) == 0 && tracee->news.si_pid)
            return tracee;
    }
    return NULL;
}

/* Every stop that the capture causes sends the tracer SIGCHLD. */
static int settle_child_signal(struct tracing *tracing, struct tracer *tracer, struct error *err)
{
    int r = tracer->keeps_child_signal ? 0 : proxy_begin(tracer, err);
    if (r < 0 || tracer->keeps_child_signal)
        return r;
    uint64_t result = script_add(&tracer->loan.script, NULL, sizeof(int64_t));
    tracee_steps_forget_signal(&tracer->loan.script, &tracer->steps, result);
    if ((r = proxy_run(tracer, err)) < 0 || proxy_result(tracer, result) != SIGCHLD)
        return r;

    const struct tracee *tracee = find_news(tracing, task_of(&tracer->lender)->pid);
    if (!tracee || (r = proxy_begin(tracer, err)) < 0)
        return r;
    siginfo_t info = tracee->news;
    info.si_status &= info.si_code == CLD_TRAPPED ? 0x7f : ~0;
    proxy_add(tracer, (uint64_t[7]){SYS_rt_sigqueueinfo, (uint64_t)tracer->inner_tid, SIGCHLD,
                                    script_add(&tracer->loan.script, &info, sizeof info)});
    return proxy_run(tracer, err);
}

int tracing_settle(struct capture *capture, pid_t pid, struct error *err)
{
    struct tracing *tracing = capture->freezer.tracing;
    if (!tracing)
        return 0;
    int r = 0;
    table_for_each (tracer, tracing->tracers)
        if (r == 0 && task_of(&tracer->lender)->pid == pid)
            r = settle_child_signal(tracing, tracer, err);
    table_for_each (tracer, tracing->tracers)
        if (r == 0 && task_of(&tracer->lender)->pid == pid)
            r = proxy_end(tracer, err);
    return r;
}

static void put_back(struct tracee *tracee)
{
    struct tracer *tracer = tracee->tracer;
    const struct task *task = task_of(&tracee->lender);
    struct error ignored;
    if (proxy_begin(tracer, &ignored) < 0)
        return;
    tracee_steps_stop(&(struct tracee_steps){.script = &tracer->loan.script,
                                             .steps = &tracer->steps,
                                             .check = STEP_MAY_FAIL,
                                             .saved = &tracee->saved,
                                             .registers = task->registers.general,
                                             .blocked_signals = task->blocked_signals,
                                             .instruction = tracee->instruction});
    proxy_run(tracer, &ignored);
}

static void resume(struct tracee *tracee)
{
    struct error ignored;
    if (!tracee->saved.resumed_by || proxy_begin(tracee->tracer, &ignored) < 0)
        return;
    tracee_steps_resume(&tracee->saved, &tracee->tracer->steps);
    proxy_run(tracee->tracer, &ignored);
}

void tracing_thaw(struct capture *capture)
{
    struct tracing *tracing = take_pointer(&capture->freezer.tracing);
    if (!tracing)
        return;
    struct error ignored;
    table_for_each (tracee, tracing->tracees)
        if (tracee->phase == TRACEE_TAKEN)
            put_back(tracee);
    table_for_each (tracer, tracing->tracers)
        settle_child_signal(tracing, tracer, &ignored);
    table_for_each (tracee, tracing->tracees) {
        if (tracee->phase == TRACEE_TAKEN)
            resume(tracee);
        task_of(&tracee->lender)->state = TASK_TRACED;
        task_of(&tracee->lender)->tracee = NULL;
        close_fd(&tracee->lender.subject.memory_fd);
    }
    table_for_each (tracer, tracing->tracers) {
        proxy_end(tracer, &ignored);
        buffer_free(&tracer->steps);
        close_fd(&tracer->lender.subject.memory_fd);
    }
    proxy_serve(NULL);
    free(tracing->tracers.rows);
    free(tracing->tracees.rows);
    free(tracing);
}
