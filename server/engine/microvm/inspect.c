/* What the host can tell of a machine: what its monitor uses. Its files are a file system that the guest
 * wrote, which the host does not parse, so there is no diff. */
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>

struct engine_probe {
    pid_t pid;
    int disk_fd;
};

struct engine_probe *microvm_probe_open(const struct engine_sandbox *sandbox)
{
    struct engine_probe *probe = xcalloc(1, sizeof *probe);
    *probe = (struct engine_probe){sandbox->machine.pid, fcntl(sandbox->disk_fd, F_DUPFD_CLOEXEC, 0)};
    return probe;
}

void microvm_probe_close(struct engine_probe *probe)
{
    close_fd(&probe->disk_fd);
    free(probe);
}

int microvm_measure_processes(const struct engine_probe *probe, struct usage *usage, struct error *err)
{
    (void)err;
    usage_add_process(probe->pid, usage);
    return 0;
}

int microvm_measure_disk(const struct engine_probe *probe, uint64_t *ret_bytes, struct error *err)
{
    (void)err;
    *ret_bytes = sparse_bytes(probe->disk_fd);
    return 0;
}

static int refuse_diff(struct error *err)
{
    return error_set(err, ENOTSUP, "the microvm engine cannot compare files");
}

int microvm_list_changes(const struct engine_comparison *comparison, change_visitor *visit, void *context,
                         bool *ret_truncated, struct error *err)
{
    (void)comparison, (void)visit, (void)context;
    *ret_truncated = false;
    return refuse_diff(err);
}

int microvm_read_versions(const struct engine_comparison *comparison, const char *path, size_t max_bytes,
                          struct file_versions *out, struct error *err)
{
    (void)comparison, (void)path, (void)max_bytes, (void)out;
    return refuse_diff(err);
}

/* Baselines serve only diffs. */

int microvm_baseline_keep(const struct engine_probe *probe, const char *id, struct error *err)
{
    (void)probe, (void)id, (void)err;
    return 0;
}

void microvm_baseline_discard(struct engine *engine, const char *id)
{
    (void)engine, (void)id;
}

void microvm_baselines_keep_only(struct engine *engine, bool (*is_wanted)(void *context, const char *id),
                                 void *context)
{
    (void)engine, (void)is_wanted, (void)context;
}
