/* Threads that number their rounds, so that a debugger or strace can tell whether it has missed one or seen
 * one twice. Each line of input is answered once all have got further, and "finish" ends them. */
#include "busy.h"

#include <stdatomic.h>

#define WORKERS 3

static atomic_long rounds[WORKERS];
static atomic_bool finishing;
static volatile long watched;

/* For breakpoints. */
__attribute__((noipa)) void visit(long worker, long round)
{
    CHECK(rounds[worker] == round);
}

static void compute(long steps)
{
    volatile double sum = 0;
    for (long i = 0; i < steps; i++)
        sum += 0.5;
    CHECK(sum == 0.5 * (double)steps);
}

static void *give_back(void *argument)
{
    return argument;
}

static void start_others(void)
{
    void *result;
    CHECK(pthread_join(start_thread(give_back, &result), &result) == 0 && result == &result);
    CHECK(system("exit 3") == W_EXITCODE(3, 0));
}

static void *work(void *argument)
{
    long worker = (long)argument;
    random_state = (uint64_t)worker << 32;
    /* A signal that comes as gdb steps over a breakpoint makes it report that again. */
    set_blocked(SIG_BLOCK, SIGCHLD);
    for (long round = 0; !finishing; round = ++rounds[worker]) {
        visit(worker, round);
        CHECK(lseek((int)(-1 - worker), round, SEEK_SET) < 0);
        if (worker == 0)
            watched = round + 1;
        if (worker == 1)
            compute((long)random_below(5000000));
        if (worker == 2 && round % 32 == 0)
            start_others();
        CHECK(usleep((useconds_t)random_below(2000)) == 0);
    }
    return NULL;
}

int main(void)
{
    pthread_t threads[WORKERS];
    for (long i = 0; i < WORKERS; i++)
        threads[i] = start_thread(work, (void *)i);
    for (char line[16]; fgets(line, sizeof line, stdin) && line[0] != 'f'; put(STDOUT_FILENO, "working\n"))
        for (size_t i = 0; i < WORKERS; i++)
            for (long goal = rounds[i] + 2; rounds[i] < goal;)
                usleep(1000);
    finishing = true;
    for (size_t i = 0; i < WORKERS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    dprintf(STDOUT_FILENO, "%ld %ld %ld\n", rounds[0], rounds[1], rounds[2]);
    return 0;
}
