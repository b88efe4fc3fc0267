/* Takes runs through a context's kernel. kernels/coppice_python.py describes the messages.
 *
 * One run is sent at a time. Its ID is random, because a child's kernel may still be answering a request
 * that was made of its source; such lines reach the lineage, but no watcher. */
#include "coppice/interpreter.h"

#include "coppice/memory.h"
#include "core/code/context.h"
#include "core/sandbox/adoption.h"

#include <signal.h>

#define MAX_EARLY_BYTES (128 * KIB)
#define QUOTED_STDERR_BYTES 200

struct run {
    struct operation operation;
    struct code_context *context;
    /* A run has one of these two. With the second it is empty, and only shows that the kernel has started. */
    const struct code_watcher *watcher;
    context_callback *on_ready;
    bool is_creation; /* its failure takes the context with it */
    char id[ID_LENGTH + 1];
    cJSON *request; /* until it is sent */
    bool started;
    bool told_main_result;
    /* The agent sends pipe output ahead of messages, so some can overtake the start. By stream. */
    struct buffer early[2];
};

static void send_next(struct code_context *context);

static void tell_readiness(struct run *run, const struct code_outcome *outcome, const struct error *failure)
{
    struct error err;
    if (!failure && outcome->exception) {
        const struct buffer *said = &run->early[1];
        size_t length = said->length < QUOTED_STDERR_BYTES ? said->length : QUOTED_STDERR_BYTES;
        error_describe(&err, EIO, "the context did not start: %s%s%.*s", outcome->exception->value,
                       length ? "; it printed: " : "", (int)length,
                       length ? said->data + said->length - length : "");
        failure = &err;
    }
    run->on_ready(run->operation.context, failure ? NULL : run->context, failure);
}

static void end_run(struct run *run, const struct code_outcome *outcome, const struct error *failure)
{
    cJSON_Delete(take_pointer(&run->request));
    bool is_due = operation_end(&run->operation);
    if (is_due && run->watcher)
        run->watcher->on_end(run->operation.context, outcome, failure);
    else if (is_due)
        tell_readiness(run, outcome, failure);
    buffer_free(&run->early[0]);
    buffer_free(&run->early[1]);
}

static void end_current(struct code_context *context, const struct code_outcome *outcome,
                        const struct error *failure)
{
    struct run *run = take_pointer(&context->current);
    if (context->watch)
        operation_resume(context->watch);
    /* A kernel whose language is missing says so and lives on. */
    bool has_failed = !context->kernel || (outcome && outcome->exception);
    if (run->is_creation && has_failed && !context->queued &&
        context_kill_kernel(context, &(struct error){0}) == 0)
        context_drop(context);
    end_run(run, outcome, failure);
    send_next(context);
}

static void interrupt(struct code_context *context)
{
    struct error ignored; /* it fails only if the sandbox has ended or is stuck */
    if (context->kernel)
        command_signal(context->kernel, SIGINT, NULL, NULL, &ignored);
}

static bool is_watched(const struct run *run)
{
    return run->watcher && !run->operation.silent;
}

static void tell_output(struct run *run, enum output_stream stream, const char *bytes, size_t length)
{
    if (length && is_watched(run))
        run->watcher->on_output(run->operation.context, stream, bytes, length);
}

static void tell_start(struct run *run, int64_t count)
{
    run->started = true;
    if (is_watched(run))
        run->watcher->on_start(run->operation.context, count);
    tell_output(run, OUTPUT_STDOUT, run->early[0].data, run->early[0].length);
    tell_output(run, OUTPUT_STDERR, run->early[1].data, run->early[1].length);
}

static void take_output(struct code_context *context, struct run *run, enum output_stream stream,
                        const char *bytes, size_t length)
{
    runtime_publish_output(context->runtime, 0, context->kernel->info.pid, stream, bytes, length);
    if (run && run->started) {
        tell_output(run, stream, bytes, length);
    } else if (run) {
        struct buffer *early = &run->early[stream == OUTPUT_STDERR];
        buffer_append(early, bytes, length);
        if (early->length > MAX_EARLY_BYTES)
            buffer_consume(early, early->length - MAX_EARLY_BYTES);
    }
}

static void on_message(void *argument, const struct message *message)
{
    struct code_context *context = argument;
    struct run *run = context->current;
    if (run && strcmp(run->id, message->id) != 0)
        run = NULL;

    if (message->type == MESSAGE_OUTPUT && context->kernel) {
        take_output(context, run, message->stream, message->bytes, message->length);
    } else if (run && message->type == MESSAGE_START && !run->started) {
        context->knows_env = true;
        /* A run that was cancelled on its way there could not be interrupted until now. */
        if (run->operation.silent)
            interrupt(context);
        tell_start(run, message->count);
    } else if (run && message->type == MESSAGE_RESULT && run->started && is_watched(run) &&
               run->watcher->on_result) {
        run->told_main_result |= message->result.is_main;
        run->watcher->on_result(run->operation.context, &message->result);
    } else if (run && message->type == MESSAGE_END) {
        struct code_outcome outcome = message->outcome;
        if (run->told_main_result)
            outcome.result = NULL;
        end_current(context, &outcome, NULL);
    }
}

