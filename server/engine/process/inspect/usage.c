/* What a running sandbox uses, by the host's /proc and its upper folder. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/capture/procfs.h"
#include "engine/process/inspect/inspect.h"

#include <string.h>

#define TIME_LIMIT_SECONDS 5

struct engine_probe *process_engine_probe_open(const struct engine_sandbox *sandbox)
{
    struct engine_probe *probe = xcalloc(1, sizeof *probe);
    probe->origin = snapshot_ref(sandbox->origin);
    probe->pid = sandbox->pid;
    memcpy(probe->id, sandbox->id, sizeof probe->id);
    return probe;
}

void process_engine_probe_close(struct engine_probe *probe)
{
    snapshot_unref(probe->origin);
    free(probe);
}

int probe_open_upper(const struct engine_probe *probe)
{
    scoped_free char *path = xasprintf("%s/upper", probe->id);
    return openat(probe->origin->engine->sandboxes_fd, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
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

int process_engine_measure_processes(const struct engine_probe *probe, struct usage *usage, struct error *err)
{
    int64_t deadline_us = deadline_from_now();
    scoped_buffer struct buffer pids = {0};
    buffer_printf(&pids, "%d ", probe->pid);
    while (pids.length) {
        if (monotonic_us() > deadline_us)
            return error_set(err, ETIMEDOUT, "its processes cannot be measured within %d seconds",
                             TIME_LIMIT_SECONDS);
        char *end = NULL;
        pid_t pid = (pid_t)strtol(pids.data, &end, 10);
        buffer_consume(&pids, (size_t)(end - pids.data) + (*end != '\0'));
        usage_add_process(pid, usage);
        add_children(pid, &pids);
    }
    return 0;
}

static void add_folder(int parent_fd, const char *name, unsigned depth, int64_t deadline_us, uint64_t *bytes)
{
    scoped_dir DIR *dir = depth > MAX_FOLDER_DEPTH ? NULL : open_dir_at(parent_fd, name);
    for (struct dirent *entry; dir && monotonic_us() < deadline_us && (entry = next_entry(dir));) {
        struct stat status;
        if (fstatat(dirfd(dir), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) < 0)
            continue;
        /* The names of one file share its blocks. */
        uint64_t names = S_ISDIR(status.st_mode) || !status.st_nlink ? 1 : status.st_nlink;
        *bytes += (uint64_t)status.st_blocks * S_BLKSIZE / names;
        if (S_ISDIR(status.st_mode))
            add_folder(dirfd(dir), entry->d_name, depth + 1, deadline_us, bytes);
    }
}

int process_engine_measure_disk(const struct engine_probe *probe, uint64_t *ret_bytes, struct error *err)
{
    scoped_fd int upper_fd = probe_open_upper(probe);
    if (upper_fd < 0)
        return error_errno(err, "open the upper folder");
    *ret_bytes = 0;
    add_folder(upper_fd, ".", 0, deadline_from_now(), ret_bytes);
    return 0;
}
