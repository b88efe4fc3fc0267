#include "net/http/multipart.h"

#include <criterion/criterion.h>
#include <string.h>

/* Feeds the body `step` bytes at a time, and writes down its parts. */
static void transcribe(const char *body, size_t step, struct buffer *out)
{
    struct error err;
    scoped(multipart_free) struct multipart reader = {0};
    cr_assert_eq(multipart_open(&reader, "multipart/form-data; charset=x; Boundary=\"b b\"", &err), 0);
    int event = MULTIPART_NEEDS_INPUT;
    for (size_t at = 0, length = strlen(body); at < length && event >= 0; at += step) {
        multipart_feed(&reader, body + at, length - at < step ? length - at : step);
        while ((event = multipart_next(&reader, &err)) > MULTIPART_NEEDS_INPUT && event != MULTIPART_END) {
            if (event == MULTIPART_PART)
                buffer_printf(out, "<%s|%s>", reader.name, reader.filename ? reader.filename : "-");
            else if (event == MULTIPART_DATA)
                buffer_append(out, reader.data, reader.data_length);
            else
                buffer_append_text(out, ";");
        }
    }
    buffer_append_text(out, event < 0 ? err.message : event == MULTIPART_END ? "end" : "cut");
}

Test(multipart, parts_read_the_same_however_they_are_split)
{
    const char *body =
        "preamble\r\n--b b\r\ncontent-disposition: form-data; filename=\"x; name=y\"; name=file\r\n"
        "Content-Type: text/plain\r\n\r\none\r\n--b c\r\n"
        "\r\n--b b\r\nContent-Disposition: form-data; name=\"empty\"\r\n\r\n"
        "\r\n--b b--\r\nepilogue";
    for (size_t step = 1; step <= strlen(body); step++) {
        scoped_buffer struct buffer out = {0};
        transcribe(body, step, &out);
        cr_assert_str_eq(out.data, "<file|x; name=y>one\r\n--b c\r\n;<empty|->;end", "step %zu: %s", step,
                         out.data);
    }
}

Test(multipart, backslashes_survive_both_ways_of_quoting)
{
    const char *cases[][2] = {{"a\\b", "a\\b"}, {"a\\\\b", "a\\b"}, {"a\\\"b", "a\"b"}, {"a\\", "a\\"}};
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
        scoped_buffer struct buffer body = {0}, out = {0}, expected = {0};
        buffer_printf(&body, "--b b\r\nContent-Disposition: form-data; name=f; filename=\"%s\"\r\n\r\n",
                      cases[i][0]);
        buffer_printf(&expected, "<f|%s>cut", cases[i][1]);
        transcribe(body.data, body.length, &out);
        cr_assert_str_eq(out.data, expected.data);
    }
}

Test(multipart, a_bad_head_is_named)
{
    scoped_buffer struct buffer large = {0}, out = {0};
    transcribe("--b b\r\n\r\ndata", 100, &out);
    cr_assert_not_null(strstr(out.data, "no Content-Disposition"));
    buffer_printf(&large, "--b b\r\n%0*d", (int)MULTIPART_MAX_HEAD_BYTES, 0);
    transcribe(large.data, 1000, &out);
    cr_assert_not_null(strstr(out.data, "larger than 16 KiB"));
}

Test(multipart, a_boundary_is_required)
{
    struct error err;
    scoped(multipart_free) struct multipart reader = {0};
    cr_assert_eq(multipart_open(&reader, "multipart/form-data; boundary=", &err), -EINVAL);
}
