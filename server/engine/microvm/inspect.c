/* What the host can tell of a machine: what its monitor uses. */
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

#include <fcntl.h>

struct engine_probe *microvm_probe_open(const struct engine_sandbox *sandbox)
{
    struct engine_probe *probe = xcalloc(1, sizeof *probe);
    *probe = (struct engine_probe){.engine = sandbox->engine,
                                   .pid = sandbox->machine.pid,
                                   .disk_fd = fcntl(sandbox->disk_fd, F_DUPFD_CLOEXEC, 0),
                                   .origin_disk_fd = fcntl(sandbox->origin_disk_fd, F_DUPFD_CLOEXEC, 0)};
    return probe;
}

void microvm_probe_close(struct engine_probe *probe)
{
    close_fd(&probe->disk_fd);
    close_fd(&probe->origin_disk_fd);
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