static void on_output(void *argument, enum output_stream stream, const char *bytes, size_t length)
{
    struct code_context *context = argument;
    if ((int)stream == WIRE_CONTROL)
        messages_read(&context->messages, bytes, length, on_message, context);
    else
        take_output(context, context->current, stream, bytes, length);
}

/* Ends a run that its kernel will never answer. */
static void end_with_exception(struct run *run, const char *name, const char *value)
{
    if (!run->started)
        tell_start(run, 0);
    scoped_free char *traceback = xasprintf("%s: %s\n", name, value);
    struct code_outcome outcome = {.exception = &(struct code_exception){name, value, traceback}};
    if (run == run->context->current)
        end_current(run->context, &outcome, NULL);
    else
        end_run(run, &outcome, NULL);
}

/* Ends the current run with the news that the globals are gone. A deferred call finds the run's memory still
 * there, since it was deferred before the run could be released. */
static void report_loss(void *argument)
{
    struct run *run = argument;
    if (!run || run->operation.released)
        return;
    scoped_free char *loss = run->operation.silent ? NULL : take_pointer(&run->context->loss);
    runtime_send_memo(run->context->runtime);
    scoped_free char *value =
        xasprintf("the interpreter %s%s", loss ? loss : "died",
                  run->watcher ? " and its variables are lost; the next run starts a new one" : "");
    end_with_exception(run, "InterpreterDied", value);
}

static void on_end(void *argument, const struct command_exit *exit, const struct error *failure)
{
    struct code_context *context = argument;
    context_forget_kernel(context);
    if (failure) {
        if (context->current)
            end_current(context, NULL, failure);
        return;
    }
    context->loss = exit->out_of_memory ? xstrdup("ran out of memory")
                    : exit->signal      ? xasprintf("was killed by signal %d", exit->signal)
                                        : xasprintf("exited with status %d", exit->code);
    runtime_send_memo(context->runtime);
    report_loss(context->current);
}

const struct command_watcher kernel_watcher = {.on_output = on_output, .on_end = on_end};

static void add_pairs(cJSON *request, const char *name, const struct pairs *pairs)
{
    cJSON *object = cJSON_AddObjectToObject(request, name);
    for (size_t i = 0; i < pairs->count; i++)
        cJSON_AddStringToObject(object, pairs->items[i].key, pairs->items[i].value);
}

static int send_request(struct code_context *context, struct run *run, struct error *err)
{
    if (!context->kernel)
        context_start_kernel(context);
    if (!context->knows_env) {
        scoped_pairs struct pairs env = {0};
        sandbox_full_env(context->runtime->sandbox, &env);
        add_pairs(run->request, "sandbox_env", &env);
    }
    char *text = cJSON_PrintUnformatted(run->request);
    if (!text)
        abort();
    scoped_buffer struct buffer line = {0};
    buffer_printf(&line, "\n%s\n", text);
    cJSON_free(text);
    cJSON_Delete(take_pointer(&run->request));
    /* If the write fails later, the kernel is dying, and that is reported. */
    if (!command_write_stdin(context->kernel, line.data, line.length, NULL, NULL, err))
        return error_result(err);
    return 0;
}

static void on_pause_change(struct operation *operation)
{
    struct run *run = (struct run *)operation;
    struct code_context *context = run->context;
    if (run != context->current || !context->watch)
        return;
    if (operation->paused && !operation->silent)
        operation_pause(context->watch);
    else
        operation_resume(context->watch);
}

/* Makes `run` the current one, unless it fails. */
static int begin(struct code_context *context, struct run *run, struct error *err)
{
    if (context->loss)
        core_defer(context->runtime->core, report_loss, run);
    else if (send_request(context, run, err) < 0)
        return error_result(err);
    context->current = run;
    on_pause_change(&run->operation);
    return 0;
}

static struct run *take_queued(struct code_context *context)
{
    struct run *run = list_pop(&context->queue, struct run, operation.link);
    context->queued -= run != NULL;
    return run;
}

static void send_next(struct code_context *context)
{
    struct error err;
    for (struct run *run; !context->current && !context->runtime->is_stopped && (run = take_queued(context));)
        if (begin(context, run, &err) < 0)
            end_run(run, NULL, &err);
}

void interpreter_close(struct runtime *runtime, const struct error *reason)
{
    list_for_each (struct code_context, context, &runtime->contexts, link) {
        if (context->current)
            end_current(context, NULL, reason);
        for (struct run *run; (run = take_queued(context));)
            end_run(run, NULL, reason);
    }
}

