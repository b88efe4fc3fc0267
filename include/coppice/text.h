/* Checks and conversions of text. */
#pragma once

#include "coppice/buffer.h"

#include <stdbool.h>
#include <stdint.h>

/* In all three, `text` may be NULL, which matches nothing. */
bool text_equal(const char *text, const char *expected);
/* The time taken does not depend on where they differ. */
bool secret_equal(const char *text, const char *secret);
/* What follows the prefix, or NULL. */
const char *text_after(const char *text, const char *prefix);

/* Decimal digits with an optional minus sign, and nothing else. */
bool parse_integer(const char *text, int64_t min, int64_t max, int64_t *ret);

/* The size of the character at the start, or 0 if that is invalid or incomplete. */
size_t utf8_character_size(const char *bytes, size_t length);
bool utf8_is_valid(const char *bytes, size_t length);
/* The length without a last character that is still incomplete. */
size_t utf8_complete_length(const char *bytes, size_t length);

/* Appends lowercase digits. */
void hex_encode(struct buffer *out, const void *bytes, size_t length);

/* Standard base64 with padding. Both append to *out. */
void base64_encode(struct buffer *out, const void *bytes, size_t length);
bool base64_decode(struct buffer *out, const char *text, size_t length);

/* RFC 3339, against milliseconds since 1970. */
struct timestamp {
    char text[32];
};
struct timestamp timestamp_format(int64_t unix_ms);
bool timestamp_parse(const char *text, int64_t *ret_unix_ms);
