/* The process service: starting, watching, listing and signalling commands. */
#include "api/e2b/e2b.h"
#include "coppice/command.h"
#include "coppice/events.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <ctype.h>
#include <signal.h>
#include <string.h>

/* {"event": {KIND: *ret_details}} */
static cJSON *new_event(const char *kind, cJSON **ret_details)
{
    cJSON *message = cJSON_CreateObject();
    *ret_details = cJSON_AddObjectToObject(cJSON_AddObjectToObject(message, "event"), kind);
    return message;
}

static void on_start(void *context, int32_t pid)
{
    struct call *call = context;
    cJSON *details, *event = new_event("start", &details);
    json_add_integer(details, "pid", pid);
    connect_begin(call);
    connect_send(call, event);
    connect_keep_alive(call, new_event("keepalive", &details));
}

static void on_output(void *context, enum output_stream stream, const char *bytes, size_t length)
{
    cJSON *details, *event = new_event("data", &details);
    json_add_base64(details, output_stream_name(stream), bytes, length);
    connect_send(context, event);
}

static void on_terminal_output(void *context, enum output_stream stream, const char *bytes, size_t length)
{
    (void)stream;
    cJSON *details, *event = new_event("data", &details);
    json_add_base64(details, "pty", bytes, length);
    connect_send(context, event);
}

/* In the words of E2B's own daemon: "exit status 1", "signal: killed". */
static char *describe_exit(const struct command_exit *exit)
{
    if (!exit->signal)
        return xasprintf("exit status %d", exit->code);
    const char *name = sigdescr_np(exit->signal);
    if (!name)
        return xasprintf("signal: signal %d", exit->signal);
    return xasprintf("signal: %c%s", tolower((unsigned char)*name), name + 1);
}

static void on_end(void *context, const struct command_exit *exit, const struct error *failure)
{
    struct call *call = context;
    if (!call_settle(call, failure))
        return;
    if (exit->timed_out) {
        call_fail(call, &(struct error){ETIMEDOUT, "the command was killed at its deadline"});
        return;
    }

    scoped_free char *status = describe_exit(exit);
    cJSON *details, *event = new_event("end", &details);
    json_add_integer(details, "exitCode", exit->code);
    cJSON_AddBoolToObject(details, "exited", !exit->signal);
    json_add_text(details, "status", status);
    scoped_free char *error = xasprintf("%s%s", status, exit->out_of_memory ? " (out of memory)" : "");
    if (exit->code)
        json_add_text(details, "error", error);
    connect_send(call, event);
    connect_end(call);
}

static const struct command_watcher *watcher_for(const struct command_config *config)
{
    static const struct command_watcher pipes = {on_start, on_output, on_end};
    static const struct command_watcher terminal = {on_start, on_terminal_output, on_end};
    return config->has_terminal ? &terminal : &pipes;
}

/* Protobuf's JSON leaves out zeros, so each part may be missing. */
static struct terminal_size read_terminal_size(struct fields *fields)
{
    struct fields pty = fields_object(fields, "pty", OPTIONAL), sides = fields_object(&pty, "size", OPTIONAL);
    struct terminal_size size = {.columns = fields_integer(&sides, "cols", 0, TERMINAL_MAX_SIDE, 0)};
    size.rows = fields_integer(&sides, "rows", 0, TERMINAL_MAX_SIDE, 0);
    fields_close(&sides);
    fields_close(&pty);
    return size;
}

