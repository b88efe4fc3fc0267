/* The test plays the agent, on the other end of a real socket. */
#include "coppice/core.h"
#include "coppice/fs.h"
#include "core/agent/channel.h"

#include <criterion/criterion.h>
#include <sys/socket.h>

static struct channel channel;
static struct exchange exchange;
static int agent_fd = -1;
static struct buffer delivered;
static const char *broken;
static struct error failure;

static void on_broken(struct channel *which, const char *reason)
{
    broken = reason;
    channel_close(which, &(struct error){ERROR_SANDBOX_ENDED, "ended"});
}

static void on_closed(struct channel *which)
{
    cr_assert_eq(which->exchange_count, 0);
}

static bool on_frame(struct exchange *which, struct wire_frame *frame)
{
    (void)which;
    buffer_append(&delivered, frame->payload.next, frame->payload.left);
    return frame->type == WIRE_DATA;
}

static void on_failure(struct exchange *which, const struct error *why)
{
    (void)which;
    failure = *why;
}

static void set_up(void)
{
    static const struct channel_handler handler = {.on_broken = on_broken, .on_closed = on_closed};
    static const struct exchange_type type = {on_frame, on_failure};
    int ends[2];
    cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    agent_fd = ends[1];
    cr_assert_eq(channel_open(&channel, uv_default_loop(), ends[0], &handler, &failure), 0);
    exchange_open(&exchange, &channel, &type, 0);
}

TestSuite(channel, .init = set_up);

static void agent_writes(const void *bytes, size_t length)
{
    cr_assert_eq(write_all(agent_fd, bytes, length), 0);
    uv_run(uv_default_loop(), UV_RUN_NOWAIT);
}

static void agent_sends(uint32_t type, uint64_t id, const void *payload, size_t length)
{
    scoped_buffer struct buffer out = {0};
    size_t frame = wire_begin(&out, type, id);
    buffer_append(&out, payload, length);
    wire_end(&out, frame);
    agent_writes(out.data, out.length);
}

/* 0 if nothing is waiting. */
static uint32_t next_type_at_agent(void)
{
    struct wire_header header;
    return read(agent_fd, &header, sizeof header) == sizeof header ? header.type : 0;
}

Test(channel, frames_are_whole_however_the_stream_is_cut)
{
    scoped_buffer struct buffer out = {0};
    for (int i = 0; i < 3; i++) {
        size_t frame = wire_begin(&out, WIRE_DATA, exchange.id);
        buffer_printf(&out, "part %d;", i);
        wire_end(&out, frame);
    }
    for (size_t step = 1; step <= out.length; step++) {
        for (size_t at = 0; at < out.length; at += step)
            agent_writes(out.data + at, out.length - at < step ? out.length - at : step);
        cr_assert_str_eq(delivered.data, "part 0;part 1;part 2;");
        buffer_clear(&delivered);
    }
    cr_assert_null(broken);
}

Test(channel, an_oversized_frame_is_refused_by_its_header)
{
    struct wire_header header = {WIRE_MAX_ANSWER_BYTES + 1, WIRE_DATA, exchange.id};
    agent_writes(&header, sizeof header);
    cr_assert_str_eq(broken, "its agent sent an oversized frame");
    cr_assert_eq(failure.code, ERROR_SANDBOX_ENDED);
}

Test(channel, an_answer_to_nothing_breaks_it)
{
    agent_sends(WIRE_DATA, exchange.id + 1, "x", 1);
    cr_assert_str_eq(broken, "its agent sent a malformed frame");
}

Test(channel, a_request_from_the_agent_breaks_it)
{
    agent_sends(WIRE_START, exchange.id, "x", 1);
    cr_assert_str_eq(broken, "its agent sent a malformed frame");
    cr_assert_eq(delivered.length, 0);
}

Test(channel, a_frame_that_its_exchange_rejects_breaks_it)
{
    agent_sends(WIRE_EXIT, exchange.id, "", 0);
    cr_assert_str_eq(broken, "its agent sent a malformed frame");
}

Test(channel, frames_that_cross_the_end_of_their_exchange_are_ignored)
{
    exchange_close(&exchange);
    agent_sends(WIRE_DATA, exchange.id, "late", 4);
    cr_assert_null(broken);
    cr_assert_eq(delivered.length, 0);
}

Test(channel, an_agent_cannot_claim_that_its_sandbox_has_ended)
{
    scoped_buffer struct buffer payload = {0};
    wire_put_number(&payload, ERROR_SANDBOX_ENDED);
    wire_put_text(&payload, "100%s gone");
    agent_sends(WIRE_FAILURE, exchange.id, payload.data, payload.length);
    cr_assert_eq(failure.code, EIO);
    cr_assert_str_eq(failure.message, "100%s gone");
    cr_assert_null(broken);
}

Test(channel, the_end_of_the_stream_fails_every_exchange)
{
    close_fd(&agent_fd);
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    cr_assert_str_eq(broken, "its agent stopped");
    cr_assert_eq(failure.code, ERROR_SANDBOX_ENDED);
}

Test(channel, a_parked_agent_gets_nothing_until_it_is_resumed)
{
    channel_park(&channel, exchange.id);
    channel_send_empty(&channel, WIRE_READ, exchange.id);
    cr_assert_eq(next_type_at_agent(), WIRE_PARK);
    cr_assert_eq(next_type_at_agent(), 0);
    channel_resume(&channel);
    cr_assert_eq(next_type_at_agent(), WIRE_RESUME);
    cr_assert_eq(next_type_at_agent(), WIRE_READ);
}
