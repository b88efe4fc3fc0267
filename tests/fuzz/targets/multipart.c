/* The first line is a Content-Type, and the rest a body. How that is split must change nothing. */
#include "net/http/multipart.h"
#include "../support/input.h"

/* False unless the body was whole and well formed. */
static bool read_in_pieces(struct buffer *story, const char *type, const char *body, size_t size,
                           size_t piece)
{
    struct error err;
    scoped(multipart_free) struct multipart reader = {0};
    if (multipart_open(&reader, type, &err) < 0)
        return false;
    for (size_t at = 0;;) {
        int event = multipart_next(&reader, &err);
        if (event < 0 || event == MULTIPART_END || (event == MULTIPART_NEEDS_INPUT && at == size))
            return event == MULTIPART_END;
        if (event == MULTIPART_NEEDS_INPUT) {
            size_t length = size - at < piece ? size - at : piece;
            multipart_feed(&reader, body + at, length);
            at += length;
        } else if (event == MULTIPART_PART) {
            buffer_printf(story, "[%s][%s]", reader.name ? reader.name : "",
                          reader.filename ? reader.filename : "");
        } else if (event == MULTIPART_DATA) {
            buffer_append(story, reader.data, reader.data_length);
        }
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const char *start = (const char *)data, *newline = memchr(data, '\n', size);
    if (!newline)
        return 0;
    scoped_free char *type = input_copy(start, (size_t)(newline - start));
    size_t length = size - (size_t)(newline + 1 - start);
    scoped_buffer struct buffer whole = {0}, split = {0};
    bool took_whole = read_in_pieces(&whole, type, newline + 1, length, length);
    assert(took_whole == read_in_pieces(&split, type, newline + 1, length, 1 + size % 7));
    assert(!took_whole || buffers_equal(&whole, &split));
    return 0;
}
