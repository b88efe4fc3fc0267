#include "core/agent/channel.h"

#include "coppice/core.h"
#include "coppice/memory.h"

#include <sys/socket.h>

#define READ_BYTES (512 * KIB)
#define MAX_ERRNO 255

static void on_ready(uv_poll_t *poll, int status, int events);

static void write_unsent(struct channel *channel)
{
    if (channel->closing)
        return;
    ssize_t length = send(channel->fd, channel->unsent.data, channel->unsent.length, MSG_NOSIGNAL);
    if (length >= 0)
        buffer_consume(&channel->unsent, (size_t)length);
    else if (errno != EAGAIN && errno != EINTR)
        shutdown(channel->fd, SHUT_RDWR); /* so that the loop reports the end, rather than this caller */

    bool waiting = channel->unsent.length > 0;
    if (!waiting)
        buffer_free(&channel->unsent);
    if (waiting != channel->waiting_to_write)
        uv_poll_start(&channel->poll, UV_READABLE | (waiting ? UV_WRITABLE : 0), on_ready);
    channel->waiting_to_write = waiting;
}

static bool deliver_failure(struct exchange *exchange, struct wire_reader *payload)
{
    int code = (int)wire_get_number(payload, MAX_ERRNO);
    const char *message = wire_get_text(payload);
    if (!wire_is_complete(payload))
        return false;
    struct error failure;
    error_describe(&failure, code == ERROR_SANDBOX_ENDED ? EIO : code, "%s", message);
    exchange_close(exchange);
    exchange->type->on_failure(exchange, &failure);
    return true;
}

static bool deliver(struct channel *channel, struct wire_frame *frame)
{
    if (!frame->id)
        return channel->handler->on_notice(channel, frame);
    if (frame->type < WIRE_REPLY || frame->type > WIRE_WRITTEN || frame->id > channel->last_id)
        return false;
    list_for_each (struct exchange, exchange, &channel->exchanges, link)
        if (exchange->id == frame->id)
            return frame->type == WIRE_FAILURE ? deliver_failure(exchange, &frame->payload)
                                               : exchange->type->on_frame(exchange, frame);
    return true;
}

/* Returns why the channel is broken, or NULL. */
static const char *read_frames(struct channel *channel)
{
    /* Shared by all channels, so that an idle one holds no buffer. */
    static char received[READ_BYTES];
    ssize_t length = recv(channel->fd, received, sizeof received, 0);
    if (length < 0 && (errno == EAGAIN || errno == EINTR))
        return NULL;
    if (length <= 0)
        return "its agent stopped";

    struct wire_reader in = {.next = received, .left = (size_t)length};
    struct buffer *partial = &channel->partial;
    if (partial->length) {
        buffer_append(partial, in.next, in.left);
        in = (struct wire_reader){.next = partial->data, .left = partial->length};
    }
    while (!channel->closing) {
        struct wire_frame frame;
        int found = wire_get_frame(&in, WIRE_MAX_ANSWER_BYTES, &frame);
        if (found == 0)
            break;
        if (found < 0)
            return "its agent sent an oversized frame";
        if (!deliver(channel, &frame))
            return "its agent sent a malformed frame";
    }
    if (!in.left)
        buffer_free(partial);
    else if (partial->length)
        buffer_consume(partial, partial->length - in.left);
    else
        buffer_append(partial, in.next, in.left);
    return NULL;
}

static void on_ready(uv_poll_t *poll, int status, int events)
{
    struct channel *channel = poll->data;
    if (events & UV_WRITABLE)
        write_unsent(channel);
    const char *fault = status < 0 ? "its agent stopped" : NULL;
    if (!fault && (events & UV_READABLE))
        fault = read_frames(channel);
    if (fault && !channel->closing)
        channel->handler->on_broken(channel, fault);
}

int channel_open(struct channel *channel, uv_loop_t *loop, int fd, const struct channel_handler *handler,
                 struct error *err)
{
    *channel = (struct channel){.handler = handler, .fd = fd};
    list_init(&channel->exchanges);
    int result = uv_poll_init(loop, &channel->poll, fd);
    if (result < 0)
        return error_set(err, -result, "watch the agent's channel: %s", uv_strerror(result));
    channel->poll.data = channel;
    uv_poll_start(&channel->poll, UV_READABLE, on_ready);
    return 0;
}

