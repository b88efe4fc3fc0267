/* JSON in and out, over cJSON: strict about what clients send, and always valid in what it writes. */
#pragma once

#include "coppice/json_text.h"

#include <cjson/cJSON.h>
#include <stdbool.h>
#include <stdint.h>

#define JSON_MAX_DEPTH 32
#define JSON_MAX_VALUES 20000

#define scoped_json scoped(json_free)

static inline void json_free(cJSON **json)
{
    cJSON_Delete(*json);
}

/* A NUL must follow the text. No string in the result is cut short or holds invalid UTF-8. */
int json_parse(const char *text, size_t length, cJSON **ret, struct error *err);
/* The same, but a NUL in a string is taken, and stands there as JSON_NUL, which is never part of UTF-8. */
#define JSON_NUL "\xc0\x80"
int json_parse_with_nul(const char *text, size_t length, cJSON **ret, struct error *err);
/* Appends the bytes that such a string stands for. */
void json_restore_nul(struct buffer *out, const char *string);

/* Writes a value on one line, and frees it. */
void json_print(struct buffer *out, cJSON *value);

/* Use these in place of cJSON's own, which pass invalid UTF-8 on and round large integers. */
cJSON *json_string(const char *bytes, size_t length);
void json_add_bytes(cJSON *object, const char *name, const char *bytes, size_t length);
void json_add_text(cJSON *object, const char *name, const char *text); /* NULL gives null */
void json_add_integer(cJSON *object, const char *name, int64_t value);
void json_add_optional(cJSON *object, const char *name, bool is_known, int64_t value); /* else null */
void json_add_base64(cJSON *object, const char *name, const char *bytes, size_t length);
void json_add_milliseconds(cJSON *object, const char *name, int64_t microseconds);

struct pairs;
void json_add_pairs(cJSON *object, const char *name, const struct pairs *pairs);
