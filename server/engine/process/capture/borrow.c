#include "engine/process/capture/borrow.h"

#include "coppice/fs.h"
#include "engine/process/capture/tracing/tracing.h"
#include "engine/process/shared/kernel/maps.h"
#include "engine/process/shared/kernel/vdso.h"

#include <linux/audit.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#define SYSCALL_STOP (SIGTRAP | 0x80)
#define SECCOMP_STOP (SIGTRAP | PTRACE_EVENT_SECCOMP << 8)
/* More than a restorer makes between the stop of its process and its return. */
#define MAX_RESTORER_STOPS 64

/* Lets a task run until the given stop. */
static int run_until(struct capture *capture, struct task *task, int stop, struct error *err)
{
    if (task->tracee)
        return tracee_run(task->tracee, stop == SECCOMP_STOP, err);
    for (int signal = 0;;) {
        if (ptrace(stop == SYSCALL_STOP ? PTRACE_SYSCALL : PTRACE_CONT, task->tid, 0, signal) < 0)
            return error_errno(err, "run its probe");
        int status = freezer_await(&capture->freezer, task, err);
        if (status < 0 || status >> 8 == stop)
            return status < 0 ? status : 0;
        /* SIGSTOP cannot be blocked. Once passed on, it takes effect when the task is let go. */
        bool is_signal = status >> 16 == 0;
        if (is_signal && WSTOPSIG(status) != SIGSTOP)
            return error_set(err, EFAULT, "its probe got signal %d", WSTOPSIG(status));
        signal = is_signal ? SIGSTOP : 0;
        task->job_stopped |= is_signal;
        /* This is how a SIGCONT shows that came after the task was frozen. */
        if (status >> 16 == PTRACE_EVENT_STOP && WSTOPSIG(status) == SIGTRAP)
            task->job_stopped = false;
    }
}

static int take_over(struct task *task, const struct registers *registers, struct error *err)
{
    uint64_t all = UINT64_MAX;
    if (trace_request(PTRACE_SETSIGMASK, task->tid, sizeof all, &all) < 0 ||
        registers_set(task->tid, registers) < 0)
        return error_errno(err, "borrow a thread");
    return 0;
}

/* Takes a task from the entry of a call to the exit of this one instead. It must never be let go at an entry,
 * where the kernel would still write a result over its registers. */
static int finish_with_call(struct capture *capture, struct task *task, const uint64_t call[7],
                            struct error *err)
{
    struct registers registers = task->registers;
    registers_replace_call(&registers, call);
    int r = take_over(task, &registers, err);
    return r < 0 ? r : run_until(capture, task, SYSCALL_STOP, err);
}

/* Stops a task at the entry of its next call, which must be this one. A restartable sequence can lead it back
 * into the program, which must not get to make calls while its filters are suspended. */
static int run_to_call(struct capture *capture, struct task *task, const uint64_t call[7], struct error *err)
{
    struct __ptrace_syscall_info info = {0};
    while (info.op != PTRACE_SYSCALL_INFO_ENTRY) {
        if (run_until(capture, task, SYSCALL_STOP, err) < 0)
            return error_result(err);
        if (ptrace(PTRACE_GET_SYSCALL_INFO, task->tid, sizeof info, &info) < 0)
            return error_errno(err, "read its system call");
    }
    if (info.arch == AUDIT_ARCH_X86_64 && info.entry.nr == call[0] &&
        memcmp(info.entry.args, call + 1, sizeof info.entry.args) == 0)
        return 0;
    /* No call has this number, under either of the processor's conventions. */
    int r = finish_with_call(capture, task, (uint64_t[7]){UINT64_MAX}, err);
    return r < 0 ? r : refuse(err, "it ran code of its own during the capture");
}

static int map(struct capture *capture, struct task *task, bool has_filters, uint64_t vdso_address,
               uint64_t size, int protection, uint64_t *ret_address, struct error *err)
{
    struct vdso vdso = vdso_of_this_kernel();
    const char *instruction = memmem(vdso.bytes, vdso.size, SYSCALL_INSTRUCTION, sizeof SYSCALL_INSTRUCTION);
    if (!instruction || !vdso_address)
        return refuse(err, "it has no vDSO");

    const uint64_t call[7] = {SYS_mmap,    0, size, (uint64_t)protection, MAP_PRIVATE | MAP_ANONYMOUS,
                              (uint64_t)-1};
    struct registers registers = task->registers;
    registers_prepare_call(&registers, vdso_address + (uint64_t)(instruction - vdso.bytes), call);
    int r;
    if ((has_filters && (r = filters_suspend(task->tid, err)) < 0) ||
        (r = take_over(task, &registers, err)) < 0 ||
        (r = has_filters ? run_to_call(capture, task, call, err)
                         : run_until(capture, task, SYSCALL_STOP, err)) < 0 ||
        (r = run_until(capture, task, SYSCALL_STOP, err)) < 0)
        return r;
    if (registers_get(task->tid, &registers) < 0)
        return error_errno(err, "read its registers");
    int failure = registers_result(&registers) < 0 ? (int)-registers_result(&registers) : 0;
    if (failure == ENOMEM)
        return refuse(err, "its RLIMIT_AS, RLIMIT_DATA or number of mappings leaves no room for a capture");
    if (failure)
        return refuse(err, "it may not map the memory that a capture needs: %s", strerror(failure));
    *ret_address = (uint64_t)registers_result(&registers);
    return 0;
}

