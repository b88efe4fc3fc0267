#include "engine/process/shared/kernel/clocks.h"

#include "coppice/fs.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

static int64_t offset_ns(const char *text, const char *clock)
{
    const char *line = strstr(text, clock);
    if (!line)
        return 0;
    char *rest;
    int64_t seconds = strtoll(line + strlen(clock), &rest, 10);
    return seconds * 1000000000 + strtoll(rest, NULL, 10);
}

struct clock_offsets clock_offsets_of(pid_t pid)
{
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/timens_offsets", pid);
    scoped_buffer struct buffer text = {0};
    if (read_file_at(AT_FDCWD, path, KIB, &text, &(struct error){0}) < 0)
        return (struct clock_offsets){0};
    return (struct clock_offsets){offset_ns(text.data, "monotonic"), offset_ns(text.data, "boottime")};
}
