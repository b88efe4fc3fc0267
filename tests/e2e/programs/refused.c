/* State that a capture refuses. Each scenario checks afterwards that the attempt did it no harm. */
#include "sockets.h"

#include <linux/netlink.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/inotify.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/sem.h>

static void unread_netlink_reply(void)
{
    int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);
    struct nlmsghdr message = {sizeof message, NLMSG_NOOP, NLM_F_REQUEST | NLM_F_ACK, 0, 0};
    CHECK(fd == 3 && write(fd, &message, sizeof message) > 0);
    fork_point();
    CHECK(read(fd, &message, sizeof message) > 0 && message.nlmsg_type == NLMSG_ERROR);
}

static void epoll_in_flight(void)
{
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    pass(ends[0], "x", epoll_create1(0));
    fork_point();
    CHECK(take_passed(ends[1], "x") >= 0);
}

static void semaphore_with_undo(void)
{
    int set = semget(IPC_PRIVATE, 1, 0600);
    CHECK(semctl(set, 0, SETVAL, 1) == 0 && semop(set, &(struct sembuf){0, -1, SEM_UNDO}, 1) == 0);
    fork_point();
    CHECK(semctl(set, 0, GETVAL) == 0);
}

static void unread_inotify_event(void)
{
    int fd = inotify_init();
    CHECK(inotify_add_watch(fd, ".", IN_CREATE) == 1 && mkdir("new", 0700) == 0);
    fork_point();
    char event[64];
    CHECK(read(fd, event, sizeof event) > 0);
}

static void program_without_permission(void)
{
    CHECK(chmod("/proc/self/exe", 0600) == 0);
    fork_point();
}

static pid_t start_tracee(long options)
{
    pid_t child = fork();
    if (child == 0)
        _exit(pause());
    await_state(child, 'S');
    CHECK(ptrace(PTRACE_SEIZE, child, 0, options) == 0);
    return child;
}

/* Delivers a signal, and returns the status of the stop that follows. */
static int stop_after_signal(pid_t child, int signal)
{
    int status;
    CHECK(kill(child, signal) == 0 && waitpid(child, &status, 0) == child);
    CHECK(ptrace(PTRACE_CONT, child, 0, signal) == 0 && waitpid(child, &status, 0) == child);
    return status;
}

static void tracee_held_in_exit(void)
{
    pid_t child = start_tracee(PTRACE_O_TRACEEXIT);
    int status = stop_after_signal(child, SIGTERM);
    CHECK(status >> 16 == PTRACE_EVENT_EXIT);
    fork_point();
    CHECK(ptrace(PTRACE_CONT, child, 0, 0) == 0 && waitpid(child, &status, 0) == child && status == SIGTERM);
}

static void tracee_that_is_a_stopped_job(void)
{
    pid_t child = start_tracee(0);
    int status = stop_after_signal(child, SIGSTOP);
    CHECK(status >> 16 == PTRACE_EVENT_STOP && ptrace(PTRACE_LISTEN, child, 0, 0) == 0);
    fork_point();
    CHECK(kill(child, SIGCONT) == 0 && waitpid(child, &status, 0) == child &&
          status >> 16 == PTRACE_EVENT_STOP);
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
}

static void stopped_job_that_its_tracer_runs(void)
{
    int status;
    pid_t child = fork();
    if (child == 0)
        _exit(ptrace(PTRACE_TRACEME, 0, 0, 0) < 0 || raise(SIGSTOP) != 0 || raise(SIGUSR1) != 0);
    CHECK(waitpid(child, NULL, 0) == child && ptrace(PTRACE_CONT, child, 0, SIGSTOP) == 0);
    CHECK(waitpid(child, NULL, 0) == child && ptrace(PTRACE_CONT, child, 0, 0) == 0);
    CHECK(waitpid(child, &status, 0) == child && WSTOPSIG(status) == SIGUSR1);
    fork_point();
    CHECK(ptrace(PTRACE_DETACH, child, 0, 0) == 0);
    await_state(child, 'T');
    CHECK(kill(child, SIGCONT) == 0 && exits_well(child));
}

