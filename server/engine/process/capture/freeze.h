/* Stops every task of a sandbox, except the agent, with ptrace. All calls but freezer_unblock belong to one
 * thread, which must exit afterwards: that lets go of any task that never stopped. */
#pragma once

#include "coppice/index.h"
#include "engine/process/capture/registers.h"
#include "engine/process/capture/sleeps.h"
#include "engine/process/shared/state/state.h"

#include <pthread.h>
#include <sys/types.h>

#define MAX_TASKS 8192

enum task_state {
    TASK_STOPPING,
    TASK_FROZEN,
    TASK_TRACED, /* by another: see tracing.h */
    TASK_ZOMBIE,
    TASK_GONE,
};

/* IDs are the host's. */
struct task {
    pid_t tid, pid;
    enum task_state state;
    bool job_stopped;
    unsigned vdso_stops;
    struct registers registers; /* as the task must get them back */
    uint64_t blocked_signals;
    struct sleep sleep;    /* the one that the freeze interrupted, if it had a timeout */
    struct tracee *tracee; /* NULL unless it is reached through its own tracer */
    bool keeps_result;     /* its call was not cut short by the capture */
    bool shows_result;     /* to its tracer, which is about to see the call end */
};

struct frozen_process {
    pid_t pid;
    pid_t tid;       /* a task to reach it through: its leader, unless that has exited before the others */
    uint32_t parent; /* a row of the same table; NO_ROW under the agent */
    struct range children;
    bool zombie;
    /* These are filled in by its parent's probe. */
    bool continued;
    int32_t wait_status; /* of a zombie */
};

struct freezer {
    pid_t agent_pid;
    pid_t thread_id, seizing_pid; /* for freezer_unblock */
    uint32_t traced_count;
    struct tracing *tracing;
    bool needed_cgroup; /* to halt a tracee */
    int64_t deadline_us;
    pthread_mutex_t tasks_lock; /* the tracer holds it except while it attaches */
    TABLE(struct task) tasks;
    struct index tasks_by_tid, tasks_by_pid;
    TABLE(struct frozen_process) processes; /* parents first */
};

/* -EAGAIN means that the tree changed in a way that a fresh attempt will get past. */
int freezer_freeze(struct freezer *freezer, struct error *err);
/* Gives every task its registers and signal mask back and lets it run. */
void freezer_thaw(struct freezer *freezer);
/* The same for the process of one task, and for that of its tracer, until the next freezer_freeze. */
void freezer_thaw_process(struct freezer *freezer, pid_t tid);
void freezer_free(struct freezer *freezer);
/* For another thread to call now and then. An attach waits for an exec, which waits until the tracer has
 * reaped the threads that it killed. */
void freezer_unblock(struct freezer *freezer, pthread_t thread);

/* NULL if it is gone, or was never seen. */
struct task *freezer_find(struct freezer *freezer, pid_t tid);
/* Waits for a task that was let run to stop again, and returns its wait status. */
int freezer_await(struct freezer *freezer, struct task *task, struct error *err);

/* "process 12 (python3)", by the PID inside the sandbox. */
struct process_label {
    char text[48];
};
struct process_label process_label(pid_t host_pid);
