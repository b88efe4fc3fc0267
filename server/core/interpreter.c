/* The server's side of interpreter.py, which describes the messages.
 *
 * One run is sent at a time. Its ID is random, because a child's interpreter may still be answering a request
 * that was made of its source; such lines reach the lineage, but no watcher. */
#include "coppice/interpreter.h"

#include "coppice/embed.h"
#include "coppice/memory.h"
#include "core/command.h"
#include "core/message.h"

#include <signal.h>

EMBED_FILE(interpreter_source, "server/core/interpreter.py");

/* The source travels in a variable, to keep it out of process listings. The working folder is left off the
 * path until the imports are done, since a file there could shadow one of them. */
#define BOOTSTRAP \
    "import os, sys; del sys.path[0]; exec(compile(os.environ.pop('COPPICE_INTERPRETER'), '<coppice>', " \
    "'exec'))"
#define MAX_EARLY_BYTES (128 * KIB)

struct run {
    struct operation operation;
    struct sandbox *sandbox;
    const struct code_watcher *watcher;
    char id[ID_LENGTH + 1];
    cJSON *request; /* until it is sent */
    bool started;
    /* The agent sends pipe output ahead of messages, so some can overtake the start. By stream. */
    struct buffer early[2];
};

static void send_next(struct sandbox *sandbox);

static void end_run(struct run *run, const struct code_outcome *outcome, const struct error *failure)
{
    cJSON_Delete(take_pointer(&run->request));
    buffer_free(&run->early[0]);
    buffer_free(&run->early[1]);
    if (operation_end(&run->operation))
        run->watcher->on_end(run->operation.context, outcome, failure);
}

static void end_current(struct sandbox *sandbox, const struct code_outcome *outcome,
                        const struct error *failure)
{
    struct interpreter *interpreter = &sandbox->interpreter;
    struct run *run = take_pointer(&interpreter->current);
    if (interpreter->watch)
        operation_resume(interpreter->watch);
    end_run(run, outcome, failure);
    send_next(sandbox);
}

static void interrupt(struct sandbox *sandbox)
{
    struct error ignored; /* it fails only if the sandbox has ended or is stuck */
    if (sandbox->interpreter.command)
        command_signal(sandbox->interpreter.command, SIGINT, NULL, NULL, &ignored);
}

static void tell_output(struct run *run, enum output_stream stream, const char *bytes, size_t length)
{
    if (length && !run->operation.silent)
        run->watcher->on_output(run->operation.context, stream, bytes, length);
}

static void tell_start(struct run *run, int64_t count)
{
    run->started = true;
    if (!run->operation.silent)
        run->watcher->on_start(run->operation.context, count);
    tell_output(run, OUTPUT_STDOUT, run->early[0].data, run->early[0].length);
    tell_output(run, OUTPUT_STDERR, run->early[1].data, run->early[1].length);
}

static void take_output(struct sandbox *sandbox, struct run *run, enum output_stream stream,
                        const char *bytes, size_t length)
{
    events_publish_output(sandbox, 0, sandbox->interpreter.command->info.pid, stream, bytes, length);
    if (run && run->started) {
        tell_output(run, stream, bytes, length);
    } else if (run) {
        struct buffer *early = &run->early[stream == OUTPUT_STDERR];
        buffer_append(early, bytes, length);
        if (early->length > MAX_EARLY_BYTES)
            buffer_consume(early, early->length - MAX_EARLY_BYTES);
    }
}

static void on_message(void *context, const struct message *message)
{
    struct sandbox *sandbox = context;
    struct run *run = sandbox->interpreter.current;
    if (run && strcmp(run->id, message->id) != 0)
        run = NULL;

    if (message->type == MESSAGE_OUTPUT) {
        take_output(sandbox, run, message->stream, message->bytes, message->length);
    } else if (run && message->type == MESSAGE_START && !run->started) {
        sandbox->interpreter.knows_env = true;
        /* A run that was cancelled on its way there could not be interrupted until now. */
        if (run->operation.silent)
            interrupt(sandbox);
        tell_start(run, message->count);
    } else if (run && message->type == MESSAGE_END) {
        end_current(sandbox, &message->outcome, NULL);
    }
}

