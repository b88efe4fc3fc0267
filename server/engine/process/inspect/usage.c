/* What a running sandbox uses, by the host's /proc and its volume. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/inspect/inspect.h"
#include "engine/process/shared/kernel/procfs.h"

#include <fcntl.h>
#include <string.h>

#define TIME_LIMIT_SECONDS 5

struct engine_probe *process_engine_probe_open(const struct engine_sandbox *sandbox)
{
    struct engine_probe *probe = xcalloc(1, sizeof *probe);
    probe->origin = snapshot_ref(sandbox->origin);
    probe->pid = sandbox->pid;
    probe->volume = sandbox->volume;
    memcpy(probe->id, sandbox->id, sizeof probe->id);
    return probe;
}

void process_engine_probe_close(struct engine_probe *probe)
{
    snapshot_unref(probe->origin);
    free(probe);
}

static int64_t deadline_from_now(void)
{
    return monotonic_us() + (int64_t)TIME_LIMIT_SECONDS * 1000000;
}

/* Throughout, a process that has gone counts for nothing. */
void usage_add_process(pid_t pid, struct usage *usage)
{
    /* Its own user and system time, then that of the children it has reaped. */
    enum {
        FIRST_TIME_FIELD = 14,
        LAST_TIME_FIELD = 17
    };
    struct error ignored;
    scoped_buffer struct buffer text = {0};
    if (procfs_read(pid, "stat", &text, &ignored) < 0 || !text.length)
        return;
    usage->processes++;
    for (unsigned field = FIRST_TIME_FIELD; field <= LAST_TIME_FIELD; field++)
        usage->cpu_ms += procfs_stat_field(text.data, field) * 1000 / (uint64_t)sysconf(_SC_CLK_TCK);
    if (procfs_read(pid, "smaps_rollup", &text, &ignored) < 0 || !text.length)
        return;
    usage->private_bytes +=
        KIB * (procfs_number(text.data, "Private_Clean", 10) + procfs_number(text.data, "Private_Dirty", 10));
    usage->shared_bytes +=
        KIB * (procfs_number(text.data, "Shared_Clean", 10) + procfs_number(text.data, "Shared_Dirty", 10));
}

/* Appends their PIDs, each followed by a space. */
static void add_children(pid_t pid, struct buffer *pids)
{
    scoped_fd int tasks_fd = procfs_open(pid, "task", O_RDONLY | O_DIRECTORY);
    scoped_dir DIR *tasks = tasks_fd < 0 ? NULL : open_dir_at(tasks_fd, ".");
    scoped_buffer struct buffer text = {0};
    for (struct dirent *task; tasks && (task = next_entry(tasks));)
        if (procfs_read_children(pid, (pid_t)strtol(task->d_name, NULL, 10), &text, &(struct error){0}) == 0)
            buffer_append(pids, text.data, text.length);
}

/* False if time ran out. */
static bool visit_processes(const struct engine_probe *probe, int64_t deadline_us,
                            void (*visit)(pid_t pid, void *context), void *context)
{
    scoped_buffer struct buffer pids = {0};
    buffer_printf(&pids, "%d ", probe->pid);
    while (pids.length && monotonic_us() < deadline_us) {
        char *end = NULL;
        pid_t pid = (pid_t)strtol(pids.data, &end, 10);
        buffer_consume(&pids, (size_t)(end - pids.data) + (*end != '\0'));
        visit(pid, context);
        add_children(pid, &pids);
    }
    return !pids.length;
}

static void add_process(pid_t pid, void *usage)
{
    usage_add_process(pid, usage);
}

int process_engine_measure(const struct engine_probe *probe, struct usage *usage, struct error *err)
{
    if (!visit_processes(probe, deadline_from_now(), add_process, usage))
        return error_set(err, ETIMEDOUT, "its processes cannot be measured within %d seconds",
                         TIME_LIMIT_SECONDS);
    struct files_call call;
    int r = handle_call(&probe->volume, FILES_MEASURE, &call, err);
    if (r == 0)
        usage->disk_bytes = call.used_bytes;
    return r;
}

static void flush_process(pid_t pid, void *opaque)
{
    const struct engine_probe *probe = opaque;
    handle_flush_process(&probe->volume, probe->origin->state.sandbox.rows->device, pid, &(struct error){0});
}

void probe_flush_mappings(const struct engine_probe *probe)
{
    visit_processes(probe, deadline_from_now(), flush_process, (void *)probe);
}
