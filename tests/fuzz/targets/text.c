/* Numbers, times, base64 and UTF-8, and text on its way to JSON or a terminal. */
#include "coppice/text.h"
#include "../support/input.h"
#include "cli/client/display.h"
#include "coppice/wire_files.h"
#include "core/lineage/last_line.h"

static void check_scalars(const char *text, size_t size)
{
    int64_t number, again;
    if (parse_integer(text, INT64_MIN, INT64_MAX, &number))
        assert(number == strtoll(text, NULL, 10));
    if (timestamp_parse(text, &number) && number >= 0 && number <= WIRE_MAX_MODIFIED_MS)
        assert(timestamp_parse(timestamp_format(number).text, &again) && again == number);

    scoped_buffer struct buffer encoded = {0}, decoded = {0};
    base64_decode(&decoded, text, size);
    buffer_clear(&decoded);
    base64_encode(&encoded, text, size);
    assert(base64_decode(&decoded, encoded.data, encoded.length));
    assert(buffers_equal(&decoded, &(struct buffer){.data = (char *)text, .length = size}));
}

static void check_quoting(const char *text, size_t size)
{
    scoped_buffer struct buffer quoted = {0}, restored = {0};
    scoped_json cJSON *json = NULL;
    json_quote(&quoted, text, size);
    assert(json_parse_with_nul(quoted.data, quoted.length, &json, &(struct error){0}) == 0);
    json_restore_nul(&restored, json->valuestring);
    if (utf8_is_valid(text, size))
        assert(buffers_equal(&restored, &(struct buffer){.data = (char *)text, .length = size}));
}

static bool has_controls(const char *text)
{
    for (; text && *text; text++)
        if ((unsigned char)*text < ' ' || *text == 0x7f)
            return true;
    return false;
}

static void check_showing(const char *text, size_t size)
{
    scoped_buffer struct buffer visible = {0};
    append_visible(&visible, text, 40);
    assert(!has_controls(visible.data) && utf8_is_valid(visible.data, visible.length));

    struct last_line line = {0};
    last_line_add(&line, text, size / 2);
    assert(!has_controls(last_line_add(&line, text + size / 2, size - size / 2)));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    scoped_free char *text = input_copy(data, size);
    check_scalars(text, size);
    check_quoting(text, size);
    check_showing(text, size);
    return 0;
}
