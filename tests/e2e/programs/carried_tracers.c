/* Processes under a tracer, at each kind of stop and running in each way. */
#include "scenario.h"

#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/epoll.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

#define CALL_STOP (SIGTRAP | 0x80)
#define EVENT(name) (SIGTRAP | PTRACE_EVENT_##name << 8)
#define DEBUG_REGISTER(number) offsetof(struct user, u_debugreg[number])

static int ends[2];
static struct {
    atomic_int spinning, may_go;
} * shared;

/* The signal of its next stop, and above that the event. */
static int next_stop(pid_t tid)
{
    int status;
    CHECK(waitpid(tid, &status, __WALL) == tid && WIFSTOPPED(status));
    return status >> 8;
}

static int run(int request, pid_t tid)
{
    CHECK(ptrace(request, tid, 0, 0) == 0);
    return next_stop(tid);
}

static bool has_no_news(void)
{
    return waitpid(-1, NULL, WNOHANG | __WALL) == 0;
}

static struct user_regs_struct registers_of(pid_t tid)
{
    struct user_regs_struct registers;
    CHECK(ptrace(PTRACE_GETREGS, tid, 0, &registers) == 0);
    return registers;
}

static pid_t event_message(pid_t tid)
{
    unsigned long message;
    CHECK(ptrace(PTRACE_GETEVENTMSG, tid, 0, &message) == 0);
    return (pid_t)message;
}

static bool takes_child_signal(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    return sigtimedwait(&set, NULL, &(struct timespec){0}) == SIGCHLD;
}

/* Returns a child that is stopped before `body`, with nothing left to collect. */
static pid_t start(void (*body)(void), bool seize, long options)
{
    shared = (void *)map_filled(PAGE, MAP_SHARED, 0);
    CHECK(pipe(ends) == 0);
    set_blocked(SIG_BLOCK, SIGCHLD);
    pid_t child = fork();
    if (child == 0) {
        CHECK(gives(ends[0], "start"));
        body();
        _exit(0);
    }
    await_state(child, 'S');
    CHECK(ptrace(seize ? PTRACE_SEIZE : PTRACE_ATTACH, child, 0, 0) == 0);
    CHECK(!seize || ptrace(PTRACE_INTERRUPT, child, 0, 0) == 0);
    CHECK(next_stop(child) == (seize ? EVENT(STOP) : SIGSTOP));
    CHECK(ptrace(PTRACE_SETOPTIONS, child, 0, options) == 0 && takes_child_signal());
    put(ends[1], "start");
    return child;
}

static void finish(pid_t child)
{
    CHECK(ptrace(PTRACE_CONT, child, 0, 0) == 0 && exits_well(child));
}

static void run_to_entry(pid_t child, unsigned long call)
{
    do
        CHECK((run(PTRACE_SYSCALL, child) & 0x7f) == SIGTRAP);
    while (registers_of(child).orig_rax != call);
}

/* The fork point, which must change neither a stopped tracee nor what its tracer has to collect. */
static void fork_while_stopped(pid_t child, bool collected)
{
    await_state(child, 't');
    struct user_regs_struct before = registers_of(child), after;
    char info_before[sizeof(siginfo_t)], info_after[sizeof(siginfo_t)];
    CHECK(ptrace(PTRACE_GETSIGINFO, child, 0, info_before) == 0);
    CHECK(!collected || takes_child_signal());
    fork_point();
    after = registers_of(child);
    CHECK(ptrace(PTRACE_GETSIGINFO, child, 0, info_after) == 0);
    CHECK(memcmp(&before, &after, sizeof after) == 0 &&
          memcmp(info_before, info_after, sizeof info_after) == 0);
    CHECK(takes_child_signal() == !collected && (!collected || has_no_news()));
}

static void fork_while_running(void)
{
    takes_child_signal();
    fork_point();
    CHECK(!takes_child_signal() && has_no_news());
}

static void ask_for_parent(void)
{
    CHECK(syscall(SYS_getppid) > 1);
}

