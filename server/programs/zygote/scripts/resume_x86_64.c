/* A thread returns into its program as from a signal handler: rt_sigreturn sets the registers, the signal
 * mask and the signal stack in one step. */
#include "coppice/memory.h"
#include "engine/process/shared/kernel/processor.h"
#include "programs/zygote/scripts/tracing.h"

#include <asm/prctl.h>
#include <signal.h>
#include <string.h>
#include <sys/user.h>
#include <ucontext.h>

#define SYSCALL_INSTRUCTION_BYTES 2
#define XSAVE_SOFTWARE_OFFSET 464
#define XSAVE_HEADER_OFFSET 512
#define XSAVE_MINIMUM_BYTES 576
#define USER_SEGMENTS (0x33 | (uint64_t)0x2b << 48)
#define FRAME_FLAGS 7 /* UC_FP_XSTATE | UC_SIGCONTEXT_SS | UC_STRICT_RESTORE_SS */

/* How this kernel describes extended state in a signal frame. It ignores the state under any other label. */
static struct _fpx_sw_bytes frame_label;

static void copy_label(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)info;
    memcpy(&frame_label, (char *)((ucontext_t *)context)->uc_mcontext.fpregs + XSAVE_SOFTWARE_OFFSET,
           sizeof frame_label);
}

int resume_prepare(struct error *err)
{
    struct sigaction action = {.sa_sigaction = copy_label, .sa_flags = SA_SIGINFO};
    sigset_t others;
    sigfillset(&others);
    sigdelset(&others, SIGUSR1);
    sigaction(SIGUSR1, &action, NULL);
    kill(getpid(), SIGUSR1);
    sigsuspend(&others);
    syscall(SYS_rt_sigaction, SIGUSR1, &(struct saved_action){0}, NULL, sizeof(uint64_t));
    if (frame_label.magic1 != FP_XSTATE_MAGIC1)
        return error_set(err, ENOTSUP, "the processor lacks XSAVE");
    return 0;
}

/* The handler of a pending signal that this thread will take as it resumes. */
static const struct saved_action *first_handler(const struct compiler *compiler,
                                                const struct saved_thread *thread, struct range signals,
                                                bool shared)
{
    range_for_each (signal, compiler->state->signals, signals) {
        int32_t number;
        memcpy(&number, signal->info, sizeof number);
        unsigned bit = (unsigned)(number - 1) % SIGNAL_COUNT;
        const struct saved_action *action = &compiler->process->actions[bit];
        bool taken_elsewhere = false;
        range_for_each (other, compiler->state->threads, compiler->process->threads)
            taken_elsewhere |= shared && other < thread && !(other->blocked_signals >> bit & 1);
        if (action->handler > (uintptr_t)SIG_IGN && !(thread->blocked_signals >> bit & 1) && !taken_elsewhere)
            return action;
    }
    return NULL;
}

/* Where the kernel wrote down how much of a sleep was left, sleep only that. */
static void shorten_sleep(struct user_regs_struct *registers)
{
    if (registers->orig_rax == SYS_nanosleep && registers->rsi)
        registers->rdi = registers->rsi;
    if (registers->orig_rax == SYS_clock_nanosleep && registers->r10)
        registers->rdx = registers->r10;
}

/* Does to an interrupted call what the kernel does when the source resumes. */
static void restart_system_call(struct user_regs_struct *registers, const struct saved_action *handler)
{
    long result = -(long)registers->rax;
    bool interrupted = result == ERESTARTSYS || result == ERESTARTNOINTR || result == ERESTARTNOHAND ||
                       result == ERESTART_RESTARTBLOCK;
    if ((long)registers->orig_rax < 0 || !interrupted)
        return;

    bool restarts =
        !handler || result == ERESTARTNOINTR || (result == ERESTARTSYS && handler->flags & SA_RESTART);
    if (!restarts || registers->orig_rax == SYS_restart_syscall) {
        registers->rax = (uint64_t)-EINTR;
        return;
    }
    if (result == ERESTART_RESTARTBLOCK)
        shorten_sleep(registers);
    registers->rax = registers->orig_rax;
    registers->rip -= SYSCALL_INSTRUCTION_BYTES;
}

static int add_extended_state(struct compiler *compiler, struct span span, uint64_t *ret_address)
{
    const char *saved = state_bytes(compiler->state, span);
    if (!saved || span.size < XSAVE_MINIMUM_BYTES)
        return error_set(compiler->err, EBADMSG, "its vector registers are missing");
    uint64_t in_use;
    memcpy(&in_use, saved + XSAVE_HEADER_OFFSET, sizeof in_use);
    if (in_use & ~frame_label.xstate_bv)
        return error_set(compiler->err, ENOTSUP, "it uses registers that this processor lacks");

    uint32_t end_mark = FP_XSTATE_MAGIC2;
    *ret_address = script_add(&compiler->script, NULL, frame_label.xstate_size + sizeof end_mark);
    char *area = script_at(&compiler->script, *ret_address);
    memcpy(area, saved, span.size < frame_label.xstate_size ? span.size : frame_label.xstate_size);
    memcpy(area + XSAVE_SOFTWARE_OFFSET, &frame_label, sizeof frame_label);
    memcpy(area + frame_label.xstate_size, &end_mark, sizeof end_mark);
    return 0;
}

