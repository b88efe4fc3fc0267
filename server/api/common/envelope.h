/* The frames of a Connect stream: a flag byte, a big-endian 32-bit length, then JSON. */
#pragma once

#include "api/common/json.h"

#define ENVELOPE_HEAD_BYTES 5

enum envelope_flag {
    ENVELOPE_MESSAGE = 0,
    ENVELOPE_END = 2,
};

/* Appends a frame, and frees the JSON. */
void envelope_wrap(struct buffer *out, enum envelope_flag flag, cJSON *json);
/* The size, head included, of the frame that starts here; 0 until its head is whole. */
size_t envelope_size(const struct buffer *stream);
/* Reduces a buffer that holds exactly one message frame to that message. */
int envelope_unwrap(struct buffer *frame, struct error *err);
