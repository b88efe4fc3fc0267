/* JSON, bare or in a Connect frame. Whatever is taken must be written as JSON that is taken too. */
#include "../support/input.h"
#include "api/common/envelope.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    scoped_buffer struct buffer body = {0}, written = {0}, rewritten = {0};
    buffer_append(&body, data, size);
    if (envelope_unwrap(&body, &err) == 0)
        assert(body.length == size - ENVELOPE_HEAD_BYTES);

    scoped_free char *text = input_copy(body.data, body.length);
    scoped_json cJSON *lenient = NULL, *strict = NULL, *again = NULL;
    json_parse_with_nul(text, body.length, &lenient, &err);
    if (json_parse(text, body.length, &strict, &err) < 0)
        return 0;
    assert(lenient);
    json_write(&written, strict);
    assert(json_parse(written.data, written.length, &again, &err) == 0);
    json_write(&rewritten, again);
    assert(buffers_equal(&written, &rewritten));
    return 0;
}
