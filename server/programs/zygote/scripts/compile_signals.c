/* The steps for signals and timers. */
#include "programs/zygote/zygote.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>

/* A thread may queue any signal information for itself, and a leader for its process (tid 0). */
void compile_pending_signals(struct compiler *compiler, struct range signals, int32_t tid,
                             struct buffer *steps)
{
    uint64_t pid = (uint64_t)compile_pid(compiler, compiler->process->pid);
    range_for_each (signal, compiler->state->signals, signals) {
        siginfo_t info;
        memcpy(&info, signal->info, sizeof info);
        uint64_t address = script_add(&compiler->script, &info, sizeof info);
        if (tid)
            add_step(steps, SYS_rt_tgsigqueueinfo, pid, (uint64_t)compile_pid(compiler, tid),
                     (uint64_t)info.si_signo, address);
        else
            add_step(steps, SYS_rt_sigqueueinfo, pid, (uint64_t)info.si_signo, address);
    }
}

/* A stopped child stops again at the end of its script. Its parent takes what it had taken before: the
 * signal, and perhaps the status. */
static void await_stopped_children(struct compiler *compiler, struct buffer *steps)
{
    table_for_each (child, compiler->state->processes) {
        if (child->parent_pid != compiler->process->pid || child->state != PROCESS_STOPPED)
            continue;
        uint64_t child_signal = (uint64_t)1 << (SIGCHLD - 1);
        add_step(steps, SYS_waitid, P_PID, (uint64_t)compile_pid(compiler, child->pid), 0,
                 WSTOPPED | __WALL | (child->wait_status ? WNOWAIT : 0));
        add_checked_step(steps, STEP_MAY_FAIL, SYS_rt_sigtimedwait,
                         script_add(&compiler->script, &child_signal, sizeof child_signal), 0,
                         script_add(&compiler->script, NULL, sizeof(struct timespec)), sizeof child_signal);
    }
}

void compile_signals(struct compiler *compiler, struct buffer *steps)
{
    const struct saved_process *process = compiler->process;
    await_stopped_children(compiler, steps);
    for (uint64_t signal = 1; signal <= SIGNAL_COUNT; signal++) {
        const struct saved_action *action = &process->actions[signal - 1];
        if (action->handler || action->flags || action->mask)
            add_step(steps, SYS_rt_sigaction, signal, script_add(&compiler->script, action, sizeof *action),
                     0, sizeof action->mask);
    }
    compile_pending_signals(compiler, process->pending_signals, 0, steps);
}

/* Last, since the kernel notes who asked and under which number, and any traffic would raise a signal. */
void compile_recipients(struct compiler *compiler, struct buffer *steps)
{
    const struct state *state = compiler->state;
    range_for_each (descriptor, state->descriptors, compiler->process->descriptors) {
        const struct saved_file *file = &state->files.rows[descriptor->file];
        if (compiler->zygote->first_descriptors[descriptor->file] !=
            table_index(state->descriptors, descriptor))
            continue;
        uint64_t fd = (uint64_t)descriptor->fd;
        struct f_owner_ex owner = {.type = file->recipient.kind,
                                   .pid = compile_pid(compiler, file->recipient.id)};
        if (file->recipient.signal)
            add_step(steps, SYS_fcntl, fd, F_SETSIG, (uint64_t)file->recipient.signal);
        if (file->flags & O_ASYNC)
            add_step(steps, SYS_fcntl, fd, F_SETFL, file->flags);
        if (file->flags & O_ASYNC || owner.pid)
            add_step(steps, SYS_fcntl, fd, F_SETOWN_EX, script_add(&compiler->script, &owner, sizeof owner));
    }
}

static void create_timer(struct compiler *compiler, const struct saved_timer *timer, uint64_t id_address,
                         struct buffer *steps)
{
    struct sigevent event = {.sigev_value.sival_ptr = (void *)timer->value,
                             .sigev_signo = timer->signal,
                             .sigev_notify = timer->notification,
                             ._sigev_un._tid = compile_pid(compiler, timer->tid)};
    add_step(steps, SYS_timer_create, (uint64_t)timer->clock,
             script_add(&compiler->script, &event, sizeof event), id_address);
    add_step(steps, SYS_timer_settime, (uint64_t)timer->id, 0,
             script_add(&compiler->script, timer->setting, sizeof timer->setting));
}

void compile_timers(struct compiler *compiler, struct buffer *steps)
{
    const struct saved_process *process = compiler->process;
    for (uint64_t which = 0; which < ARRAY_LENGTH(process->interval_timers); which++) {
        int64_t timer[4];
        memcpy(timer, process->interval_timers[which], sizeof timer);
        /* While its signal is pending this timer shows no time left. The kernel arms it again on delivery. */
        if (which == ITIMER_REAL && !timer[2] && !timer[3])
            timer[2] = timer[0], timer[3] = timer[1];
        if (timer[2] || timer[3])
            add_step(steps, SYS_setitimer, which, script_add(&compiler->script, timer, sizeof timer));
    }

    /* The kernel numbers a process's timers in sequence. */
    uint64_t id_address = script_add(&compiler->script, NULL, sizeof(int32_t));
    uint16_t next_id = 0;
    range_for_each (timer, compiler->state->timers, process->timers) {
        for (; next_id < (uint16_t)timer->id; next_id++) {
            add_step(steps, SYS_timer_create, CLOCK_MONOTONIC, 0, id_address);
            add_step(steps, SYS_timer_delete, next_id);
        }
        create_timer(compiler, timer, id_address, steps);
        next_id++;
    }
}
