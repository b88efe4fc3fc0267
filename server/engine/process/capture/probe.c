/* Borrows a frozen process's threads to run a script in a scratch mapping. The script writes its answers into
 * copies of the saved records, which are then read back. The freezer restores the registers afterwards. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/capture/capture.h"
#include "engine/process/shared/script.h"

#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#define SCRATCH_BYTES (32 * KIB)
#define SCRATCH_BYTES_PER_THREAD (2 * KIB)
#define SYSCALL_STOP (SIGTRAP | 0x80)
#define SECCOMP_STOP (SIGTRAP | PTRACE_EVENT_SECCOMP << 8)

/* Results that a call returns, and so take a whole register. */
struct process_answers {
    struct saved_process saved;
    int64_t dumpable, huge_pages_disabled, twin_pid;
};

struct thread_answers {
    struct saved_thread saved;
    int64_t secure_bits, personality;
};

struct probe {
    struct capture *capture;
    struct subject *subject;
    struct script script;
    uint64_t size;
    uint64_t process_answers, thread_answers; /* addresses */
};

#define PROCESS_FIELD(probe, field) ((probe)->process_answers + offsetof(struct process_answers, field))
#define THREAD_FIELD(answers, field) ((answers) + offsetof(struct thread_answers, field))

/* Lets a task run until the given stop. */
static int run_until(struct probe *probe, struct task *task, int stop, struct error *err)
{
    for (int signal = 0;;) {
        if (ptrace(stop == SYSCALL_STOP ? PTRACE_SYSCALL : PTRACE_CONT, task->tid, 0, signal) < 0)
            return error_errno(err, "run its probe");
        int status = freezer_await(&probe->capture->freezer, task, err);
        if (status < 0 || status >> 8 == stop)
            return status < 0 ? status : 0;
        /* SIGSTOP cannot be blocked. Once passed on, it takes effect when the task is let go. */
        bool is_signal = status >> 16 == 0;
        if (is_signal && WSTOPSIG(status) != SIGSTOP)
            return error_set(err, EFAULT, "its probe got signal %d", WSTOPSIG(status));
        signal = is_signal ? SIGSTOP : 0;
        task->job_stopped |= is_signal;
    }
}

static int borrow(struct task *task, const struct registers *registers, struct error *err)
{
    uint64_t all = UINT64_MAX;
    if (ptrace(PTRACE_SETSIGMASK, task->tid, sizeof all, &all) < 0 || registers_set(task->tid, registers) < 0)
        return error_errno(err, "borrow a thread");
    return 0;
}

static int map_scratch(struct probe *probe, struct error *err)
{
    struct task *leader = probe->subject->tasks.rows[0];
    ssize_t offset = vdso_find(SYSCALL_INSTRUCTION, sizeof SYSCALL_INSTRUCTION);
    if (offset < 0 || !probe->subject->vdso_address)
        return refuse(err, "it has no vDSO");

    probe->size = SCRATCH_BYTES + SCRATCH_BYTES_PER_THREAD * probe->subject->tasks.count;
    struct registers registers = leader->registers;
    registers_prepare_call(&registers, probe->subject->vdso_address + (uint64_t)offset,
                           (uint64_t[7]){SYS_mmap, 0, probe->size, PROT_READ | PROT_WRITE | PROT_EXEC,
                                         MAP_PRIVATE | MAP_ANONYMOUS, (uint64_t)-1});
    int r;
    if ((r = borrow(leader, &registers, err)) < 0 || (r = run_until(probe, leader, SYSCALL_STOP, err)) < 0 ||
        (r = run_until(probe, leader, SYSCALL_STOP, err)) < 0)
        return r;
    if (registers_get(leader->tid, &registers) < 0)
        return error_errno(err, "read its registers");
    if (registers_result(&registers) < 0) {
        errno = (int)-registers_result(&registers);
        return error_errno(err, "map a scratch area in it");
    }
    script_begin(&probe->script, (uint64_t)registers_result(&registers));
    return 0;
}

