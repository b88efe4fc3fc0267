/* The kernel shows neither a tracee's options nor whether it was seized. But a child that is cloned with
 * CLONE_PTRACE inherits both. So the tracee clones a scout, which forks, execs and exits, and each event that
 * is reported stands for an option. The scout ends without a signal, and all of them share the tracee's
 * memory. */
#include "engine/process/capture/tracing/tracee.h"

#include <sched.h>
#include <string.h>
#include <sys/wait.h>

#define SHARING (CLONE_VM | CLONE_FILES | CLONE_FS)
#define PROGRAM "/proc/self/exe"

/* A child of vfork that nobody traces goes on from the first call, and must end by itself. */
static const uint8_t CODE[] = {0x0f, 0x05, 0xb8, SYS_exit, 0, 0, 0, 0x0f, 0x05};

struct survey {
    struct tracee *tracee;
    uint64_t code, program, arguments; /* addresses in the tracee */
    struct error *err;
};

static void note_stop(const struct survey *survey, int status)
{
    unsigned event = (unsigned)status >> 8;
    if (event && event <= PTRACE_EVENT_SECCOMP)
        survey->tracee->saved.options |= 1U << event;
    else if (status & 0x80)
        survey->tracee->saved.options |= PTRACE_O_TRACESYSGOOD;
}

/* Lets a dying task of the survey's past its last stop. It is left for its parent to reap. */
static void see_off(const struct survey *survey, int32_t tid)
{
    struct tracer *tracer = survey->tracee->tracer;
    struct driven_stop stop;
    while (drive_once(tracer, tid, NULL, 0, &stop, &(struct error){0}) == 0) {
        note_stop(survey, stop.status);
        proxy_call(tracer, (uint64_t[7]){SYS_ptrace, PTRACE_CONT, (uint64_t)tid});
    }
    proxy_call(tracer, (uint64_t[7]){SYS_waitid, P_PID, (uint64_t)tid, 0, WEXITED | __WALL});
}

static void kill_task(const struct survey *survey, int32_t tid)
{
    proxy_call(survey->tracee->tracer, (uint64_t[7]){SYS_tkill, (uint64_t)tid, SIGKILL});
    see_off(survey, tid);
}

/* Unlike a kill, this spares its process, and is sure to raise the event. */
static void end_task(const struct survey *survey, int32_t tid)
{
    struct registers registers = task_of(&survey->tracee->lender)->registers;
    registers_prepare_call(&registers, survey->code, (uint64_t[7]){SYS_exit});
    struct driven_stop stop;
    if (drive(survey->tracee, tid, &registers, &stop, &(struct error){0}) == 0)
        proxy_call(survey->tracee->tracer, (uint64_t[7]){SYS_ptrace, PTRACE_CONT, (uint64_t)tid});
    see_off(survey, tid);
}

static int await_birth(const struct survey *survey, int32_t tid)
{
    struct driven_stop stop;
    int r = drive_once(survey->tracee->tracer, tid, NULL, 0, &stop, survey->err);
    if (r == 0)
        survey->tracee->saved.seized = stop.status >> 8 == PTRACE_EVENT_STOP;
    return r;
}

static int make_call(const struct survey *survey, int32_t tid, const uint64_t call[7], int64_t *ret_result)
{
    struct registers registers = task_of(&survey->tracee->lender)->registers;
    registers_prepare_call(&registers, survey->code, call);
    struct driven_stop stop;
    int r = drive(survey->tracee, tid, &registers, &stop, survey->err);
    while (r == 0 && (r = drive(survey->tracee, tid, NULL, &stop, survey->err)) == 0) {
        note_stop(survey, stop.status);
        if (!(stop.status >> 8)) {
            *ret_result = registers_result(&stop.registers);
            break;
        }
        if (stop.status >> 8 == PTRACE_EVENT_VFORK && (r = await_birth(survey, (int32_t)stop.message)) == 0)
            kill_task(survey, (int32_t)stop.message);
    }
    return r;
}

