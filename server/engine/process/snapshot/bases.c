/* The warm snapshots that have a spawner, from which a new zygote can inherit pages. See
 * zygote/memory/spawner.c. */
#include "coppice/fs.h"
#include "engine/process/process_engine.h"

#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

/* With less in common, a new program starts as quickly. */
#define WORTH_INHERITING_BYTES MIB
/* What a sandbox has mapped since its start lies where its zygote's program did, and so where a derived one's
 * does. Each child must move that into place, which a large snapshot should not pay for a few shared pages.
 */
#define WORTH_INHERITING_ONE_IN 16

void bases_add(struct engine_snapshot *snapshot)
{
    struct engine *engine = snapshot->engine;
    pthread_mutex_lock(&engine->bases_lock);
    list_append(&engine->bases, &snapshot->base_link);
    pthread_mutex_unlock(&engine->bases_lock);
}

void bases_remove(struct engine_snapshot *snapshot)
{
    if (snapshot->spawner_fd < 0)
        return;
    pthread_mutex_lock(&snapshot->engine->bases_lock);
    list_remove(&snapshot->base_link);
    pthread_mutex_unlock(&snapshot->engine->bases_lock);
    close_fd(&snapshot->spawner_fd);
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

pid_t bases_derive_zygote(struct engine_snapshot *snapshot, int *ret_zygote_fd)
{
    int zygotes_end;
    scoped_fd int zygote_fd = message_pair(&zygotes_end);
    if (zygote_fd < 0)
        return -1;
    struct engine *engine = snapshot->engine;
    scoped_free uint64_t *used_bytes = state_weigh_memory_files(&snapshot->state);
    const struct engine_snapshot *best = NULL;
    uint64_t all_bytes = 0;
    for (uint32_t i = 0; i < snapshot->state.memory_files.count; i++)
        all_bytes += used_bytes[i];
    uint64_t most = MAX(WORTH_INHERITING_BYTES, all_bytes / WORTH_INHERITING_ONE_IN);

    pthread_mutex_lock(&engine->bases_lock);
    list_for_each (struct engine_snapshot, base, &engine->bases, base_link) {
        uint64_t bytes = bytes_in_common(&snapshot->state, used_bytes, &base->state);
        if (bytes > most)
            best = base, most = bytes;
    }
    bool asked = best && message_send(best->spawner_fd, "", 1, &zygotes_end, 1) == 1;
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