/* Every script ends at the entry of a call, which the last one turns into the unmapping. */
static int run_steps(struct probe *probe, struct task *task, uint64_t steps, struct error *err)
{
    struct registers registers = task->registers;
    registers_prepare_script(&registers, probe->script.base, steps);
    int r = borrow(task, &registers, err);
    return r < 0 ? r : run_until(probe, task, SECCOMP_STOP, err);
}

static int finish_with_call(struct probe *probe, struct task *task, const uint64_t call[7], struct error *err)
{
    struct registers registers = task->registers;
    registers_replace_call(&registers, call);
    int r = borrow(task, &registers, err);
    return r < 0 ? r : run_until(probe, task, SYSCALL_STOP, err);
}

#define ask(steps, ...) add_checked_step(steps, STEP_MAY_FAIL, __VA_ARGS__)

static void ask_thread(uint64_t answers, struct buffer *steps)
{
    ask(steps, SYS_sigaltstack, 0, THREAD_FIELD(answers, saved.signal_stack));
    ask(steps, SYS_prctl, PR_GET_TID_ADDRESS, THREAD_FIELD(answers, saved.clear_tid_address));
    ask(steps, SYS_prctl, PR_GET_PDEATHSIG, THREAD_FIELD(answers, saved.parent_death_signal));
    ask(steps, SYS_prctl, PR_GET_NAME, THREAD_FIELD(answers, saved.name));
    add_checked_step(steps, THREAD_FIELD(answers, saved.timer_slack_ns), SYS_prctl, PR_GET_TIMERSLACK);
    add_checked_step(steps, THREAD_FIELD(answers, secure_bits), SYS_prctl, PR_GET_SECUREBITS);
    add_checked_step(steps, THREAD_FIELD(answers, personality), SYS_personality, UINT32_MAX);
}

static void ask_process(const struct probe *probe, struct buffer *steps)
{
    for (uint64_t i = 0; i < SIGNAL_COUNT; i++)
        ask(steps, SYS_rt_sigaction, i + 1, 0,
            PROCESS_FIELD(probe, saved.actions) + i * sizeof(struct saved_action), sizeof(uint64_t));
    for (uint64_t i = 0; i < LIMIT_COUNT; i++)
        ask(steps, SYS_prlimit64, 0, i, 0, PROCESS_FIELD(probe, saved.limits) + i * sizeof(uint64_t[2]));
    for (uint64_t i = 0; i < 3; i++)
        ask(steps, SYS_getitimer, i, PROCESS_FIELD(probe, saved.interval_timers) + i * sizeof(int64_t[4]));
    ask(steps, SYS_prctl, PR_GET_CHILD_SUBREAPER, PROCESS_FIELD(probe, saved.subreaper));
    add_checked_step(steps, PROCESS_FIELD(probe, saved.layout[5]), SYS_brk, 0);
    add_checked_step(steps, PROCESS_FIELD(probe, dumpable), SYS_prctl, PR_GET_DUMPABLE);
    add_checked_step(steps, PROCESS_FIELD(probe, huge_pages_disabled), SYS_prctl, PR_GET_THP_DISABLE);
}

static uint64_t place(struct probe *probe, struct buffer *steps)
{
    uint64_t address = script_add(&probe->script, steps->data, steps->length);
    buffer_clear(steps);
    return address;
}

/* The twin is a grandchild by way of a go-between that drops the descriptors and the session, and exits
 * without a signal. So the source is left with no child to notice, and the twin goes to the agent. */
static uint64_t add_twin_steps(struct probe *probe)
{
    scoped_buffer struct buffer steps = {0};
    ask(&steps, SYS_prctl, PR_SET_DUMPABLE, 0);
    ask(&steps, SYS_prctl, PR_SET_NAME, script_add(&probe->script, "coppice-twin", sizeof "coppice-twin"));
    ask(&steps, SYS_pause);
    ask(&steps, SYS_exit);
    uint64_t twin = place(probe, &steps);

    ask(&steps, SYS_close_range, 0, UINT_MAX, CLOSE_RANGE_UNSHARE);
    ask(&steps, SYS_setsid);
    ask(&steps, SYS_clone, CLONE_PARENT_SETTID, twin, PROCESS_FIELD(probe, twin_pid));
    ask(&steps, SYS_exit);
    uint64_t go_between = place(probe, &steps);

    /* The kernel writes the go-between's PID into the next step, where nobody's stands until then. */
    uint64_t here = probe->script.base + probe->script.image.length;
    ask(&steps, SYS_clone, CLONE_VM | CLONE_FILES | CLONE_VFORK | CLONE_PARENT_SETTID, go_between,
        here + sizeof(struct step) + offsetof(struct step, call[1]));
    ask(&steps, SYS_wait4, INT_MAX, 0, __WALL);
    ask(&steps, SYS_return_to_tracer);
    return place(probe, &steps);
}

