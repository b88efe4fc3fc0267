/* A twin is a fork of a frozen process that does nothing but keep its pages. It is a child of the agent,
 * which reaps it, and the sandbox can kill it, which fails the attempt. */
#include "coppice/text.h"
#include "engine/process/capture/capture.h"
#include "engine/process/capture/memory/page_store.h"

#include <signal.h>
#include <string.h>
#include <sys/pidfd.h>

/* Below this the writing is over in milliseconds, and keeping the agent parked allows another attempt. */
#define RELEASE_AGENT_FROM_BYTES (64 * MIB)
/* From here a second copy of the pages, in the way of the first child, costs more than another process. */
#define DEFER_FROM_BYTES (64 * MIB)
#define EXIT_TIMEOUT_MS 10000
#define TASK_IS_EXITING 0x4

int twin_adopt(struct capture *capture, struct subject *subject, int32_t inner_pid, struct error *err)
{
    scoped_buffer struct buffer children = {0}, status = {0};
    int r = procfs_read_children(capture->sandbox->pid, capture->sandbox->pid, &children, err);
    if (r < 0)
        return r;
    /* The newest child comes last. */
    const char *last = children.length > 1 ? memrchr(children.data, ' ', children.length - 1) : NULL;
    pid_t pid = (pid_t)strtol(last ? last : children.data, NULL, 10);
    if (procfs_read(pid, "status", &status, err) < 0 || procfs_inner_id(status.data, "NSpid") != inner_pid)
        return error_set(err, ESRCH, "its twin was lost");
    int pidfd = pidfd_open(pid, 0);
    if (pidfd < 0) {
        kill(pid, SIGKILL);
        return error_errno(err, "hold its twin");
    }
    *table_add(capture->twins) = (struct twin){pid, pidfd, subject->row, subject->private_bytes};

    uint64_t twin_kib = procfs_number(status.data, "VmSize", 10);
    if ((r = procfs_read(subject->pid, "status", &status, err)) < 0)
        return r;
    subject->has_twin = true;
    subject->twin_is_partial =
        procfs_number(status.data, "VmSize", 10) != twin_kib || procfs_number(status.data, "VmLck", 10);
    return 0;
}

/* Whether a child still runs the same program, and so will have pages to compare with this one's. */
static bool has_forks(const struct state *state, const struct saved_process *process)
{
    table_for_each (child, state->processes)
        if (child->parent_pid == process->pid && child->layout[0] == process->layout[0])
            return true;
    return false;
}

int twins_save(struct capture *capture, struct error *err)
{
    uint64_t total_bytes = 0;
    table_for_each (twin, capture->twins)
        total_bytes += twin->private_bytes;
    capture->is_last_attempt = capture->agent->thawed && total_bytes >= RELEASE_AGENT_FROM_BYTES;
    if (capture->is_last_attempt)
        capture->agent->thawed(capture->agent->context);

    if (total_bytes >= DEFER_FROM_BYTES)
        page_store_await_earlier(capture->pages);
    table_for_each (twin, capture->twins) {
        const struct saved_process *process = &capture->state.processes.rows[twin->process];
        bool may_defer = capture->agent->children && twin->private_bytes >= DEFER_FROM_BYTES &&
                         !has_forks(&capture->state, process);
        int r = memory_save(capture, twin->pid, twin->process,
                            may_defer ? PAGES_OF_TWIN_OR_DEFERRED : PAGES_OF_TWIN, err);
        /* Only a twin that is still there is sure to have been the one that was read, and whole. */
        if (process_exits_within(twin->pidfd, 0))
            r = error_set(err, ESRCH, "the copy of its memory was killed before it was stored");
        if (r < 0)
            return error_wrap(err, "process %d (%.15s)", process->pid, process->name);
    }
    return 0;
}

void twins_end(struct capture *capture)
{
    table_for_each (twin, capture->twins) {
        if (twin->pidfd >= 0)
            pidfd_send_signal(twin->pidfd, SIGKILL, NULL, 0);
        close_fd(&twin->pidfd);
    }
}

void twins_end_strays(pid_t agent_pid)
{
    scoped_buffer struct buffer children = {0}, name = {0};
    struct error ignored;
    if (procfs_read_children(agent_pid, agent_pid, &children, &ignored) < 0)
        return;
    char *next = children.data;
    for (pid_t child; (child = (pid_t)strtol(next, &next, 10)) > 0;)
        if (procfs_read(child, "comm", &name, &ignored) == 0 && text_equal(name.data, TWIN_NAME "\n"))
            kill(child,
                 SIGKILL); /* the agent reaps nothing until it is greeted, so the PID is still this one's */
}

void twins_await_earlier(pid_t agent_pid)
{
    scoped_buffer struct buffer children = {0}, stat = {0};
    struct error ignored;
    if (procfs_read_children(agent_pid, agent_pid, &children, &ignored) < 0)
        return;
    char *next = children.data;
    for (pid_t child; (child = (pid_t)strtol(next, &next, 10)) > 0;) {
        scoped_fd int pidfd = pidfd_open(child, 0);
        if (pidfd < 0 || procfs_read(child, "stat", &stat, &ignored) < 0 ||
            procfs_stat_field(stat.data, 20) > 1)
            continue;
        if (procfs_stat_field(stat.data, 9) & TASK_IS_EXITING ||
            procfs_stat_field(stat.data, 31) & 1U << (SIGKILL - 1))
            process_exits_within(pidfd, EXIT_TIMEOUT_MS);
    }
}
