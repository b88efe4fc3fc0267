#include "engine/process/capture/sleeps.h"

#include "coppice/clock.h"
#include "engine/process/capture/registers.h"
#include "engine/process/shared/kernel/procfs.h"

#include <sched.h>
#include <string.h>

#define PROCESSOR_FIELD 39
/* The scheduler's clock is not slewed as the others are. */
#define MAX_SLEW_ONE_IN 1000

/* Lines are "NAME    :    VALUE". Times are in milliseconds with six decimals. */
static struct sleep read_scheduler(pid_t tid)
{
    scoped_buffer struct buffer text = {0};
    if (procfs_read(tid, "sched", &text, &(struct error){0}) < 0 || !text.length)
        return (struct sleep){0};
    /* The task's name comes before the rule, and may hold anything. */
    const char *rule = strstr(text.data, "----------------");
    const char *began = rule ? strstr(rule, "\nse.exec_start") : NULL;
    const char *switches = rule ? strstr(rule, "\nnr_voluntary_switches") : NULL;
    if (!began || !switches)
        return (struct sleep){0};
    return (struct sleep){.began_ns = (int64_t)(procfs_inline_number(began, ":", 10) * 1000000 +
                                                procfs_inline_number(strchr(began, ':'), ".", 10)),
                          .switches = procfs_inline_number(switches, ":", 10)};
}

struct sleep sleep_observe(pid_t tid)
{
    struct error ignored;
    scoped_buffer struct buffer text = {0};
    if (procfs_read(tid, "syscall", &text, &ignored) < 0 || !text.length)
        return (struct sleep){0};
    uint64_t call[7];
    char *next = text.data;
    for (size_t i = 0; i < ARRAY_LENGTH(call); i++)
        call[i] = strtoull(next, &next, 0);
    if (call_timeout(call).kind <= TIMEOUT_ENDLESS || procfs_read(tid, "stat", &text, &ignored) < 0)
        return (struct sleep){0};
    struct sleep sleep = read_scheduler(tid);
    sleep.processor = (int)procfs_stat_field(text.data, PROCESSOR_FIELD);
    return sleep;
}

/* Each processor has its own, which shows only in the record of a task that runs there. 0 on failure. */
static int64_t scheduler_clock_ns(int processor)
{
    cpu_set_t usual, there = {0};
    CPU_SET((size_t)processor, &there);
    if (sched_getaffinity(0, sizeof usual, &usual) < 0 || sched_setaffinity(0, sizeof there, &there) < 0)
        return 0;
    clock_ns(CLOCK_THREAD_CPUTIME_ID); /* brings the record up to date */
    int64_t now_ns = read_scheduler(gettid()).began_ns;
    sched_setaffinity(0, sizeof usual, &usual);
    return now_ns;
}

void sleep_settle(pid_t tid, struct sleep *sleep)
{
    /* With any switch besides its stop, it has woken since and this is another sleep. */
    if (sleep->began_ns && !sleep->is_settled && read_scheduler(tid).switches != sleep->switches + 1)
        sleep->began_ns = 0;
    sleep->is_settled = true;
}

int64_t sleep_length_ns(pid_t tid, struct sleep sleep)
{
    sleep_settle(tid, &sleep);
    if (!sleep.began_ns)
        return 0;
    int64_t length_ns = scheduler_clock_ns(sleep.processor) - sleep.began_ns;
    return length_ns < 0 ? 0 : length_ns - length_ns / MAX_SLEW_ONE_IN;
}
