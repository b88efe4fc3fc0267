/* Asks a frozen process for what only it can know. The script writes its answers into copies of the saved
 * records, which are then read back. */
#include "coppice/memory.h"
#include "engine/process/capture/borrow.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/kcmp.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/sem.h>
#include <sys/wait.h>

#define SCRATCH_BYTES (32 * KIB)
#define SCRATCH_BYTES_PER_THREAD (2 * KIB)
#define SCRATCH_BYTES_PER_TIMER 128
#define SCRATCH_BYTES_PER_SEMAPHORE 512
#define SCRATCH_BYTES_PER_CHILD 256
#define SCRATCH_BYTES_PER_TERMINAL 128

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
    struct loan loan;
    struct state *state;
    struct saved_process *process;
    size_t semaphore_count;                                                     /* those to ask about */
    uint64_t process_answers, thread_answers, timer_answers, semaphore_answers; /* addresses */
    size_t child_count, terminal_count;
    uint64_t child_answers, terminal_answers;
};

#define PROCESS_FIELD(probe, field) ((probe)->process_answers + offsetof(struct process_answers, field))
#define THREAD_FIELD(answers, field) ((answers) + offsetof(struct thread_answers, field))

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

    uint64_t answer = probe->timer_answers;
    range_for_each (timer, probe->state->timers, probe->process->timers) {
        ask(steps, SYS_timer_gettime, (uint64_t)timer->id, answer);
        answer += sizeof timer->setting;
    }
}

/* No call shows what SEM_UNDO owes a semaphore. But these operations, which are atomic and end in one that
 * must fail, overflow the debt first unless it is zero: downwards in the first list, upwards in the second.
 */
static void ask_semaphores(struct probe *probe, struct buffer *steps)
{
    enum {
        HALF = 16384
    };
    uint64_t answer = probe->semaphore_answers;
    table_for_each (set, probe->state->semaphore_sets) {
        const uint16_t *values = state_bytes(probe->state, set->values);
        for (unsigned short n = 0; probe->semaphore_count && n < set->values.size / sizeof(uint16_t); n++) {
            /* Each pair leaves the value as it was, by way of whichever side has room. */
            bool up_first = values[n] < HALF;
            struct sembuf lists[2][5];
            for (size_t i = 0; i < 4; i++) {
                bool up = (i % 2 == 0) == up_first;
                short amount = up ? HALF : -HALF, one_less = (short)(amount + (i < 2 ? 0 : up ? -1 : 1));
                lists[0][i] = (struct sembuf){n, amount, up ? SEM_UNDO : 0};
                lists[1][i] = (struct sembuf){n, one_less, up ? 0 : SEM_UNDO};
            }
            lists[0][4] = lists[1][4] = (struct sembuf){n, SHRT_MIN, IPC_NOWAIT};
            for (size_t i = 0; i < 2; i++, answer += sizeof(int64_t))
                add_checked_step(steps, answer, SYS_semop, (uint64_t)set->id,
                                 script_add(&probe->loan.script, lists[i], sizeof lists[i]),
                                 ARRAY_LENGTH(lists[i]));
        }
    }
}

static int check_semaphores(const struct probe *probe, struct error *err)
{
    scoped_free int64_t *results = xcalloc(2 * probe->semaphore_count, sizeof *results);
    int r = loan_read(&probe->loan, probe->semaphore_answers, results,
                      2 * probe->semaphore_count * sizeof *results, err);
    for (size_t i = 0; r == 0 && i < 2 * probe->semaphore_count; i++)
        if (results[i] == -ERANGE)
            return error_set(err, EAGAIN,
                             "a System V semaphore that is held with SEM_UNDO cannot be captured");
    return r;
}

static struct range children_of(const struct probe *probe)
{
    /* The agent has a saved row but no frozen one. */
    return probe->loan.capture->freezer.processes.rows[probe->loan.subject->row - 1].children;
}

/* Only a parent can see that a child was continued and that it has yet to collect the news. Some kernels show
 * nobody else how a child ended. */
static void ask_children(const struct probe *probe, struct buffer *steps)
{
    uint64_t answer = probe->child_answers;
    unsigned depth = pid_namespace_depth(probe->state, probe->process->namespaces[NAMESPACE_PID]);
    scoped_buffer struct buffer status = {0};
    range_for_each (child, probe->loan.capture->freezer.processes, children_of(probe)) {
        /* One that has died fails the attempt when its own turn comes. */
        if (procfs_read(child->pid, "status", &status, &(struct error){0}) == 0)
            ask(steps, SYS_waitid, P_PID, (uint64_t)procfs_nested_id(status.data, "NSpid", depth), answer,
                (child->zombie ? WEXITED : WCONTINUED) | WNOHANG | WNOWAIT | __WALL);
        answer += sizeof(siginfo_t);
    }
}

