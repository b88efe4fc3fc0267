#include "net/http/gzip.h"

#include "coppice/memory.h"

#define ZLIB_CONST
#include <zlib.h>

#define GZIP_WINDOW_BITS (16 + MAX_WBITS)
#define MEMORY_LEVEL 8 /* zlib's default */

struct gzip {
    z_stream stream;
};

struct gunzip {
    z_stream stream;
    struct buffer unread;
    bool at_end; /* of a member; another may follow */
    unsigned char output[GUNZIP_STEP_BYTES];
};

struct gzip *gzip_new(void)
{
    struct gzip *gzip = xcalloc(1, sizeof *gzip);
    if (deflateInit2(&gzip->stream, Z_BEST_SPEED, Z_DEFLATED, GZIP_WINDOW_BITS, MEMORY_LEVEL,
                     Z_DEFAULT_STRATEGY) != Z_OK)
        abort(); /* out of memory */
    return gzip;
}

static void drain(z_stream *stream, int flush, struct buffer *out)
{
    do {
        stream->next_out = (unsigned char *)buffer_reserve(out, GUNZIP_STEP_BYTES);
        stream->avail_out = GUNZIP_STEP_BYTES;
        deflate(stream, flush);
        buffer_commit(out, GUNZIP_STEP_BYTES - stream->avail_out);
    } while (!stream->avail_out);
}

void gzip_write(struct gzip *gzip, const void *bytes, size_t length, struct buffer *out)
{
    gzip->stream.next_in = bytes;
    gzip->stream.avail_in = (unsigned)length;
    drain(&gzip->stream, Z_NO_FLUSH, out);
}

void gzip_finish(struct gzip *gzip, struct buffer *out)
{
    drain(&gzip->stream, Z_FINISH, out);
}

void gzip_free(struct gzip *gzip)
{
    if (gzip)
        deflateEnd(&gzip->stream);
    free(gzip);
}

struct gunzip *gunzip_new(void)
{
    struct gunzip *gunzip = xcalloc(1, sizeof *gunzip);
    if (inflateInit2(&gunzip->stream, GZIP_WINDOW_BITS) != Z_OK)
        abort(); /* out of memory */
    return gunzip;
}

void gunzip_feed(struct gunzip *gunzip, const void *bytes, size_t length)
{
    buffer_append(&gunzip->unread, bytes, length);
}

int gunzip_next(struct gunzip *gunzip, const char **ret, struct error *err)
{
    z_stream *stream = &gunzip->stream;
    struct buffer *unread = &gunzip->unread;
    stream->next_out = gunzip->output;
    stream->avail_out = sizeof gunzip->output;
    while (stream->avail_out && !gunzip_is_complete(gunzip)) {
        if (gunzip->at_end)
            inflateReset(stream);
        stream->next_in = (unsigned char *)unread->data;
        stream->avail_in = (unsigned)unread->length;
        int result = inflate(stream, Z_NO_FLUSH);
        buffer_consume(unread, unread->length - stream->avail_in);
        gunzip->at_end = result == Z_STREAM_END;
        if (result == Z_BUF_ERROR)
            break;
        if (result != Z_OK && result != Z_STREAM_END)
            return error_set(err, EINVAL, "the body is not valid gzip: %s",
                             stream->msg ? stream->msg : zError(result));
    }
    *ret = (char *)gunzip->output;
    return (int)(sizeof gunzip->output - stream->avail_out);
}

bool gunzip_is_complete(const struct gunzip *gunzip)
{
    return gunzip->at_end && !gunzip->unread.length;
}

void gunzip_free(struct gunzip *gunzip)
{
    if (!gunzip)
        return;
    inflateEnd(&gunzip->stream);
    buffer_free(&gunzip->unread);
    free(gunzip);
}
