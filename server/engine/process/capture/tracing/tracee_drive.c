/* Runs a tracee through its tracer. The options must stay as they are, since PTRACE_O_EXITKILL could not be
 * set right again. So nothing relies on them, and a script is followed from one system-call stop to the next.
 */
#include "engine/process/capture/tracing/tracee.h"
#include "engine/process/shared/kernel/vdso.h"

#include <string.h>
#include <sys/wait.h>

int drive_once(struct tracer *tracer, int32_t tid, const struct registers *registers,
               enum __ptrace_request request, struct driven_stop *ret, struct error *err)
{
    struct script *script = &tracer->loan.script;
    int r = proxy_begin(tracer, err);
    if (r < 0)
        return r;
    uint64_t id = (uint64_t)tid, info = script_add(script, NULL, sizeof(siginfo_t));
    uint64_t message = script_add(script, NULL, sizeof ret->message);
    uint64_t general = script_add(script, registers, sizeof *registers);
    if (registers)
        proxy_add(tracer, (uint64_t[7]){SYS_ptrace, PTRACE_SETREGS, id, 0, general});
    if (request)
        proxy_add(tracer, (uint64_t[7]){SYS_ptrace, request, id});
    proxy_add(tracer, (uint64_t[7]){SYS_waitid, P_PID, id, info, WSTOPPED | __WALL});
    proxy_add(tracer, (uint64_t[7]){SYS_ptrace, PTRACE_GETEVENTMSG, id, 0, message});
    uint64_t result = proxy_add(tracer, (uint64_t[7]){SYS_ptrace, PTRACE_GETREGS, id, 0, general});
    if ((r = proxy_run(tracer, err)) < 0)
        return r;
    if (proxy_result(tracer, result) < 0)
        return error_set(err, ESRCH, "it was killed");
    ret->status = ((const siginfo_t *)script_at(script, info))->si_status;
    ret->message = (uint64_t)proxy_result(tracer, message);
    memcpy(&ret->registers, script_at(script, general), sizeof ret->registers);
    return 0;
}

int drive(struct tracee *tracee, int32_t tid, const struct registers *registers, struct driven_stop *ret,
          struct error *err)
{
    for (;; registers = NULL) {
        int r = drive_once(tracee->tracer, tid, registers, PTRACE_SYSCALL, ret, err);
        if (r < 0)
            return r;
        bool is_own = tid == tracee->saved.tid;
        if (ret->status >> 8 == PTRACE_EVENT_STOP) {
            tracee->saved.has_pending_interrupt |= is_own && !tracee->was_interrupted;
        } else if (ret->status == SIGSTOP) {
            tracee->saved.has_pending_stop |= is_own && !tracee->awaits_own_stop;
            tracee->awaits_own_stop = false;
        } else if (is_own && ret->status >> 8 == PTRACE_EVENT_EXIT) {
            return error_set(err, ESRCH, "it was killed");
        } else {
            return (ret->status & 0x7f) == SIGTRAP
                       ? 0
                       : error_set(err, EFAULT, "its probe got signal %d", ret->status);
        }
    }
}

static bool ends_script(const struct driven_stop *stop)
{
    uint64_t call[7];
    registers_get_call(&stop->registers, call);
    return stop->message == ENTRY_MESSAGE && call[0] == SYS_return_to_tracer;
}

int tracee_run(struct tracee *tracee, bool whole_script, struct error *err)
{
    struct driven_stop stop;
    int r;
    do
        r = drive(tracee, tracee->saved.tid, NULL, &stop, err);
    while (r == 0 && (stop.status >> 8 || (whole_script && !ends_script(&stop))));
    return r;
}

/* A call that PTRACE_SYSEMU stopped is skipped however the tracee is resumed, which shows in its result. */
static int leave_entry(struct tracee *tracee, struct error *err)
{
    struct saved_tracee *saved = &tracee->saved;
    struct registers registers = task_of(&tracee->lender)->registers;
    registers_replace_call(&registers, (uint64_t[7]){SYS_sched_yield});
    struct driven_stop stop;
    int r = drive(tracee, saved->tid, &registers, &stop, err);
    bool emulated = r == 0 && registers_result(&stop.registers) != 0;
    /* An entry that is resumed at this stage is a lure's, and the tracee was in its own code. */
    if (saved->resumed_by) {
        saved->stop = TRACEE_AT_SIGNAL;
        saved->resumed_by = emulated ? PTRACE_SYSEMU : PTRACE_SYSCALL;
    } else if (emulated) {
        saved->stop = TRACEE_AT_EMULATED_ENTRY;
    }
    return r;
}

int tracee_take(struct tracee *tracee, struct error *err)
{
    struct task *task = task_of(&tracee->lender);
    int r = lender_open(&tracee->lender, err);
    struct vdso vdso = vdso_of_this_kernel();
    const char *instruction = memmem(vdso.bytes, vdso.size, SYSCALL_INSTRUCTION, sizeof SYSCALL_INSTRUCTION);
    tracee->instruction = tracee->lender.subject.vdso_address + (uint64_t)(instruction - vdso.bytes);
    /* Running anywhere else would make the kernel forget that it was inside a restartable sequence. */
    if (r < 0 || (r = rseq_save(&tracee->lender.subject, task, &(struct saved_thread){0}, err)) < 0)
        return r;
    tracee->phase = TRACEE_TAKEN;
    uint64_t all = UINT64_MAX;
    if (trace_request(PTRACE_SETSIGMASK, task->tid, sizeof all, &all) < 0)
        return error_errno(err, "borrow a thread");
    if (tracee->saved.stop == TRACEE_AT_ENTRY && (r = leave_entry(tracee, err)) < 0)
        return r;

    /* On the way to this call it takes whatever stop is pending. */
    struct registers registers = task->registers;
    registers_prepare_call(&registers, tracee->instruction, (uint64_t[7]){SYS_sched_yield});
    struct driven_stop stop;
    r = drive(tracee, tracee->saved.tid, &registers, &stop, err);
    return r < 0 ? r : drive(tracee, tracee->saved.tid, NULL, &stop, err);
}