static void at_the_entry_of_a_call(void)
{
    pid_t child = start(ask_for_parent, true, PTRACE_O_TRACESYSGOOD);
    run_to_entry(child, SYS_getppid);
    fork_while_stopped(child, true);
    CHECK(event_message(child) == 1 && run(PTRACE_SYSCALL, child) == CALL_STOP);
    CHECK((pid_t)registers_of(child).rax == getpid());
    finish(child);
}

static void at_an_exit_that_is_not_collected(void)
{
    pid_t child = start(ask_for_parent, false, 0);
    run_to_entry(child, SYS_getppid);
    CHECK(ptrace(PTRACE_SYSCALL, child, 0, 0) == 0);
    fork_while_stopped(child, false);
    CHECK(next_stop(child) == SIGTRAP && event_message(child) == 2);
    CHECK(ptrace(PTRACE_INTERRUPT, child, 0, 0) < 0 && errno == EIO);
    finish(child);
}

static void ask_for_emulated_parent(void)
{
    __asm__ volatile("int3");
    CHECK(syscall(SYS_getppid) == 12345);
}

static void at_an_emulated_call(void)
{
    pid_t child = start(ask_for_emulated_parent, false, PTRACE_O_TRACESYSGOOD);
    CHECK(run(PTRACE_CONT, child) == SIGTRAP && run(PTRACE_SYSEMU, child) == CALL_STOP);
    fork_while_stopped(child, true);
    CHECK(ptrace(PTRACE_POKEUSER, child, offsetof(struct user, regs.rax), 12345) == 0);
    finish(child);
}

static void at_an_interrupt(void)
{
    pid_t child = start(ask_for_parent, true, 0);
    CHECK(ptrace(PTRACE_INTERRUPT, child, 0, 0) == 0 && ptrace(PTRACE_CONT, child, 0, 0) == 0);
    fork_while_stopped(child, false);
    CHECK(next_stop(child) == EVENT(STOP));
    finish(child);
}

static void exit_with_value(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)context;
    _exit(info->si_value.sival_int != 77);
}

static void signal_itself(void)
{
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = exit_with_value, .sa_flags = SA_SIGINFO}, NULL);
    sigqueue(getpid(), SIGUSR1, (union sigval){77});
    _exit(2);
}

static void at_a_signal_that_is_not_collected(void)
{
    pid_t child = start(signal_itself, false, 0);
    CHECK(ptrace(PTRACE_CONT, child, 0, 0) == 0);
    fork_while_stopped(child, false);
    CHECK(next_stop(child) == SIGUSR1 && ptrace(PTRACE_CONT, child, 0, SIGUSR1) == 0 && exits_well(child));
}

static void with_another_stop_pending(void)
{
    pid_t child = start(signal_itself, false, 0);
    CHECK(run(PTRACE_CONT, child) == SIGUSR1 && syscall(SYS_tkill, child, SIGSTOP) == 0);
    fork_while_stopped(child, true);
    CHECK(ptrace(PTRACE_CONT, child, 0, SIGUSR1) == 0 && next_stop(child) == SIGSTOP);
    finish(child);
}

static volatile long watched;

static void write_watched(void)
{
    watched = 1;
    watched = 2;
}

static void with_a_watchpoint(void)
{
    pid_t child = start(write_watched, false, 0);
    CHECK(ptrace(PTRACE_POKEUSER, child, DEBUG_REGISTER(1), &watched) == 0);
    CHECK(ptrace(PTRACE_POKEUSER, child, DEBUG_REGISTER(7), 0x900004) == 0);
    CHECK(run(PTRACE_CONT, child) == SIGTRAP);
    fork_while_stopped(child, true);
    CHECK((ptrace(PTRACE_PEEKUSER, child, DEBUG_REGISTER(6), 0) & 0xf) == 2);
    CHECK(run(PTRACE_CONT, child) == SIGTRAP && ptrace(PTRACE_PEEKDATA, child, &watched, 0) == 2);
    finish(child);
}

static void read_word(void)
{
    char word[8];
    CHECK(syscall(SYS_readv, ends[0], &(struct iovec){word, sizeof word}, 1) == 4);
}

