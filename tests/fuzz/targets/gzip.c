/* Compressed uploads: the input as a stream, and as what a stream must give back. */
#include "net/http/gzip.h"
#include "../support/input.h"

static bool unpack(struct buffer *out, const char *bytes, size_t size)
{
    struct gunzip *gunzip = gunzip_new();
    const size_t ends[] = {size / 3, size};
    int length = 0;
    for (size_t i = 0, at = 0; i < ARRAY_LENGTH(ends) && length == 0; at = ends[i++]) {
        gunzip_feed(gunzip, bytes + at, ends[i] - at);
        for (const char *step; (length = gunzip_next(gunzip, &step, &(struct error){0})) > 0;) {
            assert((size_t)length <= GUNZIP_STEP_BYTES);
            buffer_append(out, step, (size_t)length);
        }
    }
    bool is_complete = length == 0 && gunzip_is_complete(gunzip);
    gunzip_free(gunzip);
    return is_complete;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    scoped_buffer struct buffer plain = {0}, packed = {0}, again = {0};
    unpack(&plain, (const char *)data, size);
    buffer_append(&plain, data, size);

    struct gzip *gzip = gzip_new();
    gzip_write(gzip, plain.data, plain.length, &packed);
    gzip_finish(gzip, &packed);
    gzip_free(gzip);
    assert(unpack(&again, packed.data, packed.length) && buffers_equal(&plain, &again));
    return 0;
}
