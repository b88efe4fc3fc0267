/* The warm snapshots that have a spawner, from which a new zygote can inherit pages. See
 * zygote/memory/spawner.c. That of a large snapshot outlasts its zygote, so that the next branch of its
 * source or of a child loads only what has changed. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/procfs.h"

#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <uv.h>

/* With less in common, a new program starts as quickly. */
#define WORTH_INHERITING_BYTES MIB
/* What a sandbox has mapped since its start lies where its zygote's program did, and so where a derived one's
 * does. Each child must move that into place, and no later zygote can inherit it. A snapshot should not
 * pay that for a few shared pages, and a large one only for most of them. */
#define WORTH_INHERITING_ONE_IN 16
#define LARGE_WORTH_INHERITING_ONE_IN 2
#define LARGE_FROM_BYTES (64 * MIB)
/* Each generation of derived zygotes makes the fork of a child a little slower. */
#define MAX_GENERATIONS 2
#define MAX_LARGE_GENERATIONS 16
/* Large ones may have one part in so many of the host's memory, counted as if they shared nothing. */
#define MEMORY_SHARE 4

bool snapshot_is_large(const struct engine_snapshot *snapshot)
{
    return state_memory_bytes(&snapshot->state) >= LARGE_FROM_BYTES;
}

bool bases_want(struct engine_snapshot *snapshot)
{
    if (snapshot_is_large(snapshot))
        return snapshot->generation < MAX_LARGE_GENERATIONS;
    return !snapshot->known_children && snapshot->state.extents.count &&
           snapshot->generation < MAX_GENERATIONS;
}

/* With the lock. The spawner exits, and is reaped later. */
static void unlist(struct engine_snapshot *snapshot)
{
    if (snapshot->spawner_fd >= 0)
        list_remove(&snapshot->base_link);
    close_fd(&snapshot->spawner_fd);
    free(take_pointer(&snapshot->spawner_mappings.rows));
}

/* With the lock. The oldest go first. One whose zygote runs costs nothing. */
static void keep_to_share(struct engine *engine)
{
    uint64_t limit = uv_get_constrained_memory(), total = 0;
    limit = MIN(limit ? limit : UINT64_MAX, uv_get_total_memory()) / MEMORY_SHARE;
    list_for_each (struct engine_snapshot, base, &engine->bases, base_link)
        total += base->lingering_bytes;
    list_for_each (struct engine_snapshot, base, &engine->bases, base_link) {
        if (total <= limit || !base->lingering_bytes)
            continue;
        total -= base->lingering_bytes;
        unlist(base);
    }
}

static struct spawner_mappings copy_rows(const uint32_t *rows, size_t count)
{
    return (struct spawner_mappings){memcpy(xcalloc(count + 1, sizeof *rows), rows, count * sizeof *rows),
                                     count};
}

void bases_add(struct engine_snapshot *snapshot, int spawner_fd, pid_t spawner_pid)
{
    struct engine *engine = snapshot->engine;
    uint32_t rows[SPAWNER_MAX_LISTED];
    ssize_t size = recv(spawner_fd, rows, sizeof rows, MSG_DONTWAIT);
    bases_remove(snapshot);
    pthread_mutex_lock(&engine->bases_lock);
    snapshot->spawner_mappings = copy_rows(rows, size < 0 ? 0 : (size_t)size / sizeof *rows);
    snapshot->spawner_fd = spawner_fd;
    snapshot->spawner_pid = spawner_pid;
    snapshot->lingering_bytes = 0;
    list_append(&engine->bases, &snapshot->base_link);
    pthread_mutex_unlock(&engine->bases_lock);
}

void bases_let_linger(struct engine_snapshot *snapshot)
{
    pthread_mutex_lock(&snapshot->engine->bases_lock);
    if (snapshot->spawner_fd >= 0 && !snapshot->lingering_bytes) {
        snapshot->lingering_bytes = state_memory_bytes(&snapshot->state);
        send(snapshot->spawner_fd, &(char){SPAWNER_LINGER}, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
        keep_to_share(snapshot->engine);
    }
    pthread_mutex_unlock(&snapshot->engine->bases_lock);
}

void bases_remove(struct engine_snapshot *snapshot)
{
    pthread_mutex_lock(&snapshot->engine->bases_lock);
    unlist(snapshot);
    pid_t pid = snapshot->spawner_pid;
    snapshot->spawner_pid = 0;
    pthread_mutex_unlock(&snapshot->engine->bases_lock);
    if (pid > 0)
        TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0));
}