static int read_answers(const struct probe *probe, uint64_t address, void *answers, size_t size,
                        struct error *err)
{
    if (pread_all(probe->subject->memory_fd, answers, size, (off_t)address) < 0)
        return error_set(err, ESRCH, "it was killed");
    return 0;
}

/* Only the fields that were asked for are taken, since the sandbox could have written anything there. */
static int take_answers(struct probe *probe, struct error *err)
{
    struct state *state = &probe->capture->state;
    struct saved_process *process = &state->processes.rows[probe->subject->row];
    struct process_answers answers;
    int r = read_answers(probe, probe->process_answers, &answers, sizeof answers, err);
    if (r < 0)
        return r;
    memcpy(process->actions, answers.saved.actions, sizeof process->actions);
    memcpy(process->limits, answers.saved.limits, sizeof process->limits);
    memcpy(process->interval_timers, answers.saved.interval_timers, sizeof process->interval_timers);
    process->subreaper = answers.saved.subreaper;
    process->layout[5] = answers.saved.layout[5];
    process->dumpable = (uint32_t)answers.dumpable;
    process->huge_pages_disabled = answers.huge_pages_disabled > 0;

    uint64_t address = probe->thread_answers;
    range_for_each (thread, state->threads, process->threads) {
        struct thread_answers own;
        if ((r = read_answers(probe, address, &own, sizeof own, err)) < 0)
            return r;
        address += sizeof own;
        memcpy(thread->signal_stack, own.saved.signal_stack, sizeof thread->signal_stack);
        memcpy(thread->name, own.saved.name, sizeof thread->name - 1);
        thread->clear_tid_address = own.saved.clear_tid_address;
        thread->parent_death_signal = own.saved.parent_death_signal;
        thread->timer_slack_ns = own.saved.timer_slack_ns;
        thread->credentials.secure_bits = (uint32_t)own.secure_bits;
        thread->personality = (uint32_t)own.personality;
    }
    return 0;
}

static int save_pending_signals(struct probe *probe, struct error *err)
{
    struct capture *capture = probe->capture;
    struct saved_process *process = &capture->state.processes.rows[probe->subject->row];
    struct task **task = probe->subject->tasks.rows;
    int r = signals_save(capture, probe->subject->pid, true, &process->pending_signals, err);
    range_for_each (thread, capture->state.threads, process->threads)
        if (r == 0)
            r = signals_save(capture, (*task++)->tid, false, &thread->pending_signals, err);
    return r;
}

/* A timer that fires between the reading of timers and of signals would be saved twice, or never. */
static int run_leader_until_steady(struct probe *probe, uint64_t steps, struct error *err)
{
    struct state *state = &probe->capture->state;
    uint32_t first = state->signals.count;
    int r = save_pending_signals(probe, err);
    for (uint32_t before = NO_ROW; r == 0 && before != state->signals.count;) {
        before = state->signals.count;
        state->signals.count = first;
        if ((r = run_steps(probe, probe->subject->tasks.rows[0], steps, err)) == 0)
            r = save_pending_signals(probe, err);
    }
    return r;
}