static void check_blocked_call(bool seize, int request)
{
    pid_t child = start(read_word, seize, PTRACE_O_TRACESYSGOOD);
    run_to_entry(child, SYS_readv);
    struct user_regs_struct entry = registers_of(child);
    CHECK(ptrace(request, child, 0, 0) == 0);
    await_state(child, 'S');
    fork_while_running();
    put(ends[1], "word");
    if (request == PTRACE_CONT) {
        CHECK(exits_well(child));
        return;
    }
    CHECK(next_stop(child) == (request == PTRACE_SYSCALL ? CALL_STOP : SIGTRAP));
    CHECK(registers_of(child).rax == 4 && registers_of(child).rip == entry.rip);
    finish(child);
}

static void blocked_with_calls_traced(void)
{
    check_blocked_call(true, PTRACE_SYSCALL);
}

static void blocked_with_calls_traced_and_not_seized(void)
{
    check_blocked_call(false, PTRACE_SYSCALL);
}

static void blocked_after_continuing(void)
{
    check_blocked_call(true, PTRACE_CONT);
}

static void blocked_after_continuing_and_not_seized(void)
{
    check_blocked_call(false, PTRACE_CONT);
}

static void blocked_in_a_step(void)
{
    check_blocked_call(true, PTRACE_SINGLESTEP);
}

static void blocked_in_a_step_and_not_seized(void)
{
    check_blocked_call(false, PTRACE_SINGLESTEP);
}

static void wait_with_timeouts(void)
{
    int poller = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};
    CHECK(epoll_ctl(poller, EPOLL_CTL_ADD, ends[0], &event) == 0);
    CHECK(syscall(SYS_epoll_wait, poller, &event, 1, 1000000) == 1);
}

static void poll_with_timeout(void)
{
    CHECK(poll(&(struct pollfd){.fd = ends[0], .events = POLLIN}, 1, 1000000) == 1);
}

static void check_timed_wait(void (*body)(void), unsigned long call)
{
    pid_t child = start(body, true, PTRACE_O_TRACESYSGOOD);
    run_to_entry(child, call);
    CHECK(ptrace(PTRACE_SYSCALL, child, 0, 0) == 0);
    await_state(child, 'S');
    fork_while_running();
    put(ends[1], "word");
    CHECK(next_stop(child) == CALL_STOP && event_message(child) == 2 && registers_of(child).rax == 1);
    finish(child);
}

static void in_a_wait_that_a_stop_would_fail(void)
{
    check_timed_wait(wait_with_timeouts, SYS_epoll_wait);
}

static void in_a_wait_that_the_kernel_restarts(void)
{
    check_timed_wait(poll_with_timeout, SYS_poll);
}

#define LARGE_BYTES (64 * PAGE)

static void write_much(void)
{
    CHECK(write(ends[1], map_filled(LARGE_BYTES, MAP_PRIVATE, 'x'), LARGE_BYTES) == LARGE_BYTES);
}

static void *read_much(void *unused)
{
    static char bytes[LARGE_BYTES];
    for (size_t done = 0; done < LARGE_BYTES;)
        done += (size_t)read(ends[0], bytes + done, LARGE_BYTES - done);
    CHECK(is_filled(bytes, LARGE_BYTES, 'x'));
    return unused;
}

static void in_a_write_that_is_half_done(void)
{
    pid_t child = start(write_much, true, PTRACE_O_TRACESYSGOOD);
    run_to_entry(child, SYS_write);
    CHECK(ptrace(PTRACE_SYSCALL, child, 0, 0) == 0);
    await_state(child, 'S');
    fork_point();
    pthread_t reader;
    CHECK(pthread_create(&reader, NULL, read_much, NULL) == 0 && next_stop(child) == CALL_STOP);
    size_t seen = registers_of(child).rax;
    for (; seen < LARGE_BYTES; seen += registers_of(child).rax) {
        CHECK(run(PTRACE_SYSCALL, child) == CALL_STOP && registers_of(child).orig_rax == SYS_write);
        CHECK(run(PTRACE_SYSCALL, child) == CALL_STOP);
    }
    CHECK(seen == LARGE_BYTES && pthread_join(reader, NULL) == 0);
    finish(child);
}

