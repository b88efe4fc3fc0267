/* Finds out what a sandbox uses, at the moment that it asks. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "programs/files/sys_files.h"

#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

static int memory_fd = -1, pids_fd = -1;

void figures_prepare(int memory_cgroups_fd, int pids_cgroups_fd)
{
    memory_fd = memory_cgroups_fd;
    pids_fd = pids_cgroups_fd;
}

static bool read_text(int dir_fd, const char *folder, const char *name, struct buffer *out)
{
    scoped_free char *path = xasprintf("%s/%s", folder, name);
    return read_file_at(dir_fd, path, 64 * KIB, out, &(struct error){0}) == 0 && out->length;
}

static uint64_t number_after(const struct buffer *text, const char *label)
{
    const char *at = strstr(text->data, label);
    return at ? strtoull(at + strlen(label), NULL, 10) : 0;
}

/* Without a limit a sandbox has what the host has left. Without a cgroup, the server reports its use. */
void figures_sample_memory(struct figures *figures)
{
    struct memory_use *use = &figures->memory;
    scoped_buffer struct buffer text = {0};
    if (!figures->limits.memory_bytes && read_text(AT_FDCWD, "/proc", "meminfo", &text))
        use->total = use->anonymous =
            KIB * (number_after(&text, "MemTotal:") - number_after(&text, "MemAvailable:"));
    if (memory_fd < 0)
        return;
    if (read_text(memory_fd, figures->name, "memory.current", &text) ||
        read_text(memory_fd, figures->name, "memory.usage_in_bytes", &text))
        use->total = number_after(&text, "");
    if (!read_text(memory_fd, figures->name, "memory.stat", &text))
        return;
    use->anonymous = number_after(&text, strstr(text.data, "\nrss ") ? "\nrss " : "anon ");
    use->shared = number_after(&text, "\nshmem ");
    use->active_files = number_after(&text, "\nactive_file ");
    use->inactive_files = number_after(&text, "\ninactive_file ");
}

void figures_sample_processes(struct figures *figures)
{
    scoped_buffer struct buffer text = {0};
    if (pids_fd >= 0 && read_text(pids_fd, figures->name, "pids.current", &text))
        figures->processes = number_after(&text, "");
}

/* Taken from the clock, so that it also rises across restarts of the server with nothing stored. */
void figures_draw_generation(struct figures *figures)
{
    static _Atomic uint64_t last;
    uint64_t now_us = (uint64_t)clock_ns(CLOCK_REALTIME) / 1000;
    for (uint64_t seen = last; !figures->generation;)
        if (atomic_compare_exchange_strong(&last, &seen, MAX(seen + 1, now_us)))
            figures->generation = MAX(seen + 1, now_us);
}