static void tracee_that_may_not_be_attached_again(void)
{
    pid_t child = fork();
    if (child == 0)
        _exit(ptrace(PTRACE_TRACEME, 0, 0, 0) < 0 || prctl(PR_SET_DUMPABLE, 0) < 0 || raise(SIGUSR1) != 0);
    CHECK(waitpid(child, NULL, 0) == child);
    fork_point();
    CHECK(ptrace(PTRACE_CONT, child, 0, 0) == 0 && exits_well(child));
}

static void tracer_that_is_traced(void)
{
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t tracer = fork();
    if (tracer == 0) {
        start_tracee(PTRACE_O_EXITKILL);
        put(ends[1], "attached");
        _exit(pause());
    }
    CHECK(gives(ends[0], "attached") && ptrace(PTRACE_SEIZE, tracer, 0, 0) == 0);
    fork_point();
    CHECK(kill(tracer, SIGKILL) == 0 && waitpid(tracer, NULL, 0) == tracer);
}

static int wait_forever(void *unused)
{
    (void)unused;
    return (int)syscall(SYS_pause);
}

static void shared_address_space(void)
{
    pid_t child =
        clone(wait_forever, map_filled(16 * PAGE, MAP_PRIVATE, 0) + 16 * PAGE, CLONE_VM | SIGCHLD, NULL);
    fork_point();
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
}

static void two_writers_of_a_sealed_memfd(void)
{
    int fd = memfd_create("sealed", MFD_ALLOW_SEALING);
    CHECK(ftruncate(fd, PAGE) == 0);
    char *bytes = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(bytes != MAP_FAILED && fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE) == 0);
    pid_t child = fork();
    if (child == 0)
        _exit(pause());
    fork_point();
    *bytes = 'a';
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
}

/* Returns the folder that it started from. */
static int descend_past_path_max(void)
{
    int start = open(".", O_PATH);
    char name[201] = {0};
    memset(name, 'd', sizeof name - 1);
    for (int depth = 0; depth < 21; depth++)
        CHECK(mkdir(name, 0700) == 0 && chdir(name) == 0);
    return start;
}

/* The files go too, since the test forks the sandbox afterwards. */
static void leave_the_depths(int start)
{
    CHECK(fchdir(start) == 0 && system("rm -r ddd*") == 0);
}

static void deep_working_folder(void)
{
    int start = descend_past_path_max();
    fork_point();
    leave_the_depths(start);
}

static void deep_open_file(void)
{
    int start = descend_past_path_max();
    CHECK(creat("file", 0600) == 4 && fchdir(start) == 0);
    fork_point();
    leave_the_depths(start);
}

static void deep_mapped_file(void)
{
    int start = descend_past_path_max(), fd = open("file", O_RDWR | O_CREAT, 0600);
    CHECK(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) != MAP_FAILED);
    CHECK(close(fd) == 0 && fchdir(start) == 0);
    fork_point();
    leave_the_depths(start);
}

static void deep_socket_file(void)
{
    int start = descend_past_path_max(), fd = socket(AF_UNIX, SOCK_DGRAM, 0);
    struct sockaddr_un address = {AF_UNIX, "socket"};
    CHECK(bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && fchdir(start) == 0);
    fork_point();
    leave_the_depths(start);
}

static void no_address_space_left(void)
{
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){0, 0}) == 0);
    fork_point();
}

static void no_data_space_left(void)
{
    CHECK(setrlimit(RLIMIT_DATA, &(struct rlimit){1, 1}) == 0);
    fork_point();
}

SCENARIOS(SCENARIO(unread_netlink_reply), SCENARIO(epoll_in_flight), SCENARIO(program_without_permission),
          SCENARIO(semaphore_with_undo), SCENARIO(unread_inotify_event), SCENARIO(tracee_held_in_exit),
          SCENARIO(tracee_that_is_a_stopped_job), SCENARIO(tracee_that_may_not_be_attached_again),
          SCENARIO(tracer_that_is_traced), SCENARIO(stopped_job_that_its_tracer_runs),
          SCENARIO(shared_address_space), SCENARIO(two_writers_of_a_sealed_memfd),
          SCENARIO(deep_working_folder), SCENARIO(deep_open_file), SCENARIO(deep_mapped_file),
          SCENARIO(deep_socket_file), SCENARIO(no_address_space_left), SCENARIO(no_data_space_left))
