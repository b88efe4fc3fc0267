/* One line on stderr per call, from any thread. Control characters are replaced, since messages quote
 * sandboxes and clients. Libraries return errors; only the top logs them. */
#pragma once

#include "coppice/error.h"

#include <stdbool.h>
#include <stdint.h>

void log_info(const char *format, ...) printf_like(1);
void log_error(const char *format, ...) printf_like(1);

/* From here on each line is a JSON object. Call it before there are threads. */
void log_use_json(void);
bool log_is_json(void);
/* One such line, whose own members are given as JSON text without the braces. */
void log_members(const char *level, int64_t unix_ms, const char *members);
