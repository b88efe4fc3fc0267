/* File transfers. A read keeps a few chunks asked for; a write counts the bytes that are not yet written. */
#include "coppice/files.h"

#include "coppice/memory.h"
#include "coppice/wire_files.h"
#include "core/agent/file_requests.h"
#include "core/sandbox/runtime.h"

#include <limits.h>
#include <sys/stat.h>

#define MAX_METADATA_KEY_BYTES 246 /* what Linux leaves of an attribute's name */
#define READS_AHEAD 3
#define WRITE_HIGH_WATER_BYTES (4 * WIRE_FILE_CHUNK_BYTES)

struct transfer {
    struct operation operation;
    struct exchange exchange;

    const struct file_reader *reader;
    bool opened;
    int64_t modified_ms;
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
    exchange_send_number(&transfer->exchange, WIRE_CLOSE, false);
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
        transfer->modified_ms = (int64_t)wire_get_number(in, WIRE_MAX_MODIFIED_MS);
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
                                      const char *user, const struct buffer *details, void *context,
                                      struct error *err)
{
    static const struct operation_type reading = {on_cancel, ask_for_more};
    static const struct operation_type writing = {on_cancel, NULL};
    static const struct exchange_type read_exchange = {on_read_frame, on_failure};
    static const struct exchange_type write_exchange = {on_write_frame, on_failure};
    if (file_request_check(sandbox, path, user, err) < 0)
        return NULL;

    wire_widen(sandbox->runtime->channel.fd);
    bool reads = type == WIRE_OPEN_READ;
    struct transfer *transfer =
        operation_new(sizeof *transfer, sandbox->core, reads ? &reading : &writing, context);
    exchange_open(&transfer->exchange, &sandbox->runtime->channel, reads ? &read_exchange : &write_exchange,
                  0);
    struct buffer *out = channel_begin(&sandbox->runtime->channel, type, transfer->exchange.id);
    wire_put_text(out, user);
    wire_put_text(out, path);
    buffer_append(out, details->data, details->length);
    channel_send(&sandbox->runtime->channel);
    return transfer;
}

struct operation *file_read(struct sandbox *sandbox, const char *path, const char *user,
                            const struct file_reader *reader, void *context, struct error *err)
{
    return file_read_from(sandbox, path, user, 0, reader, context, err);
}

struct operation *file_read_from(struct sandbox *sandbox, const char *path, const char *user, int64_t offset,
                                 const struct file_reader *reader, void *context, struct error *err)
{
    scoped_buffer struct buffer details = {0};
    wire_put_number(&details, (uint64_t)offset);
    struct transfer *transfer = open_transfer(sandbox, WIRE_OPEN_READ, path, user, &details, context, err);
    if (!transfer)
        return NULL;
    transfer->reader = reader;
    ask_for_more(&transfer->operation);
    return &transfer->operation;
}

int64_t file_read_modified_ms(const struct operation *read)
{
    return ((const struct transfer *)read)->modified_ms;
}

static int check_metadata(const struct pairs *metadata, struct error *err)
{
    size_t bytes = 0;
    for (size_t i = 0; i < metadata->count; i++) {
        size_t key_bytes = strlen(metadata->items[i].key);
        if (!key_bytes || key_bytes > MAX_METADATA_KEY_BYTES)
            return error_set(err, EINVAL, "a key of file metadata must have 1 to %d bytes",
                             MAX_METADATA_KEY_BYTES);
        bytes += key_bytes + strlen(metadata->items[i].value);
    }
    if (bytes > FILES_MAX_METADATA_BYTES || metadata->count > WIRE_MAX_METADATA_PAIRS)
        return error_set(err, EINVAL, "a file's metadata is limited to %d bytes and %d keys",
                         FILES_MAX_METADATA_BYTES, WIRE_MAX_METADATA_PAIRS);
    return 0;
}

struct operation *file_write(struct sandbox *sandbox, const char *path, const char *user,
                             const struct file_writer *writer, void *context, struct error *err)
{
    return file_write_with(sandbox, path, user, &(struct file_write_options){0}, writer, context, err);
}

struct operation *file_write_with(struct sandbox *sandbox, const char *path, const char *user,
                                  const struct file_write_options *options, const struct file_writer *writer,
                                  void *context, struct error *err)
{
    if (check_metadata(&options->metadata, err) < 0)
        return NULL;
    scoped_buffer struct buffer details = {0};
    wire_put_number(&details, options->mode & ALLPERMS);
    wire_put_number(&details, options->needs_folder);
    pairs_encode(&details, &options->metadata);
    struct transfer *transfer = open_transfer(sandbox, WIRE_OPEN_WRITE, path, user, &details, context, err);
    if (!transfer)
        return NULL;
    transfer->writer = writer;
    return &transfer->operation;
}

bool file_write_append(struct operation *write, const void *bytes, size_t length)
{
    struct transfer *transfer = (struct transfer *)write;
    struct channel *channel = transfer->exchange.channel;
    channel_send_in_chunks(channel, WIRE_WRITE, transfer->exchange.id, bytes, length, WIRE_FILE_CHUNK_BYTES);
    transfer->unwritten_bytes += length;
    transfer->drain_due |= transfer->unwritten_bytes > WRITE_HIGH_WATER_BYTES;
    return !transfer->drain_due;
}

void file_write_finish(struct operation *write)
{
    struct transfer *transfer = (struct transfer *)write;
    transfer->finishing = true;
    exchange_send_number(&transfer->exchange, WIRE_CLOSE, true);
}
