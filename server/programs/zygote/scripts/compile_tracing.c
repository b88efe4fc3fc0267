/* How the scripts end in a sandbox with tracers: see tracing.h. */
#include "engine/process/shared/kernel/processor.h"
#include "engine/process/shared/tracee_steps.h"
#include "programs/zygote/scripts/tracing.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

/* As many as a capture takes. They are searched one by one. */
#define MAX_TRACEES 8192

static bool is_traced(const struct state *state, const struct saved_thread *thread)
{
    table_for_each (tracee, state->tracees)
        if (thread && tracee->tid == thread->tid)
            return true;
    return false;
}

static const struct saved_tracee *first_tracee_of(const struct state *state, int32_t tid)
{
    table_for_each (tracee, state->tracees)
        if (tracee->tracer_tid == tid)
            return tracee;
    return NULL;
}

uint32_t count_tracers(const struct state *state)
{
    uint32_t count = 0;
    struct range bounded = {0, MIN(state->tracees.count, MAX_TRACEES)};
    range_for_each (tracee, state->tracees, bounded)
        count += first_tracee_of(state, tracee->tracer_tid) == tracee;
    return count;
}

static const struct saved_thread *find_thread(const struct state *state, int32_t tid, uint32_t *ret_process)
{
    table_for_each (process, state->processes)
        range_for_each (thread, state->threads, process->threads)
            if (thread->tid == tid) {
                *ret_process = table_index(state->processes, process);
                return thread;
            }
    return NULL;
}

/* The interpreter lies at the start of every script, and the instruction takes two bytes. */
static uint64_t find_call_instruction(const struct process_plan *plan)
{
    return plan->arena.start + processor_script_call_end() - 2;
}

static int compile_attachment(struct compiler *compiler, const struct saved_tracee *tracee,
                              struct buffer *steps)
{
    uint32_t process;
    const struct saved_thread *thread = find_thread(compiler->state, tracee->tid, &process);
    if (!thread || tracee->stop > TRACEE_AT_INTERRUPT)
        return error_set(compiler->err, EBADMSG, "the record of its tracee %d is damaged", tracee->tid);
    struct tracee_steps plan = {.script = &compiler->script,
                                .steps = steps,
                                .check = STEP_MUST_SUCCEED,
                                .saved = tracee,
                                .blocked_signals = thread->blocked_signals,
                                .instruction = find_call_instruction(&compiler->zygote->plans[process])};
    int r = resume_registers_of_tracee(compiler, thread, &plan.registers);
    if (r < 0)
        return r;
    tracee_steps_attach(&plan);
    if (thread->rseq_address)
        tracee_steps_call(&plan, (uint64_t[7]){SYS_rseq, thread->rseq_address, thread->rseq_size, 0,
                                               thread->rseq_signature});
    tracee_steps_stop(&plan);
    tracee_steps_set_debug_registers(&plan);
    return 0;
}

static bool has_child_signal(const struct state *state, struct range signals)
{
    range_for_each (signal, state->signals, signals)
        if (memcmp(signal->info, &(int32_t){SIGCHLD}, sizeof(int32_t)) == 0)
            return true;
    return false;
}

static void report_to(struct compiler *compiler, int fd, struct buffer *steps)
{
    add_step(steps, SYS_write, (uint64_t)fd, script_add(&compiler->script, NULL, sizeof(struct step_report)),
             sizeof(struct step_report));
}

static int compile_attaching(struct compiler *compiler, const struct saved_thread *tracer,
                             struct buffer *steps)
{
    const struct zygote *zygote = compiler->zygote;
    add_step(steps, SYS_recvfrom, (uint64_t)zygote->release_fd, script_add(&compiler->script, NULL, 1), 1,
             MSG_PEEK);
    /* That is where a step reports its failure. */
    add_checked_step(steps, STEP_MAY_FAIL, SYS_dup3, (uint64_t)zygote->release_fd,
                     (uint64_t)zygote->report_fd);
    table_for_each (tracee, compiler->state->tracees) {
        int r = tracee->tracer_tid == tracer->tid ? compile_attachment(compiler, tracee, steps) : 0;
        if (r < 0)
            return r;
    }
    if (!has_child_signal(compiler->state, compiler->process->pending_signals) &&
        !has_child_signal(compiler->state, tracer->pending_signals))
        tracee_steps_forget_signal(&compiler->script, steps, STEP_MAY_FAIL);
    report_to(compiler, zygote->release_fd, steps);
    return 0;
}

