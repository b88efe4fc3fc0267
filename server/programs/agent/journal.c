/* What the agent has lately sent of its commands' output and ends, for a next server whose lineage lacks it.
 * Frames are added to the newer of two halves. When that is full, the older is dropped and they change
 * places.
 */
#include "programs/agent/agent.h"

#include <sys/param.h>

#define HALF_BYTES MIB
/* A server takes only so many commands at once. */
#define HALF_EXITS 512

/* Each WIRE_EXIT follows its command's WIRE_COMMAND, which has no ordinal. */
static struct half {
    struct buffer frames;
    uint64_t last_ordinal;
    size_t count, exits;
} older, newer;

static uint64_t stored_ordinal;
static struct buffer memo;

void journal_take_memo(struct wire_frame *frame)
{
    uint64_t ordinal = wire_get_number(&frame->payload, WIRE_MAX_ID);
    require(!frame->payload.failed && frame->payload.left);
    if (!memo.length)
        stored_ordinal = older.last_ordinal = newer.last_ordinal = ordinal;
    buffer_clear(&memo);
    buffer_append(&memo, frame->payload.next, frame->payload.left);
}

bool journal_has_memo(void)
{
    return memo.length;
}

static void forget(struct half *half)
{
    buffer_free(&half->frames);
    *half = (struct half){.last_ordinal = half->last_ordinal};
}

void journal_trim(struct wire_frame *frame)
{
    stored_ordinal = wire_get_number(&frame->payload, newer.last_ordinal);
    if (older.last_ordinal <= stored_ordinal)
        forget(&older);
    if (newer.last_ordinal <= stored_ordinal)
        forget(&newer);
}

void journal_add(size_t frame, const struct wire_command *ended)
{
    if (!memo.length)
        return;
    if (newer.frames.length >= HALF_BYTES || newer.exits == HALF_EXITS) {
        struct buffer reused = older.frames;
        buffer_clear(&reused);
        older = newer;
        newer = (struct half){reused, .last_ordinal = older.last_ordinal};
    }
    if (ended) {
        send_command(&newer.frames, ended);
        newer.exits++;
    }
    buffer_append(&newer.frames, outgoing.data + frame, outgoing.length - frame);
    newer.last_ordinal++;
    newer.count++;
}

/* Sends what follows an ordinal: either the commands that end there, or the frames themselves. */
static void replay(const struct half *half, uint64_t after, bool sends_commands)
{
    uint64_t ordinal = half->last_ordinal - half->count;
    struct wire_reader in = {.next = half->frames.data, .left = half->frames.length};
    struct wire_frame frame;
    for (const char *start = in.next; wire_get_frame(&in, SIZE_MAX, &frame) > 0; start = in.next) {
        bool is_wanted = ordinal >= after && (frame.type == WIRE_COMMAND) == sends_commands;
        ordinal += frame.type != WIRE_COMMAND;
        if (is_wanted)
            buffer_append(&outgoing, start, (size_t)(in.next - start));
        if (is_wanted && frame.type == WIRE_OUTPUT)
            commands_charge(frame.id, frame.payload.left - sizeof(uint64_t));
    }
}

void journal_rejoin(struct wire_frame *frame, uint64_t last_id)
{
    uint64_t asked = wire_get_number(&frame->payload, WIRE_MAX_ID), after = MAX(asked, stored_ordinal);
    uint64_t first = newer.last_ordinal - newer.count - older.count;
    bool has_gap = after < first;
    after = MIN(MAX(after, first), newer.last_ordinal);
    replay(&older, after, true);
    replay(&newer, after, true);
    commands_rejoin();

    size_t start = wire_begin(&outgoing, WIRE_REJOINED, 0);
    wire_put_number(&outgoing, last_id);
    wire_put_number(&outgoing, after);
    wire_put_number(&outgoing, has_gap);
    buffer_append(&outgoing, memo.data, memo.length);
    wire_end(&outgoing, start);
    replay(&older, after, false);
    replay(&newer, after, false);
}
