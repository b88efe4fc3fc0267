/* The server's end of the stream to one agent. It routes frames to exchanges, and trusts none of them. */
#pragma once

#include "coppice/list.h"
#include "coppice/wire.h"

#include <uv.h>

/* Beyond either of these an agent is not keeping up, and gets no new requests. */
#define CHANNEL_MAX_UNSENT_BYTES (32 * MIB)
#define CHANNEL_MAX_EXCHANGES 2048

struct channel;
struct exchange;

struct exchange_type {
    /* Returns false if the frame is malformed or out of place, which breaks the channel. */
    bool (*on_frame)(struct exchange *exchange, struct wire_frame *frame);
    /* The agent refused, or the channel closed. The exchange has already been closed. */
    void (*on_failure)(struct exchange *exchange, const struct error *failure);
};

struct exchange {
    const struct exchange_type *type;
    struct channel *channel; /* NULL once closed */
    struct list link;
    uint64_t id;
};

struct channel_handler {
    /* The stream ended or the agent broke the protocol. This must call channel_close. */
    void (*on_broken)(struct channel *channel, const char *reason);
    /* Last, after every exchange has failed. */
    void (*on_closed)(struct channel *channel);
    /* A frame outside any exchange. Returns false if it is malformed. */
    bool (*on_notice)(struct channel *channel, struct wire_frame *frame);
};

struct channel {
    const struct channel_handler *handler;
    uv_poll_t poll;
    int fd;
    bool closing;
    bool waiting_to_write;
    bool holding, is_corked;
    uint64_t last_id;
    struct list exchanges;
    size_t exchange_count;
    struct buffer partial; /* the start of a frame that has not all arrived */
    struct buffer unsent;
    struct buffer held;
    size_t frame_start;
    struct error *close_reason;
};

/* Takes the descriptor if it succeeds. */
int channel_open(struct channel *channel, uv_loop_t *loop, int fd, const struct channel_handler *handler,
                 struct error *err);
/* No frame is delivered after this. On a later turn of the loop the exchanges fail with `reason`. */
void channel_close(struct channel *channel, const struct error *reason);
bool channel_is_congested(const struct channel *channel);

/* Returns the buffer to which the payload is appended, until channel_send. */
struct buffer *channel_begin(struct channel *channel, enum wire_type type, uint64_t id);
void channel_send(struct channel *channel);
/* A frame of bytes alone, which are copied only if they have to wait. */
void channel_send_bytes(struct channel *channel, enum wire_type type, uint64_t id, const void *bytes,
                        size_t length);
void channel_send_in_chunks(struct channel *channel, enum wire_type type, uint64_t id, const void *bytes,
                            size_t length, size_t chunk_bytes);
void channel_send_empty(struct channel *channel, enum wire_type type, uint64_t id);

/* Frames from channel_send then wait, and go out in one write. */
void channel_cork(struct channel *channel, bool is_corked);
/* For an agent that has had requests up to this ID from another server. Their answers are ignored. */
void channel_skip_ids(struct channel *channel, uint64_t last_id);

/* Sends WIRE_PARK and holds back every later frame, until channel_resume sends WIRE_RESUME and then those. */
void channel_park(struct channel *channel, uint64_t id);
void channel_resume(struct channel *channel);

/* An `id` of 0 takes a new one; any other continues an exchange that began before a branch. */
void exchange_open(struct exchange *exchange, struct channel *channel, const struct exchange_type *type,
                   uint64_t id);
/* Its later frames are ignored. May be repeated. */
void exchange_close(struct exchange *exchange);
/* A frame of one number, in an exchange that is open. */
void exchange_send_number(struct exchange *exchange, enum wire_type type, uint64_t number);
