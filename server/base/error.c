#include "coppice/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void join(struct error *err, const char *format, va_list arguments, const char *cause)
{
    char message[ERROR_MESSAGE_SIZE];
    int length = vsnprintf(message, sizeof message, format, arguments);
    if (cause && length >= 0 && (size_t)length < sizeof message)
        snprintf(message + length, sizeof message - (size_t)length, ": %s", cause);
    snprintf(err->message, sizeof err->message, "%s", message);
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
