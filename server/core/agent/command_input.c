/* Requests to a running command: input, signals and sizes. Each has one plain answer. */
#include "core/agent/command.h"

#include <signal.h>

struct request {
    struct operation operation;
    struct exchange exchange;
    struct runtime *runtime;
    done_callback *done; /* the core passes NULL when the answer is of no use to it */
    size_t input_bytes;
};

static void finish(struct exchange *exchange, const struct error *failure)
{
    struct request *request = container_of(exchange, struct request, exchange);
    exchange_close(exchange);
    request->runtime->pending_input_bytes -= request->input_bytes;
    if (operation_end(&request->operation) && request->done)
        request->done(request->operation.context, failure);
}

static bool on_frame(struct exchange *exchange, struct wire_frame *frame)
{
    if (frame->type != WIRE_REPLY || frame->payload.left)
        return false;
    finish(exchange, NULL);
    return true;
}

/* Sends the command's ID, a number and any bytes. */
static struct operation *send_request(struct command *command, enum wire_type type, uint64_t number,
                                      struct wire_reader input, done_callback *done, void *context,
                                      struct error *err)
{
    static const struct exchange_type exchange_type = {on_frame, finish};
    struct runtime *runtime = command->runtime;
    if (runtime_check_available(runtime, err) < 0)
        return NULL;
    if (command->info.ended) {
        error_describe(err, ESRCH, "process %d has ended", command->info.pid);
        return NULL;
    }
    if (input.left > COMMAND_MAX_PENDING_INPUT - runtime->pending_input_bytes) {
        error_describe(err, input.left > COMMAND_MAX_PENDING_INPUT ? E2BIG : EAGAIN,
                       "at most %zu MiB of input may wait to be read in a sandbox",
                       COMMAND_MAX_PENDING_INPUT / MIB);
        return NULL;
    }

    struct request *request = operation_new(sizeof *request, runtime->core, NULL, context);
    request->runtime = runtime;
    request->done = done;
    request->input_bytes = input.left;
    runtime->pending_input_bytes += input.left;
    exchange_open(&request->exchange, &runtime->channel, &exchange_type, 0);
    struct buffer *out = channel_begin(&runtime->channel, type, request->exchange.id);
    wire_put_number(out, command->exchange.id);
    wire_put_number(out, number);
    buffer_append(out, input.next, input.left);
    channel_send(&runtime->channel);
    return &request->operation;
}

struct operation *command_write_stdin(struct command *command, const void *bytes, size_t length,
                                      done_callback *done, void *context, struct error *err)
{
    struct wire_reader input = {.next = bytes, .left = length};
    return send_request(command, WIRE_INPUT, false, input, done, context, err);
}

struct operation *command_end_stdin(struct command *command, const void *last_bytes, size_t length,
                                    done_callback *done, void *context, struct error *err)
{
    if (command->info.config.has_terminal) {
        error_describe(err, EINVAL, "a terminal's input cannot be closed; send Ctrl-D (byte 4) instead");
        return NULL;
    }
    struct wire_reader input = {.next = last_bytes, .left = length};
    return send_request(command, WIRE_INPUT, true, input, done, context, err);
}

struct operation *command_signal(struct command *command, int signal, done_callback *done, void *context,
                                 struct error *err)
{
    if (signal < 1 || signal >= NSIG) {
        error_describe(err, EINVAL, "%d is not a signal", signal);
        return NULL;
    }
    return send_request(command, WIRE_SIGNAL, (uint64_t)signal, (struct wire_reader){0}, done, context, err);
}

struct operation *command_resize(struct command *command, struct terminal_size size, done_callback *done,
                                 void *context, struct error *err)
{
    if (!command->info.config.has_terminal) {
        error_describe(err, EINVAL, "process %d has no terminal", command->info.pid);
        return NULL;
    }
    return send_request(command, WIRE_RESIZE, terminal_size_encode(size), (struct wire_reader){0}, done,
                        context, err);
}
