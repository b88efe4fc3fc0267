#include "coppice/ports.h"

#include "core/agent/ports.h"

struct port_connection {
    struct operation operation;
    struct exchange exchange;
    const struct port_handler *handler; /* NULL while it is being accepted */
    struct port_client client;          /* empty unless the sandbox connected */
    struct runtime *accepted_for;       /* likewise */
    bool is_open;
    size_t uncredited_bytes; /* received */
    size_t unwritten_bytes;  /* sent */
    bool drain_due;
};

static void answer_knocks(struct runtime *runtime);

static void end(struct port_connection *connection, const struct error *failure)
{
    exchange_close(&connection->exchange);
    if (operation_end(&connection->operation) && connection->handler)
        connection->handler->on_end(connection->operation.context, failure);
    struct runtime *client = take_pointer(&connection->accepted_for);
    if (client) {
        client->accepted_count--;
        answer_knocks(client);
    }
}

static void on_failure(struct exchange *exchange, const struct error *failure)
{
    end(container_of(exchange, struct port_connection, exchange), failure);
}

static void hang_up(struct operation *operation, bool delivers_rest)
{
    struct port_connection *connection = (struct port_connection *)operation;
    operation->silent = true;
    exchange_send_number(&connection->exchange, WIRE_HANG_UP, delivers_rest);
    end(connection, NULL);
}

static void on_cancel(struct operation *operation)
{
    hang_up(operation, false);
}

/* In large amounts, so that a short reply needs none. */
static void give_credit(struct operation *operation)
{
    struct port_connection *connection = (struct port_connection *)operation;
    if (operation->silent || operation->paused || connection->uncredited_bytes < WIRE_DIAL_WINDOW_BYTES / 4)
        return;
    exchange_send_number(&connection->exchange, WIRE_DIAL_CREDIT, connection->uncredited_bytes);
    connection->uncredited_bytes = 0;
}

static bool on_written(struct port_connection *connection, struct wire_reader *in)
{
    connection->unwritten_bytes -= wire_get_number(in, connection->unwritten_bytes);
    if (!wire_is_complete(in))
        return false;
    if (connection->drain_due && connection->unwritten_bytes <= WIRE_DIAL_WINDOW_BYTES / 2) {
        connection->drain_due = false;
        connection->handler->on_drain(connection->operation.context);
    }
    return true;
}

static bool on_accepted(struct port_connection *connection, struct wire_reader *in)
{
    struct operation *operation = &connection->operation;
    const struct core *core = operation->core;
    connection->client.user = (enum wire_client)wire_get_number(in, WIRE_CLIENT_ROOT);
    if (!wire_is_complete(in))
        return false;
    if (core->sandboxes->port_server)
        operation->context = core->sandboxes->port_server->on_accepted(core->sandboxes->port_server_context,
                                                                       &connection->client, operation);
    if (core->sandboxes->port_server && operation->context)
        connection->handler = &core->sandboxes->port_server->handler;
    else
        hang_up(operation, false);
    return true;
}

static bool on_frame(struct exchange *exchange, struct wire_frame *frame)
{
    struct port_connection *connection = container_of(exchange, struct port_connection, exchange);
    struct wire_reader *in = &frame->payload;
    if (!connection->is_open) {
        connection->is_open = true;
        if (frame->type == WIRE_REPLY && connection->accepted_for)
            return on_accepted(connection, in);
        if (frame->type != WIRE_REPLY || !wire_is_complete(in))
            return false;
        connection->handler->on_open(connection->operation.context);
        return true;
    }
    /* An agent that asked for replies, and reported them written without reading any, would fill memory. */
    struct error congested;
    if (connection->accepted_for && runtime_check_available(connection->accepted_for, &congested) < 0) {
        exchange_send_number(exchange, WIRE_HANG_UP, false);
        end(connection, &congested);
        return true;
    }
    if (frame->type == WIRE_WRITTEN)
        return on_written(connection, in);
    if (frame->type != WIRE_DATA || in->left > WIRE_DIAL_WINDOW_BYTES - connection->uncredited_bytes)
        return false;
    if (!in->left) {
        end(connection, NULL);
        return true;
    }
    connection->uncredited_bytes += in->left;
    connection->handler->on_data(connection->operation.context, in->next, in->left);
    give_credit(&connection->operation);
    return true;
}

static struct port_connection *new_connection(struct runtime *runtime, void *context)
{
    static const struct operation_type type = {on_cancel, give_credit};
    static const struct exchange_type exchange_type = {on_frame, on_failure};
    struct port_connection *connection = operation_new(sizeof *connection, runtime->core, &type, context);
    exchange_open(&connection->exchange, &runtime->channel, &exchange_type, 0);
    return connection;
}

struct operation *port_connect(struct sandbox *sandbox, uint16_t port, const struct port_handler *handler,
                               void *context, struct error *err)
{
    struct runtime *runtime = sandbox_runtime(sandbox, err);
    if (!runtime)
        return NULL;
    struct port_connection *connection = new_connection(runtime, context);
    connection->handler = handler;
    exchange_send_number(
        &connection->exchange, WIRE_DIAL,
        port + (runtime->sandbox->info.spec.ingress.hides_localhost ? WIRE_DIAL_NOT_LOCALHOST : 0));
    return &connection->operation;
}

bool port_send(struct operation *operation, const void *bytes, size_t length)
{
    struct port_connection *connection = (struct port_connection *)operation;
    struct channel *channel = connection->exchange.channel;
    channel_send_in_chunks(channel, WIRE_DIAL_SEND, connection->exchange.id, bytes, length,
                           WIRE_DIAL_WINDOW_BYTES);
    connection->unwritten_bytes += length;
    connection->drain_due |= connection->unwritten_bytes > WIRE_DIAL_WINDOW_BYTES;
    return !connection->drain_due;
}

void port_close(struct operation *connection)
{
    hang_up(connection, true);
}

static void answer_knocks(struct runtime *runtime)
{
    struct error ignored;
    for (size_t i = 0; i < WIRE_LOCAL_PORT_COUNT; i++) {
        if (!runtime->knocks[i] || runtime->accepted_count >= PORT_MAX_ACCEPTED ||
            runtime_check_available(runtime, &ignored) < 0)
            continue;
        runtime->knocks[i] = false;
        runtime->accepted_count++;
        struct port_connection *connection = new_connection(runtime, NULL);
        connection->accepted_for = runtime;
        connection->client = (struct port_client){
            .sandbox = runtime->sandbox, .epoch = runtime->sandbox->info.epoch, .port = wire_local_port(i)};
        exchange_send_number(&connection->exchange, WIRE_ACCEPT, i);
    }
}

bool ports_on_knock(struct runtime *runtime, struct wire_reader *payload)
{
    size_t index = wire_get_number(payload, WIRE_LOCAL_PORT_COUNT - 1);
    if (!wire_is_complete(payload))
        return false;
    runtime->knocks[index] = true;
    answer_knocks(runtime);
    return true;
}

void ports_keep_up(struct core *core)
{
    sandboxes_for_each (sandbox, core)
        if (sandbox->runtime)
            answer_knocks(sandbox->runtime);
}

void ports_serve(struct core *core, const struct port_server *server, void *context)
{
    core->sandboxes->port_server = server;
    core->sandboxes->port_server_context = context;
}
