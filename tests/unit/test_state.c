#include "engine/process/shared/births.h"
#include "engine/process/shared/kernel/maps.h"
#include "engine/process/shared/state/state.h"

#include <criterion/criterion.h>
#include <string.h>
#include <sys/mman.h>

#define VERSION_OFFSET 8

static void add_process(struct state *state, int32_t pid, int32_t parent, int32_t group, int32_t session)
{
    *table_add(state->processes) =
        (struct saved_process){.pid = pid, .parent_pid = parent, .group = group, .session = session};
}

static struct state state_with_agent(void)
{
    struct state state = {0};
    struct span image = state_keep_text(&state, "/an/image");
    table_add(state.sandbox)->image_dir = image;
    add_process(&state, 1, 0, 1, 1);
    return state;
}

Test(state, comes_back_as_it_was_written)
{
    scoped(state_free) struct state written = state_with_agent(), read = {0};
    *table_add(written.extents) = (struct saved_extent){.position = 1 << 20, .size = PAGE_BYTES};
    scoped_buffer struct buffer bytes = {0};
    state_encode(&written, &bytes);

    cr_assert_eq(state_decode(bytes.data, bytes.length, &read, &(struct error){0}), 0);
    cr_assert_str_eq(state_text(&read, read.sandbox.rows->image_dir), "/an/image");
    cr_assert_eq(read.extents.count, 1);
    cr_assert_arr_eq(read.extents.rows, written.extents.rows, sizeof *read.extents.rows);
}

Test(state, every_truncation_and_every_changed_byte_of_the_body_is_refused)
{
    scoped(state_free) struct state written = state_with_agent(), read = {0};
    scoped_buffer struct buffer bytes = {0};
    state_encode(&written, &bytes);
    struct error err;

    for (size_t i = 0; i < bytes.length; i++) {
        cr_assert_eq(state_decode(bytes.data, i, &read, &err), -EBADMSG);
        cr_assert(strstr(err.message, "truncated"));
        bytes.data[i] ^= 0x40;
        cr_assert_lt(state_decode(bytes.data, bytes.length, &read, &err), 0, "byte %zu", i);
        bytes.data[i] ^= 0x40;
    }
}

Test(state, a_later_format_is_named)
{
    scoped(state_free) struct state written = state_with_agent(), read = {0};
    scoped_buffer struct buffer bytes = {0};
    state_encode(&written, &bytes);
    bytes.data[VERSION_OFFSET] = 99;
    struct error err;

    cr_assert_eq(state_decode(bytes.data, bytes.length, &read, &err), -ENOTSUP);
    cr_assert(strstr(err.message, "format 99"));
}

Test(state, references_that_point_outside_give_nothing)
{
    scoped(state_free) struct state state = state_with_agent();
    cr_assert_null(state_bytes(&state, (struct span){8, UINT32_MAX}));
    cr_assert_str_empty(state_text(&state, (struct span){0, 3}));
    cr_assert_null(state_record(&state, state.sandbox.rows->image_dir, 4));

    unsigned visited = 0;
    range_for_each (process, state.processes, ((struct range){1, UINT32_MAX}))
        visited++;
    cr_assert_eq(visited, 0);
}

static void expect_birth(const struct births *births, uint32_t index, int32_t pid, bool stand_in,
                         uint32_t end)
{
    cr_assert_lt(index, births->list.count);
    const struct birth *birth = &births->list.rows[index];
    cr_assert(birth->pid == pid && (birth->process == NO_ROW) == stand_in && birth->end == end, "birth %u",
              index);
}

Test(births, an_orphan_is_born_to_a_stand_in_within_its_session)
{
    scoped(state_free) struct state state = state_with_agent();
    add_process(&state, 2, 1, 2, 2);
    add_process(&state, 3, 1, 2, 2); /* its leader lives */
    add_process(&state, 9, 1, 7, 7); /* its leader is gone */
    scoped(births_free) struct births births = {0};

    cr_assert_eq(births_plan(&state, &births, &(struct error){0}), 0);
    expect_birth(&births, 1, 2, false, 4);
    expect_birth(&births, 2, 4, true, 4);
    expect_birth(&births, 3, 3, false, 4);
    expect_birth(&births, 4, 7, true, 6);
    expect_birth(&births, 5, 9, false, 6);
}

Test(births, a_tree_that_no_order_of_forks_gives_is_refused_by_process)
{
    scoped(state_free) struct state state = state_with_agent();
    add_process(&state, 2, 1, 2, 2);
    add_process(&state, 3, 2, 2, 2);
    add_process(&state, 9, 3, 7, 7);
    struct births births;
    struct error err;

    cr_assert_eq(births_plan(&state, &births, &err), -ENOTSUP);
    cr_assert(strstr(err.message, "process 9"));
}

Test(maps, a_heading_is_parsed_and_a_field_is_not)
{
    struct maps_line line;
    cr_assert(maps_parse_line("7f00-9f00 r-xs 00002000 00:2f 812      /a name (deleted)", &line));
    cr_assert(line.start == 0x7f00 && line.end == 0x9f00 && line.offset == 0x2000 && line.inode == 812);
    cr_assert(line.shared && line.protection == (PROT_READ | PROT_EXEC));
    cr_assert_str_eq(line.name, "/a name (deleted)");
    cr_assert_not(maps_parse_line("Anonymous:  4 kB", &line));
    cr_assert_not(maps_parse_line("7f00-9f00 r", &line));
}