static void on_output(void *context, enum output_stream stream, const char *bytes, size_t length)
{
    struct sandbox *sandbox = context;
    if ((int)stream == WIRE_CONTROL)
        messages_read(&sandbox->interpreter.messages, bytes, length, on_message, sandbox);
    else
        take_output(sandbox, sandbox->interpreter.current, stream, bytes, length);
}

/* Ends the current run with the news that the globals are gone. */
static void report_loss(void *argument)
{
    struct sandbox *sandbox = argument;
    struct interpreter *interpreter = &sandbox->interpreter;
    struct run *run = interpreter->current;
    if (!run)
        return;
    if (!run->started)
        tell_start(run, 0);
    scoped_free char *loss = run->operation.silent ? NULL : take_pointer(&interpreter->loss);
    scoped_free char *value = xasprintf(
        "the interpreter %s and its variables are lost; the next run starts a new one", loss ? loss : "died");
    scoped_free char *traceback = xasprintf("InterpreterDied: %s\n", value);
    struct code_exception exception = {"InterpreterDied", value, traceback};
    end_current(sandbox, &(struct code_outcome){.exception = &exception}, NULL);
}

static void report_earlier_loss(void *argument)
{
    report_loss(argument);
    sandbox_release(argument);
}

static void on_end(void *context, const struct command_exit *exit, const struct error *failure)
{
    struct sandbox *sandbox = context;
    struct interpreter *interpreter = &sandbox->interpreter;
    interpreter->command = NULL;
    interpreter->watch = NULL;
    interpreter->knows_env = false;
    messages_reset(&interpreter->messages);
    if (failure) {
        if (interpreter->current)
            end_current(sandbox, NULL, failure);
        return;
    }
    free(interpreter->loss);
    interpreter->loss = exit->signal ? xasprintf("was killed by signal %d", exit->signal)
                                     : xasprintf("exited with status %d", exit->code);
    report_loss(sandbox);
}

void interpreter_inherit(struct sandbox *sandbox, struct command *command)
{
    static const struct command_watcher watcher = {.on_output = on_output, .on_end = on_end};
    sandbox->interpreter.command = command;
    sandbox->interpreter.watch = command_attach(command, &watcher, sandbox);
}

static void start_process(struct sandbox *sandbox)
{
    const char *const argv[] = {"python3", "-c", BOOTSTRAP};
    scoped_pairs struct pairs env = {0};
    pairs_set(&env, "COPPICE_INTERPRETER", interpreter_source);
    pairs_set(&env, "COPPICE_PRELUDE", sandbox->interpreter.prelude ? sandbox->interpreter.prelude : "");
    struct command_config config = {.argv = argv, .argc = ARRAY_LENGTH(argv), .env = env};
    interpreter_inherit(sandbox, command_start_interpreter(sandbox, &config));
}

static void add_pairs(cJSON *request, const char *name, const struct pairs *pairs)
{
    cJSON *object = cJSON_AddObjectToObject(request, name);
    for (size_t i = 0; i < pairs->count; i++)
        cJSON_AddStringToObject(object, pairs->items[i].key, pairs->items[i].value);
}

static int send_request(struct sandbox *sandbox, struct run *run, struct error *err)
{
    if (!sandbox->interpreter.command)
        start_process(sandbox);
    if (!sandbox->interpreter.knows_env) {
        scoped_pairs struct pairs env = {0};
        sandbox_full_env(sandbox, &env);
        add_pairs(run->request, "sandbox_env", &env);
    }
    char *text = cJSON_PrintUnformatted(run->request);
    if (!text)
        abort();
    scoped_buffer struct buffer line = {0};
    buffer_printf(&line, "\n%s\n", text);
    cJSON_free(text);
    cJSON_Delete(take_pointer(&run->request));
    /* If the write fails later, the interpreter is dying, and that is reported. */
    if (!command_write_stdin(sandbox->interpreter.command, line.data, line.length, NULL, NULL, err))
        return error_result(err);
    return 0;
}

