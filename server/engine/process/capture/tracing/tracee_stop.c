/* Finds out which stop a tracee is at, and whether one like it can be made again. */
#include "engine/process/capture/tracing/tracee.h"

#include <linux/audit.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/wait.h>

struct answers {
    siginfo_t info;
    uint64_t message, blocked_signals, debug_registers[DEBUG_REGISTER_COUNT];
    struct registers registers;
    struct __ptrace_syscall_info call;
};

int tracee_read_news(struct tracee *tracee, struct error *err)
{
    struct tracer *tracer = tracee->tracer;
    int r = proxy_begin(tracer, err);
    if (r < 0)
        return r;
    uint64_t news = script_add(&tracer->loan.script, NULL, sizeof tracee->news);
    proxy_add(tracer, (uint64_t[7]){SYS_waitid, P_PID, (uint64_t)tracee->saved.tid, news,
                                    WSTOPPED | WEXITED | WNOHANG | WNOWAIT | __WALL});
    if ((r = proxy_run(tracer, err)) == 0)
        memcpy(&tracee->news, script_at(&tracer->loan.script, news), sizeof tracee->news);
    return r;
}

static int ask(struct tracee *tracee, struct answers *ret, struct error *err)
{
    struct tracer *tracer = tracee->tracer;
    int r = proxy_begin(tracer, err);
    if (r < 0)
        return r;
    uint64_t tid = (uint64_t)tracee->saved.tid, at = script_add(&tracer->loan.script, NULL, sizeof *ret);
#define ASK(request, address, field) \
    proxy_add(tracer, (uint64_t[7]){SYS_ptrace, request, tid, address, at + offsetof(struct answers, field)})
    ASK(PTRACE_GETEVENTMSG, 0, message);
    ASK(PTRACE_GETSIGMASK, sizeof ret->blocked_signals, blocked_signals);
    ASK(PTRACE_GETREGS, 0, registers);
    ASK(PTRACE_GET_SYSCALL_INFO, sizeof ret->call, call);
    for (size_t i = 0; i < DEBUG_REGISTER_COUNT; i++)
        ASK(PTRACE_PEEKUSER, offsetof(struct user, u_debugreg[i]), debug_registers[i]);
    uint64_t result = ASK(PTRACE_GETSIGINFO, 0, info);
#undef ASK
    if ((r = proxy_run(tracer, err)) < 0)
        return r;
    /* So it is in a group-stop, and after PTRACE_LISTEN. */
    if (proxy_result(tracer, result) < 0)
        return tracee_refuse(tracee, err, STOPPED_JOB);
    memcpy(ret, script_at(&tracer->loan.script, at), sizeof *ret);
    return 0;
}

static int classify(struct tracee *tracee, const struct answers *answers, struct error *err)
{
    const siginfo_t *info = &answers->info;
    int event = info->si_code > 0 && (info->si_code & 0xff) == info->si_signo ? info->si_code >> 8 : 0;
    bool is_call = info->si_signo == SIGTRAP && (info->si_code & ~0x80) == SIGTRAP;
    if (event == PTRACE_EVENT_STOP && info->si_signo != SIGTRAP)
        return tracee_refuse(tracee, err, STOPPED_JOB);
    if (event && event != PTRACE_EVENT_STOP)
        return tracee_refuse(tracee, err, "a debugger or tracer holds it inside fork, exec or exit");
    if (answers->call.arch != AUDIT_ARCH_X86_64)
        return tracee_refuse(tracee, err, "it runs 32-bit code");
    tracee->saved.stop = event                                          ? TRACEE_AT_INTERRUPT
                         : is_call && answers->message == ENTRY_MESSAGE ? TRACEE_AT_ENTRY
                         : is_call && answers->message == EXIT_MESSAGE  ? TRACEE_AT_EXIT
                                                                        : TRACEE_AT_SIGNAL;
    return 0;
}

