/* POST /files: one raw file, or several as multipart, written one after another in constant memory. */
#include "api/e2b/e2b.h"
#include "coppice/files.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "net/multipart.h"

#include <string.h>
#include <strings.h>

#define MAX_FILES 10000

/* The call's operation is the file being written, if there is one. */
struct upload {
    struct multipart parts;
    bool is_multipart;
    bool parts_ended;
    bool waiting;   /* for room in the file being written, or for its end */
    bool finishing; /* for its end */
    size_t file_count;
    cJSON *written;
};

static void advance(struct call *call);

static void upload_free(void *state)
{
    struct upload *upload = state;
    multipart_free(&upload->parts);
    cJSON_Delete(upload->written);
    free(upload);
}

static void on_room(void *context)
{
    struct call *call = context;
    struct upload *upload = call->state;
    if (upload->finishing)
        return;
    upload->waiting = false;
    advance(call);
}

static void on_written(void *context, const char *path, const struct error *failure)
{
    struct call *call = context;
    struct upload *upload = call->state;
    if (!call_settle(call, failure))
        return;

    const char *slash = strrchr(path, '/');
    cJSON *entry = cJSON_CreateObject();
    json_add_text(entry, "name", slash ? slash + 1 : path);
    json_add_text(entry, "path", path);
    json_add_text(entry, "type", "file");
    cJSON_AddItemToArray(upload->written, entry);
    upload->waiting = upload->finishing = false;
    if (upload->is_multipart)
        advance(call);
    else
        call_reply(call, 200, take_pointer(&upload->written));
}

static int start_file(struct call *call, const char *filename, struct error *err)
{
    static const struct file_writer writer = {on_room, on_written};
    struct upload *upload = call->state;
    const char *path = query_get(&call->http->query, "path");
    const char *user = query_get(&call->http->query, "username");
    if (!path && !filename)
        return error_set(err, EINVAL, "the query argument \"path\" is required");
    if (path && upload->file_count)
        return error_set(err, EINVAL, "an upload with the query argument \"path\" takes only one file");
    if (++upload->file_count > MAX_FILES)
        return error_set(err, E2BIG, "an upload takes at most %d files", MAX_FILES);

    struct sandbox *sandbox = call_sandbox(call, err);
    return call_await(
        call, sandbox ? file_write(sandbox, path ? path : filename, user, &writer, call, err) : NULL, err);
}

static void finish_file(struct call *call)
{
    struct upload *upload = call->state;
    upload->waiting = upload->finishing = true;
    file_write_finish(call->operation);
}

static int take_parts(struct call *call, struct error *err)
{
    struct upload *upload = call->state;
    struct multipart *parts = &upload->parts;
    while (!upload->waiting) {
        int event = multipart_next(parts, err);
        upload->parts_ended = event == MULTIPART_END;
        if (event < 0 || event == MULTIPART_NEEDS_INPUT || event == MULTIPART_END)
            return event;
        if (event == MULTIPART_PART && text_equal(parts->name, "file") &&
            start_file(call, parts->filename, err) < 0)
            return error_result(err);
        if (event == MULTIPART_DATA && call->operation)
            upload->waiting = !file_write_append(call->operation, parts->data, parts->data_length);
        if (event == MULTIPART_PART_END && call->operation)
            finish_file(call);
    }
    return 0;
}

static void advance(struct call *call)
{
    struct upload *upload = call->state;
    struct error err;
    if (upload->is_multipart && take_parts(call, &err) < 0)
        call_fail(call, &err);
    else
        http_read_body(call->http, !upload->waiting);
}

static void on_body(void *context, const char *bytes, size_t length)
{
    struct call *call = context;
    struct upload *upload = call->state;
    if (upload->is_multipart)
        multipart_feed(&upload->parts, bytes, length);
    else
        upload->waiting = !file_write_append(call->operation, bytes, length);
    advance(call);
}

/* The body flows only when nothing waits, so every part that ended has been written. */
static void on_body_end(void *context)
{
    struct call *call = context;
    struct upload *upload = call->state;
    if (!upload->is_multipart)
        finish_file(call);
    else if (!upload->parts_ended)
        call_fail(call, &(struct error){EINVAL, "the multipart body ended before its last boundary"});
    else if (!upload->file_count)
        call_fail(call, &(struct error){EINVAL, "the multipart body has no part named \"file\""});
    else
        call_reply(call, 200, take_pointer(&upload->written));
}

static int refuse_unsupported_options(const struct http_request *request, struct error *err)
{
    static const char metadata[] = "X-Metadata-";
    for (size_t i = 0; i < request->head.header_count; i++)
        if (strncasecmp(request->head.headers[i].name, metadata, sizeof metadata - 1) == 0)
            return error_set(err, ERROR_NOT_IMPLEMENTED, "file metadata is not supported");
    return refuse_content_encoding(request, err);
}

int files_upload(struct call *call, struct error *err)
{
    static const struct http_events events = {.body = on_body, .body_end = on_body_end, .gone = call_on_gone};
    if (refuse_unsupported_options(call->http, err) < 0)
        return error_result(err);

    struct upload *upload = xcalloc(1, sizeof *upload);
    upload->written = cJSON_CreateArray();
    upload->is_multipart = http_has_content_type(call->http, "multipart/form-data");
    call->state = upload;
    call->free_state = upload_free;

    int r;
    if (upload->is_multipart)
        r = multipart_open(&upload->parts, http_header(call->http, "Content-Type"), err);
    else if (http_has_content_type(call->http, "application/octet-stream"))
        r = start_file(call, NULL, err);
    else
        r = error_set(err, ERROR_WRONG_MEDIA_TYPE,
                      "Content-Type must be multipart/form-data or application/octet-stream");
    if (r < 0)
        return r;
    http_watch(call->http, &events, call);
    http_read_body(call->http, true);
    return 0;
}
