/* What the host can tell of a machine: what its monitor uses. */
#include "engine/microvm/microvm.h"

struct microvm_probe *microvm_probe_open(const struct microvm_sandbox *sandbox)
{
    sandbox->probe->users++;
    return sandbox->probe;
}

void microvm_probe_close(struct microvm_probe *probe)
{
    if (--probe->users)
        return;
    for (size_t i = 0; i < MAX_DISKS; i++)
        disk_free(probe->disks[i]);
    map_free(probe->origin_disk);
    free(probe);
}

struct usage microvm_measure(const struct microvm_probe *probe)
{
    struct usage usage = {0};
    usage_add_process(probe->pid, &usage);
    usage.disk_bytes = disk_own_bytes(probe->disks[0]);
    return usage;
}
