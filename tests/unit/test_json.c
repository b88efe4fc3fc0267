#include "api/common/envelope.h"
#include "api/common/fields.h"
#include "coppice/json_text.h"

#include <criterion/criterion.h>
#include <string.h>

static void assert_mentions(const struct error *err, const char *words)
{
    cr_assert_not_null(strstr(err->message, words), "\"%s\" lacks \"%s\"", err->message, words);
}

Test(json, refuses_what_cjson_would_misread)
{
    const char *cases[][2] = {
        {"\"a\\u0000b\"", "NUL"},          {"\"a\\uZZZZb\"", "\\u escape"},
        {"\"a\\u12", "\\u escape"},        {"\"\xff\"", "invalid UTF-8"},
        {"\"a\nb\"", "control character"}, {"{} x", "unexpected text at byte 3"},
        {"\"a\\", "unterminated"},         {"{\"a\":", "unexpected end"},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
        cJSON *json;
        struct error err;
        cr_assert_eq(json_parse(cases[i][0], strlen(cases[i][0]), &json, &err), -EINVAL, "%s", cases[i][0]);
        assert_mentions(&err, cases[i][1]);
    }
}

Test(json, an_escaped_backslash_does_not_start_an_escape)
{
    const char *text = "\"\\\\u0000 \\\" [[\"";
    scoped_json cJSON *json = NULL;
    struct error err;
    cr_assert_eq(json_parse(text, strlen(text), &json, &err), 0);
    cr_assert_str_eq(json->valuestring, "\\u0000 \" [[");
}

Test(json, depth_and_count_are_bounded)
{
    cJSON *json;
    struct error err;
    scoped_buffer struct buffer deep = {0}, wide = {0};
    for (int i = 0; i <= JSON_MAX_DEPTH; i++)
        buffer_append_text(&deep, "[");
    cr_assert_eq(json_parse(deep.data, deep.length, &json, &err), -EINVAL);
    assert_mentions(&err, "nested");
    for (int i = 0; i <= JSON_MAX_VALUES; i++)
        buffer_append_text(&wide, i ? ",1" : "[1");
    cr_assert_eq(json_parse(wide.data, wide.length, &json, &err), -E2BIG);
}

Test(json, any_bytes_become_one_valid_line)
{
    const char bytes[] = "a\"\\\n\0\xff\u00e9\u2028\xc2\x85";
    scoped_buffer struct buffer out = {0};
    json_quote(&out, bytes, sizeof bytes - 1);
    cr_assert_str_eq(out.data, "\"a\\\"\\\\\\n\\u0000\\ufffd\u00e9\\u2028\\u0085\"");
}

Test(json, large_integers_are_exact)
{
    cJSON *json = cJSON_CreateObject();
    json_add_integer(json, "n", INT64_MAX);
    scoped_buffer struct buffer out = {0};
    json_print(&out, json);
    cr_assert_str_eq(out.data, "{\"n\":9223372036854775807}");
}

static int read_sample(const char *text, int64_t *ret_n, struct error *err)
{
    scoped_json cJSON *json = cJSON_Parse(text);
    struct fields fields = fields_open(json, "the body", err);
    *ret_n = fields_integer(&fields, "n", 1, 10, 7);
    scoped_pairs struct pairs env = {0};
    fields_pairs(&fields, "env", &env);
    fields_unsupported(&fields, "later");
    struct fields inner = fields_object(&fields, "inner", OPTIONAL);
    fields_boolean(&inner, "on", false);
    fields_close(&inner);
    fields_text(&fields, "tag", REQUIRED);
    return fields_close(&fields);
}

Test(fields, null_and_empty_options_count_as_absent)
{
    int64_t n;
    struct error err;
    cr_assert_eq(read_sample("{\"tag\":\"\",\"n\":null,\"later\":[],\"other\":null}", &n, &err), 0);
    cr_assert_eq(n, 7);
}

Test(fields, the_first_mistake_is_named)
{
    const char *cases[][2] = {
        {"[]", "the body must be a JSON object, not an array"},
        {"{}", "\"tag\" is required"},
        {"{\"n\":\"2\"}", "\"n\" must be an integer, not a string"},
        {"{\"n\":1.5}", "from 1 to 10, not 1.5"},
        {"{\"n\":1e999}", "from 1 to 10, not inf"},
        {"{\"n\":1,\"n\":2}", "\"n\" is given twice"},
        {"{\"env\":{\"a\":1}}", "\"env\" must hold only strings"},
        {"{\"later\":0}", "\"later\" is not supported"},
        {"{\"inner\":{\"off\":true}}", "\"off\" is not a known field"},
        {"{\"tag\":\"\",\"N\":1}", "\"N\" is not a known field"},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
        int64_t n;
        struct error err;
        cr_assert_eq(read_sample(cases[i][0], &n, &err), -EINVAL, "%s", cases[i][0]);
        assert_mentions(&err, cases[i][1]);
    }
}

Test(envelope, only_one_whole_message_frame_unwraps)
{
    struct error err;
    scoped_buffer struct buffer frame = {0};
    envelope_wrap(&frame, ENVELOPE_MESSAGE, cJSON_CreateObject());
    cr_assert_eq(memcmp(frame.data, "\0\0\0\0\2{}", 7), 0);
    cr_assert_eq(envelope_unwrap(&frame, &err), 0);
    cr_assert_str_eq(frame.data, "{}");
    cr_assert_eq(envelope_unwrap(&frame, &err), -EINVAL);

    buffer_clear(&frame);
    envelope_wrap(&frame, ENVELOPE_END, cJSON_CreateObject());
    cr_assert_eq(envelope_unwrap(&frame, &err), -EINVAL);
}

Test(json, what_the_helpers_add_is_written_as_its_value)
{
    scoped_json cJSON *json = cJSON_CreateObject();
    json_add_text(json, "text", "a\"b");
    json_add_integer(json, "integer", -7);
    json_add_milliseconds(json, "time", 1500);
    json_add_base64(json, "bytes", "a", 1);
    json_add_text(json, "absent", NULL);
    scoped_buffer struct buffer text = {0};
    json_write(&text, json);
    cr_assert_str_eq(
        text.data, "{\"text\":\"a\\\"b\",\"integer\":-7,\"time\":1.500,\"bytes\":\"YQ==\",\"absent\":null}");
}
