#include "coppice/log.h"

#include "coppice/clock.h"
#include "coppice/json_text.h"
#include "coppice/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static bool uses_json;

void log_use_json(void)
{
    uses_json = true;
}

bool log_is_json(void)
{
    return uses_json;
}

void log_members(const char *level, int64_t unix_ms, const char *members)
{
    fprintf(stderr, "{\"time\":\"%s\",\"level\":\"%s\",%s}\n", timestamp_format(unix_ms).text, level,
            members);
}

static void log_line(bool is_error, const char *format, va_list arguments)
{
    char line[1024];
    vsnprintf(line, sizeof line, format, arguments);
    if (uses_json) {
        scoped_buffer struct buffer members = {0};
        buffer_append_text(&members, "\"message\":");
        json_quote(&members, line, strlen(line));
        log_members(is_error ? "error" : "info", unix_time_ms(), members.data);
        return;
    }
    for (char *c = line; *c; c++)
        if ((unsigned char)*c < ' ' || *c == '\x7f')
            *c = '?';
    fprintf(stderr, "coppice: %s%s\n", is_error ? "error: " : "", line);
}

void log_info(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_line(false, format, arguments);
    va_end(arguments);
}

void log_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_line(true, format, arguments);
    va_end(arguments);
}