int borrow_to_map(struct capture *capture, struct task *task, uint64_t vdso_address, uint64_t size,
                  int protection, uint64_t *ret_address, struct error *err)
{
    scoped_buffer struct buffer status = {0};
    if (procfs_read(task->tid, "status", &status, err) < 0)
        return error_result(err);
    return map(capture, task, has_own_filters(capture, status.data), vdso_address, size, protection,
               ret_address, err);
}

int loan_begin(struct loan *loan, struct error *err)
{
    const struct subject *subject = loan->subject;
    uint64_t address;
    int r = map(loan->capture, subject->tasks.rows[0], subject->has_filters, subject->vdso_address,
                loan->size, PROT_READ | PROT_WRITE | PROT_EXEC, &address, err);
    if (r == 0)
        script_begin(&loan->script, address);
    return r;
}

int loan_install(struct loan *loan, struct error *err)
{
    const struct script *script = &loan->script;
    if (script->image.length > loan->size)
        return error_set(err, E2BIG, "its probe does not fit");
    if (pwrite_all(loan->subject->memory_fd, script->image.data, script->image.length, (off_t)script->base) <
        0)
        return error_set(err, ESRCH, "it was killed");
    return 0;
}

/* With no filter to end the script, it is followed call by call. */
static int step_through(struct loan *loan, struct task *task, uint64_t steps, struct error *err)
{
    int r = filters_suspend(task->tid, err);
    for (const struct step *step = script_at(&loan->script, steps); r == 0; step++)
        if ((r = run_to_call(loan->capture, task, step->call, err)) == 0 &&
            step->call[0] == SYS_return_to_tracer)
            break;
    return r;
}

int loan_run(struct loan *loan, struct task *task, uint64_t steps, struct error *err)
{
    struct registers registers = task->registers;
    registers_prepare_script(&registers, loan->script.base, steps);
    int r = take_over(task, &registers, err);
    if (r == 0)
        r = loan->subject->has_filters ? step_through(loan, task, steps, err)
                                       : run_until(loan->capture, task, SECCOMP_STOP, err);
    if (task != loan->subject->tasks.rows[0])
        return r < 0 ? r : finish_with_call(loan->capture, task, (uint64_t[7]){SYS_getpid}, err);
    /* The first thread's last call is the unmapping. */
    loan->is_at_end = r == 0;
    return r;
}

int loan_read(const struct loan *loan, uint64_t address, void *bytes, size_t size, struct error *err)
{
    if (pread_all(loan->subject->memory_fd, bytes, size, (off_t)address) < 0)
        return error_set(err, ESRCH, "it was killed");
    return 0;
}

int loan_end(struct loan *loan, struct error *err)
{
    struct task *leader = loan->subject->tasks.rows[0];
    uint64_t base = loan->script.base;
    int r = 0;
    if (!loan->is_at_end) {
        script_free(&loan->script);
        script_begin(&loan->script, base);
        struct step last = {{SYS_return_to_tracer}, STEP_MAY_FAIL};
        uint64_t steps = script_add(&loan->script, &last, sizeof last);
        if ((r = loan_install(loan, err)) == 0)
            r = loan_run(loan, leader, steps, err);
    }
    script_free(&loan->script);
    return r < 0 ? r
                 : finish_with_call(loan->capture, leader, (uint64_t[7]){SYS_munmap, base, loan->size}, err);
}

static int run_out_of(struct capture *capture, struct task *task, const struct maps_line *restorer,
                      struct error *err)
{
    for (int stops = 0;
         *registers_program_counter(&task->registers) - restorer->start < restorer->end - restorer->start;
         stops++) {
        int r = stops < MAX_RESTORER_STOPS ? run_until(capture, task, SYSCALL_STOP, err)
                                           : error_set(err, EAGAIN, "it is still being restored");
        if (r < 0)
            return r;
        if (registers_get(task->tid, &task->registers) < 0 ||
            ptrace(PTRACE_GETSIGMASK, task->tid, sizeof task->blocked_signals, &task->blocked_signals) < 0)
            return error_errno(err, "read its registers");
    }
    return 0;
}

int leave_restorer(struct capture *capture, struct subject *subject, struct error *err)
{
    scoped_buffer struct buffer maps = {0};
    int r = procfs_read(subject->pid, "maps", &maps, err);
    char *rest = maps.data;
    for (char *text; r == 0 && (text = strsep(&rest, "\n"));) {
        struct maps_line line;
        if (!maps_parse_line(text, &line) || strcmp(line.name, RESTORER_MAPPING) != 0)
            continue;
        /* The leader comes first, and the others wait for it. */
        table_for_each (task, subject->tasks)
            if (r == 0)
                r = run_out_of(capture, *task, &line, err);
    }
    return r;
}
