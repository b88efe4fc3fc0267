/* File transfers. A read keeps a few chunks asked for; a write counts the bytes that are not yet written. */
#include "coppice/files.h"

#include "core/state.h"

#include <limits.h>

#define READS_AHEAD 3
#define WRITE_HIGH_WATER_BYTES (4 * WIRE_FILE_CHUNK_BYTES)

struct transfer {
    struct operation operation;
    struct exchange exchange;

    const struct file_reader *reader;
    bool opened;
    size_t reads_asked;

    const struct file_writer *writer;
    size_t unwritten_bytes;
    bool drain_due;
    bool finishing;
};

static void end(struct transfer *transfer, const char *path, const struct error *failure)
{
    exchange_close(&transfer->exchange);
    if (!operation_end(&transfer->operation))
        return;
    if (transfer->reader)
        transfer->reader->on_end(transfer->operation.context, failure);
    else
        transfer->writer->on_end(transfer->operation.context, path, failure);
}

static void on_failure(struct exchange *exchange, const struct error *failure)
{
    end(container_of(exchange, struct transfer, exchange), NULL, failure);
}

static void on_cancel(struct operation *operation)
{
    struct transfer *transfer = (struct transfer *)operation;
    channel_send_empty(transfer->exchange.channel, WIRE_CLOSE, transfer->exchange.id);
    end(transfer, NULL, NULL);
}

static void ask_for_more(struct operation *operation)
{
    struct transfer *transfer = (struct transfer *)operation;
    for (; !operation->silent && !operation->paused && transfer->reads_asked < READS_AHEAD;
         transfer->reads_asked++)
        channel_send_empty(transfer->exchange.channel, WIRE_READ, transfer->exchange.id);
}

static bool on_read_frame(struct exchange *exchange, struct wire_frame *frame)
{
    struct transfer *transfer = container_of(exchange, struct transfer, exchange);
    struct wire_reader *in = &frame->payload;
    if (!transfer->opened) {
        uint64_t size_bytes = wire_get_number(in, INT64_MAX);
        if (frame->type != WIRE_REPLY || !wire_is_complete(in))
            return false;
        transfer->opened = true;
        transfer->reader->on_open(transfer->operation.context, size_bytes);
        return true;
    }
    if (frame->type != WIRE_DATA || !transfer->reads_asked || in->left > WIRE_FILE_CHUNK_BYTES)
        return false;
    if (!in->left) {
        end(transfer, NULL, NULL);
        return true;
    }
    transfer->reader->on_data(transfer->operation.context, in->next, in->left);
    transfer->reads_asked--;
    ask_for_more(&transfer->operation);
    return true;
}

static bool on_write_frame(struct exchange *exchange, struct wire_frame *frame)
{
    struct transfer *transfer = container_of(exchange, struct transfer, exchange);
    struct wire_reader *in = &frame->payload;
    if (frame->type == WIRE_REPLY) {
        const char *path = wire_get_text(in);
        if (!wire_is_complete(in) || !transfer->finishing || transfer->unwritten_bytes ||
            strlen(path) >= PATH_MAX)
            return false;
        end(transfer, path, NULL);
        return true;
    }
    transfer->unwritten_bytes -= wire_get_number(in, transfer->unwritten_bytes);
    if (frame->type != WIRE_WRITTEN || !wire_is_complete(in))
        return false;
    if (transfer->drain_due && transfer->unwritten_bytes <= WRITE_HIGH_WATER_BYTES / 2) {
        transfer->drain_due = false;
        transfer->writer->on_drain(transfer->operation.context);
    }
    return true;
}

static struct transfer *open_transfer(struct sandbox *sandbox, enum wire_type type, const char *path,
                                      const char *user, void *context, struct error *err)
{
    static const struct operation_type reading = {on_cancel, ask_for_more};
    static const struct operation_type writing = {on_cancel, NULL};
    static const struct exchange_type read_exchange = {on_read_frame, on_failure};
    static const struct exchange_type write_exchange = {on_write_frame, on_failure};
    if (sandbox_check_available(sandbox, err) < 0)
        return NULL;
    if (strlen(path) >= PATH_MAX) {
        error_describe(err, EINVAL, "the path is longer than %d bytes", PATH_MAX - 1);
        return NULL;
    }
    if (user && strlen(user) >= LOGIN_NAME_MAX) {
        error_describe(err, ERROR_UNKNOWN_USER, "unknown user '%.100s...'", user);
        return NULL;
    }

    bool reads = type == WIRE_OPEN_READ;
    struct transfer *transfer =
        operation_new(sizeof *transfer, sandbox->core, reads ? &reading : &writing, context);
    exchange_open(&transfer->exchange, &sandbox->channel, reads ? &read_exchange : &write_exchange, 0);
    struct buffer *out = channel_begin(&sandbox->channel, type, transfer->exchange.id);
    wire_put_text(out, user);
    wire_put_text(out, path);
    channel_send(&sandbox->channel);
    return transfer;
}

struct operation *file_read(struct sandbox *sandbox, const char *path, const char *user,
                            const struct file_reader *reader, void *context, struct error *err)
{
    struct transfer *transfer = open_transfer(sandbox, WIRE_OPEN_READ, path, user, context, err);
    if (!transfer)
        return NULL;
    transfer->reader = reader;
    ask_for_more(&transfer->operation);
    return &transfer->operation;
}

struct operation *file_write(struct sandbox *sandbox, const char *path, const char *user,
                             const struct file_writer *writer, void *context, struct error *err)
{
    struct transfer *transfer = open_transfer(sandbox, WIRE_OPEN_WRITE, path, user, context, err);
    if (!transfer)
        return NULL;
    transfer->writer = writer;
    return &transfer->operation;
}

bool file_write_append(struct operation *write, const void *bytes, size_t length)
{
    struct transfer *transfer = (struct transfer *)write;
    struct channel *channel = transfer->exchange.channel;
    for (size_t sent = 0; sent < length; sent += WIRE_FILE_CHUNK_BYTES) {
        size_t size = length - sent < WIRE_FILE_CHUNK_BYTES ? length - sent : WIRE_FILE_CHUNK_BYTES;
        buffer_append(channel_begin(channel, WIRE_WRITE, transfer->exchange.id), (const char *)bytes + sent,
                      size);
        channel_send(channel);
    }
    transfer->unwritten_bytes += length;
    transfer->drain_due |= transfer->unwritten_bytes > WRITE_HIGH_WATER_BYTES;
    return !transfer->drain_due;
}

void file_write_finish(struct operation *write)
{
    struct transfer *transfer = (struct transfer *)write;
    transfer->finishing = true;
    channel_send_empty(transfer->exchange.channel, WIRE_CLOSE, transfer->exchange.id);
}
