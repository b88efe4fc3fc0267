/* A capture borrows its tasks' registers, so it must finish even if the server is killed. It therefore runs
 * in a process of its own, which shares the server's memory and descriptors while its caller waits, as after
 * vfork. The agent's channel and the data folder's lock last as long as that process does.
 *
 * Should it die too, or wait for a lock that a killed thread held, the kernel kills the agent, and so the
 * sandbox: nothing runs on with the wrong registers. */
#include "coppice/clock.h"
#include "coppice/log.h"
#include "engine/process/capture/capture.h"

#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#define STACK_BYTES (256 * KIB)
#define LOOK_INTERVAL_NS (20 * 1000 * 1000)
/* Less than the next server waits for the lock. */
#define ORPHAN_SECONDS 4

struct job {
    struct capture *capture;
    tracer_work *work;
    pid_t server_pid;
    bool is_over;
    int result;
    struct error *err;
};

static void *trace(void *opaque)
{
    struct job *job = opaque;
    job->result = job->work(job->capture, job->err);
    return NULL;
}

static bool ends_soon(pthread_t thread)
{
    int64_t until_ns = clock_ns(CLOCK_REALTIME) + LOOK_INTERVAL_NS;
    return pthread_timedjoin_np(thread, NULL,
                                &(struct timespec){until_ns / 1000000000, until_ns % 1000000000}) == 0;
}

static void attend(struct job *job, pthread_t thread)
{
    sigset_t alarms;
    sigemptyset(&alarms);
    sigaddset(&alarms, SIGALRM);
    for (bool is_orphan = false; !ends_soon(thread) && !(is_orphan && job->capture->is_thawed);) {
        freezer_unblock(&job->capture->freezer, thread);
        if (is_orphan || getppid() == job->server_pid)
            continue;
        is_orphan = true;
        pthread_sigmask(SIG_UNBLOCK, &alarms, NULL);
        alarm(ORPHAN_SECONDS);
    }
}

static void spare(pid_t agent)
{
    ptrace(PTRACE_INTERRUPT, agent, 0, 0);
    TEMP_FAILURE_RETRY(waitid(P_PID, (id_t)agent, &(siginfo_t){0}, WSTOPPED | WEXITED | WNOWAIT | __WALL));
    ptrace(PTRACE_DETACH, agent, 0, 0);
}

static int process_main(void *opaque)
{
    struct job *job = opaque;
    prctl(PR_SET_NAME, "coppice-capture");
    pid_t agent = job->capture->sandbox->pid;
    bool has_agent = ptrace(PTRACE_SEIZE, agent, 0, PTRACE_O_EXITKILL) == 0;
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, trace, job)))
        job->result = error_errno(job->err, "start the tracer");
    else
        attend(job, thread);
    if (has_agent)
        spare(agent);
    job->is_over = true;
    _exit(0);
}

int tracer_run(struct capture *capture, tracer_work *work, struct error *err)
{
    struct job job = {capture, work, getpid(), .err = err};
    _Alignas(16) char stack[STACK_BYTES];
    pid_t pid = clone(process_main, stack + sizeof stack, CLONE_VM | CLONE_FILES | CLONE_VFORK, &job);
    if (pid < 0)
        return error_errno(err, "start the tracer");
    /* At once, so that the sandbox is still running in the lineage, and its files are recovered. */
    if (!job.is_over) {
        log_error("a capture has died, and may have left the server's memory unsound; stopping");
        _exit(EXIT_FAILURE);
    }
    TEMP_FAILURE_RETRY(waitpid(pid, NULL, __WALL));
    return job.result;
}
