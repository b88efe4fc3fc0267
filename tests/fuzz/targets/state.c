/* A snapshot's state file, and the plan that rebuilds its process tree. The file's size and checksum are
 * mended first, since whoever forges one can do that too. */
#include "../support/input.h"
#include "engine/process/shared/births.h"

#include <zlib.h>

enum {
    CHECKSUM_OFFSET = 12,
    BODY_SIZE_OFFSET = 16,
    HEADER_BYTES = 32,
};

static void mend(char *file, size_t size)
{
    uint64_t body_size = size - HEADER_BYTES;
    uint32_t checksum = (uint32_t)crc32_z(0, (const Bytef *)file + HEADER_BYTES, body_size);
    memcpy(file + CHECKSUM_OFFSET, &checksum, sizeof checksum);
    memcpy(file + BODY_SIZE_OFFSET, &body_size, sizeof body_size);
}

static void check_births(const struct state *state)
{
    scoped(births_free) struct births births = {0};
    if (births_plan(state, &births, &(struct error){0}) < 0)
        return;
    table_for_each (birth, births.list) {
        assert(birth->process == NO_ROW || birth->process < state->processes.count);
        assert(birth->end > table_index(births.list, birth) && birth->end <= births.list.count);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    scoped_free char *file = input_copy(data, size);
    if (size >= HEADER_BYTES)
        mend(file, size);
    scoped(state_free) struct state state = {0}, again = {0};
    if (state_decode(file, size, &state, &err) < 0)
        return 0;

    scoped_buffer struct buffer copied = {0};
    struct span table = state.sandbox.rows->agent_table;
    if (state_bytes(&state, table))
        buffer_append(&copied, state_bytes(&state, table), table.size);
    table_for_each (layer, state.layers)
        buffer_append_text(&copied, state_text(&state, layer->name));
    table_for_each (mapping, state.mappings)
        range_for_each (extent, state.extents, mapping->extents)
            buffer_append(&copied, extent, sizeof *extent);
    check_births(&state);

    state_encode(&state, &copied);
    assert(state_decode(copied.data, copied.length, &again, &err) == 0);
    return 0;
}
