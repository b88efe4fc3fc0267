/* Reads a multipart/form-data body in constant memory, one event at a time. */
#pragma once

#include "coppice/buffer.h"

#define MULTIPART_MAX_HEAD_BYTES (16 * KIB)

enum multipart_event {
    MULTIPART_NEEDS_INPUT,
    MULTIPART_PART, /* see name and filename */
    MULTIPART_DATA, /* see data and data_length */
    MULTIPART_PART_END,
    MULTIPART_END, /* repeats from then on */
};

struct multipart {
    /* Valid until the next part. Either may be NULL. */
    char *name;
    char *filename;
    /* Valid until the next call. */
    const char *data;
    size_t data_length;

    struct buffer delimiter;
    struct buffer unread;
    enum {
        IN_PREAMBLE,
        IN_HEAD,
        IN_DATA,
        IN_EPILOGUE,
    } place;
};

/* The caller frees a zeroed *reader whatever the outcome. */
int multipart_open(struct multipart *reader, const char *content_type, struct error *err);
void multipart_free(struct multipart *reader);

void multipart_feed(struct multipart *reader, const char *bytes, size_t length);
/* Returns an event, or -EINVAL. */
int multipart_next(struct multipart *reader, struct error *err);
