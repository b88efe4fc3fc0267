/* The lines that an interpreter's kernel sends. How they are split must change nothing. */
#include "../support/input.h"
#include "core/code/message.h"

static void tell(struct buffer *story, const char *text)
{
    buffer_printf(story, "[%s]", text ? text : "");
}

static void on_message(void *story, const struct message *message)
{
    tell(story, message->id);
    if (message->type == MESSAGE_START)
        assert(message->count >= 0);
    if (message->type == MESSAGE_OUTPUT)
        buffer_append(story, message->bytes, message->length);
    tell(story, message->result.text);
    tell(story, message->result.formats);
    tell(story, message->outcome.exception ? message->outcome.exception->traceback : message->outcome.result);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const char *bytes = (const char *)data;
    scoped_buffer struct buffer whole = {0}, split = {0};
    struct message_reader reader = {0};
    messages_read(&reader, bytes, size, on_message, &whole);
    messages_reset(&reader);
    messages_read(&reader, bytes, size / 3, on_message, &split);
    messages_read(&reader, bytes + size / 3, size - size / 3, on_message, &split);
    messages_reset(&reader);
    assert(buffers_equal(&whole, &split));
    return 0;
}