static void on_pause_change(struct operation *operation)
{
    struct run *run = (struct run *)operation;
    struct interpreter *interpreter = &run->sandbox->interpreter;
    if (run != interpreter->current || !interpreter->watch)
        return;
    if (operation->paused && !operation->silent)
        operation_pause(interpreter->watch);
    else
        operation_resume(interpreter->watch);
}

/* Makes `run` the current one, unless it fails. */
static int begin(struct sandbox *sandbox, struct run *run, struct error *err)
{
    if (sandbox->interpreter.loss) {
        sandbox_hold(sandbox);
        core_defer(sandbox->core, report_earlier_loss, sandbox);
    } else if (send_request(sandbox, run, err) < 0) {
        return error_result(err);
    }
    sandbox->interpreter.current = run;
    on_pause_change(&run->operation);
    return 0;
}

static void send_next(struct sandbox *sandbox)
{
    struct interpreter *interpreter = &sandbox->interpreter;
    while (!interpreter->current && !sandbox->end_reason) {
        struct run *run = list_pop(&interpreter->queue, struct run, operation.link);
        if (!run)
            return;
        interpreter->queued--;
        struct error err;
        if (begin(sandbox, run, &err) < 0)
            end_run(run, NULL, &err);
    }
}

void interpreter_close(struct sandbox *sandbox, const struct error *reason)
{
    if (sandbox->interpreter.current)
        end_current(sandbox, NULL, reason);
    for (struct run *run; (run = list_pop(&sandbox->interpreter.queue, struct run, operation.link));)
        end_run(run, NULL, reason);
}

static void on_cancel(struct operation *operation)
{
    struct run *run = (struct run *)operation;
    if (list_is_linked(&operation->link)) {
        list_remove(&operation->link);
        run->sandbox->interpreter.queued--;
        end_run(run, NULL, NULL);
        return;
    }
    on_pause_change(operation);
    if (run->started)
        interrupt(run->sandbox);
}

static struct operation *submit(struct sandbox *sandbox, const char *code, const struct pairs *env,
                                bool settle, const struct code_watcher *watcher, void *context,
                                struct error *err)
{
    static const struct operation_type type = {on_cancel, on_pause_change};
    struct interpreter *interpreter = &sandbox->interpreter;
    if (sandbox_check_available(sandbox, err) < 0)
        return NULL;
    struct run *run = operation_new(sizeof *run, sandbox->core, &type, context);
    run->sandbox = sandbox;
    run->watcher = watcher;
    make_id('r', run->id);
    run->request = cJSON_CreateObject();
    cJSON_AddStringToObject(run->request, "id", run->id);
    cJSON_AddStringToObject(run->request, "code", code);
    if (env && env->count)
        add_pairs(run->request, "env", env);
    if (settle)
        cJSON_AddTrueToObject(run->request, "settle");

    if (interpreter->current || interpreter->queued) {
        list_append(&interpreter->queue, &run->operation.link);
        interpreter->queued++;
    } else if (begin(sandbox, run, err) < 0) {
        run->operation.silent = true;
        end_run(run, NULL, NULL);
        return NULL;
    }
    return &run->operation;
}

struct operation *code_run(struct sandbox *sandbox, const char *code, const struct pairs *env,
                           const struct code_watcher *watcher, void *context, struct error *err)
{
    if (strlen(code) > CODE_MAX_BYTES)
        error_describe(err, E2BIG, "the code is longer than %zu MiB", CODE_MAX_BYTES / MIB);
    else if (sandbox->interpreter.queued >= CODE_MAX_QUEUED)
        error_describe(err, EAGAIN, "%d runs of code are already waiting in sandbox %s", CODE_MAX_QUEUED,
                       sandbox->id);
    else if (!env || pairs_check_env(env, err) == 0)
        return submit(sandbox, code, env, false, watcher, context, err);
    return NULL;
}

struct operation *interpreter_settle(struct sandbox *sandbox, const struct code_watcher *watcher,
                                     void *context, struct error *err)
{
    return submit(sandbox, "", NULL, true, watcher, context, err);
}
