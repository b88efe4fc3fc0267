/* The warm snapshots that have a seed, from which a new holder can inherit pages. See holder/seed.c. */
#include "coppice/fs.h"
#include "engine/process/process_engine.h"

#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

/* With less in common, a new program starts as quickly. */
#define WORTH_INHERITING_BYTES MIB
/* What a sandbox has mapped since its start lies where its holder's program did, and so where an heir's does.
 * Each child must move that into place, which a large snapshot should not pay for a few shared pages. */
#define WORTH_INHERITING_ONE_IN 16

void donor_add(struct engine_snapshot *snapshot)
{
    struct engine *engine = snapshot->engine;
    pthread_mutex_lock(&engine->donors_lock);
    list_append(&engine->donors, &snapshot->donor_link);
    pthread_mutex_unlock(&engine->donors_lock);
}

void donor_remove(struct engine_snapshot *snapshot)
{
    if (snapshot->seed_fd < 0)
        return;
    pthread_mutex_lock(&snapshot->engine->donors_lock);
    list_remove(&snapshot->donor_link);
    pthread_mutex_unlock(&snapshot->engine->donors_lock);
    close_fd(&snapshot->seed_fd);
}

/* An estimate: the donor may use other parts of the same files. */
static uint64_t bytes_in_common(const struct state *heir, const uint64_t *used_bytes,
                                const struct state *donor)
{
    if (strcmp(state_text(heir, heir->sandbox.rows->image_dir),
               state_text(donor, donor->sandbox.rows->image_dir)) != 0)
        return 0;
    uint64_t bytes = 0;
    table_for_each (file, heir->memory_files)
        if (state_find_memory_file(donor, state_text(heir, file->name)) != NO_ROW)
            bytes += used_bytes[table_index(heir->memory_files, file)];
    return bytes;
}

pid_t donor_start_heir(struct engine_snapshot *snapshot, int *ret_holder_fd)
{
    int heirs_end;
    scoped_fd int holder_fd = message_pair(&heirs_end);
    if (holder_fd < 0)
        return -1;
    struct engine *engine = snapshot->engine;
    scoped_free uint64_t *used_bytes = state_weigh_memory_files(&snapshot->state);
    const struct engine_snapshot *best = NULL;
    uint64_t all_bytes = 0;
    for (uint32_t i = 0; i < snapshot->state.memory_files.count; i++)
        all_bytes += used_bytes[i];
    uint64_t most = MAX(WORTH_INHERITING_BYTES, all_bytes / WORTH_INHERITING_ONE_IN);

    pthread_mutex_lock(&engine->donors_lock);
    list_for_each (struct engine_snapshot, donor, &engine->donors, donor_link) {
        uint64_t bytes = bytes_in_common(&snapshot->state, used_bytes, &donor->state);
        if (bytes > most)
            best = donor, most = bytes;
    }
    bool asked = best && message_send(best->seed_fd, "", 1, &heirs_end, 1) == 1;
    snapshot->generation = asked ? best->generation + 1 : 0;
    pthread_mutex_unlock(&engine->donors_lock);
    close(heirs_end);

    pid_t heir;
    if (!asked || TEMP_FAILURE_RETRY(recv(holder_fd, &heir, sizeof heir, 0)) != sizeof heir || heir < 0)
        return -1;
    *ret_holder_fd = take_fd(&holder_fd);
    return heir;
}
