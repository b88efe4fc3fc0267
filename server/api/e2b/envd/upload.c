/* POST /files: one raw file, or several as multipart, written one after another in constant memory.
 * The body flows through gunzip and the multipart reader, where it has them, into the file. */
#include "api/e2b/e2b.h"
#include "coppice/files.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "net/http/gzip.h"
#include "net/http/multipart.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#define MAX_FILES 10000
/* What no file takes has no back-pressure, and a little gzip can stand for a lot of it. */
#define MAX_SKIPPED_BYTES MIB
#define METADATA_HEADER "X-Metadata-"

/* The call's operation is the file being written, if there is one. */
struct upload {
    const char *prefix; /* of the parts' file names */
    struct file_write_options options;
    struct gunzip *gunzip; /* NULL for a plain body */
    size_t skipped_bytes;  /* since the last file */
    struct multipart parts;
    bool is_multipart;
    bool parts_ended;
    bool body_ended;
    bool waiting;   /* for room in the file being written, or for its end */
    bool finishing; /* for its end */
    size_t file_count;
    cJSON *written;
};

static void advance(struct call *call);

static void upload_free(void *state)
{
    struct upload *upload = state;
    pairs_free(&upload->options.metadata);
    gunzip_free(upload->gunzip);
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
    if (upload->options.metadata.count)
        json_add_pairs(entry, "metadata", &upload->options.metadata);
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
    if (path && !*path)
        path = NULL;
    if (!path && !filename)
        return error_set(err, EINVAL, "the query argument \"path\" is required");
    if (path && upload->file_count)
        return error_set(err, EINVAL, "an upload with the query argument \"path\" takes only one file");
    if (++upload->file_count > MAX_FILES)
        return error_set(err, E2BIG, "an upload takes at most %d files", MAX_FILES);

    upload->skipped_bytes = 0;
    struct sandbox *sandbox = call_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    scoped_free char *target = path ? xstrdup(path) : xasprintf("%s%s", upload->prefix, filename);
    return call_await(call, file_write_with(sandbox, target, user, &upload->options, &writer, call, err),
                      err);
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

static void take_plain_bytes(struct call *call, const char *bytes, size_t length)
{
    struct upload *upload = call->state;
    if (upload->is_multipart)
        multipart_feed(&upload->parts, bytes, length);
    else
        upload->waiting = !file_write_append(call->operation, bytes, length);
}

/* Passes on what has arrived, until it has to wait or there is no more. */
static int take_input(struct call *call, struct error *err)
{
    struct upload *upload = call->state;
    for (;;) {
        if (upload->is_multipart && take_parts(call, err) < 0)
            return error_result(err);
        const char *bytes = NULL;
        int length = upload->gunzip && !upload->waiting ? gunzip_next(upload->gunzip, &bytes, err) : 0;
        if (length <= 0)
            return length;
        if (!call->operation && (upload->skipped_bytes += (size_t)length) > MAX_SKIPPED_BYTES)
            return error_set(err, E2BIG, "the compressed body has over 1 MiB that belongs to no file");
        take_plain_bytes(call, bytes, (size_t)length);
    }
}

static int check_whole(const struct upload *upload, struct error *err)
{
    if (upload->gunzip && !gunzip_is_complete(upload->gunzip))
        return error_set(err, EINVAL, "the body ended in the middle of its gzip stream");
    if (upload->is_multipart && !upload->parts_ended)
        return error_set(err, EINVAL, "the multipart body ended before its last boundary");
    if (!upload->file_count)
        return error_set(err, EINVAL, "the multipart body has no part named \"file\"");
    return 0;
}

static void advance(struct call *call)
{
    struct upload *upload = call->state;
    struct error err;
    int r = take_input(call, &err);
    bool all_taken = upload->body_ended && !upload->waiting;
    if (r < 0 || (all_taken && check_whole(upload, &err) < 0))
        call_fail(call, &err);
    else if (!all_taken)
        http_read_body(call->http, !upload->waiting);
    else if (upload->is_multipart)
        call_reply(call, 200, take_pointer(&upload->written));
    else
        finish_file(call);
}

static void on_body(void *context, const char *bytes, size_t length)
{
    struct call *call = context;
    struct upload *upload = call->state;
    if (upload->gunzip)
        gunzip_feed(upload->gunzip, bytes, length);
    else
        take_plain_bytes(call, bytes, length);
    advance(call);
}

static void on_body_end(void *context)
{
    struct call *call = context;
    struct upload *upload = call->state;
    upload->body_ended = true;
    advance(call);
}

static void read_metadata(const struct http_head *head, struct pairs *metadata)
{
    for (size_t i = 0; i < head->header_count; i++) {
        if (strncasecmp(head->headers[i].name, METADATA_HEADER, strlen(METADATA_HEADER)) != 0)
            continue;
        scoped_free char *key = xstrdup(head->headers[i].name + strlen(METADATA_HEADER));
        for (char *c = key; *c; c++)
            *c = (char)tolower((unsigned char)*c);
        pairs_set(metadata, key, head->headers[i].value);
    }
}

int files_upload_under(struct call *call, const char *prefix, struct error *err)
{
    static const struct http_events events = {.body = on_body, .body_end = on_body_end, .gone = call_on_gone};
    const char *encoding = http_header(call->http, "Content-Encoding");
    bool is_gzip = encoding && strcasecmp(encoding, "gzip") == 0;
    if (!is_gzip && refuse_content_encoding(call->http, err) < 0)
        return error_result(err);

    struct upload *upload = xcalloc(1, sizeof *upload);
    upload->prefix = prefix;
    upload->written = cJSON_CreateArray();
    upload->is_multipart = http_has_content_type(call->http, "multipart/form-data");
    upload->gunzip = is_gzip ? gunzip_new() : NULL;
    read_metadata(&call->http->head, &upload->options.metadata);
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

int files_upload(struct call *call, struct error *err)
{
    return files_upload_under(call, "", err);
}
