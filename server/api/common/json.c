#include "api/common/json.h"

#include "coppice/pairs.h"
#include "coppice/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static int malformed(struct error *err, const char *cause, size_t offset)
{
    return error_set(err, EINVAL, "malformed JSON: %s at byte %zu", cause, offset);
}

/* Moves *at from an opening quote to the closing one. cJSON would silently end the string at a bad escape or
 * a NUL. */
static int check_string(const char *text, size_t length, size_t *at, bool takes_nul, struct error *err)
{
    for (size_t i = *at + 1, size; i < length; i += size) {
        size = utf8_character_size(text + i, length - i);
        if (!size)
            return malformed(err, "invalid UTF-8", i);
        if ((unsigned char)text[i] < ' ')
            return malformed(err, "unescaped control character in a string", i);
        if (text[i] == '"') {
            *at = i;
            return 0;
        }
        if (text[i] != '\\')
            continue;
        size = 2;
        if (text[i + 1] != 'u')
            continue;
        char digits[5] = {0};
        memcpy(digits, text + i + 2, strnlen(text + i + 2, 4));
        if (strspn(digits, "0123456789abcdefABCDEF") != 4)
            return malformed(err, "invalid \\u escape", i);
        if (!takes_nul && text_equal(digits, "0000"))
            return error_set(err, EINVAL, "JSON strings cannot hold NUL (\\u0000 at byte %zu)", i);
    }
    return malformed(err, "unterminated string", *at);
}

static int check_text(const char *text, size_t length, bool takes_nul, struct error *err)
{
    long depth = 0, values = 0;
    for (size_t at = 0; at < length; at++) {
        char c = text[at];
        if (c == '"' && check_string(text, length, &at, takes_nul, err) < 0)
            return error_result(err);
        if (c == '\0')
            return malformed(err, "expected UTF-8, but found a NUL", at);
        depth += (c == '[' || c == '{') - (c == ']' || c == '}');
        values += c == '[' || c == '{' || c == ',';
        if (depth > JSON_MAX_DEPTH)
            return error_set(err, EINVAL, "JSON is nested more than %d deep", JSON_MAX_DEPTH);
        if (values > JSON_MAX_VALUES)
            return error_set(err, E2BIG, "JSON holds more than %d values", JSON_MAX_VALUES);
    }
    return 0;
}

/* What people write that is almost JSON. cJSON stops at the mistake, or a byte after it. */
static const char *likely_cause(const char *text, const char *stop)
{
    for (const char *at = stop > text ? stop - 1 : stop; at <= stop && *at; at++) {
        const char *before = at;
        while (before > text && isspace((unsigned char)before[-1]))
            before--;
        if (strchr("]}", *at) && before > text && before[-1] == ',')
            return "a trailing comma";
        if (strchr("/#", *at))
            return "a comment";
        if (strchr("'`", *at))
            return "a quote that is not a double one";
    }
    return *stop ? "unexpected text" : "unexpected end";
}

static int parse_checked(const char *text, size_t length, cJSON **ret, struct error *err)
{
    const char *stop = text;
    cJSON *json = cJSON_ParseWithLengthOpts(text, length + 1, &stop, true);
    if (!json)
        return malformed(err, likely_cause(text, stop), (size_t)(stop - text));
    *ret = json;
    return 0;
}

int json_parse(const char *text, size_t length, cJSON **ret, struct error *err)
{
    int r = check_text(text, length, false, err);
    return r < 0 ? r : parse_checked(text, length, ret, err);
}

int json_parse_with_nul(const char *text, size_t length, cJSON **ret, struct error *err)
{
    static const char escape[] = "\\u0000";
    int r = check_text(text, length, true, err);
    if (r < 0)
        return r;
    if (!length || !strstr(text, escape))
        return parse_checked(text, length, ret, err);

    scoped_buffer struct buffer marked = {0};
    const char *rest = text;
    for (const char *at = text; (at = strchr(at, '\\')) && at[1]; at += 2) {
        if (!text_after(at, escape))
            continue;
        buffer_append(&marked, rest, (size_t)(at - rest));
        buffer_append_text(&marked, JSON_NUL);
        rest = at + strlen(escape);
    }
    buffer_append_text(&marked, rest);
    return parse_checked(marked.data, marked.length, ret, err);
}

void json_restore_nul(struct buffer *out, const char *string)
{
    for (const char *nul; (nul = strstr(string, JSON_NUL)); string = nul + strlen(JSON_NUL)) {
        buffer_append(out, string, (size_t)(nul - string));
        buffer_append(out, "", 1);
    }
    buffer_append_text(out, string);
}

void json_print(struct buffer *out, cJSON *value)
{
    scoped_free char *text = cJSON_PrintUnformatted(value);
    if (!text)
        abort(); /* out of memory */
    buffer_append_text(out, text);
    cJSON_Delete(value);
}

cJSON *json_string(const char *bytes, size_t length)
{
    scoped_buffer struct buffer quoted = {0};
    json_quote(&quoted, bytes, length);
    return cJSON_CreateRaw(quoted.data);
}

void json_add_bytes(cJSON *object, const char *name, const char *bytes, size_t length)
{
    cJSON_AddItemToObject(object, name, json_string(bytes, length));
}

void json_add_text(cJSON *object, const char *name, const char *text)
{
    cJSON_AddItemToObject(object, name, text ? json_string(text, strlen(text)) : cJSON_CreateNull());
}

void json_add_integer(cJSON *object, const char *name, int64_t value)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRId64, value);
    cJSON_AddRawToObject(object, name, digits);
}

void json_add_optional(cJSON *object, const char *name, bool is_known, int64_t value)
{
    if (is_known)
        json_add_integer(object, name, value);
    else
        cJSON_AddNullToObject(object, name);
}

void json_add_base64(cJSON *object, const char *name, const char *bytes, size_t length)
{
    scoped_buffer struct buffer quoted = {0};
    buffer_append_text(&quoted, "\"");
    base64_encode(&quoted, bytes, length);
    buffer_append_text(&quoted, "\"");
    cJSON_AddRawToObject(object, name, quoted.data);
}

void json_add_milliseconds(cJSON *object, const char *name, int64_t microseconds)
{
    char digits[32];
    snprintf(digits, sizeof digits, "%.3f", (double)microseconds / 1000);
    cJSON_AddRawToObject(object, name, digits);
}

void json_add_pairs(cJSON *object, const char *name, const struct pairs *pairs)
{
    cJSON *map = cJSON_AddObjectToObject(object, name);
    for (size_t i = 0; i < pairs->count; i++)
        json_add_text(map, pairs->items[i].key, pairs->items[i].value);
}
