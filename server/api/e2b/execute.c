/* The code interpreter's POST /execute, which answers with one JSON object a line. */
#include "api/e2b/e2b.h"
#include "coppice/clock.h"
#include "coppice/events.h"
#include "coppice/interpreter.h"
#include "coppice/text.h"

#include <string.h>

#define KEEPALIVE_SECONDS 5

static cJSON *new_line(const char *type)
{
    cJSON *line = cJSON_CreateObject();
    json_add_text(line, "type", type);
    return line;
}

static void send_line(struct call *call, cJSON *line)
{
    static const char keepalive[] = "{\"type\":\"keepalive\"}\n";
    if (!call->http->streaming) {
        http_begin(call->http, 200, "application/x-ndjson");
        http_keep_alive(call->http, KEEPALIVE_SECONDS, keepalive, sizeof keepalive - 1);
    }
    scoped_buffer struct buffer text = {0};
    json_print(&text, line);
    buffer_append_text(&text, "\n");
    call_write(call, text.data, text.length);
}

static void on_start(void *context, int64_t execution_count)
{
    cJSON *line = new_line("number_of_executions");
    json_add_integer(line, "execution_count", execution_count);
    send_line(context, line);
}

static struct buffer *held_output(struct call *call, enum output_stream stream)
{
    return &call->output[stream == OUTPUT_STDERR];
}

static void send_output(struct call *call, enum output_stream stream, size_t length)
{
    if (!length)
        return;
    struct buffer *held = held_output(call, stream);
    cJSON *line = new_line(output_stream_name(stream));
    json_add_bytes(line, "text", held->data, length);
    json_add_integer(line, "timestamp", clock_ns(CLOCK_REALTIME));
    buffer_consume(held, length);
    send_line(call, line);
}

/* A chunk may end inside a character, whose start then waits for the rest. */
static void on_output(void *context, enum output_stream stream, const char *bytes, size_t length)
{
    struct buffer *held = held_output(context, stream);
    buffer_append(held, bytes, length);
    send_output(context, stream, utf8_complete_length(held->data, held->length));
}

static void send_result(struct call *call, const char *text)
{
    /* As E2B does, a string's repr loses its quotes. */
    size_t length = strlen(text);
    size_t quote = length >= 2 && (text[0] == '\'' || text[0] == '"') && text[length - 1] == text[0];
    cJSON *line = new_line("result");
    json_add_bytes(line, "text", text + quote, length - 2 * quote);
    cJSON_AddTrueToObject(line, "is_main_result");
    send_line(call, line);
}

static void send_exception(struct call *call, const struct code_exception *exception)
{
    cJSON *line = new_line("error");
    json_add_text(line, "name", exception->name);
    json_add_text(line, "value", exception->value);
    json_add_text(line, "traceback", exception->traceback);
    send_line(call, line);
}

static void on_end(void *context, const struct code_outcome *outcome, const struct error *failure)
{
    struct call *call = context;
    call->operation = NULL;
    if (failure && !call->http->streaming) {
        call_fail(call, failure);
        return;
    }

    send_output(call, OUTPUT_STDOUT, held_output(call, OUTPUT_STDOUT)->length);
    send_output(call, OUTPUT_STDERR, held_output(call, OUTPUT_STDERR)->length);
    if (failure)
        send_exception(call, &(struct code_exception){"SandboxError", failure->message, ""});
    else if (outcome->exception)
        send_exception(call, outcome->exception);
    else if (outcome->result)
        send_result(call, outcome->result);
    send_line(call, new_line("end_of_execution"));
    call_end_stream(call);
}

int interpreter_execute(struct call *call, struct error *err)
{
    static const struct code_watcher watcher = {on_start, on_output, on_end};
    struct fields fields = call_fields(call, err);
    const char *code = fields_text(&fields, "code", REQUIRED);
    const char *language = fields_text(&fields, "language", OPTIONAL);
    if (language && !text_equal(language, "python"))
        fields_reject(&fields, "language", "other than \"python\" is not supported");
    fields_unsupported(&fields, "context_id");
    scoped_pairs struct pairs env = {0};
    fields_pairs(&fields, "env_vars", &env);
    if (fields_close(&fields) < 0)
        return error_result(err);

    struct sandbox *sandbox = call_sandbox(call, err);
    return call_await(call, sandbox ? code_run(sandbox, code, &env, &watcher, call, err) : NULL, err);
}
