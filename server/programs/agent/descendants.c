/* Finds and kills all that a command has started.
 *
 * Sessions, groups, parents and environments can all be left behind, and a cgroup for each command would have
 * to be rebuilt in every fork. So a command is marked with the hard value of RLIMIT_LOCKS: Linux does not
 * enforce that limit, every descendant inherits it, and a capture carries it. A process that has changed it
 * is still found as long as its parent is. */
#include "programs/agent/agent.h"

#include "coppice/fs.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

#define PID_BITS 22
#define MARK_BASE ((uint64_t)1 << 62)
/* A sweep is repeated only if it found a newcomer, and those that it found start no more. */
#define MAX_SWEEPS 64

struct hunt {
    uint64_t mark;
    struct buffer found; /* pid_t */
};

/* A restored sandbox reuses IDs, and PIDs wrap, so neither would do alone. */
static uint64_t mark_of(uint64_t command_id, pid_t pid)
{
    return MARK_BASE | ((command_id << PID_BITS | (uint64_t)pid) % MARK_BASE);
}

void descendants_mark(uint64_t command_id)
{
    uint64_t mark = mark_of(command_id, getpid());
    setrlimit(RLIMIT_LOCKS, &(struct rlimit){mark, mark});
}

/* The second number after `label` in a file of the process, or the first; 0 if the process has gone. */
static uint64_t read_number(pid_t pid, const char *file, const char *label, bool second)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, file);
    scoped_buffer struct buffer text = {0};
    if (read_file_at(AT_FDCWD, path, MIB, &text, &(struct error){0}) < 0 || !text.length)
        return 0;
    const char *at = strstr(text.data, label);
    if (!at)
        return 0;
    at += strlen(label);
    at += strspn(at, " ");
    return strtoull(second ? at + strcspn(at, " ") : at, NULL, 10);
}

static bool is_found(const struct hunt *hunt, pid_t pid)
{
    for (size_t i = 0; i < hunt->found.length / sizeof pid; i++)
        if (((const pid_t *)(const void *)hunt->found.data)[i] == pid)
            return true;
    return false;
}

static void seize(struct hunt *hunt, pid_t pid, int signal)
{
    kill(pid, signal);
    buffer_append(&hunt->found, &pid, sizeof pid);
}

/* Returns whether it found any. */
static bool sweep(struct hunt *hunt, int signal)
{
    size_t before = hunt->found.length;
    scoped_dir DIR *processes = open_dir_at(AT_FDCWD, "/proc");
    for (struct dirent *entry; processes && (entry = next_entry(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 1 && !is_found(hunt, pid) &&
            (read_number(pid, "limits", "\nMax file locks", true) == hunt->mark ||
             is_found(hunt, (pid_t)read_number(pid, "status", "\nPPid:", false))))
            seize(hunt, pid, signal);
    }
    return hunt->found.length > before;
}

static void sweep_until_quiet(struct hunt *hunt, int signal)
{
    for (int sweeps = 0; sweeps < MAX_SWEEPS && sweep(hunt, signal);)
        sweeps++;
}

void descendants_kill(uint64_t command_id, pid_t pid, bool is_reaped)
{
    struct hunt hunt = {.mark = mark_of(command_id, pid)};
    /* Stopping comes first, so that none is orphaned before it is found, or reacts to the end of another. */
    if (!is_reaped)
        seize(&hunt, pid, SIGSTOP);
    sweep_until_quiet(&hunt, SIGSTOP);
    for (size_t i = 0; i < hunt.found.length / sizeof pid; i++)
        kill(((const pid_t *)(const void *)hunt.found.data)[i], SIGKILL);
    /* A thread that had not yet stopped may have forked. */
    sweep_until_quiet(&hunt, SIGKILL);
    buffer_free(&hunt.found);
}
