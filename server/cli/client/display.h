/* Printing. Names, metadata, paths and output come from sandboxes and other clients, so nothing here lets a
 * control character through to a terminal. */
#pragma once

#include "api/common/json.h"

#include <stdbool.h>
#include <stdio.h>

/* Appends text as one line, with invalid UTF-8 and all that could steer a terminal or reorder the line
 * written as escapes such as \x1b. Beyond max_width columns it is cut short. Returns its width. */
size_t append_visible(struct buffer *out, const char *text, size_t max_width);
void print_visible(const char *text);
void print_failure(const char *message);

/* Each prints one line, in which such characters are JSON's escapes. */
void print_json(const cJSON *json);
void print_json_text(const char *text);

/* Prints many lines, which may arrive in pieces. A terminal gets their text, tabs and colours, and a pipe or
 * a file their exact bytes. */
struct text_stream {
    FILE *file;
    struct buffer held; /* the start of a character or of a colour */
    bool coloured;
};

void text_stream_write(struct text_stream *stream, const char *bytes, size_t length);
void text_stream_end(struct text_stream *stream);

/* Aligned columns. Cells are added row by row, the headings first. */
struct table {
    size_t columns;
    size_t max_width; /* of a cell; 0 for no limit */
    struct cell *cells;
    size_t count, capacity;
};

void table_add(struct table *table, const char *format, ...) printf_like(2);
void table_add_size(struct table *table, double bytes);
void table_add_age(struct table *table, double unix_seconds);
/* Frees the cells. */
void table_print(struct table *table);

/* Fails if anything that was printed on stdout is lost. */
int flush_output(struct error *err);
