#include "coppice/buffer.h"
#include "net/http/parser.h"

#include <criterion/criterion.h>
#include <string.h>

/* Feeds the text `step` bytes at a time, and writes down what the parser makes of it. */
static void transcribe(const char *text, size_t step, struct buffer *out)
{
    struct parser *parser = parser_new();
    scoped_buffer struct buffer unread = {0};
    bool failed = false;
    for (size_t at = 0, length = strlen(text); at < length && !failed; at += step) {
        buffer_append(&unread, text + at, length - at < step ? length - at : step);
        while (unread.length && !failed) {
            struct parser_event event = parser_next(parser, unread.data, unread.length);
            if (event.type == PARSER_HEAD)
                buffer_printf(out, "%s %s", event.head.method, event.head.target);
            for (size_t i = 0; i < event.head.header_count; i++)
                buffer_printf(out, "[%s=%s]", event.head.headers[i].name, event.head.headers[i].value);
            if (event.type == PARSER_BODY)
                buffer_append(out, event.body, event.body_length);
            if (event.type == PARSER_END)
                buffer_append_text(out, ";");
            failed = event.type == PARSER_ERROR;
            if (failed)
                buffer_printf(out, "!%d", event.status);
            http_head_free(&event.head);
            buffer_consume(&unread, event.consumed);
        }
    }
    parser_free(parser);
}

Test(http_parser, pipelined_requests_read_the_same_however_they_are_split)
{
    const char *text =
        "POST /a?b=%00 HTTP/1.1\r\nEmpty:\r\nContent-Length: 3 \r\n\r\nabc"
        "POST /c HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nde\r\n1\r\nf\r\n0\r\nLate: x\r\n\r\n"
        "GET /g HTTP/1.1\r\nX-A: 1\r\n\r\n";
    for (size_t step = 1; step <= strlen(text); step++) {
        scoped_buffer struct buffer out = {0};
        transcribe(text, step, &out);
        cr_assert_str_eq(out.data,
                         "POST /a?b=%00[Empty=][Content-Length=3]abc;POST /c[Transfer-Encoding=chunked]def;"
                         "GET /g[X-A=1];",
                         "step %zu: %s", step, out.data);
    }
}

Test(http_parser, ambiguous_framing_is_refused)
{
    const char *headers[] = {"Transfer-Encoding : chunked",
                             "Content-Length: 1\r\nContent-Length: 2",
                             "Content-Length: 1\r\nTransfer-Encoding: chunked",
                             "Content-Length: -1",
                             "A: b\rxTransfer-Encoding: chunked",
                             "A:\rxTransfer-Encoding: chunked",
                             "Transfer-Encoding: chunked, gzip"};
    for (size_t i = 0; i < ARRAY_LENGTH(headers); i++) {
        scoped_buffer struct buffer text = {0}, out = {0};
        buffer_printf(&text, "POST / HTTP/1.1\r\n%s\r\n\r\n", headers[i]);
        for (size_t step = 1; step <= text.length; step++) {
            buffer_clear(&out);
            transcribe(text.data, step, &out);
            const char *end = out.length < 4 ? "" : out.data + out.length - 4;
            cr_assert(strcmp(end, "!400") == 0 && !strchr(out.data, ';'), "%s: %s", headers[i], out.data);
        }
    }
}

Test(http_parser, a_head_is_bounded_in_size_and_in_headers)
{
    scoped_buffer struct buffer large = {0}, many = {0}, out = {0};
    buffer_printf(&large, "GET /%0*d HTTP/1.1\r\n\r\n", HTTP_MAX_HEAD_BYTES, 0);
    buffer_append_text(&many, "GET / HTTP/1.1\r\n");
    for (int i = 0; i <= HTTP_MAX_HEADERS; i++)
        buffer_append_text(&many, "A: b\r\n");
    buffer_append_text(&many, "\r\n");
    transcribe(large.data, 1000, &out);
    transcribe(many.data, 1000, &out);
    cr_assert_str_eq(out.data, "!431!431");
}
