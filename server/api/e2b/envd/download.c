/* GET /files. A reply has the length that the file had when it was opened, or is chunked if that is not
 * known. A failure midway cuts the connection. */
#include "api/e2b/e2b.h"
#include "coppice/files.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "net/http/gzip.h"
#include "net/http/negotiation.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

struct download {
    bool is_partial;
    struct byte_range range;
    uint64_t bytes_left; /* of a reply with a length */
    struct gzip *gzip;
};

static int start(struct call *call, struct error *err);

static void download_free(void *state)
{
    struct download *download = state;
    gzip_free(download->gzip);
    free(download);
}

/* A browser saves the file under its name, and never shows it as a page of this origin. */
static void add_file_name(struct http_request *http)
{
    const char *path = query_get(&http->query, "path"), *slash = strrchr(path, '/');
    scoped_buffer struct buffer value = {0};
    buffer_append_text(&value, "attachment; filename*=UTF-8''");
    for (const unsigned char *c = (const unsigned char *)(slash ? slash + 1 : path); *c; c++)
        buffer_printf(&value, isalnum(*c) || strchr("._-", *c) ? "%c" : "%%%02X", *c);
    http_add_header(http, "Content-Disposition", value.data);
}

/* False if it has refused the range. */
static bool select_range(struct call *call, uint64_t size_bytes)
{
    struct download *download = call->state;
    struct byte_range *range = &download->range;
    bool exists = range_resolve(range, (int64_t)size_bytes);
    scoped_free char *text =
        exists ? xasprintf("bytes %" PRId64 "-%" PRId64 "/%" PRIu64, range->first, range->last, size_bytes)
               : xasprintf("bytes */%" PRIu64, size_bytes);
    http_add_header(call->http, "Content-Range", text);
    if (exists)
        download->bytes_left = (uint64_t)(range->last - range->first) + 1;
    else
        e2b_send_error(call, 416, &(struct error){ERANGE, "the range begins after the end of the file"});
    return exists;
}

static void restart_whole(struct call *call)
{
    struct download *download = call->state;
    download->is_partial = false;
    operation_cancel(take_pointer(&call->operation));
    struct error err;
    if (start(call, &err) < 0)
        call_fail(call, &err);
}

static void on_open(void *context, uint64_t size_bytes)
{
    static const char type[] = "application/octet-stream";
    struct call *call = context;
    struct download *download = call->state;
    struct http_request *http = call->http;
    int64_t modified_ms = file_read_modified_ms(call->operation);
    struct http_date date = http_date_format(modified_ms);
    scoped_free char *tag = xasprintf("\"%" PRIx64 "-%" PRIx64 "\"", (uint64_t)modified_ms, size_bytes);
    const char *version = http_header(http, "If-Range");
    /* Files in /proc have no size, and so no ranges. */
    if (download->is_partial &&
        (!size_bytes || (version && !text_equal(version, tag) && !text_equal(version, date.text)))) {
        restart_whole(call);
        return;
    }
    if (download->is_partial && !select_range(call, size_bytes))
        return;

    add_file_name(http);
    http_add_header(http, "Cache-Control", "no-store");
    http_add_header(http, "Accept-Ranges", "bytes");
    http_add_header(http, "Last-Modified", date.text);
    if (!download->is_partial && asks_for_gzip(http_header(http, "Accept-Encoding"))) {
        download->gzip = gzip_new();
        http_add_header(http, "Content-Encoding", "gzip");
    } else if (size_bytes) {
        http_add_header(http, "ETag", tag);
        if (!download->is_partial)
            download->bytes_left = size_bytes;
    }
    if (download->bytes_left)
        http_begin_sized(http, download->is_partial ? 206 : 200, type, download->bytes_left);
    else
        http_begin(http, 200, type);
}

static void on_data(void *context, const char *bytes, size_t length)
{
    struct call *call = context;
    struct download *download = call->state;
    if (download->gzip) {
        buffer_clear(call->output);
        gzip_write(download->gzip, bytes, length, call->output);
        call_write(call, call->output->data, call->output->length);
    } else if (!download->bytes_left) {
        call_write(call, bytes, length);
    } else if (length < download->bytes_left) {
        download->bytes_left -= length;
        call_write(call, bytes, length);
    } else {
        call_write(call, bytes, download->bytes_left);
        call_end_stream(call);
    }
}

static void on_end(void *context, const struct error *failure)
{
    struct call *call = context;
    struct download *download = call->state;
    if (!call_settle(call, failure))
        return;
    if (download->gzip) {
        buffer_clear(call->output);
        gzip_finish(download->gzip, call->output);
        call_write(call, call->output->data, call->output->length);
    }
    if (download->bytes_left)
        call_abort(call); /* the file has shrunk */
    else
        call_end_stream(call);
}

static int start(struct call *call, struct error *err)
{
    static const struct file_reader reader = {on_open, on_data, on_end};
    const struct download *download = call->state;
    const char *path = query_get(&call->http->query, "path");
    const char *user = query_get(&call->http->query, "username");
    if (!path)
        return error_set(err, EINVAL, "the query argument \"path\" is required");
    int64_t offset = download->is_partial ? download->range.first : 0;
    struct sandbox *sandbox = call_sandbox(call, err);
    return call_await(call, sandbox ? file_read_from(sandbox, path, user, offset, &reader, call, err) : NULL,
                      err);
}

int files_download(struct call *call, struct error *err)
{
    struct download *download = call->state = xcalloc(1, sizeof *download);
    call->free_state = download_free;
    download->is_partial = range_parse(http_header(call->http, "Range"), &download->range);
    return start(call, err);
}
