#include "coppice/clock.h"
#include "coppice/descriptors.h"
#include "programs/files/daemon.h"

#include <malloc.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define SLICE_NS 100000

#define THREAD_STACK_BYTES (256 * KIB)
#define TIDY_INTERVAL_S 1
/* How long sandboxes that end with it get to write their last. */
#define LINGER_US (3 * 1000 * 1000)

struct settings settings;

/* A request that no thread can take would hang its sandbox for good, so this waits for room. */
void start_thread(void *(*run)(void *), void *argument)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
    thread_attributes_unfollow(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    for (pthread_t thread; pthread_create(&thread, &attributes, run, argument) != 0;)
        usleep(10 * 1000);
    pthread_attr_destroy(&attributes);
}

static void tidy(struct served *served)
{
    if (served->was_used && *served->opening.own_dir)
        servers_note_life();
    volume_tidy(served->volume, !served->was_used);
    served->was_used = false;
    commit_if_due(served);
}

static void *keep_tidy(void *unused)
{
    for (;;) {
        sleep(TIDY_INTERVAL_S);
        served_visit_all(tidy);
        malloc_trim(0);
    }
    return unused;
}

/* Someone waits for every request. Since Linux 6.12, a short time slice lets a thread that wakes run at once.
 */
static void ask_for_short_slices(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice_ns, deadline_ns, period_ns;
    } attributes = {.size = sizeof attributes, .nice = getpriority(PRIO_PROCESS, 0), .slice_ns = SLICE_NS};
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}

int main(int argc, char **argv)
{
    ask_for_short_slices();
    if (argc != 5 || chdir(argv[1]) < 0)
        return 2;
    settings = (struct settings){argv[2], (uid_t)strtoul(argv[4], NULL, 10), false};
    dup2(STDIN_FILENO, FILES_OFFER_FD);
    prctl(PR_SET_NAME, "coppice-files");
    /* Its writes are what cleans sandboxes' dirty pages, so they must not wait for those. */
    prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0);
    /* A signal for all of a service must not take the files away from a server that is still stopping. */
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    mallopt(M_ARENA_MAX, 2);
    following_prepare();
    start_thread(keep_tidy, NULL);

    servers_serve();
    settings.is_ending = true;

    /* A mount then ends with its last sandbox. */
    umount2(argv[3], MNT_DETACH);
    served_visit_all(commit_changes);
    for (int64_t until_us = monotonic_us() + LINGER_US; connections_open() && monotonic_us() < until_us;)
        usleep(1000);
    served_visit_all(commit_changes);
    _exit(0);
}
