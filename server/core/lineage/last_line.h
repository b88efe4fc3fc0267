/* The latest line of a stream that is not blank, finished or not, as plain text. A zeroed struct is ready. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define LAST_LINE_MAX_BYTES 200

struct last_line {
    char text[LAST_LINE_MAX_BYTES + 1];
    size_t length;
    bool is_open; /* what comes next belongs to the same line */
    enum {
        IN_TEXT,
        IN_ESCAPE,
        IN_CONTROL_SEQUENCE,
        IN_CONTROL_STRING,
    } place;
};

/* Returns the text, or NULL while there is none. */
const char *last_line_add(struct last_line *line, const char *bytes, size_t length);
