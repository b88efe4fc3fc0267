/* /proc/PID/timers has, for each timer: "ID: 1", "signal: 14/0000000000000000", "notify: signal/pid.123" and
 * "ClockID: 1". */
#include "engine/process/capture/capture.h"

#include <signal.h>
#include <string.h>

/* A restore reaches an ID by making and deleting a timer for each one below it. */
#define MAX_TIMER_ID 65535
#define CPU_CLOCK_OF_THREAD 4

static int32_t inner_tid(const struct capture *capture, const struct subject *subject, pid_t tid)
{
    struct range threads = capture->state.processes.rows[subject->row].threads;
    for (uint32_t i = 0; i < subject->tasks.count; i++)
        if (subject->tasks.rows[i]->tid == tid)
            return capture->state.threads.rows[threads.first + i].tid;
    return 0;
}

static int save_timer(struct capture *capture, const struct subject *subject, const char *text,
                      struct error *err)
{
    const char *notify = procfs_field(text, "notify");
    char *value;
    struct saved_timer timer = {
        .id = (int32_t)procfs_number(text, "ID", 10),
        .clock = (int32_t)procfs_number(text, "ClockID", 10),
        .signal = (int32_t)strtol(procfs_field(text, "signal"), &value, 10),
        .notification = strncmp(notify, "none", 4) == 0 ? SIGEV_NONE : SIGEV_SIGNAL,
    };
    timer.value = strtoull(value + (*value == '/'), NULL, 16);
    if (strncmp(notify, "signal/tid.", 11) == 0) {
        timer.tid = inner_tid(capture, subject, (pid_t)procfs_inline_number(notify, "tid.", 10));
        timer.notification = timer.tid ? SIGEV_THREAD_ID : SIGEV_NONE; /* its thread may have exited */
    }
    if (timer.id > MAX_TIMER_ID)
        return refuse(err, "it has created more than %d POSIX timers", MAX_TIMER_ID);
    if (timer.clock < 0 && timer.clock & CPU_CLOCK_OF_THREAD && subject->tasks.count > 1)
        return refuse(err, "a timer on one thread's processor time cannot be captured");
    *table_add(capture->state.timers) = timer;
    return 0;
}

static int compare_ids(const void *left, const void *right)
{
    return ((const struct saved_timer *)left)->id - ((const struct saved_timer *)right)->id;
}

int timers_save(struct capture *capture, const struct subject *subject, struct error *err)
{
    struct state *state = &capture->state;
    uint32_t first = state->timers.count;
    scoped_buffer struct buffer text = {0};
    int r = procfs_read(subject->pid, "timers", &text, err);
    for (const char *next = text.length ? text.data : NULL; r == 0 && next; next = strstr(next + 1, "\nID:"))
        r = save_timer(capture, subject, next, err);

    struct range timers = table_since(state->timers, first);
    if (timers.count)
        qsort(state->timers.rows + first, timers.count, sizeof *state->timers.rows, compare_ids);
    state->processes.rows[subject->row].timers = timers;
    return r;
}
