/* A workload to be forked at any instant. Each activity has a process, which repeats rounds that check
 * themselves.
 *
 *   busy                 lists the activities
 *   busy ACTIVITY SEED   runs one of them, or "everything"
 *
 * Each "c" on stdin is answered once every activity has done more rounds. An "f" makes them finish. */
#include "busy_data.h"
#include "busy_tasks.h"

#include <time.h>

#define ROUNDS_PER_CHECK 3
#define STALL_LIMIT_S 40

static const struct scenario activities[] = {
    SCENARIO(forks),
    SCENARIO(orphans),
    SCENARIO(vforks),
    SCENARIO(execs),
    SCENARIO(execs_from_threads),
    SCENARIO(threads),
    SCENARIO(exits),
    SCENARIO(signals),
    SCENARIO(faults),
    SCENARIO(pipes),
    SCENARIO(socket_pairs),
    SCENARIO(files),
    SCENARIO(memory),
    SCENARIO(shared_memory),
    SCENARIO(kills),
    SCENARIO(stops),
    SCENARIO(tcp),
    SCENARIO(events),
    SCENARIO(timers),
    SCENARIO(locks),
};

static struct board {
    atomic_bool finishing;
    atomic_ulong rounds[COUNT(activities)];
} * board;
static pid_t workers[COUNT(activities)];

static _Noreturn void work(size_t index, bool in_company)
{
    for (unsigned long round = 0; !board->finishing; round++) {
        activities[index].run();
        CHECK(board->rounds[index]++ == round);
        /* Leave some of the processor to the server. */
        if (in_company)
            usleep((useconds_t)random_below(10000));
    }
    CHECK(waitpid(-1, NULL, __WALL | WNOHANG) < 0 && errno == ECHILD);
    _exit(0);
}

static _Noreturn void give_up(size_t index, const char *what, int status)
{
    dprintf(STDOUT_FILENO, "%s %s in round %lu, status %#x\n", activities[index].name, what,
            board->rounds[index], status);
    _exit(1);
}

static void await_rounds(void)
{
    unsigned long goals[COUNT(activities)];
    for (size_t i = 0; i < COUNT(activities); i++)
        goals[i] = board->rounds[i] + ROUNDS_PER_CHECK;
    time_t deadline = time(NULL) + STALL_LIMIT_S;
    for (size_t i = 0; i < COUNT(activities); i++)
        for (int status = 0; workers[i] && board->rounds[i] < goals[i]; usleep(500)) {
            if (waitpid(workers[i], &status, WNOHANG) != 0)
                give_up(i, "ended", status);
            if (time(NULL) > deadline)
                give_up(i, "stalled", 0);
        }
}

static void finish(void)
{
    board->finishing = true;
    for (size_t i = 0; i < COUNT(activities); i++) {
        int status = workers[i] ? status_of(workers[i]) : 0;
        if (status != 0)
            give_up(i, "ended", status);
    }
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return run_scenario(1, argv, activities, COUNT(activities));
    if (strcmp(argv[1], "exec") == 0)
        return follow_exec_plan(argv[2]);

    bool everything = strcmp(argv[1], "everything") == 0;
    random_state = mix(strtoull(argv[2], NULL, 10));
    board = (struct board *)map_filled(sizeof *board, MAP_SHARED, 0);
    size_t started = 0;
    for (size_t i = 0; i < COUNT(activities); i++)
        if (everything || strcmp(argv[1], activities[i].name) == 0) {
            if ((workers[i] = checked_fork()) == 0)
                work(i, everything);
            started++;
        }
    CHECK(started > 0);

    for (char request[2]; read(STDIN_FILENO, request, sizeof request) == sizeof request;) {
        await_rounds();
        if (request[0] == 'f')
            finish();
        put(STDOUT_FILENO, request[0] == 'f' ? "finished\n" : "working\n");
    }
    return 1;
}
