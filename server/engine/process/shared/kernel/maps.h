/* Reads the lines of /proc/PID/maps and the headings of smaps. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct maps_line {
    uint64_t start, end, offset, device, inode;
    uint32_t protection;
    bool shared;
    const char *name; /* points into the line */
};

/* False for a line that is not a mapping's heading. */
bool maps_parse_line(const char *line, struct maps_line *ret);

/* The vDSO and its data pages, which can be moved but not made. */
bool maps_is_vdso_part(const char *name);
