/* What the parts of tracing.h share. IDs in `saved` are the sandbox's, and the others the host's. */
#pragma once

#include "engine/process/capture/borrow.h"
#include "engine/process/capture/tracing/tracing.h"

#include <signal.h>

/* What PTRACE_GETEVENTMSG gives at a system-call stop. */
#define ENTRY_MESSAGE 1
#define EXIT_MESSAGE 2
#define STOPPED_JOB "it is a stopped job and has a debugger or tracer attached"
#define SIGNAL_BIT(signal) ((uint64_t)1 << (unsigned)((signal)-1) % SIGNAL_COUNT)

/* One thread, as a loan wants it. */
struct lender {
    struct capture *capture;
    uint32_t row; /* among the freezer's tasks, which may move */
    struct task *task;
    struct subject subject;
};

struct tracer {
    struct lender lender;
    int32_t inner_tid;
    struct loan loan;
    bool is_lent;
    struct buffer steps;
    bool keeps_child_signal; /* none of the capture's making can be pending */
};

enum tracee_phase {
    TRACEE_UNSETTLED,
    TRACEE_ASLEEP,  /* in a call */
    TRACEE_BUSY,    /* it has used the processor for a while without stopping */
    TRACEE_HALTING, /* it will stop */
    TRACEE_STOPPED, /* at a stop that can be made again */
    TRACEE_TAKEN,   /* it has left that stop, and must be put back */
    TRACEE_LEFT,    /* as it is, for its tracer */
};

/* See tracee_lure_x86_64.c. */
struct lure {
    uint64_t counter, stack; /* the program's; no lure is laid if the first is 0 */
    uint64_t start, end;     /* the code that this tracee and others near it will run */
    struct buffer code;      /* what lay there, kept by the first of them */
    uint64_t stack_words[3];
};

struct tracee {
    struct lender lender;
    struct tracer *tracer;
    enum tracee_phase phase;
    struct saved_tracee saved;
    uint64_t instruction; /* one that makes a system call */
    bool was_running;
    bool awaits_own_stop, was_interrupted; /* by the capture's SIGSTOP, or its PTRACE_INTERRUPT */
    uint64_t first_run_ns, later_run_ns;
    struct lure lure;
    siginfo_t news; /* what a wait would tell its tracer */
};

struct tracing {
    struct capture *capture;
    TABLE(struct tracer) tracers;
    TABLE(struct tracee) tracees;
};

static inline struct task *task_of(const struct lender *lender)
{
    return &lender->capture->freezer.tasks.rows[lender->row];
}

/* "process 12 (python3): " and the reason, to be tried again. */
#define tracee_refuse(tracee, err, reason) \
    refuse_for_now(err, "%s: " reason, process_label(task_of(&(tracee)->lender)->pid).text)

/* tracer_proxy.c */
/* Again whenever the task may have called exec. */
int lender_open(struct lender *lender, struct error *err);
int lender_lend(struct lender *lender, struct loan *loan, uint64_t size, struct error *err);
/* Which tasks trace_request must reach through their tracers. Takes NULL. */
void proxy_serve(struct tracing *tracing);
/* Starts a batch: data goes into tracer->loan.script, and steps, none of which may be STEP_MUST_SUCCEED, into
 * tracer->steps. After proxy_run the script holds what they wrote. */
int proxy_begin(struct tracer *tracer, struct error *err);
int proxy_run(struct tracer *tracer, struct error *err);
/* Adds a step, and returns the address of its result. */
uint64_t proxy_add(struct tracer *tracer, const uint64_t call[7]);
int64_t proxy_result(const struct tracer *tracer, uint64_t address);
/* A batch of one call. Returns as the kernel does. */
int64_t proxy_call(struct tracer *tracer, const uint64_t call[7]);
/* Unmaps the batches' memory, until the next. */
int proxy_end(struct tracer *tracer, struct error *err);

/* tracee_drive.c: for a tracee, or any task that has come from it. */
struct driven_stop {
    int status; /* the signal, and above it the event */
    uint64_t message;
    struct registers registers;
};
/* Sets the registers unless they are NULL, resumes unless `request` is 0, and collects the next stop. */
int drive_once(struct tracer *tracer, int32_t tid, const struct registers *registers,
               enum __ptrace_request request, struct driven_stop *ret, struct error *err);
/* To the next system-call stop or event, past the stops that no mask holds back. */
int drive(struct tracee *tracee, int32_t tid, const struct registers *registers, struct driven_stop *ret,
          struct error *err);
/* From TRACEE_STOPPED to TRACEE_TAKEN. */
int tracee_take(struct tracee *tracee, struct error *err);

/* tracee_stop.c: reads a stop without changing it. Leads to TRACEE_STOPPED, or with an error to TRACEE_LEFT.
 */
int tracee_read_stop(struct tracee *tracee, struct error *err);
/* Sets `news`, whose PID is 0 if there is none. */
int tracee_read_news(struct tracee *tracee, struct error *err);

/* tracee_halt.c */
struct task_view {
    char state; /* 0 if it is gone */
    uint64_t pending, shared_pending, blocked;
};
struct task_view task_view(pid_t tid);
int tracees_look(struct tracing *tracing, struct error *err);
/* Even after an error, those that are TRACEE_STOPPED must be taken and put back. */
int tracees_halt(struct tracing *tracing, struct error *err);

/* tracee_lure_x86_64.c */
/* While nothing in their processes can run: for each tracee whose `lure.counter` is set, or it is cleared. */
void lures_lay(struct tracing *tracing);
/* Once it has stopped: gives it the registers that it had before. False if it had gone elsewhere. */
bool lure_undo(struct tracee *tracee);
void lures_remove(struct tracing *tracing);

/* tracee_options.c */
int tracee_learn_options(struct tracee *tracee, struct error *err);
