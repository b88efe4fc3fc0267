#include "core/code/message.h"

#include <criterion/criterion.h>
#include <string.h>

static struct message_reader reader;
static struct buffer seen;

static void describe(void *context, const struct message *message)
{
    (void)context;
    const struct code_outcome *outcome = &message->outcome;
    buffer_printf(&seen, "%s:", message->id);
    if (message->type == MESSAGE_START)
        buffer_printf(&seen, "start %d", (int)message->count);
    else if (message->type == MESSAGE_OUTPUT)
        buffer_append(&seen, message->bytes, message->length);
    else if (message->type == MESSAGE_RESULT)
        buffer_printf(&seen, "showed %s", message->result.formats);
    else if (outcome->exception)
        buffer_printf(&seen, "raised %s", outcome->exception->name);
    else
        buffer_printf(&seen, "gave %s", outcome->result ? outcome->result : "nothing");
    buffer_append_text(&seen, ";");
}

static void feed(const char *text)
{
    messages_read(&reader, text, strlen(text), describe, NULL);
}

Test(message, a_run_is_read_a_byte_at_a_time)
{
    const char *run = "\n{\"id\":\"r\",\"type\":\"start\",\"count\":3}\n"
                      "\n{\"id\":\"r\",\"type\":\"stdout\",\"data\":\"YQBiYw==\"}\n"
                      "\n{\"id\":\"r\",\"type\":\"end\",\"result\":\"'\\\"'\"}\n";
    for (const char *byte = run; *byte; byte++)
        messages_read(&reader, byte, 1, describe, NULL);
    const char expected[] = "r:start 3;r:a\0bc;r:gave '\"';";
    cr_assert_eq(seen.length, sizeof expected - 1);
    cr_assert_arr_eq(seen.data, expected, sizeof expected);
}

Test(message, formats_cannot_break_a_line_or_its_encoding)
{
    feed("{\"id\":\"r\",\"type\":\"result\",\"formats\":\"a\\nb\"}\n");
    feed("{\"id\":\"r\",\"type\":\"result\",\"formats\":\"a\xff\"}\n");
    feed("{\"id\":\"r\",\"type\":\"result\",\"formats\":\"\\\"png\\\":1\"}\n");
    cr_assert_str_eq(seen.data, "r:showed \"png\":1;");
}

Test(message, halves_of_lines_and_nonsense_are_skipped)
{
    feed("ta\":\"YQ==\"}\n\n{\"id\":\"r\",\"type\":\"std\n[1]\nnull\n{\"id\":1,\"type\":\"end\"}\n");
    feed("{\"id\":\"r\",\"type\":\"stdout\",\"data\":\"!!!!\"}\n{\"id\":\"r\",\"type\":\"stdout\"}\n");
    feed("{\"id\":\"r\",\"type\":\"end\",\"name\":\"E\",\"value\":\"\",\"traceback\":\"\"}\n");
    cr_assert_str_eq(seen.data, "r:raised E;");
}

Test(message, a_line_with_a_large_structure_is_not_parsed)
{
    feed("{\"id\":\"big\",\"type\":\"end\",\"x\":[0");
    for (int i = 0; i < 1000; i++)
        feed(",0");
    feed("]}\n{\"id\":\"r\",\"type\":\"end\"}\n");
    cr_assert_str_eq(seen.data, "r:gave nothing;");
}

Test(message, an_endless_line_holds_no_memory_and_spoils_no_other)
{
    static char filler[MIB + 1];
    memset(filler, 'x', MIB);
    for (size_t sent = 0; sent <= MESSAGE_MAX_BYTES; sent += MIB)
        feed(filler);
    cr_assert_eq(reader.line.capacity, 0);
    feed("\n{\"id\":\"r\",\"type\":\"end\"}\n");
    cr_assert_str_eq(seen.data, "r:gave nothing;");
}
