#include "coppice/error.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <string.h>

Test(error, a_path_of_any_length_leaves_the_context_and_the_cause)
{
    static const char context[] = "fork a1: open /", cause[] = ": No such file or directory";
    char path[4 * ERROR_MESSAGE_SIZE] = "/";
    for (size_t length = 1; length + sizeof "é" <= sizeof path; length += strlen("é")) {
        memcpy(path + length, "é", sizeof "é");
        struct error err;
        errno = ENOENT;
        error_describe_errno(&err, "open %s", path);
        error_prefix(&err, "fork %s", "a1");

        cr_assert_eq(strncmp(err.message, context, strlen(context)), 0, "%s", err.message);
        cr_assert_str_eq(err.message + strlen(err.message) - strlen(cause), cause);
        bool fits = strlen(context) + length - 1 + strlen("é") + strlen(cause) < sizeof err.message;
        cr_assert_eq(!strstr(err.message, "..."), fits, "%s", err.message);
    }
}
