/* GET /files. The reply is chunked, since a file may change as it is read; a failure cuts the connection. */
#include "api/e2b/e2b.h"
#include "coppice/files.h"

static void on_open(void *context, uint64_t size_bytes)
{
    (void)size_bytes;
    struct call *call = context;
    http_begin(call->http, 200, "application/octet-stream");
}

static void on_data(void *context, const char *bytes, size_t length)
{
    call_write(context, bytes, length);
}

static void on_end(void *context, const struct error *failure)
{
    if (call_settle(context, failure))
        call_end_stream(context);
}

int files_download(struct call *call, struct error *err)
{
    static const struct file_reader reader = {on_open, on_data, on_end};
    const char *path = query_get(&call->http->query, "path");
    const char *user = query_get(&call->http->query, "username");
    if (!path)
        return error_set(err, EINVAL, "the query argument \"path\" is required");

    struct sandbox *sandbox = call_sandbox(call, err);
    return call_await(call, sandbox ? file_read(sandbox, path, user, &reader, call, err) : NULL, err);
}
