/* Threads for file work that may be long. They start on demand and end when idle, so an agent that does no
 * such work pays nothing for them. */
#include "programs/agent/files/files.h"

#include "coppice/memory.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#define MAX_THREADS 32
#define STACK_BYTES (512 * KIB)
#define IDLE_SECONDS 1

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t submitted = PTHREAD_COND_INITIALIZER;
static struct list waiting = {&waiting, &waiting}, finished = {&finished, &finished};
static size_t unfinished_count, thread_count;

/* Changes share it, and a parked agent has it alone. */
static pthread_rwlock_t gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

void change_begin(void)
{
    pthread_rwlock_rdlock(&gate);
}

void change_end(void)
{
    pthread_rwlock_unlock(&gate);
}

void files_park(void)
{
    pthread_rwlock_wrlock(&gate);
}

void files_resume(void)
{
    pthread_rwlock_unlock(&gate);
}

static void finish_one(struct watch *watch, uint32_t events)
{
    (void)events;
    eventfd_t one;
    if (eventfd_read(watch->fd, &one) < 0)
        return;
    pthread_mutex_lock(&lock);
    struct job *job = list_pop(&finished, struct job, link);
    pthread_mutex_unlock(&lock);
    job->finish(job);
}

/* Counts the finished jobs. */
static struct watch news = {.fd = -1, .on_ready = finish_one};

static void open_news(void)
{
    if (news.fd >= 0)
        return;
    news.fd = eventfd(0, EFD_SEMAPHORE | EFD_NONBLOCK | EFD_CLOEXEC);
    require(news.fd >= 0);
    watch_set(&news, EPOLLIN);
    mallopt(M_ARENA_MAX, 1);
}

static void announce(struct job *job)
{
    pthread_mutex_lock(&lock);
    list_append(&finished, &job->link);
    pthread_mutex_unlock(&lock);
    eventfd_write(news.fd, 1);
}

/* Entered and left with the lock held. */
static void run_waiting(void)
{
    for (struct job *job; (job = list_pop(&waiting, struct job, link));) {
        pthread_mutex_unlock(&lock);
        job->run(job);
        announce(job);
        pthread_mutex_lock(&lock);
        unfinished_count--;
    }
}

static void *work(void *unused)
{
    pthread_mutex_lock(&lock);
    for (bool idle = false; !idle || !list_is_empty(&waiting);) {
        run_waiting();
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_sec += IDLE_SECONDS;
        idle = pthread_cond_clockwait(&submitted, &lock, CLOCK_MONOTONIC, &until) == ETIMEDOUT;
    }
    thread_count--;
    pthread_mutex_unlock(&lock);
    return unused;
}

static bool start_thread(void)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_t thread;
    bool started = pthread_create(&thread, &attributes, work, NULL) == 0;
    pthread_attr_destroy(&attributes);
    return started;
}

void job_submit(struct job *job)
{
    open_news();
    pthread_mutex_lock(&lock);
    list_append(&waiting, &job->link);
    if (++unfinished_count > thread_count && thread_count < MAX_THREADS && start_thread())
        thread_count++;
    /* A sandbox that has used up its tasks can still have its files read and removed. */
    if (!thread_count)
        run_waiting();
    pthread_mutex_unlock(&lock);
    pthread_cond_signal(&submitted);
}

struct closing {
    struct job job;
    int fd;
};

static void run_closing(struct job *job)
{
    close(container_of(job, struct closing, job)->fd);
}

static void free_closing(struct job *job)
{
    free(container_of(job, struct closing, job));
}

void job_close(int *fd)
{
    if (*fd < 0)
        return;
    struct closing *closing = xcalloc(1, sizeof *closing);
    *closing = (struct closing){{.run = run_closing, .finish = free_closing}, take_fd(fd)};
    job_submit(&closing->job);
}

struct answer {
    struct job job;
    uint64_t id;
    struct buffer records;
};

static void send_some(struct job *job)
{
    struct answer *answer = container_of(job, struct answer, job);
    struct buffer *records = &answer->records;
    struct wire_reader rest = {.next = records->data, .left = records->length};
    while (rest.left && records->length - rest.left < WIRE_FILE_CHUNK_BYTES)
        wire_get_blob(&rest);
    if (records->length) {
        size_t frame = wire_begin(&outgoing, WIRE_DATA, answer->id);
        buffer_append(&outgoing, records->data, records->length - rest.left);
        wire_end(&outgoing, frame);
        buffer_consume(records, records->length - rest.left);
    }
    if (records->length) {
        open_news();
        announce(job);
        return;
    }
    send_reply(answer->id);
    buffer_free(records);
    free(answer);
}

void send_records(uint64_t id, struct buffer *records)
{
    struct answer *answer = xcalloc(1, sizeof *answer);
    *answer = (struct answer){{.finish = send_some}, id, *records};
    *records = (struct buffer){0};
    send_some(&answer->job);
}