/* The first that is not traced. NULL if there is none, or if the leader is about to exit and does it. */
static const struct saved_thread *thread_that_releases(const struct compiler *compiler)
{
    range_for_each (thread, compiler->state->threads, compiler->process->threads)
        if (!compiler->process->leader_has_exited && !is_traced(compiler->state, thread))
            return thread;
    return NULL;
}

static void compile_readiness(struct compiler *compiler, struct traced_ending ending, struct buffer *steps)
{
    if (ending.ready) {
        raise_flag(steps, ending.ready);
        return;
    }
    if (ending.thread && !thread_that_releases(compiler))
        add_step(steps, SYS_close, (uint64_t)compiler->zygote->release_fd);
    report_to(compiler, compiler->zygote->report_fd, steps);
    add_step(steps, SYS_close, (uint64_t)compiler->zygote->report_fd);
    if (compiler->process->state == PROCESS_STOPPED)
        add_step(steps, SYS_kill, (uint64_t)compile_pid(compiler, compiler->process->pid), SIGSTOP);
}

static int compile_tracee(struct compiler *compiler, struct traced_ending ending, struct buffer *steps)
{
    scoped_buffer struct buffer parked = {0};
    compile_readiness(compiler, ending, &parked);
    add_step(&parked, SYS_pause);
    return compile_parking(compiler, ending.thread, script_add(&compiler->script, parked.data, parked.length),
                           steps);
}

static void compile_release(struct compiler *compiler, uint64_t released, struct buffer *steps)
{
    struct pollfd hang_up = {.fd = compiler->zygote->release_fd};
    add_step(steps, SYS_ppoll, script_add(&compiler->script, &hang_up, sizeof hang_up), 1);
    add_step(steps, SYS_close, (uint64_t)compiler->zygote->release_fd);
    add_checked_step(steps, STEP_MAY_FAIL, SYS_close, (uint64_t)compiler->zygote->report_fd);
    raise_flag(steps, released);
}

int compile_traced_ending(struct compiler *compiler, struct traced_ending ending, struct buffer *steps)
{
    const struct saved_thread *thread = ending.thread;
    if (compiler->state->tracees.count > MAX_TRACEES)
        return error_set(compiler->err, EBADMSG, "more than %d threads are traced", MAX_TRACEES);
    if (is_traced(compiler->state, thread))
        return compile_tracee(compiler, ending, steps);

    compile_readiness(compiler, ending, steps);
    if (thread && first_tracee_of(compiler->state, thread->tid) &&
        compile_attaching(compiler, thread, steps) < 0)
        return error_result(compiler->err);
    if (thread == thread_that_releases(compiler))
        compile_release(compiler, ending.released, steps);
    else
        await_flag(steps, ending.released);
    if (!thread) {
        add_step(steps, SYS_exit);
        return 0;
    }
    table_for_each (own, compiler->state->tracees)
        if (own->tracer_tid == thread->tid)
            tracee_steps_resume(own, steps);
    return compile_resume(compiler, thread, steps);
}

int compile_traced_leader(struct compiler *compiler, uint64_t released, struct buffer *steps,
                          struct process_plan *plan)
{
    const struct saved_process *process = compiler->process;
    const struct saved_thread *leader =
        process->leader_has_exited ? NULL : &compiler->state->threads.rows[process->threads.first];
    int r = compile_traced_ending(compiler, (struct traced_ending){.thread = leader, .released = released},
                                  steps);
    plan->first_step = script_add(&compiler->script, steps->data, steps->length);
    return r;
}
