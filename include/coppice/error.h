/* Errors that people can act on. A function returns 0 or -errno and describes the failure in *err; callers
 * add context on the way up: "fork a1: mount the root: No space left on device". Nothing here allocates. */
#pragma once

#define ERROR_MESSAGE_SIZE 512

struct error {
    int code; /* a positive errno */
    char message[ERROR_MESSAGE_SIZE];
};

#define printf_like(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

void error_describe(struct error *err, int code, const char *format, ...) printf_like(3);
void error_describe_errno(struct error *err, const char *format, ...) printf_like(2);
void error_prefix(struct error *err, const char *format, ...) printf_like(2);

/* Always negative, in a way that compilers and analysers can see. */
static inline int error_result(const struct error *err)
{
    int result = -err->code;
    return result < 0 ? result : -1;
}

/* Each evaluates to -code. */

/* The message is the whole story. */
#define error_set(err, code, ...) (error_describe(err, code, __VA_ARGS__), error_result(err))
/* Names the operation that just failed; the text of errno follows it. */
#define error_errno(err, ...) (error_describe_errno(err, __VA_ARGS__), error_result(err))
/* Puts context in front of an error that is already set. */
#define error_wrap(err, ...) (error_prefix(err, __VA_ARGS__), error_result(err))
