/* coppice/workers.h without threads, a monotonic clock that moves only when it is read or told to, and no
 * chance. */
#include "coppice/list.h"
#include "coppice/memory.h"
#include "coppice/workers.h"
#include "server_parts.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

struct workers {
    size_t pending;
};

struct task {
    struct list link;
    struct workers *workers;
    job_function *run, *done;
    void *job;
};

static struct list tasks = {&tasks, &tasks};
static int64_t now_us = 1000000;

struct workers *workers_open(uv_loop_t *loop, const char *name, size_t max_threads)
{
    (void)loop, (void)name, (void)max_threads;
    return xcalloc(1, sizeof(struct workers));
}

void workers_submit(struct workers *workers, job_function *run, job_function *done, void *job)
{
    struct task *task = xcalloc(1, sizeof *task);
    *task = (struct task){.workers = workers, .run = run, .done = done, .job = job};
    list_append(&tasks, &task->link);
    workers->pending++;
}

size_t workers_pending(const struct workers *workers)
{
    return workers->pending;
}

void workers_close(struct workers *workers)
{
    assert(!workers->pending);
    free(workers);
}

/* A job that has run goes to the back, so that others come between it and its report. */
bool jobs_advance(void)
{
    struct task *task = list_pop(&tasks, struct task, link);
    if (!task)
        return false;
    if (task->run) {
        task->run(task->job);
        task->run = NULL;
        list_append(&tasks, &task->link);
        return true;
    }
    task->workers->pending--;
    if (task->done)
        task->done(task->job);
    free(task);
    return true;
}

void clock_advance(int64_t seconds)
{
    now_us += seconds * 1000000;
}

/* The libraries get this one too. libFuzzer keeps its own time by the real-time clock. */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int clock_gettime(clockid_t clock, struct timespec *ret)
{
    if (clock != CLOCK_MONOTONIC && clock != CLOCK_MONOTONIC_COARSE)
        return (int)syscall(SYS_clock_gettime, clock, ret);
    now_us++;
    *ret = (struct timespec){now_us / 1000000, now_us % 1000000 * 1000};
    return 0;
}

/* IDs that are the same in every run. */
int uv_random(uv_loop_t *loop, uv_random_t *req, void *buf, size_t buflen, unsigned flags, uv_random_cb cb)
{
    static unsigned seed;
    (void)loop, (void)req, (void)flags, (void)cb;
    for (size_t i = 0; i < buflen; i++)
        ((unsigned char *)buf)[i] = (unsigned char)(rand_r(&seed) >> 8);
    return 0;
}
