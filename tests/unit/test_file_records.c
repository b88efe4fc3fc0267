#include "coppice/wire_files.h"
#include "core/agent/file_requests.h"

#include <criterion/criterion.h>
#include <sys/stat.h>

static void put_event(struct buffer *out, uint64_t change, const char *path, uint64_t name_at)
{
    wire_put_number(out, change);
    wire_put_number(out, false);
    wire_put_text(out, path);
    wire_put_number(out, name_at);
}

static void put_entry(struct buffer *out, const char *path, uint64_t modified_ms)
{
    wire_put_text(out, path);
    wire_put_number(out, S_IFREG | 0644);
    wire_put_number(out, S_IFREG | 0644);
    wire_put_number(out, 3);
    wire_put_number(out, modified_ms);
    wire_put_text(out, "user");
    wire_put_text(out, "user");
    wire_put_text(out, "");
}

/* From a copy of the exact size, so that the sanitizer sees any read past the end. */
static bool decodes(const struct buffer *record, size_t length)
{
    scoped_free char *copy = malloc(length ? length : 1);
    cr_assert(copy);
    memcpy(copy, record->data, length);
    struct file_event event;
    struct file_entry entry = {0};
    bool valid = file_event_decode((struct wire_reader){.next = copy, .left = length}, &event, &entry);
    pairs_free(&entry.metadata);
    return valid;
}

Test(file_records, a_record_may_end_only_after_its_event_its_entry_or_a_pair)
{
    scoped_buffer struct buffer record = {0};
    put_event(&record, FILE_WRITTEN, "/w/a", 3);
    size_t event_end = record.length;
    put_entry(&record, "/w/a", 0);
    size_t entry_end = record.length;
    wire_put_text(&record, "key");
    wire_put_text(&record, "value");
    for (size_t length = 0; length <= record.length; length++)
        cr_assert_eq(decodes(&record, length),
                     length == event_end || length == entry_end || length == record.length, "at %zu", length);
}

Test(file_records, fields_out_of_range_are_refused)
{
    static const struct {
        uint64_t change, name_at, modified_ms;
        const char *path;
        int pair_count;
    } cases[] = {
        {FILE_ATTRIBUTES_CHANGED + 1, 1, 0, "/a", 0},
        {FILE_CREATED, 3, 0, "/a", 0},
        {FILE_CREATED, 1, WIRE_MAX_MODIFIED_MS + 1, "/a", 0},
        {FILE_CREATED, 0, 0, "a", 0},
        {FILE_CREATED, 1, 0, "/a", WIRE_MAX_METADATA_PAIRS + 1},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
        scoped_buffer struct buffer record = {0};
        put_event(&record, cases[i].change, cases[i].path, cases[i].name_at);
        put_entry(&record, "/a", cases[i].modified_ms);
        for (int text = 0; text < 2 * cases[i].pair_count; text++)
            wire_put_text(&record, "x");
        cr_assert_not(decodes(&record, record.length), "case %zu", i);
    }
}
