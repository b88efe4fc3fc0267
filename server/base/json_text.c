#include "coppice/json_text.h"

#include "coppice/text.h"

#include <cjson/cJSON.h>
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

/* The escape for a character of `size` bytes, or NULL if it needs none. */
static const char *escape_for(const char *character, size_t size, char room[static 8])
{
    if (!size)
        return "\\ufffd";
    if (size == 2 && memcmp(character, "\xc2\x85", 2) == 0)
        return "\\u0085";
    if (size == 3 && memcmp(character, "\u2028", 3) == 0)
        return "\\u2028";
    if (size == 3 && memcmp(character, "\u2029", 3) == 0)
        return "\\u2029";

    unsigned char byte = (unsigned char)*character;
    if (byte == '"')
        return "\\\"";
    if (byte == '\\')
        return "\\\\";
    if (byte == '\n')
        return "\\n";
    if (byte >= ' ')
        return NULL;
    memcpy(room, "\\u00XX", sizeof "\\u00XX");
    room[4] = (char)('0' + byte / 16);
    room[5] = "0123456789abcdef"[byte % 16];
    return room;
}

void json_quote(struct buffer *out, const char *bytes, size_t length)
{
    buffer_append_text(out, "\"");
    size_t copied = 0;
    for (size_t at = 0, size; at < length; at += size) {
        char room[8];
        size = utf8_character_size(bytes + at, length - at);
        const char *escape = escape_for(bytes + at, size, room);
        size += !size;
        if (!escape)
            continue;
        buffer_append(out, bytes + copied, at - copied);
        buffer_append_text(out, escape);
        copied = at + size;
    }
    if (length)
        buffer_append(out, bytes + copied, length - copied);
    buffer_append_text(out, "\"");
}

void json_write_number(struct buffer *out, double value)
{
    char digits[32] = "null";
    /* Below 2^53 an integer has at most 16 digits, and must not get an exponent. */
    int precision = fabs(value) >= 1e15 ? DBL_DIG + 1 : DBL_DIG;
    for (; isfinite(value) && precision <= DBL_DECIMAL_DIG; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtod(digits, NULL) == value)
            break;
    }
    buffer_append_text(out, digits);
}

static void write_members(struct buffer *out, const cJSON *container)
{
    bool is_object = cJSON_IsObject(container);
    buffer_append_text(out, is_object ? "{" : "[");
    for (const cJSON *member = container->child; member; member = member->next) {
        if (member != container->child)
            buffer_append_text(out, ",");
        if (is_object) {
            json_quote(out, member->string, strlen(member->string));
            buffer_append_text(out, ":");
        }
        json_write(out, member);
    }
    buffer_append_text(out, is_object ? "}" : "]");
}

void json_write(struct buffer *out, const cJSON *value)
{
    if (cJSON_IsObject(value) || cJSON_IsArray(value))
        write_members(out, value);
    else if (cJSON_IsString(value))
        json_quote(out, value->valuestring, strlen(value->valuestring));
    else if (cJSON_IsRaw(value))
        buffer_append_text(out, value->valuestring);
    else if (cJSON_IsNumber(value))
        json_write_number(out, value->valuedouble);
    else if (cJSON_IsBool(value))
        buffer_append_text(out, cJSON_IsTrue(value) ? "true" : "false");
    else
        buffer_append_text(out, "null");
}
