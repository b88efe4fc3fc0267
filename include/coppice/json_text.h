/* Writes JSON text that is always valid, and on one line. Each call appends to *out. */
#pragma once

#include "coppice/buffer.h"

struct cJSON;

/* Writes a quoted string. Invalid UTF-8 becomes U+FFFD, and everything that could end a line is escaped. */
void json_quote(struct buffer *out, const char *bytes, size_t length);
/* Reads back as the same double, which cJSON's own digits may not. An infinity becomes null. */
void json_write_number(struct buffer *out, double value);
/* Writes a value that was parsed, with such strings and numbers. */
void json_write(struct buffer *out, const struct cJSON *value);