static void on_poll_closed(uv_handle_t *poll)
{
    struct channel *channel = poll->data;
    for (struct exchange *exchange; (exchange = list_pop(&channel->exchanges, struct exchange, link));) {
        exchange_close(exchange);
        exchange->type->on_failure(exchange, channel->close_reason);
    }
    close_fd(&channel->fd);
    buffer_free(&channel->partial);
    buffer_free(&channel->unsent);
    buffer_free(&channel->held);
    free(take_pointer(&channel->close_reason));
    channel->handler->on_closed(channel);
}

void channel_close(struct channel *channel, const struct error *reason)
{
    channel->closing = true;
    channel->close_reason = xcalloc(1, sizeof *reason);
    *channel->close_reason = *reason;
    uv_close((uv_handle_t *)&channel->poll, on_poll_closed);
}

bool channel_is_congested(const struct channel *channel)
{
    return channel->unsent.length + channel->held.length > CHANNEL_MAX_UNSENT_BYTES ||
           channel->exchange_count >= CHANNEL_MAX_EXCHANGES;
}

static struct buffer *destination(struct channel *channel)
{
    return channel->holding ? &channel->held : &channel->unsent;
}

struct buffer *channel_begin(struct channel *channel, enum wire_type type, uint64_t id)
{
    channel->frame_start = wire_begin(destination(channel), type, id);
    return destination(channel);
}

void channel_send(struct channel *channel)
{
    wire_end(destination(channel), channel->frame_start);
    if (channel->closing)
        buffer_free(destination(channel));
    else if (!channel->holding && !channel->is_corked && !channel->waiting_to_write)
        write_unsent(channel);
}

void channel_send_bytes(struct channel *channel, enum wire_type type, uint64_t id, const void *bytes,
                        size_t length)
{
    struct wire_header header = {(uint32_t)length, type, id};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)bytes, length}};
    if (channel->closing)
        return;
    bool direct = !channel->holding && !channel->waiting_to_write;
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = ARRAY_LENGTH(parts)};
    ssize_t sent = direct ? sendmsg(channel->fd, &message, MSG_NOSIGNAL) : 0;
    size_t skip = sent > 0 ? (size_t)sent : 0;
    for (size_t i = 0; i < ARRAY_LENGTH(parts); i++) {
        size_t gone = skip < parts[i].iov_len ? skip : parts[i].iov_len;
        if (gone < parts[i].iov_len)
            buffer_append(destination(channel), (char *)parts[i].iov_base + gone, parts[i].iov_len - gone);
        skip -= gone;
    }
    if (direct && channel->unsent.length)
        write_unsent(channel);
}

void channel_send_in_chunks(struct channel *channel, enum wire_type type, uint64_t id, const void *bytes,
                            size_t length, size_t chunk_bytes)
{
    for (size_t sent = 0; sent < length; sent += chunk_bytes) {
        size_t size = length - sent < chunk_bytes ? length - sent : chunk_bytes;
        channel_send_bytes(channel, type, id, (const char *)bytes + sent, size);
    }
}

void channel_send_empty(struct channel *channel, enum wire_type type, uint64_t id)
{
    channel_begin(channel, type, id);
    channel_send(channel);
}

void channel_cork(struct channel *channel, bool is_corked)
{
    channel->is_corked = is_corked;
    if (!is_corked && !channel->waiting_to_write)
        write_unsent(channel);
}

void channel_skip_ids(struct channel *channel, uint64_t last_id)
{
    if (last_id > channel->last_id)
        channel->last_id = last_id;
}

void channel_park(struct channel *channel, uint64_t id)
{
    channel_send_empty(channel, WIRE_PARK, id);
    channel->holding = true;
}

void channel_resume(struct channel *channel)
{
    channel->holding = false;
    if (channel->closing)
        return;
    wire_end(&channel->unsent, wire_begin(&channel->unsent, WIRE_RESUME, 0));
    buffer_append(&channel->unsent, channel->held.data, channel->held.length);
    buffer_free(&channel->held);
    write_unsent(channel);
}

void exchange_open(struct exchange *exchange, struct channel *channel, const struct exchange_type *type,
                   uint64_t id)
{
    *exchange = (struct exchange){.type = type, .channel = channel, .id = id ? id : channel->last_id + 1};
    if (exchange->id > channel->last_id)
        channel->last_id = exchange->id;
    list_append(&channel->exchanges, &exchange->link);
    channel->exchange_count++;
}

void exchange_close(struct exchange *exchange)
{
    if (!exchange->channel)
        return;
    list_remove(&exchange->link);
    exchange->channel->exchange_count--;
    exchange->channel = NULL;
}

void exchange_send_number(struct exchange *exchange, enum wire_type type, uint64_t number)
{
    wire_put_number(channel_begin(exchange->channel, type, exchange->id), number);
    channel_send(exchange->channel);
}
