#include "coppice/text.h"

#include <ctype.h>
#include <limits.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

bool text_equal(const char *text, const char *expected)
{
    return text && strcmp(text, expected) == 0;
}

bool secret_equal(const char *text, const char *secret)
{
    size_t length = strlen(secret);
    return text && strlen(text) == length && CRYPTO_memcmp(text, secret, length) == 0;
}

const char *text_after(const char *text, const char *prefix)
{
    size_t length = strlen(prefix);
    return text && strncmp(text, prefix, length) == 0 ? text + length : NULL;
}

bool parse_integer(const char *text, int64_t min, int64_t max, int64_t *ret)
{
    if (!isdigit((unsigned char)text[text[0] == '-']))
        return false;
    char *end;
    errno = 0;
    long long value = strtoll(text, &end, 10);
    if (errno || *end || value < min || value > max)
        return false;
    *ret = value;
    return true;
}

static size_t announced_size(unsigned char lead)
{
    if (lead < 0x80)
        return 1;
    if (lead < 0xc2 || lead > 0xf4)
        return 0;
    return 2U + (lead >= 0xe0) + (lead >= 0xf0);
}

static bool is_continuation(char byte)
{
    return ((unsigned char)byte & 0xc0) == 0x80;
}

size_t utf8_character_size(const char *bytes, size_t length)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    size_t size = length ? announced_size((unsigned char)bytes[0]) : 0;
    if (size <= 1 || size > length)
        return size == 1;

    uint32_t code = (unsigned char)bytes[0] & (0x7fU >> size);
    for (size_t i = 1; i < size; i++) {
        if (!is_continuation(bytes[i]))
            return 0;
        code = code << 6 | ((unsigned char)bytes[i] & 0x3f);
    }
    bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return code < smallest[size] || code > 0x10ffff || surrogate ? 0 : size;
}

bool utf8_is_valid(const char *bytes, size_t length)
{
    for (size_t at = 0, size; at < length; at += size) {
        size = utf8_character_size(bytes + at, length - at);
        if (!size)
            return false;
    }
    return true;
}

size_t utf8_complete_length(const char *bytes, size_t length)
{
    for (size_t tail = 1; tail <= 3 && tail <= length; tail++)
        if (!is_continuation(bytes[length - tail]))
            return announced_size((unsigned char)bytes[length - tail]) > tail ? length - tail : length;
    return length;
}

void hex_encode(struct buffer *out, const void *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        buffer_printf(out, "%02x", ((const unsigned char *)bytes)[i]);
}

void base64_encode(struct buffer *out, const void *bytes, size_t length)
{
    unsigned char *room = (unsigned char *)buffer_reserve(out, (length + 2) / 3 * 4);
    buffer_commit(out, (size_t)EVP_EncodeBlock(room, bytes, (int)length));
}

bool base64_decode(struct buffer *out, const char *text, size_t length)
{
    if (length % 4 || length > INT_MAX)
        return false;
    size_t padding = 0;
    while (padding < 2 && padding < length && text[length - 1 - padding] == '=')
        padding++;
    /* OpenSSL would let spaces and misplaced padding through. */
    for (size_t i = 0; i < length - padding; i++)
        if (!isalnum((unsigned char)text[i]) && text[i] != '+' && text[i] != '/')
            return false;

    unsigned char *room = (unsigned char *)buffer_reserve(out, length / 4 * 3);
    buffer_commit(out, (size_t)EVP_DecodeBlock(room, (const unsigned char *)text, (int)length) - padding);
    return true;
}

struct timestamp timestamp_format(int64_t unix_ms)
{
    struct timestamp stamp;
    struct tm utc;
    time_t seconds = unix_ms / 1000;
    size_t length = strftime(stamp.text, sizeof stamp.text, "%Y-%m-%dT%H:%M:%S", gmtime_r(&seconds, &utc));
    snprintf(stamp.text + length, sizeof stamp.text - length, ".%03dZ", (int)(unix_ms % 1000));
    return stamp;
}

bool timestamp_parse(const char *text, int64_t *ret_unix_ms)
{
    struct tm time = {0}, zone = {0};
    const char *rest = strptime(text, "%Y-%m-%dT%H:%M:%S", &time);
    if (!rest)
        return false;
    int64_t ms = 0;
    if (*rest == '.')
        for (int64_t scale = 100; isdigit((unsigned char)*++rest); scale /= 10)
            ms += scale * (*rest - '0');
    rest = strptime(rest, "%z", &zone);
    if (!rest || *rest)
        return false;
    *ret_unix_ms = (timegm(&time) - zone.tm_gmtoff) * 1000 + ms;
    return true;
}
