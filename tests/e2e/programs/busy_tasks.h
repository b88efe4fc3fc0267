/* The activities of busy.c that start, change and end tasks. */
#pragma once

#include "busy.h"

#include <sched.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/time.h>

#define SELF "/proc/self/exe"
#define EXEC_STATUS 42
#define EXEC_LOG_FD 100

static void forks(void)
{
    static uint8_t inherited[4 * PAGE];
    uint64_t key = random_key();
    fill(inherited, sizeof inherited, key, 0);

    pid_t parent = getpid(), children[4];
    for (size_t i = 0; i < COUNT(children); i++)
        if ((children[i] = checked_fork()) == 0) {
            CHECK(getppid() == parent && matches(inherited, sizeof inherited, key, 0));
            memset(inherited, 0, sizeof inherited);
            _exit((int)i + 10);
        }
    for (size_t i = 0; i < COUNT(children); i++)
        CHECK(status_of(children[i]) == W_EXITCODE((int)i + 10, 0));
    CHECK(matches(inherited, sizeof inherited, key, 0));
}

/* As a daemon starts: the parent goes first, perhaps taking the leader of the group or session with it. */
static void orphans(void)
{
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t parent = checked_fork();
    if (parent == 0) {
        size_t way = random_below(3);
        CHECK(way == 0 || (way == 1 ? setsid() : setpgid(0, 0)) >= 0);
        pid_t group = getpgrp(), session = getsid(0);
        if (checked_fork() == 0) {
            while (getppid() != 1)
                usleep(50);
            CHECK(getpgrp() == group && getsid(0) == session);
            put(ends[1], "adopted");
        }
        _exit(0);
    }
    CHECK(close(ends[1]) == 0 && exits_well(parent));
    CHECK(gives(ends[0], "adopted") && gives(ends[0], "") && close(ends[0]) == 0);
}

static int write_to_parent(void *word)
{
    usleep((useconds_t)random_below(200));
    *(pid_t *)word = getpid();
    return 7;
}

static void vforks(void)
{
    static _Alignas(16) char stack[16 * PAGE];
    pid_t written = 0;
    pid_t pid = clone(write_to_parent, stack + sizeof stack, CLONE_VM | CLONE_VFORK | SIGCHLD, &written);
    CHECK(pid > 0 && written == pid && status_of(pid) == W_EXITCODE(7, 0));

    CHECK(posix_spawn(&pid, SELF, NULL, NULL, (char *[]){"busy", "exec", "", NULL}, environ) == 0);
    CHECK(status_of(pid) == W_EXITCODE(EXEC_STATUS, 0));
}

static void *idle(void *unused)
{
    for (;;)
        usleep(100);
    return unused;
}

static void *exec_self(void *plan)
{
    CHECK(execl(SELF, "busy", "exec", (char *)plan, NULL) == 0);
    return NULL;
}

/* One exec for each letter, which is logged first: [a]lone, [b]eside a thread, or from a [s]econd thread. */
static int follow_exec_plan(char *plan)
{
    CHECK(gettid() == getpid());
    if (!*plan)
        return EXEC_STATUS;
    CHECK(write(EXEC_LOG_FD, plan, 1) == 1);
    if (*plan != 'a')
        start_thread(idle, NULL);
    if (*plan == 's') {
        start_thread(exec_self, plan + 1);
        idle(NULL);
    }
    exec_self(plan + 1);
    return 1;
}

static void exec_chain(const char letters[2])
{
    char plan[5] = "";
    for (size_t i = 0; i < sizeof plan - 1; i++)
        plan[i] = letters[random_below(2)];
    int ends[2];
    CHECK(pipe2(ends, O_CLOEXEC) == 0);
    pid_t pid = checked_fork();
    if (pid == 0) {
        CHECK(dup2(ends[1], EXEC_LOG_FD) == EXEC_LOG_FD);
        _exit(follow_exec_plan(plan));
    }
    CHECK(status_of(pid) == W_EXITCODE(EXEC_STATUS, 0));
    CHECK(gives(ends[0], plan) && close(ends[0]) == 0 && close(ends[1]) == 0);
}

static void execs(void)
{
    exec_chain("ab");
}

static void execs_from_threads(void)
{
    exec_chain("ss");
}

#define TURNS 20
#define PLAYERS 4

struct game {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    unsigned seats, turn;
};

static void *take_turns(void *opaque)
{
    struct game *game = opaque;
    pid_t tid = gettid();
    CHECK(pthread_mutex_lock(&game->lock) == 0);
    unsigned seat = game->seats++;
    random_state = seat;
    for (unsigned i = 0; i < TURNS; i++) {
        while (game->turn % PLAYERS != seat)
            CHECK(pthread_cond_wait(&game->changed, &game->lock) == 0);
        CHECK(game->turn++ == i * PLAYERS + seat && pthread_cond_broadcast(&game->changed) == 0);
    }
    CHECK(pthread_mutex_unlock(&game->lock) == 0 && random_state == seat && gettid() == tid);
    return game;
}

static void *end_at_once(void *result)
{
    return result;
}

