#include "coppice/buffer.h"

#include "coppice/memory.h"

#include <assert.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

void buffer_free(struct buffer *buffer)
{
    if (buffer->data)
        free(buffer->data - buffer->consumed);
    *buffer = (struct buffer){0};
}

void buffer_clear(struct buffer *buffer)
{
    buffer_consume(buffer, buffer->length);
}

static void move_to_front(struct buffer *buffer)
{
    char *start = buffer->data - buffer->consumed;
    memmove(start, buffer->data, buffer->length + 1);
    buffer->data = start;
    buffer->capacity += buffer->consumed;
    buffer->consumed = 0;
}

char *buffer_reserve(struct buffer *buffer, size_t length)
{
    size_t needed = buffer->length + length + 1;
    assert(needed > length);
    if (buffer->data && needed <= buffer->capacity)
        return buffer->data + buffer->length;

    /* Reusing the front only pays when it frees at least as much as it moves. */
    bool reuse = buffer->consumed >= buffer->length && needed <= buffer->capacity + buffer->consumed;
    if (buffer->data && buffer->consumed)
        move_to_front(buffer);
    if (!buffer->data || !reuse) {
        buffer->capacity = needed > 2 * buffer->length ? needed : 2 * buffer->length;
        buffer->data = xreallocarray(buffer->data, buffer->capacity, 1);
        buffer->data[buffer->length] = '\0';
    }
    return buffer->data + buffer->length;
}

void buffer_commit(struct buffer *buffer, size_t length)
{
    assert(buffer->length + length < buffer->capacity);
    buffer->length += length;
    buffer->data[buffer->length] = '\0';
}

void buffer_append(struct buffer *buffer, const void *bytes, size_t length)
{
    char *room = buffer_reserve(buffer, length);
    if (length)
        memcpy(room, bytes, length);
    buffer_commit(buffer, length);
}

void buffer_append_text(struct buffer *buffer, const char *text)
{
    buffer_append(buffer, text, strlen(text));
}

void buffer_printf(struct buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    assert(length >= 0);

    va_start(arguments, format);
    vsnprintf(buffer_reserve(buffer, (size_t)length), (size_t)length + 1, format, arguments);
    va_end(arguments);
    buffer_commit(buffer, (size_t)length);
}

void buffer_consume(struct buffer *buffer, size_t length)
{
    assert(length <= buffer->length);
    if (!length)
        return;
    buffer->data += length;
    buffer->length -= length;
    buffer->capacity -= length;
    buffer->consumed += length;
    if (!buffer->length)
        move_to_front(buffer);
}