static int make_child(const struct survey *survey, int32_t parent, uint64_t flags, int32_t *ret_child)
{
    int64_t child = 0;
    int r = make_call(survey, parent, (uint64_t[7]){SYS_clone, SHARING | flags}, &child);
    if (r == 0 && child <= 0)
        return refuse(survey->err,
                      "it is traced, and a limit leaves no room for the processes that a capture needs");
    *ret_child = (int32_t)child;
    return r == 0 && flags & CLONE_PTRACE ? await_birth(survey, *ret_child) : r;
}

static int reap(const struct survey *survey, int32_t parent, int32_t child)
{
    return make_call(survey, parent, (uint64_t[7]){SYS_wait4, (uint64_t)child, 0, __WALL}, &(int64_t){0});
}

/* Exec gives a process SIGCHLD as its last signal, so the scout leaves that to a child. */
static int send_scout(const struct survey *survey, int32_t scout)
{
    int32_t child;
    int r;
    if ((r = make_child(survey, scout, CLONE_VFORK | SIGCHLD, &child)) < 0 ||
        (r = reap(survey, scout, child)) < 0 ||
        (r = make_child(survey, scout, CLONE_PTRACE | SIGCHLD, &child)) < 0)
        return r;
    int64_t result = 0;
    r = make_call(survey, child, (uint64_t[7]){SYS_execve, survey->program, survey->arguments}, &result);
    kill_task(survey, child);
    if (r < 0 || (r = reap(survey, scout, child)) < 0)
        return r;
    return result < 0 ? refuse(survey->err, "it is traced, and cannot run " PROGRAM " as a capture needs")
                      : 0;
}

/* A tracer may run a job that is stopped, which stops again when it detaches. A new thread shows that, by
 * joining the stop. */
static int check_job(const struct survey *survey)
{
    struct tracee *tracee = survey->tracee;
    int32_t thread;
    int r = make_child(survey, tracee->saved.tid, CLONE_PTRACE | CLONE_THREAD | CLONE_SIGHAND, &thread);
    if (r < 0)
        return r;
    struct tracer *tracer = tracee->tracer;
    siginfo_t info = {0};
    if ((r = proxy_begin(tracer, survey->err)) == 0) {
        uint64_t answer = script_add(&tracer->loan.script, NULL, sizeof info);
        proxy_add(tracer, (uint64_t[7]){SYS_ptrace, PTRACE_GETSIGINFO, (uint64_t)thread, 0, answer});
        if ((r = proxy_run(tracer, survey->err)) == 0)
            memcpy(&info, script_at(&tracer->loan.script, answer), sizeof info);
    }
    end_task(survey, thread);
    bool is_stopped = info.si_signo != (tracee->saved.seized ? SIGTRAP : SIGSTOP);
    return r == 0 && is_stopped ? refuse_for_now(survey->err, STOPPED_JOB) : r;
}

static int run_survey(struct survey *survey, struct loan *loan)
{
    survey->code = script_add(&loan->script, CODE, sizeof CODE);
    survey->program = script_add(&loan->script, PROGRAM, sizeof PROGRAM);
    survey->arguments = script_add(&loan->script, (uint64_t[]){survey->program, 0}, sizeof(uint64_t[2]));
    int32_t tid = survey->tracee->saved.tid, scout;
    int r;
    if ((r = loan_install(loan, survey->err)) < 0 ||
        (r = make_call(survey, tid, (uint64_t[7]){SYS_return_to_tracer}, &(int64_t){0})) < 0 ||
        (r = check_job(survey)) < 0 || (r = make_child(survey, tid, CLONE_PTRACE, &scout)) < 0)
        return r;
    r = send_scout(survey, scout);
    end_task(survey, scout);
    int reaped = reap(survey, tid, scout);
    return r < 0 ? r : reaped;
}

int tracee_learn_options(struct tracee *tracee, struct error *err)
{
    struct loan loan;
    int r = lender_lend(&tracee->lender, &loan, PAGE_BYTES, err);
    if (r < 0)
        return r;
    r = run_survey(&(struct survey){.tracee = tracee, .err = err}, &loan);
    int ended = loan_end(&loan, r < 0 ? &(struct error){0} : err);
    return r < 0 ? r : ended;
}
