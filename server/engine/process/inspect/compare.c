#include "engine/process/inspect/compare.h"

#include "coppice/clock.h"
#include "coppice/memory.h"

#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#define COMPARED_AT_ONCE_BYTES (256 * KIB)

static int pin(const struct engine_probe *probe, struct sides *out, struct error *err)
{
    struct files_call call;
    probe_flush_mappings(probe);
    int r = handle_call(&probe->volume, FILES_PIN, &call, err);
    if (r == 0) {
        out->pinned = &probe->volume;
        out->versions[AFTER] = call.version;
    }
    return r;
}

int sides_open(const struct engine_comparison *comparison, struct sides *out, struct error *err)
{
    const struct engine_probe *probe = comparison->probe;
    struct engine *engine = engine_of_kind(ENGINE_PROCESS);
    int64_t started_us = monotonic_us();
    if (probe)
        out->snapshot = snapshot_ref(probe->origin);
    else if (process_engine_snapshot_open_files(engine, comparison->snapshot_id, &out->snapshot, err) < 0)
        return error_result(err);
    const struct state *state = &out->snapshot->state;
    const char *image_dir = state_text(state, state->sandbox.rows->image_dir);
    out->versions[BEFORE] = out->versions[AFTER] = *state_files(state);
    if (comparison->baseline_id &&
        baseline_open(engine, comparison->baseline_id, image_dir, &out->versions[BEFORE], err) < 0)
        return error_result(err);
    out->has_baseline = comparison->baseline_id;
    if (probe && pin(probe, out, err) < 0)
        return error_result(err);

    scoped_free char *own_dir = probe ? sandbox_dir(engine, probe->id) : NULL;
    for (enum side side = BEFORE; side < SIDES; side++)
        out->volumes[side] = version_open(engine, &out->versions[side], image_dir, own_dir);
    out->deadline_us = comparison->deadline_us + (monotonic_us() - started_us);
    return 0;
}

void sides_close(struct sides *sides)
{
    struct files_call call;
    for (enum side side = BEFORE; side < SIDES; side++)
        volume_close(&sides->volumes[side]);
    if (sides->pinned)
        handle_call(sides->pinned, FILES_UNPIN, &call, &(struct error){0});
    if (sides->has_baseline)
        version_unref(sides->snapshot->engine, &sides->versions[BEFORE]);
    if (sides->snapshot)
        snapshot_unref(sides->snapshot);
}

bool sides_share_segment(const struct sides *sides, uint32_t number)
{
    const struct segment *before = version_segment(&sides->versions[BEFORE], number);
    const struct segment *after = version_segment(&sides->versions[AFTER], number);
    return before && after && before->id == after->id;
}

int sides_explain(const struct sides *sides, int result, struct error *err)
{
    volume_explain(sides->volumes[volume_fault(sides->volumes[BEFORE]) ? BEFORE : AFTER], result, err);
    return error_wrap(err, "compare the files");
}

int inode_pair_load(const struct sides *sides, const uint64_t numbers[SIDES], struct inode_pair *out)
{
    int r = 0;
    *out = (struct inode_pair){0};
    for (enum side side = BEFORE; r == 0 && side < SIDES; side++)
        r = numbers[side] ? inode_load(sides->volumes[side], numbers[side], &out->inodes[side]) : 0;
    return r;
}

/* Up to `length` bytes of a regular file, or a link's target. */
static int read_side(const struct sides *sides, const struct inode_pair *pair, enum side side,
                     uint64_t offset, size_t length, struct buffer *out)
{
    const struct inode *inode = &pair->inodes[side];
    buffer_clear(out);
    char *room = buffer_reserve(out, length);
    ssize_t size =
        S_ISREG(inode->mode) ? contents_read(sides->volumes[side], inode, offset, room, length) : 0;
    buffer_commit(out, size < 0 ? 0 : (size_t)size);
    return S_ISLNK(inode->mode) ? target_read(sides->volumes[side], inode, out) : size < 0 ? (int)size : 0;
}