/* The registers that a system call changes, and the red zone, must come through. */
static void *spin(void *unused)
{
    long a = 1, c = 2, kept;
    shared->spinning++;
    __asm__ volatile("sub $256, %%rsp; movq $3, -8(%%rsp); mov $4, %%r11\n"
                     "0: inc %0; inc %1; inc %%r11; cmpl $0, (%3); je 0b\n"
                     "mov -8(%%rsp), %2; add %%r11, %2; add $256, %%rsp"
                     : "+a"(a), "+c"(c), "=&d"(kept)
                     : "S"(&shared->may_go)
                     : "r11", "memory", "cc");
    CHECK(c == a + 1 && kept == a + 6 && syscall(SYS_getppid) > 1);
    return unused;
}

static void spin_alone(void)
{
    CHECK(syscall(SYS_gettid) > 0);
    spin(NULL);
}

static void check_computing(bool seize, int request)
{
    pid_t child = start(spin_alone, seize, PTRACE_O_TRACESYSGOOD);
    run_to_entry(child, SYS_gettid);
    CHECK(run(PTRACE_SYSCALL, child) == CALL_STOP && ptrace(request, child, 0, 0) == 0);
    fork_while_running();
    shared->may_go = 1;
    if (request == PTRACE_CONT) {
        CHECK(exits_well(child));
        return;
    }
    CHECK(next_stop(child) == CALL_STOP && registers_of(child).orig_rax == SYS_getppid);
    finish(child);
}

static void computing_with_calls_traced(void)
{
    check_computing(true, PTRACE_SYSCALL);
}

static void computing_after_continuing(void)
{
    check_computing(false, PTRACE_CONT);
}