static int take_child_answers(const struct probe *probe, struct error *err)
{
    uint64_t answer = probe->child_answers;
    range_for_each (child, probe->loan.capture->freezer.processes, children_of(probe)) {
        siginfo_t info;
        if (loan_read(&probe->loan, answer, &info, sizeof info, err) < 0)
            return error_result(err);
        child->continued = info.si_code == CLD_CONTINUED;
        child->wait_status = info.si_code == CLD_EXITED
                                 ? W_EXITCODE(info.si_status & 0xff, 0)
                                 : (info.si_status & 0x7f) | (info.si_code == CLD_DUMPED ? WCOREFLAG : 0);
        answer += sizeof info;
    }
    return 0;
}

/* TIOCGPTPEER leaves O_CLOEXEC among a file's flags, and /proc then shows it for every descriptor of it. */
static bool may_only_seem_close_on_exec(const struct probe *probe, const struct saved_descriptor *descriptor)
{
    return descriptor->close_on_exec && probe->state->files.rows[descriptor->file].kind == FILE_TERMINAL;
}

static void ask_terminals(const struct probe *probe, struct buffer *steps)
{
    uint64_t answer = probe->terminal_answers;
    range_for_each (descriptor, probe->state->descriptors, probe->process->descriptors)
        if (may_only_seem_close_on_exec(probe, descriptor)) {
            add_checked_step(steps, answer, SYS_fcntl, (uint64_t)descriptor->fd, F_GETFD);
            answer += sizeof(int64_t);
        }
}

static int take_terminal_answers(const struct probe *probe, struct error *err)
{
    uint64_t answer = probe->terminal_answers;
    range_for_each (descriptor, probe->state->descriptors, probe->process->descriptors)
        if (may_only_seem_close_on_exec(probe, descriptor)) {
            int64_t flags;
            if (loan_read(&probe->loan, answer, &flags, sizeof flags, err) < 0)
                return error_result(err);
            descriptor->close_on_exec = flags == FD_CLOEXEC;
            answer += sizeof flags;
        }
    return 0;
}

static uint64_t place(struct probe *probe, struct buffer *steps)
{
    uint64_t address = script_add(&probe->loan.script, steps->data, steps->length);
    buffer_clear(steps);
    return address;
}

/* The twin is a grandchild by way of a go-between that drops the descriptors and the session, and exits
 * without a signal. So the source is left with no child to notice, and the twin goes to the agent. */
static uint64_t add_twin_steps(struct probe *probe)
{
    scoped_buffer struct buffer steps = {0};
    ask(&steps, SYS_prctl, PR_SET_DUMPABLE, 0);
    ask(&steps, SYS_prctl, PR_SET_NAME, script_add(&probe->loan.script, TWIN_NAME, sizeof TWIN_NAME));
    ask(&steps, SYS_pause);
    ask(&steps, SYS_exit);
    uint64_t twin = place(probe, &steps);

    ask(&steps, SYS_close_range, 0, UINT_MAX, CLOSE_RANGE_UNSHARE);
    ask(&steps, SYS_setsid);
    ask(&steps, SYS_clone, CLONE_PARENT_SETTID, twin, PROCESS_FIELD(probe, twin_pid));
    ask(&steps, SYS_exit);
    uint64_t go_between = place(probe, &steps);

    /* The kernel writes the go-between's PID into the next step, where nobody's stands until then. */
    uint64_t here = probe->loan.script.base + probe->loan.script.image.length;
    ask(&steps, SYS_clone, CLONE_VM | CLONE_FILES | CLONE_VFORK | CLONE_PARENT_SETTID | CLONE_UNTRACED,
        go_between, here + sizeof(struct step) + offsetof(struct step, call[1]));
    ask(&steps, SYS_wait4, INT_MAX, 0, __WALL);
    ask(&steps, SYS_return_to_tracer);
    return place(probe, &steps);
}

/* Only the fields that were asked for are taken, since the sandbox could have written anything there. */
static int take_answers(struct probe *probe, struct error *err)
{
    struct state *state = probe->state;
    struct saved_process *process = probe->process;
    struct process_answers answers;
    int r = loan_read(&probe->loan, probe->process_answers, &answers, sizeof answers, err);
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
        if ((r = loan_read(&probe->loan, address, &own, sizeof own, err)) < 0)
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
    address = probe->timer_answers;
    range_for_each (timer, state->timers, process->timers) {
        if ((r = loan_read(&probe->loan, address, timer->setting, sizeof timer->setting, err)) < 0)
            return r;
        address += sizeof timer->setting;
    }
    if ((r = take_child_answers(probe, err)) < 0 || (r = take_terminal_answers(probe, err)) < 0)
        return r;
    return check_semaphores(probe, err);
}

static int save_pending_signals(struct probe *probe, struct error *err)
{
    struct capture *capture = probe->loan.capture;
    struct saved_process *process = probe->process;
    struct task **task = probe->loan.subject->tasks.rows;
    int r = signals_save(capture, probe->loan.subject->pid, true, &process->pending_signals, err);
    range_for_each (thread, capture->state.threads, process->threads)
        if (r == 0)
            r = signals_save(capture, (*task++)->tid, false, &thread->pending_signals, err);
    return r;
}