static void threads(void)
{
    struct game game = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    pthread_t started[3 * PLAYERS];
    for (size_t i = 0; i < COUNT(started); i++)
        started[i] = start_thread(i % 3 ? end_at_once : take_turns, &game);
    for (size_t i = 0; i < COUNT(started); i++) {
        void *result;
        CHECK(pthread_join(started[i], &result) == 0 && result == &game);
    }
    CHECK(game.turn == TURNS * PLAYERS);
}

static void *exit_process(void *unused)
{
    _exit(9);
    return unused;
}

/* A process with threads ends by its leader's exit, by another thread's, or by a signal from outside. */
static void exits(void)
{
    int signal = (int[]){0, 0, SIGKILL, SIGTERM}[random_below(4)];
    pid_t pid = checked_fork();
    if (pid == 0) {
        for (size_t count = 1 + random_below(4); count > 0; count--)
            start_thread(idle, NULL);
        if (!signal && random_below(2))
            exit_process(NULL);
        if (!signal)
            start_thread(exit_process, NULL);
        idle(NULL);
    }
    usleep((useconds_t)random_below(300));
    CHECK(kill(pid, signal) == 0);
    CHECK(status_of(pid) == (signal ? signal : W_EXITCODE(9, 0)));
}

/* A capture stops older processes first, so these victims may be frozen already when they are hit. */
static void kills(void)
{
    pid_t victim = checked_fork();
    if (victim == 0) {
        if (random_below(2))
            start_thread(idle, NULL);
        if (checked_fork() == 0) {
            usleep((useconds_t)random_below(300));
            CHECK(kill(getppid(), SIGKILL) == 0);
            _exit(0);
        }
        idle(NULL);
    }
    CHECK(status_of(victim) == SIGKILL);
}

/* Perhaps by way of a younger process, which a capture stops after the target. */
static void send_somehow(pid_t target, int signal)
{
    pid_t sender = random_below(2) ? checked_fork() : -1;
    CHECK(sender > 0 ? exits_well(sender) : kill(target, signal) == 0);
    if (sender == 0)
        _exit(0);
}

static void stops(void)
{
    pid_t pid = checked_fork();
    if (pid == 0) {
        start_thread(idle, NULL);
        idle(NULL);
    }
    for (int i = 0, status; i < 3; i++) {
        send_somehow(pid, SIGSTOP);
        CHECK(waitpid(pid, &status, WUNTRACED) == pid && WIFSTOPPED(status));
        CHECK(waitpid(pid, &status, WUNTRACED | WCONTINUED | WNOHANG) == 0);
        send_somehow(pid, SIGCONT);
        CHECK(waitpid(pid, &status, WCONTINUED) == pid && WIFCONTINUED(status));
    }
    CHECK(kill(pid, SIGTERM) == 0 && status_of(pid) == SIGTERM);
}

#define QUEUED_SIGNALS 100

static atomic_int queued_taken, alarms_taken;
static uint8_t signal_stack[16 * PAGE];

static void on_queued(int signal, siginfo_t *info, void *context)
{
    CHECK(signal == SIGRTMIN && info->si_code == SI_QUEUE && info->si_value.sival_int == queued_taken++);
    CHECK((uintptr_t)context - (uintptr_t)signal_stack < sizeof signal_stack);
}

static void on_alarm(int signal)
{
    alarms_taken += signal == SIGALRM;
}

/* Each signal comes once and in order, amid arithmetic that lives in vector registers. */
static void signals(void)
{
    CHECK(sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, NULL) == 0);
    struct sigaction queued = {.sa_sigaction = on_queued, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
    CHECK(sigaction(SIGRTMIN, &queued, NULL) == 0 && signal(SIGALRM, on_alarm) != SIG_ERR);
    queued_taken = alarms_taken = 0;
    CHECK(ualarm(1 + (useconds_t)random_below(500), 0) == 0);

    pid_t sender = checked_fork();
    if (sender == 0) {
        for (int i = 0; i < QUEUED_SIGNALS; i++)
            CHECK(sigqueue(getppid(), SIGRTMIN, (union sigval){.sival_int = i}) == 0);
        _exit(0);
    }
    double sum = 0;
    for (uint64_t steps = 1; queued_taken < QUEUED_SIGNALS || !alarms_taken; steps++) {
        sum += 0.5;
        CHECK(sum * 2 == (double)steps);
        if (steps % 4096 == 0)
            sched_yield();
    }
    CHECK(exits_well(sender) && queued_taken == QUEUED_SIGNALS && alarms_taken == 1);
}

static uint8_t *volatile guarded_page;
static atomic_int faults_taken;

static void on_fault(int signal, siginfo_t *info, void *context)
{
    CHECK(signal == SIGSEGV && context && info->si_addr == guarded_page);
    CHECK(mprotect(guarded_page, PAGE, PROT_READ | PROT_WRITE) == 0);
    faults_taken++;
}

/* As a collector's write barrier does. */
static void faults(void)
{
    CHECK(sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL) ==
          0);
    guarded_page = (uint8_t *)map_filled(PAGE, MAP_PRIVATE, 0);
    faults_taken = 0;
    for (int i = 1; i <= 100; i++) {
        CHECK(mprotect(guarded_page, PAGE, i % 2 ? PROT_READ : PROT_NONE) == 0);
        CHECK(++*(volatile uint8_t *)guarded_page == i && faults_taken == i);
    }
    CHECK(munmap(guarded_page, PAGE) == 0);
}
