/* One line on stderr per call, from any thread. Control characters are replaced, since messages quote
 * sandboxes and clients. Libraries return errors; only the top logs them. */
#pragma once

#include "coppice/error.h"

void log_info(const char *format, ...) printf_like(1);
void log_error(const char *format, ...) printf_like(1);