/* Whether the stop is the capture's doing, and so is never shown to the tracer. */
static bool is_halt(const struct tracee *tracee, const siginfo_t *info)
{
    enum tracee_stop stop = tracee->saved.stop;
    return (stop == TRACEE_AT_INTERRUPT && tracee->was_interrupted) ||
           (stop == TRACEE_AT_SIGNAL && info->si_signo == SIGSTOP && tracee->awaits_own_stop);
}

static int check_signals(struct tracee *tracee, const struct answers *answers, struct error *err)
{
    const struct saved_tracee *saved = &tracee->saved;
    struct task_view view = task_view(task_of(&tracee->lender)->tid);
    uint64_t stopping = saved->stop == TRACEE_AT_SIGNAL ? SIGNAL_BIT(answers->info.si_signo) : 0;
    /* Only the signal's own arrival makes the kernel look at such a result again. */
    bool restarts = saved->stop == TRACEE_AT_EXIT && registers_will_restart(&answers->registers);
    /* The mask that sigsuspend and its like put in force cannot be set from outside. */
    bool needs_brief_mask =
        (stopping | view.pending | view.shared_pending) & (view.blocked ^ answers->blocked_signals);
    if ((restarts || needs_brief_mask) && !(saved->stop == TRACEE_AT_EXIT && tracee->was_running))
        return tracee_refuse(tracee, err, "a debugger or tracer holds it where a signal has ended a wait");
    /* To be collected again it must be sent again. */
    if (saved->uncollected && stopping & (view.pending | SIGNAL_BIT(SIGCONT)))
        return tracee_refuse(tracee, err, "its debugger or tracer has yet to collect a signal");
    return 0;
}

/* A tracee that was in a call shows by its stop how it had been resumed: see tracing.c for the rest. */
static void note_halt(struct tracee *tracee, const siginfo_t *info)
{
    struct saved_tracee *saved = &tracee->saved;
    struct task *task = task_of(&tracee->lender);
    bool was_lured = tracee->lure.counter && lure_undo(tracee);
    bool ends_step = saved->stop == TRACEE_AT_SIGNAL && info->si_signo == SIGTRAP &&
                     info->si_code == TRAP_BRKPT && registers_are_in_call(&task->registers);
    if (is_halt(tracee, info)) {
        tracee->awaits_own_stop &= saved->stop != TRACEE_AT_SIGNAL;
        saved->stop = TRACEE_AT_SIGNAL;
        saved->resumed_by = PTRACE_CONT;
    } else if (was_lured && saved->stop == TRACEE_AT_ENTRY) {
        saved->resumed_by = PTRACE_SYSCALL;
    } else if (saved->stop != TRACEE_AT_EXIT && !ends_step) {
        return;
    }
    saved->uncollected = !saved->resumed_by;
    task->keeps_result = false;
    task->shows_result = saved->stop == TRACEE_AT_EXIT;
    registers_hide_interruption(&task->registers);
}

int tracee_read_stop(struct tracee *tracee, struct error *err)
{
    struct task *task = task_of(&tracee->lender);
    struct saved_tracee *saved = &tracee->saved;
    struct answers answers;
    tracee->phase = TRACEE_LEFT;
    int r;
    if ((r = tracee_read_news(tracee, err)) < 0 || (r = ask(tracee, &answers, err)) < 0 ||
        (r = classify(tracee, &answers, err)) < 0)
        return r;
    saved->uncollected = tracee->news.si_pid != 0;
    /* One that is owed the capture's SIGSTOP, or is in a lure, cannot be left where it is. */
    bool may_be_left = !tracee->awaits_own_stop && !tracee->lure.counter && !is_halt(tracee, &answers.info);
    if (may_be_left && (r = check_signals(tracee, &answers, err)) < 0)
        return r;

    memcpy(saved->signal_info, &answers.info, sizeof saved->signal_info);
    memcpy(saved->debug_registers, answers.debug_registers, sizeof saved->debug_registers);
    task->registers = answers.registers;
    task->blocked_signals = answers.blocked_signals;
    task->keeps_result = true;
    if (tracee->was_running)
        note_halt(tracee, &answers.info);
    tracee->phase = TRACEE_STOPPED;
    return 0;
}
