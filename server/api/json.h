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
