#include "coppice/parallel.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/param.h>
#include <sys/sysinfo.h>

#define MAX_THREADS 16

struct loop {
    void (*run)(void *context, size_t index);
    void *context;
    size_t count;
    atomic_size_t next;
};

static void *take_turns(void *opaque)
{
    struct loop *loop = opaque;
    for (size_t index; (index = loop->next++) < loop->count;)
        loop->run(loop->context, index);
    return NULL;
}

int parallel_for(size_t count, void (*run)(void *context, size_t index), void *context, struct error *err)
{
    struct loop loop = {run, context, count, 0};
    pthread_t threads[MAX_THREADS];
    size_t wanted = count > 1 ? MIN(count, MIN((size_t)get_nprocs(), MAX_THREADS)) : count, started = 0;
    while (started < wanted && !(errno = pthread_create(&threads[started], NULL, take_turns, &loop)))
        started++;
    if (count && !started)
        return error_errno(err, "start a thread");
    while (started)
        pthread_join(threads[--started], NULL);
    return 0;
}
