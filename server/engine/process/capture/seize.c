#include "engine/process/capture/seize.h"

#include "coppice/fs.h"
#include "engine/process/shared/kernel/procfs.h"

#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ptrace.h>

static _Thread_local sigjmp_buf way_out;
static _Thread_local volatile sig_atomic_t is_seizing;

void seize_prepare(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGRTMIN);
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}

long seize(pid_t tid, unsigned long options)
{
    if (sigsetjmp(way_out, 0)) {
        errno = EDEADLK;
        return -1;
    }
    is_seizing = true;
    long result = ptrace(PTRACE_SEIZE, tid, 0, options);
    is_seizing = false;
    return result;
}

static void jump_out(int signal)
{
    (void)signal;
    if (!is_seizing)
        return;
    is_seizing = false;
    siglongjmp(way_out, 1);
}

static bool has_other_tracer(pid_t pid, pid_t own_tid)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, path);
    scoped_buffer struct buffer status = {0};
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        if (procfs_read((pid_t)strtol(entry->d_name, NULL, 10), "status", &status, &(struct error){0}) < 0)
            continue;
        pid_t tracer = (pid_t)procfs_number(status.data, "TracerPid", 10);
        if (tracer && tracer != own_tid)
            return true;
    }
    return false;
}

void seize_abandon(pthread_t seizer, pid_t seizer_tid, pid_t pid)
{
    if (!has_other_tracer(pid, seizer_tid))
        return;
    sigaction(SIGRTMIN, &(struct sigaction){.sa_handler = jump_out, .sa_flags = SA_RESTART | SA_NODEFER},
              NULL);
    pthread_kill(seizer, SIGRTMIN);
}
