/* What a running sandbox uses, by the host's /proc and its upper folder. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/disk_usage.h"
#include "engine/process/capture/procfs.h"
#include "engine/process/inspect/inspect.h"
#include "engine/process/shared/maps.h"

#include <inttypes.h>
#include <linux/magic.h>
#include <search.h>
#include <string.h>
#include <sys/vfs.h>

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

int process_engine_measure_processes(const struct engine_probe *probe, struct usage *usage, struct error *err)
{
    if (visit_processes(probe, deadline_from_now(), add_process, usage))
        return 0;
    return error_set(err, ETIMEDOUT, "its processes cannot be measured within %d seconds",
                     TIME_LIMIT_SECONDS);
}

/* Files that have lost their last name, and take space for as long as a process uses them. */
struct nameless {
    void *inodes; /* a tsearch tree, whose keys are the numbers themselves */
    uint64_t bytes;
};

static int compare_keys(const void *left, const void *right)
{
    return ((uintptr_t)left > (uintptr_t)right) - ((uintptr_t)left < (uintptr_t)right);
}

static void keep_key(void *key)
{
    (void)key;
}

static void add_if_nameless(int dir_fd, const char *link, struct nameless *nameless)
{
    struct stat status;
    if (fstatat(dir_fd, link, &status, 0) < 0 || status.st_nlink || !S_ISREG(status.st_mode))
        return;
    /* Shared memory looks the same, and counts as memory. */
    scoped_fd int fd = openat(dir_fd, link, O_PATH | O_CLOEXEC);
    struct statfs system;
    const void *key = (const void *)(uintptr_t)status.st_ino;
    if (fd >= 0 && fstatfs(fd, &system) == 0 && system.f_type == OVERLAYFS_SUPER_MAGIC &&
        !tfind(key, &nameless->inodes, compare_keys) && tsearch(key, &nameless->inodes, compare_keys))
        nameless->bytes += disk_bytes_of_name(&status);
}

static void add_nameless_files(pid_t pid, void *nameless)
{
    scoped_fd int process_fd = procfs_open(pid, ".", O_PATH | O_DIRECTORY);
    scoped_dir DIR *fds = process_fd < 0 ? NULL : open_dir_at(process_fd, "fd");
    for (struct dirent *entry; fds && (entry = next_entry(fds));)
        add_if_nameless(dirfd(fds), entry->d_name, nameless);

    /* Only real root may follow the links in map_files. */
    scoped_buffer struct buffer maps = {0};
    if (!fds || engine_is_rootless() || procfs_read(pid, "maps", &maps, &(struct error){0}) < 0)
        return;
    char *rest = maps.data;
    for (const char *line; (line = strsep(&rest, "\n"));) {
        struct maps_line mapping;
        if (!strstr(line, " (deleted)") || !maps_parse_line(line, &mapping))
            continue;
        scoped_free char *link = xasprintf("map_files/%" PRIx64 "-%" PRIx64, mapping.start, mapping.end);
        add_if_nameless(process_fd, link, nameless);
    }
}

int process_engine_measure_disk(const struct engine_probe *probe, uint64_t *ret_bytes, struct error *err)
{
    scoped_fd int folder_fd = openat(probe->origin->engine->sandboxes_fd, probe->id, O_PATH | O_CLOEXEC);
    if (folder_fd < 0)
        return error_errno(err, "open the sandbox's folder");
    /* These come first, so that a file that is deleted meanwhile is missed rather than counted twice. */
    struct nameless nameless = {0};
    visit_processes(probe, deadline_from_now(), add_nameless_files, &nameless);
    tdestroy(nameless.inodes, keep_key);
    int64_t deadline_us = deadline_from_now();
    /* The overlay keeps one more name there for a file that has several. */
    *ret_bytes = nameless.bytes + disk_bytes_in_folder(folder_fd, "work/index", deadline_us) +
                 disk_bytes_in_folder(folder_fd, "upper", deadline_us);
    return 0;
}
