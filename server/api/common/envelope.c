#include "api/common/envelope.h"

#include <arpa/inet.h>
#include <string.h>

void envelope_wrap(struct buffer *out, enum envelope_flag flag, cJSON *json)
{
    size_t start = out->length;
    buffer_append(out, (char[ENVELOPE_HEAD_BYTES]){(char)flag}, ENVELOPE_HEAD_BYTES);
    json_print(out, json);
    uint32_t length = htonl((uint32_t)(out->length - start - ENVELOPE_HEAD_BYTES));
    memcpy(out->data + start + 1, &length, sizeof length);
}

size_t envelope_size(const struct buffer *stream)
{
    if (stream->length < ENVELOPE_HEAD_BYTES)
        return 0;
    uint32_t length;
    memcpy(&length, stream->data + 1, sizeof length);
    return ENVELOPE_HEAD_BYTES + (size_t)ntohl(length);
}

int envelope_unwrap(struct buffer *frame, struct error *err)
{
    if (!frame->length || envelope_size(frame) != frame->length)
        return error_set(err, EINVAL, "the body must be one Connect frame: a flag, a length and a message");
    if (frame->data[0] != ENVELOPE_MESSAGE)
        return error_set(err, EINVAL, "Connect frames with flags, such as compression, are not supported");
    buffer_consume(frame, ENVELOPE_HEAD_BYTES);
    return 0;
}