static int note_twin(struct probe *probe, bool *ret_twin, struct error *err)
{
    struct capture *capture = probe->capture;
    int32_t inner_pid;
    int r = read_answers(probe, PROCESS_FIELD(probe, twin_pid), &inner_pid, sizeof inner_pid, err);
    if (r < 0 || inner_pid <= 0)
        return r; /* over a limit, perhaps; the pages are copied during the pause instead */

    char name[48];
    snprintf(name, sizeof name, "task/%d/children", capture->sandbox->pid);
    scoped_buffer struct buffer children = {0}, status = {0};
    if ((r = procfs_read(capture->sandbox->pid, name, &children, err)) < 0)
        return r;
    /* The newest child comes last. */
    const char *last = children.length > 1 ? memrchr(children.data, ' ', children.length - 1) : NULL;
    pid_t pid = (pid_t)strtol(last ? last : children.data, NULL, 10);
    if (procfs_read(pid, "status", &status, err) < 0 || procfs_inner_id(status.data, "NSpid") != inner_pid)
        return error_set(err, ESRCH, "its twin was lost");
    *table_add(capture->twins) = (struct twin){pid, probe->subject->row};
    *ret_twin = true;
    return 0;
}

static int run_probe(struct probe *probe, bool want_twin, bool *ret_twin, struct error *err)
{
    struct subject *subject = probe->subject;
    probe->process_answers = script_add(&probe->script, NULL, sizeof(struct process_answers));
    probe->thread_answers =
        script_add(&probe->script, NULL, subject->tasks.count * sizeof(struct thread_answers));

    scoped_buffer struct buffer steps = {0};
    scoped_free uint64_t *start = xcalloc(subject->tasks.count, sizeof *start);
    for (uint32_t i = 0; i < subject->tasks.count; i++) {
        if (i == 0)
            ask_process(probe, &steps);
        ask_thread(probe->thread_answers + i * sizeof(struct thread_answers), &steps);
        ask(&steps, SYS_return_to_tracer);
        start[i] = place(probe, &steps);
    }
    uint64_t twin_steps = add_twin_steps(probe);
    if (pwrite_all(subject->memory_fd, probe->script.image.data, probe->script.image.length,
                   (off_t)probe->script.base) < 0)
        return error_errno(err, "write its probe");

    int r = 0;
    for (uint32_t i = 1; r == 0 && i < subject->tasks.count; i++)
        if ((r = run_steps(probe, subject->tasks.rows[i], start[i], err)) == 0)
            r = finish_with_call(probe, subject->tasks.rows[i], (uint64_t[7]){SYS_getpid}, err);
    if (r < 0 || (r = run_leader_until_steady(probe, start[0], err)) < 0 ||
        (r = take_answers(probe, err)) < 0)
        return r;

    if (!want_twin || probe->capture->state.processes.rows[subject->row].subreaper)
        return 0;
    r = run_steps(probe, subject->tasks.rows[0], twin_steps, err);
    return r < 0 ? r : note_twin(probe, ret_twin, err);
}

/* Works from any stop: at the end of a script, or after a failure anywhere. */
static int unmap_scratch(struct probe *probe, struct error *err)
{
    struct task *leader = probe->subject->tasks.rows[0];
    struct step last = {{SYS_return_to_tracer}, STEP_MAY_FAIL};
    uint64_t address = probe->script.base + probe->size - sizeof last;
    siginfo_t stop;
    bool at_script_end =
        ptrace(PTRACE_GETSIGINFO, leader->tid, 0, &stop) == 0 && stop.si_code == SECCOMP_STOP;
    if (!at_script_end && (pwrite_all(probe->subject->memory_fd, &last, sizeof last, (off_t)address) < 0 ||
                           run_steps(probe, leader, address, err) < 0))
        return error_set(err, ESRCH, "it was killed");
    return finish_with_call(probe, leader, (uint64_t[7]){SYS_munmap, probe->script.base, probe->size}, err);
}

int probe_process(struct capture *capture, struct subject *subject, bool want_twin, bool *ret_twin,
                  struct error *err)
{
    struct probe probe = {.capture = capture, .subject = subject};
    int r = map_scratch(&probe, err);
    if (r < 0)
        return r;
    r = run_probe(&probe, want_twin, ret_twin, err);
    int unmapped = unmap_scratch(&probe, r < 0 ? &(struct error){0} : err);
    script_free(&probe.script);
    return r < 0 ? r : unmapped;
}
