/* HTTP messages, as requests and as replies. How the bytes are split must change nothing. */
#include "../support/input.h"
#include "net/http/negotiation.h"
#include "net/http/parser.h"

#define BODY_BYTES 1000

static void read_head(struct buffer *story, const struct http_head *head)
{
    assert(head->header_count <= HTTP_MAX_HEADERS);
    buffer_printf(story, "[head %d %s %d %d]", head->status, head->target ? head->target : "", head->has_body,
                  head->keep_alive);
    for (size_t i = 0; i < head->header_count; i++) {
        const struct http_field *header = &head->headers[i];
        /* Heads are passed on to sandboxes and to clients. */
        assert(!strpbrk(header->name, "\r\n:") && !strpbrk(header->value, "\r\n"));
        buffer_printf(story, "[%s=%s]", header->name, header->value);
    }
    struct byte_range range;
    if (range_parse(http_head_get(head, "Range"), &range) && range_resolve(&range, BODY_BYTES))
        assert(range.first >= 0 && range.first <= range.last && range.last < BODY_BYTES);
    asks_for_gzip(http_head_get(head, "Accept-Encoding"));
}

/* False if the bytes were refused. */
static bool read_in_pieces(struct buffer *story, bool is_reply, const char *bytes, size_t size, size_t piece)
{
    struct parser *parser = is_reply ? parser_new_for_reply(false) : parser_new();
    struct parser_event event = {0};
    for (size_t at = 0; at < size && event.type != PARSER_ERROR; at += event.consumed) {
        size_t length = size - at < piece ? size - at : piece;
        event = parser_next(parser, bytes + at, length);
        assert(event.consumed <= length);
        if (event.type == PARSER_HEAD) {
            read_head(story, &event.head);
            http_head_free(&event.head);
        } else if (event.type == PARSER_BODY) {
            buffer_append(story, event.body, event.body_length);
        } else if (event.type == PARSER_END) {
            buffer_append_text(story, "[end]");
        }
    }
    parser_free(parser);
    return event.type != PARSER_ERROR;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    bool is_reply = size >= 5 && memcmp(data, "HTTP/", 5) == 0;
    scoped_buffer struct buffer whole = {0}, split = {0};
    bool took_whole = read_in_pieces(&whole, is_reply, (const char *)data, size, size);
    bool took_split = read_in_pieces(&split, is_reply, (const char *)data, size, 1 + size % 7);
    assert(!took_whole || !took_split || buffers_equal(&whole, &split));
    return 0;
}
