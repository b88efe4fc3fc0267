#include "coppice/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#define ELLIPSIS "..."
#define KEPT_END_BYTES ((ERROR_MESSAGE_SIZE - sizeof ELLIPSIS) / 2)

static bool continues_character(char byte)
{
    return (byte & 0xc0) == 0x80;
}

/* What is too long loses its middle, so that a long path cannot push the cause out. */
static void join(struct error *err, const char *format, va_list arguments, const char *cause)
{
    char message[2 * ERROR_MESSAGE_SIZE + 1] = "";
    vsnprintf(message, ERROR_MESSAGE_SIZE, format, arguments);
    size_t context = strlen(message);
    if (cause)
        snprintf(message + context, sizeof message - context, ": %s", cause);
    size_t length = strlen(message);
    if (length < sizeof err->message) {
        snprintf(err->message, sizeof err->message, "%s", message);
        return;
    }
    size_t head = KEPT_END_BYTES, tail = length - KEPT_END_BYTES;
    while (head && continues_character(message[head]))
        head--;
    while (continues_character(message[tail]))
        tail++;
    snprintf(err->message, sizeof err->message, "%.*s" ELLIPSIS "%s", (int)head, message, message + tail);
}

void error_describe(struct error *err, int code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    err->code = code > 0 ? code : EIO;
    join(err, format, arguments, NULL);
    va_end(arguments);
}

void error_describe_errno(struct error *err, const char *format, ...)
{
    err->code = errno > 0 ? errno : EIO;
    /* Unlike strerror, this takes no lock, so it is safe after a raw clone. */
    const char *cause = strerrordesc_np(err->code);
    va_list arguments;
    va_start(arguments, format);
    join(err, format, arguments, cause ? cause : "unknown error");
    va_end(arguments);
}

void error_prefix(struct error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    join(err, format, arguments, err->message);
    va_end(arguments);
}
