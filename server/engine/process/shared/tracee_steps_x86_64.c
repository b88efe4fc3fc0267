#include "engine/process/shared/kernel/processor.h"
#include "engine/process/shared/tracee_steps.h"

#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <time.h>

#define QUIET_FLAGS 0x202

static void request(const struct tracee_steps *plan, uint64_t what, uint64_t address, uint64_t data)
{
    add_checked_step(plan->steps, plan->check, SYS_ptrace, what, (uint64_t)plan->saved->tid, address, data);
}

static void send_signal(const struct tracee_steps *plan, int signal)
{
    add_checked_step(plan->steps, plan->check, SYS_tkill, (uint64_t)plan->saved->tid, (uint64_t)signal);
}

/* Without WEXITED, a tracee's death ends the wait and is left for the program. */
static void await_stop(const struct tracee_steps *plan, bool collect)
{
    add_checked_step(plan->steps, plan->check, SYS_waitid, P_PID, (uint64_t)plan->saved->tid, 0,
                     WSTOPPED | __WALL | (collect ? 0 : WNOWAIT));
}

static void run_to_stop(const struct tracee_steps *plan, uint64_t how, bool collect)
{
    request(plan, how, 0, 0);
    await_stop(plan, collect);
}

static void set_mask(const struct tracee_steps *plan, uint64_t mask)
{
    request(plan, PTRACE_SETSIGMASK, sizeof mask, script_add(plan->script, &mask, sizeof mask));
}

static void set_registers(const struct tracee_steps *plan, const struct user_regs_struct *registers)
{
    request(plan, PTRACE_SETREGS, 0, script_add(plan->script, registers, sizeof *registers));
}

static void prepare_call(const struct tracee_steps *plan, const uint64_t call[7])
{
    struct user_regs_struct r = plan->registers;
    r.rip = plan->instruction, r.orig_rax = (uint64_t)-1, r.eflags = QUIET_FLAGS;
    r.rax = call[0], r.rdi = call[1], r.rsi = call[2], r.rdx = call[3];
    r.r10 = call[4], r.r8 = call[5], r.r9 = call[6];
    set_registers(plan, &r);
}

void tracee_steps_attach(const struct tracee_steps *plan)
{
    request(plan, plan->saved->seized ? PTRACE_SEIZE : PTRACE_ATTACH, 0, 0);
    if (plan->saved->seized)
        request(plan, PTRACE_INTERRUPT, 0, 0);
    await_stop(plan, true);
    request(plan, PTRACE_SETOPTIONS, 0, plan->saved->options & ~(uint32_t)PTRACE_O_SUSPEND_SECCOMP);
}

void tracee_steps_call(const struct tracee_steps *plan, const uint64_t call[7])
{
    prepare_call(plan, call);
    run_to_stop(plan, PTRACE_SYSCALL, true);
    run_to_stop(plan, PTRACE_SYSCALL, true);
}

static void stop_at_signal(const struct tracee_steps *plan, int signal, bool collect)
{
    set_mask(plan, ~((uint64_t)1 << (unsigned)(signal - 1) % 64));
    prepare_call(plan, (uint64_t[7]){SYS_pause});
    send_signal(plan, signal);
    run_to_stop(plan, PTRACE_CONT, collect);
}

/* A call that a capture interrupted begins again, behind the entry that its tracer has seen already. */
static struct user_regs_struct registers_at_stop(const struct tracee_steps *plan)
{
    struct user_regs_struct r = plan->registers;
    if (plan->saved->stop == TRACEE_AT_ENTRY && plan->saved->resumed_by) {
        if ((int64_t)r.rax == -ERESTART_RESTARTBLOCK)
            r.orig_rax = SYS_restart_syscall;
        r.rax = (uint64_t)-ENOSYS;
    }
    return r;
}

void tracee_steps_stop(const struct tracee_steps *plan)
{
    const struct saved_tracee *saved = plan->saved;
    bool collect = !saved->uncollected;
    siginfo_t info;
    memcpy(&info, saved->signal_info, sizeof info);

    stop_at_signal(plan, SIGSTOP, true);
    prepare_call(plan, (uint64_t[7]){SYS_sched_yield});
    switch ((enum tracee_stop)saved->stop) {
    case TRACEE_AT_SIGNAL:
        /* Only a wait tells which signal was really sent. */
        if (!collect)
            stop_at_signal(plan, info.si_signo, false);
        request(plan, PTRACE_SETSIGINFO, 0, script_add(plan->script, &info, sizeof info));
        break;
    case TRACEE_AT_ENTRY:
        run_to_stop(plan, PTRACE_SYSCALL, collect);
        break;
    case TRACEE_AT_EMULATED_ENTRY:
        run_to_stop(plan, PTRACE_SYSEMU, collect);
        break;
    case TRACEE_AT_EXIT:
        run_to_stop(plan, PTRACE_SYSCALL, true);
        run_to_stop(plan, PTRACE_SYSCALL, collect);
        break;
    case TRACEE_AT_INTERRUPT:
        request(plan, PTRACE_INTERRUPT, 0, 0);
        run_to_stop(plan, PTRACE_CONT, collect);
        break;
    }
    struct user_regs_struct registers = registers_at_stop(plan);
    set_registers(plan, &registers);
    set_mask(plan, plan->blocked_signals);
    if (saved->has_pending_stop)
        send_signal(plan, SIGSTOP);
    if (saved->has_pending_interrupt)
        request(plan, PTRACE_INTERRUPT, 0, 0);
}

/* The last one enables the addresses in the first four. */
void tracee_steps_set_debug_registers(const struct tracee_steps *plan)
{
    for (size_t i = 0; i < DEBUG_REGISTER_COUNT; i++)
        if (plan->saved->debug_registers[i])
            request(plan, PTRACE_POKEUSER, offsetof(struct user, u_debugreg) + i * sizeof(uint64_t),
                    plan->saved->debug_registers[i]);
}

void tracee_steps_resume(const struct saved_tracee *saved, struct buffer *steps)
{
    if (saved->resumed_by)
        add_checked_step(steps, STEP_MAY_FAIL, SYS_ptrace, saved->resumed_by, (uint64_t)saved->tid);
}

void tracee_steps_forget_signal(struct script *script, struct buffer *steps, uint64_t check)
{
    uint64_t set = (uint64_t)1 << (SIGCHLD - 1);
    uint64_t set_address = script_add(script, &set, sizeof set);
    add_checked_step(steps, check, SYS_rt_sigtimedwait, set_address, 0,
                     script_add(script, NULL, sizeof(struct timespec)), sizeof set);
}
