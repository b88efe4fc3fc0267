/* Exports and imports of snapshots. */
#include "coppice/transfer.h"
#include "api/native/native.h"
#include "coppice/memory.h"
#include "coppice/text.h"

/* The reply begins with the first bytes, so that a failure before them still gets its status. */
static void on_exported_bytes(void *context, const char *bytes, size_t length)
{
    struct call *call = context;
    if (!call->http->streaming)
        http_begin(call->http, 200, "application/zstd");
    call_write(call, bytes, length);
}

static void on_exported(void *context, const struct error *failure)
{
    if (call_settle(context, failure))
        call_end_stream(context);
}

int native_export(struct call *call, struct error *err)
{
    static const struct export_reader reader = {on_exported_bytes, on_exported};
    const char *image = query_get(&call->http->query, "image");
    bool with_image = !text_equal(image, "false");
    if (image && with_image && !text_equal(image, "true"))
        return error_set(err, EINVAL, "\"image\" must be true or false");
    struct snapshot *snapshot = call_snapshot(call, call->id, err);
    return call_await(call, snapshot ? snapshot_export(snapshot, with_image, &reader, call, err) : NULL, err);
}

/* Most clients read no reply until they have sent everything, so a refusal waits for the body's end. */
struct arrival {
    struct error refusal;
    bool is_whole;
};

static void refuse(struct call *call, const struct error *failure)
{
    struct arrival *arrival = call->state;
    arrival->refusal = *failure;
    if (arrival->is_whole)
        call_fail(call, failure);
    else
        http_read_body(call->http, true);
}

static void on_body(void *context, const char *bytes, size_t length)
{
    struct call *call = context;
    if (call->operation && !import_append(call->operation, bytes, length))
        http_read_body(call->http, false);
}

static void on_body_end(void *context)
{
    struct call *call = context;
    struct arrival *arrival = call->state;
    arrival->is_whole = true;
    struct error refusal = arrival->refusal; /* which goes with the call */
    if (call->operation)
        import_finish(call->operation);
    else
        call_fail(call, &refusal);
}

static void on_drain(void *context)
{
    http_read_body(((struct call *)context)->http, true);
}

static void on_imported(void *context, const struct snapshot_info *snapshot, const struct error *failure)
{
    struct call *call = context;
    call->operation = NULL;
    if (failure)
        refuse(call, failure);
    else
        call_reply(call, 201, native_snapshot_json(snapshot));
}

static struct operation *start_import(struct call *call, struct error *err)
{
    static const struct import_writer writer = {on_drain, on_imported};
    const char *tag = query_get(&call->http->query, "tag");
    if (tag && !native_is_valid_tag(tag)) {
        error_describe(err, EINVAL, "\"tag\" " TAG_RULE);
        return NULL;
    }
    if (refuse_content_encoding(call->http, err) < 0 || call_check_ready(call, err) < 0)
        return NULL;
    return snapshot_import(call->api->core, tag, &writer, call, err);
}

int native_import(struct call *call, struct error *err)
{
    (void)err;
    static const struct http_events events = {.body = on_body, .body_end = on_body_end, .gone = call_on_gone};
    struct arrival *arrival = call->state = xcalloc(1, sizeof *arrival);
    call->free_state = free;
    call->operation = start_import(call, &arrival->refusal);
    http_watch(call->http, &events, call);
    http_read_body(call->http, true);
    return 0;
}
