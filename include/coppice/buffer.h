/* A growable run of bytes. A zeroed struct is empty; once anything is appended, a NUL follows the last byte.
 */
#pragma once

#include "coppice/error.h"
#include "coppice/scope.h"

#include <stddef.h>

struct buffer {
    char *data;
    size_t length;
    size_t capacity; /* counted from data */
    size_t consumed; /* bytes of the allocation that lie before data */
};

#define scoped_buffer scoped(buffer_free)

void buffer_free(struct buffer *buffer);
void buffer_clear(struct buffer *buffer);

void buffer_append(struct buffer *buffer, const void *bytes, size_t length);
void buffer_append_text(struct buffer *buffer, const char *text);
void buffer_printf(struct buffer *buffer, const char *format, ...) printf_like(2);

/* Returns room for `length` more bytes; buffer_commit says how many of them were filled. */
char *buffer_reserve(struct buffer *buffer, size_t length);
void buffer_commit(struct buffer *buffer, size_t length);

/* Drops bytes from the front, in constant time. */
void buffer_consume(struct buffer *buffer, size_t length);