static void on_cancel(struct operation *operation)
{
    struct run *run = (struct run *)operation;
    if (list_is_linked(&operation->link)) {
        list_remove(&operation->link);
        run->context->queued--;
        end_run(run, NULL, NULL);
        return;
    }
    on_pause_change(operation);
    if (run->started && run == run->context->current)
        interrupt(run->context);
}

/* Without code, the run settles the kernel. The caller says who is told. */
static struct run *submit(struct code_context *context, const char *code, const struct pairs *env,
                          void *argument, struct error *err)
{
    static const struct operation_type type = {on_cancel, on_pause_change};
    if (runtime_check_available(context->runtime, err) < 0)
        return NULL;
    struct run *run = operation_new(sizeof *run, context->runtime->core, &type, argument);
    run->context = context;
    make_id('r', run->id);
    run->request = cJSON_CreateObject();
    cJSON_AddStringToObject(run->request, "id", run->id);
    cJSON_AddStringToObject(run->request, "code", code ? code : "");
    if (env && env->count)
        add_pairs(run->request, "env", env);
    if (!code)
        cJSON_AddTrueToObject(run->request, "settle");

    if (context->current || context->queued) {
        list_append(&context->queue, &run->operation.link);
        context->queued++;
    } else if (begin(context, run, err) < 0) {
        run->operation.silent = true;
        end_run(run, NULL, NULL);
        return NULL;
    }
    return run;
}

static struct operation *watched_by(struct run *run, const struct code_watcher *watcher)
{
    if (!run)
        return NULL;
    run->watcher = watcher;
    return &run->operation;
}

struct operation *code_run_in(struct code_context *context, const char *code, const struct pairs *env,
                              const struct code_watcher *watcher, void *argument, struct error *err)
{
    if (strlen(code) > CODE_MAX_BYTES)
        error_describe(err, E2BIG, "the code is longer than %zu MiB", CODE_MAX_BYTES / MIB);
    else if (context->queued >= CODE_MAX_QUEUED)
        error_describe(err, EAGAIN, "%d runs of code are already waiting in sandbox %s", CODE_MAX_QUEUED,
                       context->runtime->sandbox->id);
    else if (!env || pairs_check_env(env, err) == 0)
        return watched_by(submit(context, code, env, argument, err), watcher);
    return NULL;
}

struct operation *code_run(struct sandbox *sandbox, const char *code, const struct pairs *env,
                           const struct code_watcher *watcher, void *argument, struct error *err)
{
    if (!sandbox_runtime(sandbox, err))
        return NULL;
    return code_run_in(code_context_default(sandbox, LANGUAGE_PYTHON), code, env, watcher, argument, err);
}

struct operation *interpreter_settle(struct sandbox *sandbox, const struct code_watcher *watcher,
                                     void *argument, struct error *err)
{
    if (!sandbox_runtime(sandbox, err))
        return NULL;
    struct code_context *context = code_context_default(sandbox, LANGUAGE_PYTHON);
    return watched_by(submit(context, NULL, NULL, argument, err), watcher);
}

struct operation *code_context_create(struct sandbox *sandbox, enum language language, const char *cwd,
                                      context_callback *done, void *argument, struct error *err)
{
    struct runtime *runtime = sandbox_runtime(sandbox, err);
    struct code_context *context = runtime ? context_add(runtime, language, cwd, err) : NULL;
    if (!context)
        return NULL;
    struct run *run = submit(context, NULL, NULL, argument, err);
    if (run) {
        run->on_ready = done;
        run->is_creation = true;
        return &run->operation;
    }
    if (context_kill_kernel(context, &(struct error){0}) == 0)
        context_drop(context);
    return NULL;
}

/* Ends the kernel and the runs, the waiting ones first so that none of them starts another kernel. */
static int stop(struct code_context *context, const char *name, const char *value, struct error *err)
{
    if (context_kill_kernel(context, err) < 0)
        return error_result(err);
    for (struct run *run; (run = take_queued(context));)
        end_with_exception(run, name, value);
    if (context->current) {
        context->current->is_creation = false;
        end_with_exception(context->current, name, value);
    }
    return 0;
}

struct operation *code_context_restart(struct code_context *context, context_callback *done, void *argument,
                                       struct error *err)
{
    if (stop(context, "ContextRestarted", "the context was restarted", err) < 0)
        return NULL;
    struct run *run = submit(context, NULL, NULL, argument, err);
    if (!run)
        return NULL;
    run->on_ready = done;
    return &run->operation;
}

int code_context_remove(struct code_context *context, struct error *err)
{
    if (stop(context, "ContextRemoved", "the context was removed", err) < 0)
        return error_result(err);
    context_drop(context);
    return 0;
}
