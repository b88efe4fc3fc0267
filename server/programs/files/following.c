/* Waking a processor that sleeps takes longer than serving a request, above all in a virtual machine, and a
 * caller and its server would do that to each other at every turn. So a thread that serves one busy sandbox
 * follows the caller to its processor, at the lowest priority. The scheduler takes such a processor for idle,
 * and wakes the caller right there. The thread then runs just while the caller waits for it.
 *
 * Any other work on that processor starves it, so the watchdog ends this as soon as nothing is being served.
 */
#include "engine/process/shared/kernel/procfs.h"
#include "programs/files/daemon.h"

#include <sched.h>
#include <stdio.h>

#define PROCESSOR_FIELD 39

static cpu_set_t every_processor;
static bool may_follow;

static int set_policy(pid_t tid, int policy)
{
    return sched_setscheduler(tid, policy, &(struct sched_param){0});
}

/* Anyone may lower a priority, but it takes privilege to raise it again. */
static void *try_priorities(void *unused)
{
    may_follow = sched_getscheduler(0) == SCHED_OTHER && set_policy(0, SCHED_IDLE) == 0 &&
                 set_policy(0, SCHED_OTHER) == 0;
    return unused;
}

void following_prepare(void)
{
    pthread_t thread;
    if (sched_getaffinity(0, sizeof every_processor, &every_processor) == 0 &&
        pthread_create(&thread, NULL, try_priorities, NULL) == 0)
        pthread_join(thread, NULL);
}

static int processor_of(pid_t tid)
{
    char name[32];
    snprintf(name, sizeof name, "task/%d/stat", tid);
    scoped_buffer struct buffer text = {0};
    if (procfs_read(tid, name, &text, &(struct error){0}) < 0 || !text.length)
        return -1;
    return (int)procfs_stat_field(text.data, PROCESSOR_FIELD);
}

void follow_caller(struct follower *follower, pid_t caller)
{
    int processor = may_follow && caller ? processor_of(caller) : -1;
    if (processor < 0 || !CPU_ISSET((size_t)processor, &every_processor))
        return;
    pid_t self = gettid(), other = 0;
    bool begins = atomic_compare_exchange_strong(&follower->tid, &other, self);
    if (!begins && (other != self || processor == sched_getcpu()))
        return;
    cpu_set_t there = {0};
    CPU_SET((size_t)processor, &there);
    sched_setaffinity(0, sizeof there, &there);
    set_policy(0, SCHED_IDLE);
}

void follower_rescue(const struct follower *follower)
{
    pid_t tid = follower->tid;
    if (!tid)
        return;
    set_policy(tid, SCHED_OTHER);
    sched_setaffinity(tid, sizeof every_processor, &every_processor);
}

void stop_following(struct follower *follower)
{
    if (!follower->tid || follower->tid != gettid())
        return;
    follower_rescue(follower);
    follower->tid = 0;
}

void thread_attributes_unfollow(pthread_attr_t *attributes)
{
    if (!may_follow)
        return;
    pthread_attr_setinheritsched(attributes, PTHREAD_EXPLICIT_SCHED);
    pthread_attr_setschedpolicy(attributes, SCHED_OTHER);
    pthread_attr_setaffinity_np(attributes, sizeof every_processor, &every_processor);
}