void bases_remove_all(struct engine *engine)
{
    for (struct engine_snapshot *base;
         (base = list_first(&engine->bases, struct engine_snapshot, base_link));)
        bases_remove(base);
}

int bases_open_pagemap(struct engine_snapshot *snapshot, struct spawner_mappings *ret)
{
    pthread_mutex_lock(&snapshot->engine->bases_lock);
    int fd = snapshot->spawner_fd < 0 ? -1 : procfs_open(snapshot->spawner_pid, "pagemap", O_RDONLY);
    if (fd >= 0)
        *ret = copy_rows(snapshot->spawner_mappings.rows, snapshot->spawner_mappings.count);
    pthread_mutex_unlock(&snapshot->engine->bases_lock);
    return fd;
}

/* An estimate: the base may use other parts of the same files. */
static uint64_t bytes_in_common(const struct state *derived, const uint64_t *used_bytes,
                                const struct state *base)
{
    if (strcmp(state_text(derived, derived->sandbox.rows->image_dir),
               state_text(base, base->sandbox.rows->image_dir)) != 0)
        return 0;
    uint64_t bytes = 0;
    table_for_each (file, derived->memory_files)
        if (state_find_memory_file(base, state_text(derived, file->name)) != NO_ROW)
            bytes += used_bytes[table_index(derived->memory_files, file)];
    return bytes;
}

/* With the lock. Among equals the newest, which has most of the rest too. */
static struct engine_snapshot *find_closest(const struct engine_snapshot *snapshot, uint64_t least_bytes)
{
    scoped_free uint64_t *used_bytes = state_weigh_memory_files(&snapshot->state);
    struct engine_snapshot *best = NULL;
    list_for_each (struct engine_snapshot, base, &snapshot->engine->bases, base_link) {
        uint64_t bytes = bytes_in_common(&snapshot->state, used_bytes, &base->state);
        if (bytes >= least_bytes)
            best = base, least_bytes = bytes;
    }
    return best;
}

struct engine_snapshot *bases_take_closest(const struct engine_snapshot *snapshot)
{
    pthread_mutex_lock(&snapshot->engine->bases_lock);
    struct engine_snapshot *base = find_closest(snapshot, WORTH_INHERITING_BYTES);
    /* One that has lost its last reference is still listed for a moment. */
    unsigned references = base ? base->references : 0;
    while (references && !atomic_compare_exchange_weak(&base->references, &references, references + 1))
        continue;
    pthread_mutex_unlock(&snapshot->engine->bases_lock);
    return references ? base : NULL;
}

pid_t bases_derive_zygote(struct engine_snapshot *snapshot, int *ret_zygote_fd)
{
    int zygotes_end;
    scoped_fd int zygote_fd = message_pair(&zygotes_end);
    if (zygote_fd < 0)
        return -1;
    struct engine *engine = snapshot->engine;
    uint64_t share = state_memory_bytes(&snapshot->state) /
                     (snapshot_is_large(snapshot) ? LARGE_WORTH_INHERITING_ONE_IN : WORTH_INHERITING_ONE_IN);

    pthread_mutex_lock(&engine->bases_lock);
    struct engine_snapshot *best = find_closest(snapshot, MAX(WORTH_INHERITING_BYTES, share));
    bool asked = best && message_send(best->spawner_fd, &(char){SPAWNER_DERIVE}, 1, &zygotes_end, 1) == 1;
    if (best && !asked)
        unlist(best);
    snapshot->generation = asked ? best->generation + 1 : 0;
    pthread_mutex_unlock(&engine->bases_lock);
    close(zygotes_end);

    pid_t derived;
    if (!asked || TEMP_FAILURE_RETRY(recv(zygote_fd, &derived, sizeof derived, 0)) != sizeof derived ||
        derived < 0)
        return -1;
    *ret_zygote_fd = take_fd(&zygote_fd);
    return derived;
}