static void spin_in_threads(void)
{
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT(threads); i++)
        CHECK(pthread_create(&threads[i], NULL, spin, NULL) == 0);
    for (size_t i = 0; i < COUNT(threads); i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

static void threads_in_one_loop_that_were_resumed_differently(void)
{
    pid_t child = start(spin_in_threads, false, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE), threads[3];
    for (size_t i = 0; i < COUNT(threads); i++) {
        CHECK(run(PTRACE_CONT, child) == EVENT(CLONE) &&
              next_stop(threads[i] = event_message(child)) == SIGSTOP);
        CHECK(ptrace(PTRACE_CONT, threads[i], 0, 0) == 0);
    }
    CHECK(ptrace(PTRACE_CONT, child, 0, 0) == 0);
    while (shared->spinning < 3)
        usleep(1000);
    CHECK(syscall(SYS_tkill, threads[1], SIGSTOP) == 0 && next_stop(threads[1]) == SIGSTOP);
    CHECK(ptrace(PTRACE_SYSCALL, threads[1], 0, 0) == 0);
    fork_while_running();
    shared->may_go = 1;
    CHECK(next_stop(threads[1]) == CALL_STOP && ptrace(PTRACE_CONT, threads[1], 0, 0) == 0);
    for (size_t i = 0; i < COUNT(threads); i++)
        CHECK(exits_well(threads[i]));
    CHECK(exits_well(child));
}

static void only_the_main_thread(void)
{
    pid_t child = start(spin_in_threads, false, 0);
    CHECK(ptrace(PTRACE_CONT, child, 0, 0) == 0);
    while (shared->spinning < 3)
        usleep(1000);
    fork_while_running();
    shared->may_go = 1;
    CHECK(exits_well(child));
}

static int do_nothing(void *unused)
{
    return unused != NULL;
}

static void cause_every_event(void)
{
    static char stack[16 * PAGE];
    const int flags[] = {SIGCHLD, CLONE_VFORK | SIGCHLD, 0};
    for (size_t i = 0; i < COUNT(flags); i++)
        CHECK(waitpid(clone(do_nothing, stack + sizeof stack, flags[i], NULL), NULL, __WALL) > 0);
    CHECK(waitpid(-1, NULL, __WALL) < 0 && errno == ECHILD);
    execl("/bin/true", "true", NULL);
    _exit(2);
}

static void check_options(bool seize, long options)
{
    pid_t child = start(cause_every_event, seize, options);
    CHECK(run(PTRACE_SYSCALL, child) == (options & PTRACE_O_TRACESYSGOOD ? CALL_STOP : SIGTRAP));
    fork_while_stopped(child, true);
    long seen = run(PTRACE_SYSCALL, child) == CALL_STOP ? PTRACE_O_TRACESYSGOOD : 0;
    int status;
    for (pid_t tid = child; tid > 0; tid = waitpid(-1, &status, __WALL)) {
        ptrace(PTRACE_CONT, tid, 0, 0);
        siginfo_t next;
        if (waitid(P_ALL, 0, &next, WEXITED | WNOWAIT | __WALL) < 0)
            break;
        int event = next.si_status >> 8;
        CHECK(next.si_code == CLD_TRAPPED || next.si_status == 0);
        CHECK(event != PTRACE_EVENT_STOP || seize);
        seen |= event && event != PTRACE_EVENT_STOP ? 1 << event : 0;
    }
    CHECK(seen == options);
}

static void some_options(void)
{
    check_options(true,
                  PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXIT);
}

static void the_other_options(void)
{
    check_options(false, PTRACE_O_TRACEFORK | PTRACE_O_TRACEEXEC | PTRACE_O_TRACEVFORKDONE);
}

static void *trace_from_thread(void *unused)
{
    at_the_entry_of_a_call();
    return unused;
}

static void tracer_that_is_not_the_main_thread(void)
{
    pthread_t thread;
    set_blocked(SIG_BLOCK, SIGCHLD);
    CHECK(pthread_create(&thread, NULL, trace_from_thread, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void *trace_and_end(void *unused)
{
    await_state(getpid(), 'Z');
    trace_from_thread(unused);
    put(STDOUT_FILENO, "passed\n");
    _exit(0);
}

static void tracer_whose_main_thread_has_exited(void)
{
    pthread_t thread;
    set_blocked(SIG_BLOCK, SIGCHLD);
    CHECK(pthread_create(&thread, NULL, trace_and_end, NULL) == 0);
    pthread_exit(NULL);
}

static void beside_a_stopped_job(void)
{
    pid_t job = fork();
    if (job == 0)
        _exit(raise(SIGSTOP));
    CHECK(waitpid(job, NULL, WUNTRACED) == job);
    at_the_entry_of_a_call();
    await_state(job, 'T');
    CHECK(kill(job, SIGCONT) == 0 && exits_well(job));
}

SCENARIOS(SCENARIO(at_the_entry_of_a_call), SCENARIO(at_an_exit_that_is_not_collected),
          SCENARIO(at_an_emulated_call), SCENARIO(at_an_interrupt),
          SCENARIO(at_a_signal_that_is_not_collected), SCENARIO(with_another_stop_pending),
          SCENARIO(with_a_watchpoint), SCENARIO(blocked_with_calls_traced),
          SCENARIO(blocked_with_calls_traced_and_not_seized), SCENARIO(blocked_after_continuing),
          SCENARIO(blocked_after_continuing_and_not_seized), SCENARIO(blocked_in_a_step),
          SCENARIO(blocked_in_a_step_and_not_seized), SCENARIO(in_a_wait_that_a_stop_would_fail),
          SCENARIO(in_a_wait_that_the_kernel_restarts), SCENARIO(in_a_write_that_is_half_done),
          SCENARIO(computing_with_calls_traced), SCENARIO(computing_after_continuing),
          SCENARIO(threads_in_one_loop_that_were_resumed_differently), SCENARIO(only_the_main_thread),
          SCENARIO(some_options), SCENARIO(the_other_options), SCENARIO(tracer_that_is_not_the_main_thread),
          SCENARIO(tracer_whose_main_thread_has_exited), SCENARIO(beside_a_stopped_job))
