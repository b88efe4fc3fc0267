#include "coppice/workers.h"

#include "coppice/list.h"
#include "coppice/log.h"
#include "coppice/memory.h"

#include <assert.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct task {
    struct list link;
    job_function *run;
    job_function *done;
    void *job;
};

struct workers {
    const char *name;
    /* Not a uv_async_t: before libuv 1.45 the loop spins for as long as the thread that woke it is preempted.
     */
    int wake_fd;
    uv_poll_t wake_loop;
    pthread_t *threads;
    size_t thread_count;
    size_t max_threads;
    size_t pending;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t wake_worker;
    struct list queued;
    struct list finished;
    bool closing;
};

static void *work(void *argument)
{
    struct workers *workers = argument;
    pthread_setname_np(pthread_self(), workers->name);
    pthread_mutex_lock(&workers->lock);
    while (!workers->closing) {
        struct task *task = list_pop(&workers->queued, struct task, link);
        if (!task) {
            pthread_cond_wait(&workers->wake_worker, &workers->lock);
            continue;
        }
        pthread_mutex_unlock(&workers->lock);
        task->run(task->job);
        pthread_mutex_lock(&workers->lock);
        list_append(&workers->finished, &task->link);
        pthread_mutex_unlock(&workers->lock);
        eventfd_write(workers->wake_fd, 1);
        pthread_mutex_lock(&workers->lock);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

static void report_finished(uv_poll_t *handle, int status, int events)
{
    (void)status, (void)events;
    struct workers *workers = handle->data;
    eventfd_read(workers->wake_fd, &(eventfd_t){0});
    /* Bounded, so that jobs which submit jobs cannot keep the loop here. */
    for (size_t left = workers->pending; left > 0; left--) {
        pthread_mutex_lock(&workers->lock);
        struct task *task = list_pop(&workers->finished, struct task, link);
        pthread_mutex_unlock(&workers->lock);
        if (!task)
            return;
        workers->pending--;
        if (task->done)
            task->done(task->job);
        free(task);
    }
}

static void add_thread(struct workers *workers)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int code = pthread_create(&workers->threads[workers->thread_count], NULL, work, workers);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code == 0) {
        workers->thread_count++;
    } else if (workers->thread_count == 0) {
        log_error("start a %s thread: %s", workers->name, strerror(code));
        abort();
    }
}

struct workers *workers_open(uv_loop_t *loop, const char *name, size_t max_threads)
{
    struct workers *workers = xcalloc(1, sizeof *workers);
    workers->name = name;
    workers->max_threads = max_threads;
    workers->threads = xcalloc(max_threads, sizeof *workers->threads);
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->wake_worker, NULL);
    list_init(&workers->queued);
    list_init(&workers->finished);
    workers->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (workers->wake_fd < 0 || uv_poll_init(loop, &workers->wake_loop, workers->wake_fd) < 0 ||
        uv_poll_start(&workers->wake_loop, UV_READABLE, report_finished) < 0) {
        log_error("start the %s threads: %s", name, strerror(errno));
        abort();
    }
    workers->wake_loop.data = workers;
    return workers;
}

void workers_submit(struct workers *workers, job_function *run, job_function *done, void *job)
{
    struct task *task = xcalloc(1, sizeof *task);
    *task = (struct task){.run = run, .done = done, .job = job};
    pthread_mutex_lock(&workers->lock);
    list_append(&workers->queued, &task->link);
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_signal(&workers->wake_worker);

    workers->pending++;
    if (workers->thread_count < workers->pending && workers->thread_count < workers->max_threads)
        add_thread(workers);
}

size_t workers_pending(const struct workers *workers)
{
    return workers->pending;
}

static void free_workers(uv_handle_t *handle)
{
    struct workers *workers = handle->data;
    close(workers->wake_fd);
    pthread_cond_destroy(&workers->wake_worker);
    pthread_mutex_destroy(&workers->lock);
    free(workers->threads);
    free(workers);
}

void workers_close(struct workers *workers)
{
    assert(workers->pending == 0);
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_broadcast(&workers->wake_worker);
    for (size_t i = 0; i < workers->thread_count; i++)
        pthread_join(workers->threads[i], NULL);
    uv_close((uv_handle_t *)&workers->wake_loop, free_workers);
}