/* A timer that fires between the reading of timers and of signals would be saved twice, or never. */
static int run_leader_until_steady(struct probe *probe, uint64_t steps, struct error *err)
{
    struct state *state = probe->state;
    uint32_t first = state->signals.count;
    int r = save_pending_signals(probe, err);
    for (uint32_t before = NO_ROW; r == 0 && before != state->signals.count;) {
        before = state->signals.count;
        state->signals.count = first;
        if ((r = loan_run(&probe->loan, probe->loan.subject->tasks.rows[0], steps, err)) == 0)
            r = save_pending_signals(probe, err);
    }
    return r;
}

static int make_twin(struct probe *probe, uint64_t steps, struct error *err)
{
    struct loan *loan = &probe->loan;
    int32_t inner_pid = 0;
    int r = loan_run(loan, loan->subject->tasks.rows[0], steps, err);
    if (r == 0)
        r = loan_read(loan, PROCESS_FIELD(probe, twin_pid), &inner_pid, sizeof inner_pid, err);
    /* Over a limit there is none, and the pages are copied during the pause instead. */
    return r == 0 && inner_pid > 0 ? twin_adopt(loan->capture, loan->subject, inner_pid, err) : r;
}

static int run_probe(struct probe *probe, bool want_twin, struct error *err)
{
    struct subject *subject = probe->loan.subject;
    struct script *script = &probe->loan.script;
    probe->process_answers = script_add(script, NULL, sizeof(struct process_answers));
    probe->thread_answers = script_add(script, NULL, subject->tasks.count * sizeof(struct thread_answers));
    probe->timer_answers = script_add(script, NULL, probe->process->timers.count * sizeof(int64_t[4]));
    probe->semaphore_answers = script_add(script, NULL, probe->semaphore_count * sizeof(int64_t[2]));
    probe->child_answers = script_add(script, NULL, probe->child_count * sizeof(siginfo_t));
    probe->terminal_answers = script_add(script, NULL, probe->terminal_count * sizeof(int64_t));

    scoped_buffer struct buffer steps = {0};
    scoped_free uint64_t *start = xcalloc(subject->tasks.count, sizeof *start);
    ask_process(probe, &steps);
    ask_semaphores(probe, &steps);
    ask_children(probe, &steps);
    ask_terminals(probe, &steps);
    for (uint32_t i = 0; i < subject->tasks.count; i++) {
        ask_thread(probe->thread_answers + i * sizeof(struct thread_answers), &steps);
        ask(&steps, SYS_return_to_tracer);
        start[i] = place(probe, &steps);
    }
    uint64_t twin_steps = add_twin_steps(probe);

    int r = loan_install(&probe->loan, err);
    for (uint32_t i = 1; r == 0 && i < subject->tasks.count; i++)
        r = loan_run(&probe->loan, subject->tasks.rows[i], start[i], err);
    if (r < 0 || (r = run_leader_until_steady(probe, start[0], err)) < 0 ||
        (r = take_answers(probe, err)) < 0)
        return r;
    return want_twin && !probe->process->subreaper ? make_twin(probe, twin_steps, err) : 0;
}

/* A process with no list of debts, like the agent, need not be asked. */
static size_t count_semaphores(const struct capture *capture, pid_t pid)
{
    size_t count = 0;
    table_for_each (set, capture->state.semaphore_sets)
        count += set->values.size / sizeof(uint16_t);
    return count && syscall(SYS_kcmp, pid, capture->sandbox->pid, KCMP_SYSVSEM, 0, 0) != 0 ? count : 0;
}

int probe_process(struct capture *capture, struct subject *subject, bool want_twin, struct error *err)
{
    struct probe probe = {.loan = {.capture = capture, .subject = subject},
                          .state = &capture->state,
                          .process = &capture->state.processes.rows[subject->row],
                          .semaphore_count = count_semaphores(capture, subject->pid)};
    probe.child_count = children_of(&probe).count;
    range_for_each (descriptor, capture->state.descriptors, probe.process->descriptors)
        probe.terminal_count += may_only_seem_close_on_exec(&probe, descriptor);
    probe.loan.size = SCRATCH_BYTES + SCRATCH_BYTES_PER_THREAD * subject->tasks.count +
                      SCRATCH_BYTES_PER_TIMER * (size_t)probe.process->timers.count +
                      SCRATCH_BYTES_PER_SEMAPHORE * probe.semaphore_count +
                      SCRATCH_BYTES_PER_CHILD * probe.child_count +
                      SCRATCH_BYTES_PER_TERMINAL * probe.terminal_count;
    int r = loan_begin(&probe.loan, err);
    if (r < 0)
        return r;
    r = run_probe(&probe, want_twin, err);
    int ended = loan_end(&probe.loan, r < 0 ? &(struct error){0} : err);
    return r < 0 ? r : ended;
}
