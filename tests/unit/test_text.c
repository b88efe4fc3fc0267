#include "coppice/text.h"

#include <criterion/criterion.h>
#include <string.h>

Test(text, a_secret_matches_only_itself)
{
    cr_assert(secret_equal("abc", "abc"));
    const char *others[] = {NULL, "", "ab", "abcd", "abd"};
    for (size_t i = 0; i < ARRAY_LENGTH(others); i++)
        cr_assert_not(secret_equal(others[i], "abc"), "case %zu", i);
}

Test(text, integers_are_plain_digits_in_range)
{
    int64_t value = 0;
    cr_assert(parse_integer("-5", -5, 9, &value));
    const char *bad[] = {"", "-", " 1", "+1", "1 ", "1.0", "0x1", "10", "-6", "99999999999999999999"};
    for (size_t i = 0; i < ARRAY_LENGTH(bad); i++)
        cr_assert_not(parse_integer(bad[i], -5, 9, &value), "%s", bad[i]);
    cr_assert_eq(value, -5);
}

Test(text, utf8_refuses_overlong_forms_surrogates_and_cut_characters)
{
    const char *good = "a\u00e9\u20ac\U0010ffff";
    cr_assert(utf8_is_valid(good, strlen(good)));
    const char *bad[] = {"\x80",     "\xc0\x80", "\xe0\x80\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80",
                         "\xe2\x82", "\xc3("};
    for (size_t i = 0; i < ARRAY_LENGTH(bad); i++)
        cr_assert_not(utf8_is_valid(bad[i], strlen(bad[i])), "case %zu", i);
}

Test(text, only_an_unfinished_last_character_is_held_back)
{
    const size_t expected[] = {0, 1, 1, 1, 1, 5};
    for (size_t length = 0; length < ARRAY_LENGTH(expected); length++)
        cr_assert_eq(utf8_complete_length("a\U0001f333", length), expected[length]);
    cr_assert_eq(utf8_complete_length("a\xff", 2), 2);
}

Test(text, base64_round_trips_every_padding)
{
    const char bytes[] = {0, -1, 'a', -5, 10};
    for (size_t length = 0; length <= sizeof bytes; length++) {
        scoped_buffer struct buffer text = {0}, back = {0};
        base64_encode(&text, bytes, length);
        cr_assert(base64_decode(&back, text.data, text.length));
        cr_assert_eq(back.length, length);
        cr_assert_eq(memcmp(back.data, bytes, length), 0);
    }
}

Test(text, base64_refuses_what_is_not)
{
    const char *bad[] = {"YQ", "Y===", "====", "YQ==YQ==", " YQ=", "Y*=="};
    scoped_buffer struct buffer out = {0};
    for (size_t i = 0; i < ARRAY_LENGTH(bad); i++)
        cr_assert_not(base64_decode(&out, bad[i], strlen(bad[i])), "%s", bad[i]);
}

Test(text, timestamps_honour_fractions_and_zones)
{
    int64_t ms;
    cr_assert(timestamp_parse("2001-09-09T03:46:40.007999+02:00", &ms));
    cr_assert_eq(ms, 1000000000007);
    struct timestamp stamp = timestamp_format(ms);
    cr_assert_str_eq(stamp.text, "2001-09-09T01:46:40.007Z");
    cr_assert(timestamp_parse("1970-01-01T00:00:01Z", &ms));
    cr_assert_eq(ms, 1000);
    cr_assert_not(timestamp_parse("2001-09-09T03:46:40", &ms));
}