int process_start(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    struct fields process = fields_object(&fields, "process", REQUIRED);
    size_t argc;
    scoped_free const char **argv = fields_texts(&process, "args", 1, &argc);
    argv[0] = fields_text(&process, "cmd", REQUIRED);
    scoped_pairs struct pairs env = {0};
    fields_pairs(&process, "envs", &env);
    struct command_config config = {.argv = argv, .argc = argc, .env = env};
    config.cwd = fields_text(&process, "cwd", OPTIONAL);
    fields_close(&process);
    config.tag = fields_text(&fields, "tag", OPTIONAL);
    config.open_stdin = fields_boolean(&fields, "stdin", true);
    config.has_terminal = fields_value(&fields, "pty");
    config.terminal_size = read_terminal_size(&fields);

    scoped_buffer struct buffer user = {0};
    if (fields_close(&fields) < 0 || connect_read_user(call, &user, err) < 0 ||
        connect_read_deadline(call, &config.timeout_ms, err) < 0)
        return error_result(err);
    config.user = user.data;
    config.is_unrecorded = call->local.sandbox; /* which could otherwise fill the database by itself */

    struct sandbox *sandbox = call_sandbox(call, err);
    return call_await(call, sandbox ? command_start(sandbox, &config, watcher_for(&config), call, err) : NULL,
                      err);
}

struct command *process_select(struct call *call, struct fields *fields)
{
    struct fields selector = fields_object(fields, "process", REQUIRED);
    int64_t pid = fields_integer(&selector, "pid", 0, UINT32_MAX, -1);
    const char *tag = fields_text(&selector, "tag", OPTIONAL);
    if ((pid >= 0) == (tag != NULL))
        fields_reject(fields, "process", "must have either \"pid\" or \"tag\"");
    fields_close(&selector);
    struct sandbox *sandbox = fields_close(fields) < 0 ? NULL : call_sandbox(call, fields->err);
    if (!sandbox)
        return NULL;

    struct command *command = tag ? command_find_tag(sandbox, tag) : command_find(sandbox, (int32_t)pid);
    if (!command && tag)
        error_describe(fields->err, ESRCH, "process with tag \"%.100s\" not found", tag);
    else if (!command)
        error_describe(fields->err, ESRCH, "process with pid %u not found", (unsigned)pid);
    return command;
}

int process_connect(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    struct command *command = process_select(call, &fields);
    if (!command)
        return error_result(err);
    return call_await(call, command_watch(command, watcher_for(&command_info(command)->config), call, err),
                      err);
}

static cJSON *process_json(const struct command_info *command)
{
    const struct command_config *config = &command->config;
    cJSON *json = cJSON_CreateObject();
    json_add_integer(json, "pid", command->pid);
    if (config->tag)
        json_add_text(json, "tag", config->tag);

    cJSON *details = cJSON_AddObjectToObject(json, "config");
    json_add_text(details, "cmd", config->argv[0]);
    cJSON *args = cJSON_AddArrayToObject(details, "args");
    for (size_t i = 1; i < config->argc; i++)
        cJSON_AddItemToArray(args, json_string(config->argv[i], strlen(config->argv[i])));
    json_add_pairs(details, "envs", &config->env);
    if (config->cwd && *config->cwd)
        json_add_text(details, "cwd", config->cwd);
    return json;
}

int process_list(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : call_sandbox(call, err);
    if (!sandbox)
        return error_result(err);

    cJSON *json = cJSON_CreateObject(), *list = cJSON_AddArrayToObject(json, "processes");
    for (struct command *command = command_first(sandbox); command; command = command_next(command))
        cJSON_AddItemToArray(list, process_json(command_info(command)));
    call_reply(call, 200, json);
    return 0;
}

void process_reply_empty(void *context, const struct error *failure)
{
    if (call_settle(context, failure))
        call_reply(context, 200, cJSON_CreateObject());
}

int process_send_signal(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *name = fields_text(&fields, "signal", REQUIRED);
    int signal = text_equal(name, "SIGNAL_SIGKILL") ? SIGKILL : SIGTERM;
    if (signal == SIGTERM && !text_equal(name, "SIGNAL_SIGTERM"))
        fields_reject(&fields, "signal", "must be SIGNAL_SIGKILL or SIGNAL_SIGTERM");

    struct command *command = process_select(call, &fields);
    return call_await(call, command ? command_signal(command, signal, process_reply_empty, call, err) : NULL,
                      err);
}

int process_update(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    fields_require(&fields, "pty");
    struct terminal_size size = read_terminal_size(&fields);
    struct command *command = process_select(call, &fields);
    return call_await(call, command ? command_resize(command, size, process_reply_empty, call, err) : NULL,
                      err);
}
