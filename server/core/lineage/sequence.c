/* No sequence is given out twice, even one whose event was never stored: output beyond the cap, or the last
 * moments before a crash. So a run reserves numbers in a file, and hands back the rest if it stops cleanly.
 */
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/wire.h"
#include "core/lineage/journal.h"
#include "core/parts.h"

#define FILE_NAME "sequence"
#define FILE_VERSION 1
#define RESERVATION 1000000000

struct saving {
    int dir_fd;
    struct buffer bytes;
};

static void save(void *job)
{
    struct saving *saving = job;
    struct error err;
    if (replace_file_at(saving->dir_fd, FILE_NAME, saving->bytes.data, saving->bytes.length, &err) < 0)
        log_error("%s; sequence numbers may repeat after a restart", err.message);
    buffer_free(&saving->bytes);
    free(saving);
}

static struct saving *reserve(struct core *core, uint64_t count)
{
    struct sequence_record *record = &core->journal->sequences;
    record->reserved = core->journal->last_sequence + count;
    struct saving *saving = xcalloc(1, sizeof *saving);
    saving->dir_fd = core->data_fd;
    const uint64_t numbers[] = {FILE_VERSION, record->reserved, count > 0, record->lost_after,
                                record->lost_until};
    buffer_append(&saving->bytes, numbers, sizeof numbers);
    return saving;
}

static int load(struct core *core, struct error *err)
{
    struct sequence_record *record = &core->journal->sequences;
    scoped_buffer struct buffer file = {0};
    int r = read_file_at(core->data_fd, FILE_NAME, KIB, &file, err);
    if (r < 0)
        return r == -ENOENT ? 0 : r;
    struct wire_reader in = {.next = file.data, .left = file.length};
    bool is_known = wire_get_number(&in, UINT64_MAX) == FILE_VERSION;
    uint64_t reserved = wire_get_number(&in, EVENTS_MAX_SEQUENCE);
    bool crashed = wire_get_number(&in, 1);
    record->lost_after = wire_get_number(&in, EVENTS_MAX_SEQUENCE);
    record->lost_until = wire_get_number(&in, EVENTS_MAX_SEQUENCE);
    if (!is_known || !wire_is_complete(&in))
        return error_set(err, EBADMSG, "the data folder's file \"" FILE_NAME "\" is damaged; remove it");

    if (crashed && !record->lost_until)
        record->lost_after = core->journal->last_sequence;
    if (crashed)
        record->lost_until = reserved;
    if (reserved > core->journal->last_sequence)
        core->journal->last_sequence = reserved;
    return 0;
}

int sequence_open(struct core *core, struct error *err)
{
    if (load(core, err) < 0)
        return error_result(err);
    core->journal->sequences.before_this_run = core->journal->last_sequence;
    save(reserve(core, RESERVATION));
    return 0;
}

uint64_t sequence_next(struct core *core)
{
    if (core->journal->sequences.reserved - core->journal->last_sequence == RESERVATION / 2)
        workers_submit(core->teardowns, save, NULL, reserve(core, RESERVATION));
    return ++core->journal->last_sequence;
}

void sequence_close(struct core *core)
{
    save(reserve(core, 0));
}

bool events_can_resume(const struct core *core, uint64_t sequence)
{
    const struct sequence_record *record = &core->journal->sequences;
    return sequence <= core->journal->last_sequence &&
           (sequence <= record->lost_after || sequence > record->lost_until);
}