uint64_t resume_stack_pointer(const struct state *state, const struct saved_thread *thread)
{
    const struct user_regs_struct *saved = state_record(state, thread->registers, sizeof *saved);
    return saved ? saved->rsp : 0;
}

int compile_resume(struct compiler *compiler, const struct saved_thread *thread, struct buffer *steps)
{
    const struct user_regs_struct *saved = state_record(compiler->state, thread->registers, sizeof *saved);
    if (!saved)
        return error_set(compiler->err, EBADMSG, "its registers are missing");
    uint64_t extended_state;
    int result = add_extended_state(compiler, thread->extended_registers, &extended_state);
    if (result < 0)
        return result;

    struct user_regs_struct r = *saved;
    const struct saved_action *handler = first_handler(compiler, thread, thread->pending_signals, false);
    restart_system_call(
        &r, handler ? handler : first_handler(compiler, thread, compiler->process->pending_signals, true));

    ucontext_t frame = {.uc_flags = FRAME_FLAGS, .uc_mcontext.fpregs = (fpregset_t)extended_state};
    const uint64_t general[NGREG] = {
        [REG_R8] = r.r8,
        [REG_R9] = r.r9,
        [REG_R10] = r.r10,
        [REG_R11] = r.r11,
        [REG_R12] = r.r12,
        [REG_R13] = r.r13,
        [REG_R14] = r.r14,
        [REG_R15] = r.r15,
        [REG_RDI] = r.rdi,
        [REG_RSI] = r.rsi,
        [REG_RBP] = r.rbp,
        [REG_RBX] = r.rbx,
        [REG_RDX] = r.rdx,
        [REG_RAX] = r.rax,
        [REG_RCX] = r.rcx,
        [REG_RSP] = r.rsp,
        [REG_RIP] = r.rip,
        [REG_EFL] = r.eflags,
        [REG_CSGSFS] = r.cs | r.ss << 48,
    };
    memcpy(frame.uc_mcontext.gregs, general, sizeof general);
    memcpy(&frame.uc_stack, thread->signal_stack, sizeof frame.uc_stack);
    frame.uc_stack.ss_flags &= ~SS_ONSTACK;
    memcpy(&frame.uc_sigmask, &thread->blocked_signals, sizeof thread->blocked_signals);

    add_step(steps, SYS_arch_prctl, ARCH_SET_FS, r.fs_base);
    if (r.gs_base)
        add_step(steps, SYS_arch_prctl, ARCH_SET_GS, r.gs_base);
    /* From here on the kernel may jump to an address in the program's memory, so this waits until no thread
     * has a restore's capabilities. */
    if (thread->rseq_address)
        add_step(steps, SYS_rseq, thread->rseq_address, thread->rseq_size, 0, thread->rseq_signature);
    add_step(steps, SYS_rt_sigreturn);
    buffer_append(steps, &frame, sizeof frame);
    return 0;
}

int compile_parking(struct compiler *compiler, const struct saved_thread *thread, uint64_t next,
                    struct buffer *steps)
{
    uint64_t extended_state;
    int r = add_extended_state(compiler, thread->extended_registers, &extended_state);
    if (r < 0)
        return r;
    ucontext_t frame = {.uc_flags = FRAME_FLAGS, .uc_mcontext.fpregs = (fpregset_t)extended_state};
    const uint64_t general[NGREG] = {[REG_RIP] = compiler->script.base,
                                     [REG_RSP] = next,
                                     [REG_R12] = (uint64_t)compiler->zygote->report_fd,
                                     [REG_CSGSFS] = USER_SEGMENTS};
    memcpy(frame.uc_mcontext.gregs, general, sizeof general);
    memcpy(&frame.uc_stack, thread->signal_stack, sizeof frame.uc_stack);
    frame.uc_stack.ss_flags &= ~SS_ONSTACK;
    memset(&frame.uc_sigmask, 0xff, sizeof frame.uc_sigmask);
    add_step(steps, SYS_rt_sigreturn);
    buffer_append(steps, &frame, sizeof frame);
    return 0;
}

/* The kernel restarts a tracee's call itself, but has no record of a sleep in a child. */
int resume_registers_of_tracee(struct compiler *compiler, const struct saved_thread *thread,
                               struct user_regs_struct *ret)
{
    const struct user_regs_struct *saved = state_record(compiler->state, thread->registers, sizeof *saved);
    if (!saved)
        return error_set(compiler->err, EBADMSG, "the registers of its tracee are missing");
    *ret = *saved;
    if ((long)ret->orig_rax >= 0 && (long)ret->rax == -ERESTART_RESTARTBLOCK) {
        shorten_sleep(ret);
        ret->rax = (uint64_t)-ERESTARTNOHAND;
    }
    return 0;
}
