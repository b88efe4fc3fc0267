/* crowd KIND COUNT: holds many of one kind of thing across a fork point, and then checks each. */
#include "sockets.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#define MOST 16384
#define STACK_BYTES (16 * PAGE)

static int count, ends[MOST][2];

static void check_pairs(void)
{
    for (int i = 0; i < count; i++)
        CHECK(write(ends[i][1], &i, sizeof i) == sizeof i);
    fork_point();
    for (int i = 0, found; i < count; i++)
        CHECK(read(ends[i][0], &found, sizeof found) == sizeof found && found == i);
}

static void pipes(void)
{
    for (int i = 0; i < count; i++)
        CHECK(pipe(ends[i]) == 0);
    check_pairs();
}

static void connect_through(struct address address)
{
    int listener = listening(bound(SOCK_STREAM, address), 1);
    for (int i = 0; i < count; i++) {
        ends[i][0] = connected(SOCK_STREAM, address);
        ends[i][1] = accepted(listener);
    }
    check_pairs();
}

static void tcp(void)
{
    connect_through(ip("127.0.0.1", 8000));
}

static void unix_sockets(void)
{
    connect_through(named("@crowd"));
}

static void eventfds(void)
{
    int epoll_fd = epoll_create1(0);
    for (int i = 0; i < count; i++)
        CHECK(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, ends[i][0] = eventfd(0, 0),
                        &(struct epoll_event){EPOLLIN | EPOLLET, {.fd = i}}) == 0);
    fork_point();
    struct epoll_event event;
    for (int i = 0; i < count; i++)
        CHECK(eventfd_write(ends[i][0], 1) == 0 && epoll_wait(epoll_fd, &event, 1, 0) == 1 &&
              event.data.fd == i);
}

static void opens(void)
{
    for (int i = 0; i < count; i++)
        CHECK(lseek(ends[i][0] = open("/etc/passwd", O_RDONLY), i, SEEK_SET) == i);
    fork_point();
    for (int i = 0; i < count; i++)
        CHECK(lseek(ends[i][0], 0, SEEK_CUR) == i);
}

static void mappings(void)
{
    char *pages = map_filled(2 * PAGE * (size_t)count, MAP_PRIVATE, 'x');
    for (size_t i = 0; i < (size_t)count; i++)
        CHECK(munmap(pages + 2 * PAGE * i, PAGE) == 0);
    fork_point();
    for (size_t i = 0; i < (size_t)count; i++)
        CHECK(is_filled(pages + 2 * PAGE * i + PAGE, PAGE, 'x'));
}

static void *await_the_end(void *answer)
{
    return gives(ends[0][0], "") ? answer : NULL;
}

static void threads(void)
{
    static pthread_t all[MOST];
    pthread_attr_t small;
    CHECK(pipe(ends[0]) == 0 && pthread_attr_init(&small) == 0 &&
          pthread_attr_setstacksize(&small, STACK_BYTES) == 0);
    for (int i = 0; i < count; i++)
        CHECK(pthread_create(&all[i], &small, await_the_end, &ends[i]) == 0);
    fork_point();
    CHECK(close(ends[0][1]) == 0);
    void *answer;
    for (int i = 0; i < count; i++)
        CHECK(pthread_join(all[i], &answer) == 0 && answer == &ends[i]);
}

static int await_end_of_input(void)
{
    return !gives(ends[0][0], "");
}

/* Unlike forks, these each have their mappings at addresses of their own. */
static int run_cat(void)
{
    return dup2(ends[0][0], STDIN_FILENO) < 0 || execlp("cat", "cat", NULL);
}

static void start_children(int (*child)(void))
{
    static pid_t all[MOST];
    CHECK(pipe(ends[0]) == 0);
    for (int i = 0; i < count; i++)
        if ((all[i] = fork()) == 0)
            _exit(close(ends[0][1]) < 0 || child());
    for (int i = 0; i < count; i++)
        await_state(all[i], 'S');
    set_blocked(SIG_BLOCK, SIGCHLD);
    fork_point();
    sigset_t pending;
    CHECK(sigpending(&pending) == 0 && sigisemptyset(&pending) && waitpid(-1, NULL, WNOHANG | __WALL) == 0);
    CHECK(close(ends[0][1]) == 0);
    /* Once all have ended, they are reaped in the order of their births. */
    for (int i = 0; i < count; i++)
        CHECK(waitid(P_PID, (id_t)all[i], &(siginfo_t){0}, WEXITED | WNOWAIT) == 0);
    for (int i = 0, status; i < count; i++)
        CHECK(wait(&status) == all[i] && status == 0);
}

static void processes(void)
{
    start_children(await_end_of_input);
}

static void programs(void)
{
    start_children(run_cat);
}

/* Two processes have different files under the same numbers. */
static void contested(void)
{
    pid_t child = fork();
    for (int i = 0; i < count; i++)
        CHECK(eventfd(0, 0) >= 0);
    if (child == 0)
        _exit(pause());
    await_state(child, 'S');
    fork_point();
    CHECK(kill(child, SIGKILL) == 0);
}

int main(int argc, char **argv)
{
    static const struct scenario kinds[] = {SCENARIO(pipes),    SCENARIO(tcp),       SCENARIO(unix_sockets),
                                            SCENARIO(eventfds), SCENARIO(opens),     SCENARIO(mappings),
                                            SCENARIO(threads),  SCENARIO(processes), SCENARIO(programs),
                                            SCENARIO(contested)};
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0);
    count = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 0;
    CHECK(count <= MOST);
    return run_scenario(argc, argv, kinds, COUNT(kinds));
}
