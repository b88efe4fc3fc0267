#include "engine/process/shared/kernel/maps.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>

bool maps_parse_line(const char *line, struct maps_line *ret)
{
    /* The fields of smaps start with a capital, and addresses are in lower case. */
    if (!(*line >= '0' && *line <= '9') && !(*line >= 'a' && *line <= 'f'))
        return false;

    char *next;
    struct maps_line parsed = {.start = strtoull(line, &next, 16)};
    if (*next != '-')
        return false;
    parsed.end = strtoull(next + 1, &next, 16);
    if (strnlen(next, 6) < 6)
        return false;
    parsed.protection = (next[1] == 'r' ? PROT_READ : 0) | (next[2] == 'w' ? PROT_WRITE : 0) |
                        (next[3] == 'x' ? PROT_EXEC : 0);
    parsed.shared = next[4] == 's';
    parsed.offset = strtoull(next + 5, &next, 16);
    unsigned major = (unsigned)strtoul(next, &next, 16);
    if (*next != ':')
        return false;
    parsed.device = makedev(major, (unsigned)strtoul(next + 1, &next, 16));
    parsed.inode = strtoull(next, &next, 10);
    parsed.name = next + strspn(next, " ");
    *ret = parsed;
    return true;
}

bool maps_is_vdso_part(const char *name)
{
    return strcmp(name, "[vdso]") == 0 || strncmp(name, "[vvar", 5) == 0;
}
