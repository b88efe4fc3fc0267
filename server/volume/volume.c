/* A volume's life, and its limits. */
#include "coppice/memory.h"
#include "volume/internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/statvfs.h>

#define ADMITTED_AT_ONCE_BLOCKS 256

static char *copy_text(const char *text)
{
    return text ? xstrdup(text) : NULL;
}

struct volume *volume_open(const struct version *version, const struct volume_options *options)
{
    struct volume *volume = xcalloc(1, sizeof *volume);
    *volume = (struct volume){.version = *version,
                              .image_dir = copy_text(options->image_dir),
                              .sealed_dir = copy_text(options->sealed_dir),
                              .own_dir = copy_text(options->own_dir),
                              .first_own_segment = version->next_segment,
                              .limit_blocks = options->limit_bytes / BLOCK_BYTES,
                              .reserve_bytes = options->reserve_bytes,
                              .shares_nodes = options->shares_nodes,
                              .first_unsynced_segment = 1};
    memset(volume->fds, -1, sizeof volume->fds);
    return volume;
}

void volume_close(struct volume **slot)
{
    scoped_free struct volume *volume = take_pointer(slot);
    if (!volume)
        return;
    nodes_forget(volume);
    segments_close(volume);
    space_free(&volume->space);
    free(volume->spare.rows);
    free(volume->committed.rows);
    free(volume->image_dir);
    free(volume->sealed_dir);
    free(volume->own_dir);
}

int volume_damaged(struct volume *volume, const char *format, ...)
{
    if (!volume->fault.code) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(volume->fault.message, sizeof volume->fault.message, format, arguments);
        va_end(arguments);
        volume->fault.code = EIO;
    }
    return -EIO;
}

const char *volume_fault(const struct volume *volume)
{
    return volume->fault.code ? volume->fault.message : NULL;
}

int volume_explain(const struct volume *volume, int result, struct error *err)
{
    if (volume_fault(volume))
        return error_set(err, EIO, "its files are damaged: %s", volume_fault(volume));
    return error_set(err, -result, "%s", strerror(-result));
}

int volume_prepare(struct volume *volume)
{
    int r = volume_fault(volume) ? -EIO : volume->own_dir ? 0 : -EROFS;
    if (r < 0 || (!volume->has_open_segment && (r = segment_begin(volume)) < 0) ||
        (r = nodes_trim(volume)) < 0 || (r = spare_refill(volume)) < 0)
        return r;
    volume->has_uncommitted = true;
    return 0;
}

static uint64_t used_blocks(const struct volume *volume)
{
    uint64_t blocks = 0;
    for (uint32_t row = 0; row < volume->version.segment_count; row++)
        if (volume->version.segments[row].number >= volume->first_own_segment)
            blocks += volume->version.segments[row].live_blocks;
    return blocks - MIN(blocks, volume->merged_blocks);
}

static uint64_t blocks_within_limit(const struct volume *volume)
{
    return volume->limit_blocks ? volume->limit_blocks - MIN(used_blocks(volume), volume->limit_blocks)
                                : UINT64_MAX;
}

static uint64_t blocks_above_reserve(const struct volume *volume)
{
    struct statvfs host;
    if (!volume->own_dir || statvfs(volume->own_dir, &host) < 0)
        return 0;
    uint64_t bytes = host.f_bavail * host.f_frsize;
    return (bytes - MIN(bytes, volume->reserve_bytes)) / BLOCK_BYTES + volume->space.counts[BLOCK_FREE];
}

struct volume_usage volume_usage(const struct volume *volume)
{
    return (struct volume_usage){used_blocks(volume) * BLOCK_BYTES,
                                 MIN(blocks_within_limit(volume), blocks_above_reserve(volume)) *
                                     BLOCK_BYTES};
}

int64_t volume_admit_on_host(struct volume *volume, uint64_t blocks)
{
    if (volume->admitted_blocks < blocks) {
        uint64_t room = blocks_above_reserve(volume);
        volume->admitted_blocks = MIN(room, MAX(blocks, ADMITTED_AT_ONCE_BLOCKS));
    }
    blocks = MIN(blocks, volume->admitted_blocks);
    volume->admitted_blocks -= blocks;
    return blocks ? (int64_t)blocks : -ENOSPC;
}

int64_t volume_admit(struct volume *volume, uint64_t blocks)
{
    uint64_t room = blocks_within_limit(volume);
    return volume_admit_on_host(volume, MIN(blocks, room));
}

int volume_seal(struct volume *volume, struct version *ret)
{
    int r = nodes_flush(volume);
    if (r < 0)
        return r;
    segment_seal(volume);
    *ret = volume->version;
    return 0;
}

int volume_pin(struct volume *volume, struct version *ret)
{
    int r = nodes_flush(volume);
    if (r < 0)
        return r;
    space_change_all(&volume->space, BLOCK_FRESH, BLOCK_KEPT);
    volume->pins++;
    *ret = volume->version;
    return 0;
}

void volume_unpin_all(struct volume *volume)
{
    volume->pins = 0;
}

void volume_unpin(struct volume *volume)
{
    volume->pins -= volume->pins > 0;
}