/* How far from this block on the two are one stretch of blocks, or both holes. */
static uint64_t skip_shared(const struct sides *sides, const struct inode_pair *pair, uint64_t block)
{
    struct extent extents[SIDES];
    for (enum side side = BEFORE; side < SIDES; side++) {
        int r = extent_next(sides->volumes[side], pair->inodes[side].number, block, &extents[side]);
        if (r < 0)
            extents[side] = (struct extent){.first = r == -ENOENT ? UINT64_MAX : block};
    }
    const struct extent *a = &extents[BEFORE], *b = &extents[AFTER];
    if (a->first > block || b->first > block)
        return MAX(block, MIN(a->first, b->first));
    bool is_shared = a->address.segment == b->address.segment &&
                     sides_share_segment(sides, a->address.segment) &&
                     a->address.block - a->first == b->address.block - b->first;
    return is_shared ? MIN(a->first + a->count, b->first + b->count) : block;
}

static int compare_contents(const struct sides *sides, const struct inode_pair *pair, enum change_kind *ret)
{
    scoped_buffer struct buffer before = {0}, after = {0};
    const struct inode *inode = &pair->inodes[AFTER];
    for (uint64_t block = 0, next; block < howmany(inode->size, BLOCK_BYTES) && *ret == CHANGE_NONE;
         block = next) {
        if (monotonic_us() > sides->deadline_us)
            return -ETIMEDOUT;
        if (S_ISREG(inode->mode) && (next = skip_shared(sides, pair, block)) > block)
            continue;
        int r = read_side(sides, pair, BEFORE, block * BLOCK_BYTES, COMPARED_AT_ONCE_BYTES, &before);
        if (r < 0 ||
            (r = read_side(sides, pair, AFTER, block * BLOCK_BYTES, COMPARED_AT_ONCE_BYTES, &after)) < 0)
            return r;
        if (memcmp(before.data, after.data, before.length) != 0)
            *ret = CHANGE_MODIFIED;
        next = block + COMPARED_AT_ONCE_BYTES / BLOCK_BYTES;
    }
    return 0;
}

int inode_pair_compare(const struct sides *sides, const struct inode_pair *pair, enum change_kind *ret)
{
    const struct inode *before = &pair->inodes[BEFORE], *after = &pair->inodes[AFTER];
    bool has_contents = S_ISREG(after->mode) || S_ISLNK(after->mode);
    *ret = CHANGE_NONE;
    if (!after->number)
        *ret = before->number ? CHANGE_DELETED : CHANGE_NONE;
    else if (!before->number)
        *ret = CHANGE_ADDED;
    else if (before->mode != after->mode || before->uid != after->uid || before->gid != after->gid ||
             (has_contents && before->size != after->size))
        *ret = CHANGE_MODIFIED;
    else if (has_contents)
        return compare_contents(sides, pair, ret);
    return 0;
}

static int find_path(struct volume *volume, const char *path, struct inode *out)
{
    scoped_free char *names = xstrdup(path);
    char *rest = NULL;
    int r = inode_load(volume, ROOT_INODE, out);
    for (char *name = strtok_r(names, "/", &rest); r == 0 && name; name = strtok_r(NULL, "/", &rest))
        r = name_find(volume, out->number, name, out);
    if (r == -ENOENT)
        *out = (struct inode){0};
    return r == -ENOENT ? 0 : r;
}

int process_engine_read_versions(const struct engine_comparison *comparison, const char *path,
                                 size_t max_bytes, struct file_versions *out, struct error *err)
{
    scoped(sides_close) struct sides sides = {0};
    if (change_check_path(path, err) < 0 || sides_open(comparison, &sides, err) < 0)
        return error_result(err);
    struct inode_pair file;
    int r;
    if ((r = find_path(sides.volumes[BEFORE], path, &file.inodes[BEFORE])) < 0 ||
        (r = find_path(sides.volumes[AFTER], path, &file.inodes[AFTER])) < 0 ||
        (r = inode_pair_compare(&sides, &file, &out->kind)) < 0)
        return sides_explain(&sides, r, err);

    out->has_before = file.inodes[BEFORE].number;
    out->has_after = file.inodes[AFTER].number;
    if (!out->has_before && !out->has_after)
        return error_set(err, ENOENT, "%.200s is in neither the sandbox nor its parent", path);
    if (out->kind == CHANGE_NONE)
        return 0;
    if ((r = read_side(&sides, &file, BEFORE, 0, max_bytes + 1, &out->before)) < 0 ||
        (r = read_side(&sides, &file, AFTER, 0, max_bytes + 1, &out->after)) < 0)
        return sides_explain(&sides, r, err);
    out->too_large = out->before.length > max_bytes || out->after.length > max_bytes;
    return 0;
}
