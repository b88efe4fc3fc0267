/* Parses what a kernel sends. Any code in the sandbox can write these bytes, and a branch can cut a
 * line short, so a line that is malformed or too long is skipped. */
#pragma once

#include "coppice/buffer.h"
#include "coppice/interpreter.h"

#include <cjson/cJSON.h>

/* Room for a whole text and a result's formats, or for two cut texts instead of those, however they are
 * escaped. */
#define MESSAGE_MAX_BYTES (36 * MIB)

struct message {
    enum {
        MESSAGE_START,
        MESSAGE_OUTPUT,
        MESSAGE_RESULT,
        MESSAGE_END
    } type;
    const char *id;
    int64_t count;             /* MESSAGE_START */
    enum output_stream stream; /* MESSAGE_OUTPUT, as are the next two */
    const char *bytes;
    size_t length;
    struct code_result result;   /* MESSAGE_RESULT */
    struct code_outcome outcome; /* MESSAGE_END */
};

/* A zeroed struct is ready. */
struct message_reader {
    struct buffer line;
    bool skipping;
};

typedef void message_callback(void *context, const struct message *message);

void messages_read(struct message_reader *reader, const char *bytes, size_t length,
                   message_callback *on_message, void *context);
void messages_reset(struct message_reader *reader);
