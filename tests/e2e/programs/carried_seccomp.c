#include "namespaces.h"

#include <linux/futex.h>
#include <sys/epoll.h>

static pthread_barrier_t barrier;

static bool fails_with(long call, int failure)
{
    return syscall(call) < 0 && errno == failure;
}

static void filters_in_their_order(void)
{
    make_call_fail(SYS_getppid, EDOM, 0);
    make_call_fail(SYS_getpgrp, ERANGE, 0);
    make_call_fail(SYS_getppid, ENOTTY, 0);
    fork_point();
    CHECK(fails_with(SYS_getppid, ENOTTY) && fails_with(SYS_getpgrp, ERANGE) && syscall(SYS_getpid) > 0);
}

/* It would be killed for any call of a capture's or a restore's. */
static void a_filter_that_allows_almost_nothing(void)
{
    char *has_resumed = map_filled(PAGE, MAP_SHARED, false);
    pid_t child = fork();
    if (child == 0) {
        CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
        CHECK(install_filter((unsigned[]){SYS_read, SYS_write}, 2, SECCOMP_RET_ALLOW,
                             SECCOMP_RET_KILL_PROCESS, 0) == 0);
        fork_point();
        *has_resumed = true;
        syscall(SYS_futex, has_resumed, FUTEX_WAKE, 1);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGSYS &&
          *has_resumed);
}

static void *wait_with_own_filter(void *unused)
{
    make_call_fail(SYS_getpgrp, ERANGE, 0);
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    CHECK(fails_with(SYS_getpgrp, ERANGE));
    return unused;
}

static void a_filter_of_one_thread(void)
{
    pthread_t thread;
    pthread_barrier_init(&barrier, NULL, 2);
    CHECK(pthread_create(&thread, NULL, wait_with_own_filter, NULL) == 0);
    pthread_barrier_wait(&barrier);
    fork_point();
    pthread_barrier_wait(&barrier);
    CHECK(pthread_join(thread, NULL) == 0 && getpgrp() > 0 && prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 0);
}

static void *wait_for_more_filters(void *unused)
{
    pthread_barrier_wait(&barrier);
    CHECK(fails_with(SYS_getppid, EDOM) && fails_with(SYS_getpgrp, ERANGE));
    return unused;
}

static void a_filter_of_all_threads_can_be_added_to(void)
{
    pthread_t thread;
    pthread_barrier_init(&barrier, NULL, 2);
    CHECK(pthread_create(&thread, NULL, wait_for_more_filters, NULL) == 0);
    make_call_fail(SYS_getppid, EDOM, SECCOMP_FILTER_FLAG_TSYNC);
    fork_point();
    make_call_fail(SYS_getpgrp, ERANGE, SECCOMP_FILTER_FLAG_TSYNC);
    pthread_barrier_wait(&barrier);
    CHECK(pthread_join(thread, NULL) == 0);
}

/* Its wait goes on in a page that a capture has it map. */
static void a_timed_wait_that_may_not_map(void)
{
    int epoll = epoll_create1(0), ends[2];
    struct epoll_event event = {.events = EPOLLIN};
    CHECK(pipe(ends) == 0 && epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &event) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
        CHECK(install_filter((unsigned[]){SYS_mmap}, 1, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW, 0) == 0);
        _exit(epoll_wait(epoll, &event, 1, 600 * 1000) != 1);
    }
    await_state(child, 'S');
    fork_point();
    put(ends[1], "x");
    CHECK(exits_well(child));
}

static void a_stopped_process_with_a_filter(void)
{
    pid_t child = fork();
    if (child == 0) {
        make_call_fail(SYS_kill, EDOM, 0);
        _exit(raise(SIGSTOP) != 0 || kill(getpid(), 0) == 0);
    }
    await_state(child, 'T');
    fork_point();
    await_state(child, 'T');
    CHECK(kill(child, SIGCONT) == 0 && exits_well(child));
}

SCENARIOS(SCENARIO(filters_in_their_order), SCENARIO(a_filter_that_allows_almost_nothing),
          SCENARIO(a_filter_of_one_thread), SCENARIO(a_filter_of_all_threads_can_be_added_to),
          SCENARIO(a_timed_wait_that_may_not_map), SCENARIO(a_stopped_process_with_a_filter))
