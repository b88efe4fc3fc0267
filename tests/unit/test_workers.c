#include "coppice/scope.h"
#include "coppice/workers.h"

#include <criterion/criterion.h>
#include <pthread.h>

struct job {
    pthread_t ran_on;
    pthread_t reported_on;
    int place;
};

static int jobs_run;
static pthread_barrier_t meeting;

static void take_place(void *argument)
{
    struct job *job = argument;
    job->ran_on = pthread_self();
    job->place = jobs_run++;
}

static void meet(void *argument)
{
    (void)argument;
    pthread_barrier_wait(&meeting);
}

static void note_report(void *argument)
{
    ((struct job *)argument)->reported_on = pthread_self();
}

static void finish(struct workers *workers)
{
    while (workers_pending(workers))
        uv_run(uv_default_loop(), UV_RUN_ONCE);
    workers_close(workers);
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    cr_assert_eq(uv_loop_close(uv_default_loop()), 0);
}

Test(workers, jobs_run_in_order_off_the_loop_and_report_on_it)
{
    static struct job jobs[200];
    struct workers *workers = workers_open(uv_default_loop(), "test", 1);
    for (size_t i = 0; i < ARRAY_LENGTH(jobs); i++)
        workers_submit(workers, take_place, note_report, &jobs[i]);
    finish(workers);
    for (size_t i = 0; i < ARRAY_LENGTH(jobs); i++) {
        cr_assert_eq(jobs[i].place, (int)i);
        cr_assert_not(pthread_equal(jobs[i].ran_on, pthread_self()));
        cr_assert(pthread_equal(jobs[i].reported_on, pthread_self()));
    }
}

Test(workers, blocked_jobs_get_a_thread_each)
{
    struct job jobs[4] = {0};
    pthread_barrier_init(&meeting, NULL, ARRAY_LENGTH(jobs));
    struct workers *workers = workers_open(uv_default_loop(), "test", ARRAY_LENGTH(jobs));
    for (size_t i = 0; i < ARRAY_LENGTH(jobs); i++)
        workers_submit(workers, meet, note_report, &jobs[i]);
    finish(workers);
    for (size_t i = 0; i < ARRAY_LENGTH(jobs); i++)
        cr_assert(pthread_equal(jobs[i].reported_on, pthread_self()));
}
