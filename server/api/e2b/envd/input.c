/* The process service: a command's stdin. */
#include "api/common/envelope.h"
#include "api/e2b/e2b.h"
#include "coppice/command.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>

static void read_input(struct fields *fields, struct buffer *bytes)
{
    struct fields input = fields_object(fields, "input", REQUIRED);
    const char *name = fields_value(&input, "pty") ? "pty" : "stdin";
    const char *encoded = fields_text(&input, name, REQUIRED);
    if (!base64_decode(bytes, encoded, strlen(encoded)))
        fields_reject(&input, name, "must be base64");
    fields_close(&input);
}

static int write_stdin(struct call *call, struct command *command, const struct buffer *bytes,
                       done_callback *done, struct error *err)
{
    return call_await(call, command_write_stdin(command, bytes->data, bytes->length, done, call, err), err);
}

int process_send_input(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    scoped_buffer struct buffer bytes = {0};
    read_input(&fields, &bytes);
    struct command *command = process_select(call, &fields);
    return command ? write_stdin(call, command, &bytes, process_reply_empty, err) : error_result(err);
}

int process_close_stdin(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    struct command *command = process_select(call, &fields);
    return call_await(
        call, command ? command_end_stdin(command, NULL, 0, process_reply_empty, call, err) : NULL, err);
}

/* StreamInput: frames gather in the call's body, and each waits until the one before is in the pipe. */
struct input_stream {
    int32_t pid; /* 0 until the start frame */
};

static done_callback on_written;

static int take_message(struct call *call, const cJSON *message, struct error *err)
{
    struct input_stream *stream = call->state;
    struct fields fields = fields_open(message, "a frame", err);
    struct fields start = fields_object(&fields, "start", OPTIONAL);
    struct fields data = fields_object(&fields, "data", OPTIONAL);
    fields_value(&fields, "keepalive");
    if (fields_close(&fields) < 0)
        return error_result(err);

    if (start.object) {
        struct command *command = process_select(call, &start);
        if (!command)
            return error_result(err);
        stream->pid = command_info(command)->pid;
    }
    if (!data.object)
        return 0;

    scoped_buffer struct buffer bytes = {0};
    read_input(&data, &bytes);
    if (!stream->pid)
        fields_reject(&data, "data", "must follow \"start\"");
    struct sandbox *sandbox = fields_close(&data) < 0 ? NULL : call_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    struct command *command = command_find(sandbox, stream->pid);
    if (!command)
        return error_set(err, ESRCH, "process with pid %d not found", stream->pid);
    return write_stdin(call, command, &bytes, on_written, err);
}

static int take_frames(struct call *call, struct error *err)
{
    for (size_t size; !call->operation && (size = envelope_size(&call->body));) {
        if (size > LARGE_BODY_BYTES)
            return error_set(err, E2BIG, "a frame is larger than the limit of %zu MiB",
                             LARGE_BODY_BYTES / MIB);
        if (size > call->body.length)
            break;
        scoped_buffer struct buffer frame = {0};
        buffer_append(&frame, call->body.data, size);
        buffer_consume(&call->body, size);
        scoped_json cJSON *message = NULL;
        if (envelope_unwrap(&frame, err) < 0 || json_parse(frame.data, frame.length, &message, err) < 0 ||
            take_message(call, message, err) < 0)
            return error_result(err);
    }
    return 0;
}

static void advance(struct call *call)
{
    struct error err;
    if (take_frames(call, &err) < 0)
        call_fail(call, &err);
    else
        http_read_body(call->http, !call->operation);
}

static void on_written(void *context, const struct error *failure)
{
    if (call_settle(context, failure))
        advance(context);
}

static void on_body(void *context, const char *bytes, size_t length)
{
    struct call *call = context;
    buffer_append(&call->body, bytes, length);
    advance(call);
}

/* The body flows only between writes, so none is under way here. */
static void on_body_end(void *context)
{
    struct call *call = context;
    if (call->body.length) {
        call_fail(call, &(struct error){EINVAL, "the body ended inside a frame"});
        return;
    }
    connect_begin(call);
    connect_send(call, cJSON_CreateObject());
    connect_end(call);
}

int process_stream_input(struct call *call, struct error *err)
{
    static const struct http_events events = {.body = on_body, .body_end = on_body_end, .gone = call_on_gone};
    (void)err;
    call->state = xcalloc(1, sizeof(struct input_stream));
    call->free_state = free;
    http_watch(call->http, &events, call);
    http_allow_pauses(call->http);
    http_read_body(call->http, true);
    return 0;
}
