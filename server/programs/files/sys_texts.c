/* Words a sandbox's figures as the kernel's files do. */
#include "coppice/fs.h"
#include "programs/files/sys_files.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>
#include <sys/sysinfo.h>

#define CPU_PERIOD_US 100000
/* What version 1 shows for no limit. */
#define NO_MEMORY_LIMIT 0x7ffffffffffff000

static struct {
    uint64_t memory_bytes;
    unsigned processors, possible_processors;
    struct buffer processor; /* the first paragraph of its cpuinfo */
} host;

void texts_prepare(void)
{
    host.memory_bytes = (uint64_t)get_phys_pages() * (uint64_t)getpagesize();
    host.processors = (unsigned)get_nprocs();
    host.possible_processors = (unsigned)get_nprocs_conf();
    scoped_buffer struct buffer all = {0};
    if (read_file_at(AT_FDCWD, "/proc/cpuinfo", 64 * MIB, &all, &(struct error){0}) < 0 || !all.length)
        return;
    const char *end = strstr(all.data, "\n\n");
    buffer_append(&host.processor, all.data, end ? (size_t)(end + 1 - all.data) : all.length);
}

static unsigned processors_of(const struct figures *figures)
{
    unsigned asked = (figures->limits.millicpus + 999) / 1000;
    return asked ? MIN(asked, host.processors) : host.processors;
}

static uint64_t files_of(const struct memory_use *use)
{
    return use->active_files + use->inactive_files;
}

/* During a capture a sandbox may use more than its limit. */
void write_meminfo(const struct figures *figures, struct buffer *out)
{
    const struct memory_use *use = &figures->memory;
    uint64_t limit = figures->limits.memory_bytes;
    uint64_t total = limit ? MIN(limit, host.memory_bytes) : host.memory_bytes;
    uint64_t unused = total - MIN(total, use->total);
    const struct {
        const char *label;
        uint64_t bytes;
    } lines[] = {
        {"MemTotal:", total},
        {"MemFree:", unused},
        {"MemAvailable:", MIN(total, unused + files_of(use))},
        {"Buffers:", 0},
        {"Cached:", MIN(total - unused, files_of(use) + use->shared)},
        {"SwapCached:", 0},
        {"Active:", use->anonymous + use->shared + use->active_files},
        {"Inactive:", use->inactive_files},
        {"Active(anon):", use->anonymous + use->shared},
        {"Inactive(anon):", 0},
        {"Active(file):", use->active_files},
        {"Inactive(file):", use->inactive_files},
        {"SwapTotal:", 0},
        {"SwapFree:", 0},
        {"AnonPages:", use->anonymous},
        {"Shmem:", use->shared},
        {"Slab:", 0},
        {"SReclaimable:", 0},
        {"CommitLimit:", total},
        {"Committed_AS:", use->anonymous + use->shared},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(lines); i++)
        buffer_printf(out, "%-16s%8" PRIu64 " kB\n", lines[i].label, lines[i].bytes / KIB);
}

/* One package of cores like the host's first, each with one thread. */
static void write_processor(unsigned number, unsigned count, struct buffer *out)
{
    const struct {
        const char *label;
        unsigned value;
    } own[] = {{"processor\t", number},     {"physical id\t", 0},   {"siblings\t", count},
               {"core id\t", number},       {"cpu cores\t", count}, {"apicid\t", number},
               {"initial apicid\t", number}};
    for (const char *line = host.processor.data, *end; line && (end = strchr(line, '\n')); line = end + 1) {
        size_t i = 0;
        while (i < ARRAY_LENGTH(own) && strncmp(line, own[i].label, strlen(own[i].label)) != 0)
            i++;
        if (i < ARRAY_LENGTH(own))
            buffer_printf(out, "%.*s: %u\n", (int)strcspn(line, ":\n"), line, own[i].value);
        else
            buffer_append(out, line, (size_t)(end + 1 - line));
    }
    buffer_append_text(out, "\n");
}

void write_cpuinfo(const struct figures *figures, struct buffer *out)
{
    for (unsigned number = 0, count = processors_of(figures); number < count; number++)
        write_processor(number, count, out);
}

static void write_range(unsigned count, struct buffer *out)
{
    if (count > 1)
        buffer_append_text(out, "0-");
    buffer_printf(out, "%u\n", count - 1);
}

void write_online_processors(const struct figures *figures, struct buffer *out)
{
    write_range(processors_of(figures), out);
}

/* A thread runs on any of the host's, and allocators index arrays of this size by its number. */
void write_possible_processors(const struct figures *figures, struct buffer *out)
{
    (void)figures;
    write_range(host.possible_processors, out);
}

static void write_limit(uint64_t limit, const char *none, const char *rest, struct buffer *out)
{
    if (limit)
        buffer_printf(out, "%" PRIu64 "%s\n", limit, rest);
    else
        buffer_printf(out, "%s%s\n", none, rest);
}

void write_memory_max(const struct figures *figures, struct buffer *out)
{
    write_limit(figures->limits.memory_bytes, "max", "", out);
}

void write_memory_limit(const struct figures *figures, struct buffer *out)
{
    uint64_t limit = figures->limits.memory_bytes;
    buffer_printf(out, "%" PRIu64 "\n", limit ? limit : NO_MEMORY_LIMIT);
}

void write_memory_current(const struct figures *figures, struct buffer *out)
{
    buffer_printf(out, "%" PRIu64 "\n", figures->memory.total);
}

void write_memory_stat(const struct figures *figures, struct buffer *out)
{
    const struct memory_use *use = &figures->memory;
    buffer_printf(out,
                  "anon %" PRIu64 "\nfile %" PRIu64 "\nshmem %" PRIu64 "\ninactive_file %" PRIu64
                  "\nactive_file %" PRIu64 "\n",
                  use->anonymous, files_of(use) + use->shared, use->shared, use->inactive_files,
                  use->active_files);
}

static uint64_t quota_of(const struct figures *figures)
{
    return (uint64_t)figures->limits.millicpus * CPU_PERIOD_US / 1000;
}

void write_cpu_max(const struct figures *figures, struct buffer *out)
{
    write_limit(quota_of(figures), "max", " 100000", out);
}

void write_cpu_quota(const struct figures *figures, struct buffer *out)
{
    write_limit(quota_of(figures), "-1", "", out);
}

void write_pids_max(const struct figures *figures, struct buffer *out)
{
    write_limit(figures->limits.processes, "max", "", out);
}

void write_pids_current(const struct figures *figures, struct buffer *out)
{
    buffer_printf(out, "%" PRIu64 "\n", figures->processes);
}

void write_generation(const struct figures *figures, struct buffer *out)
{
    buffer_printf(out, "%0*" PRIu64 "\n", GENERATION_BYTES - 1, figures->generation);
}
