/* The code interpreter's routes: POST /execute, which answers with one JSON object a line, and /contexts. */
#include "api/e2b/e2b.h"
#include "coppice/clock.h"
#include "coppice/events.h"
#include "coppice/interpreter.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>

#define KEEPALIVE_SECONDS 5

static cJSON *new_line(const char *type)
{
    cJSON *line = cJSON_CreateObject();
    json_add_text(line, "type", type);
    return line;
}

/* `more_members` is JSON text to add to the object, or NULL. */
static void send_line_with(struct call *call, cJSON *line, const char *more_members)
{
    static const char keepalive[] = "{\"type\":\"keepalive\"}\n";
    if (!call->http->streaming) {
        http_begin(call->http, 200, "application/x-ndjson");
        http_keep_alive(call->http, KEEPALIVE_SECONDS, keepalive, sizeof keepalive - 1);
    }
    scoped_buffer struct buffer text = {0};
    json_print(&text, line);
    if (more_members) {
        text.length--; /* the closing brace */
        buffer_printf(&text, ",%s}", more_members);
    }
    buffer_append_text(&text, "\n");
    call_write(call, text.data, text.length);
}

static void send_line(struct call *call, cJSON *line)
{
    send_line_with(call, line, NULL);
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

static void on_result(void *context, const struct code_result *result)
{
    cJSON *line = new_line("result");
    const char *text = result->text;
    if (text) {
        /* As E2B does, a string's repr loses its quotes. */
        size_t length = strlen(text);
        size_t quote = length >= 2 && (text[0] == '\'' || text[0] == '"') && text[length - 1] == text[0];
        json_add_bytes(line, "text", text + quote, length - 2 * quote);
    }
    cJSON_AddBoolToObject(line, "is_main_result", result->is_main);
    send_line_with(context, line, result->formats);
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
        on_result(call, &(struct code_result){.is_main = true, .text = outcome->result});
    send_line(call, new_line("end_of_execution"));
    call_end_stream(call);
}

static int read_language(const char *name, enum language *ret, struct error *err)
{
    *ret = LANGUAGE_PYTHON;
    return name && *name ? language_parse(name, ret, err) : 0;
}

static struct code_context *find_context(struct call *call, const char *id, struct error *err)
{
    struct sandbox *sandbox = call_sandbox(call, err);
    struct code_context *context = sandbox ? code_context_find(sandbox, id) : NULL;
    if (sandbox && !context)
        error_describe(err, ENOENT, "context %.100s not found", id);
    return context;
}

int interpreter_execute(struct call *call, struct error *err)
{
    static const struct code_watcher watcher = {on_start, on_output, on_end, on_result};
    struct fields fields = call_fields(call, err);
    const char *code = fields_text(&fields, "code", REQUIRED);
    const char *name = fields_text(&fields, "language", OPTIONAL);
    const char *context_id = fields_text(&fields, "context_id", OPTIONAL);
    if (name && context_id)
        fields_reject(&fields, "language", "cannot be given together with \"context_id\"");
    scoped_pairs struct pairs env = {0};
    fields_pairs(&fields, "env_vars", &env);
    enum language language;
    if (fields_close(&fields) < 0 || read_language(name, &language, err) < 0)
        return error_result(err);

    struct code_context *context = find_context(call, context_id ? context_id : language_name(language), err);
    return call_await(call, context ? code_run_in(context, code, &env, &watcher, call, err) : NULL, err);
}

static cJSON *context_json(const struct code_context *context)
{
    const struct code_context_info *info = code_context_info(context);
    scoped_free char *folder = code_context_folder(context);
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "id", info->id);
    json_add_text(json, "language", language_name(info->language));
    json_add_text(json, "cwd", folder);
    return json;
}

static void on_context_ready(void *call, struct code_context *context, const struct error *failure)
{
    if (call_settle(call, failure))
        call_reply(call, 200, context_json(context));
}

int interpreter_create_context(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *name = fields_text(&fields, "language", OPTIONAL);
    const char *cwd = fields_text(&fields, "cwd", OPTIONAL);
    enum language language;
    if (fields_close(&fields) < 0 || read_language(name, &language, err) < 0)
        return error_result(err);
    struct sandbox *sandbox = call_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    return call_await(call, code_context_create(sandbox, language, cwd, on_context_ready, call, err), err);
}

int interpreter_list_contexts(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    cJSON *list = cJSON_CreateArray();
    for (struct code_context *each = code_context_first(sandbox); each; each = code_context_next(each))
        cJSON_AddItemToArray(list, context_json(each));
    call_reply(call, 200, list);
    return 0;
}

/* The call's own ID is the sandbox's. */
static struct code_context *context_in_path(struct call *call, struct error *err)
{
    const char *rest = text_after(call->http->path, "/contexts/");
    scoped_free char *id = xstrndup(rest, strcspn(rest, "/"));
    return find_context(call, id, err);
}

int interpreter_restart_context(struct call *call, struct error *err)
{
    struct code_context *context = context_in_path(call, err);
    return call_await(call, context ? code_context_restart(context, on_context_ready, call, err) : NULL, err);
}

int interpreter_remove_context(struct call *call, struct error *err)
{
    struct code_context *context = context_in_path(call, err);
    if (!context || code_context_remove(context, err) < 0)
        return error_result(err);
    call_reply(call, 200, cJSON_CreateObject());
    return 0;
}
