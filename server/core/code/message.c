#include "core/code/message.h"

#include "coppice/memory.h"

#include <openssl/evp.h>
#include <string.h>

#define MAX_STRUCTURE_BYTES 128
#define MAX_OUTPUT_BYTES (64 * KIB)
#define MAX_COUNT 1e15

/* A message is a few strings. Megabytes of "[0,0,0" would cost the parser thirty times their size. */
static bool is_mostly_strings(const struct buffer *line)
{
    size_t structure_bytes = 0;
    bool in_string = false;
    for (size_t i = 0; i < line->length && structure_bytes <= MAX_STRUCTURE_BYTES; i++) {
        if (line->data[i] == '"')
            in_string = !in_string;
        else if (!in_string)
            structure_bytes++;
        else if (line->data[i] == '\\')
            i++;
    }
    return structure_bytes <= MAX_STRUCTURE_BYTES;
}

static const char *text_field(const cJSON *object, const char *name)
{
    return cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(object, name));
}

static bool decode_base64(const char *text, struct buffer *out)
{
    size_t length = text ? strlen(text) : 0;
    if (!length || length % 4 || length / 4 * 3 > MAX_OUTPUT_BYTES)
        return false;
    unsigned char *room = (unsigned char *)buffer_reserve(out, length);
    int decoded = EVP_DecodeBlock(room, (const unsigned char *)text, (int)length);
    decoded -= (text[length - 1] == '=') + (text[length - 2] == '=');
    if (decoded <= 0)
        return false;
    buffer_commit(out, (size_t)decoded);
    return true;
}

static bool is_printable_ascii(const char *text)
{
    while (*text >= ' ' && *text <= '~')
        text++;
    return !*text;
}

static bool read_result(const cJSON *object, struct code_result *ret)
{
    const char *formats = text_field(object, "formats");
    ret->is_main = cJSON_IsTrue(cJSON_GetObjectItemCaseSensitive(object, "main"));
    ret->text = text_field(object, "text");
    ret->formats = formats && *formats ? formats : NULL;
    return !formats || is_printable_ascii(formats);
}

static void deliver(const cJSON *object, message_callback *on_message, void *context)
{
    const char *type = text_field(object, "type");
    struct message message = {.id = text_field(object, "id")};
    if (!type || !message.id)
        return;
    scoped_buffer struct buffer output = {0};
    struct code_exception exception = {text_field(object, "name"), text_field(object, "value"),
                                       text_field(object, "traceback")};
    if (strcmp(type, "start") == 0) {
        double count = cJSON_GetNumberValue(cJSON_GetObjectItemCaseSensitive(object, "count"));
        message.type = MESSAGE_START;
        message.count = count >= 0 && count <= MAX_COUNT ? (int64_t)count : 0;
    } else if (strcmp(type, "result") == 0 && read_result(object, &message.result)) {
        message.type = MESSAGE_RESULT;
    } else if (strcmp(type, "end") == 0) {
        message.type = MESSAGE_END;
        if (exception.name && exception.value && exception.traceback)
            message.outcome.exception = &exception;
        else
            message.outcome.result = text_field(object, "result");
    } else if ((strcmp(type, "stdout") == 0 || strcmp(type, "stderr") == 0) &&
               decode_base64(text_field(object, "data"), &output)) {
        message.type = MESSAGE_OUTPUT;
        message.stream = strcmp(type, "stdout") == 0 ? OUTPUT_STDOUT : OUTPUT_STDERR;
        message.bytes = output.data;
        message.length = output.length;
    } else {
        return;
    }
    on_message(context, &message);
}

void messages_read(struct message_reader *reader, const char *bytes, size_t length,
                   message_callback *on_message, void *context)
{
    struct buffer *line = &reader->line;
    while (length) {
        const char *newline = memchr(bytes, '\n', length);
        size_t size = newline ? (size_t)(newline - bytes) : length;
        reader->skipping |= line->length + size > MESSAGE_MAX_BYTES;
        if (reader->skipping)
            buffer_free(line);
        else if (size)
            buffer_append(line, bytes, size);
        if (!newline)
            return;

        cJSON *object = NULL;
        if (line->length && is_mostly_strings(line))
            object = cJSON_ParseWithLengthOpts(line->data, line->length + 1, NULL, true);
        messages_reset(reader);
        deliver(object, on_message, context);
        cJSON_Delete(object);
        bytes += size + 1;
        length -= size + 1;
    }
}

void messages_reset(struct message_reader *reader)
{
    buffer_free(&reader->line);
    reader->skipping = false;
}
