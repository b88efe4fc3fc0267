/* Saves System V objects. They belong to the sandbox's IPC namespace, which the capture's thread has joined.
 */
#include "coppice/memory.h"
#include "engine/process/capture/capture.h"
#include "engine/process/capture/memory/page_store.h"

#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>

#define MAX_SEMAPHORES 32000
#define MAX_QUEUE_MESSAGES 1000000

static struct saved_owner ipc_owner(const struct ipc_perm *permissions)
{
    return (struct saved_owner){inner_id(permissions->uid), inner_id(permissions->gid),
                                permissions->mode & ACCESSPERMS};
}

static bool any_segment_is_swapped(void)
{
    struct shm_info usage;
    return shmctl(0, SHM_INFO, (struct shmid_ds *)&usage) < 0 || usage.shm_swp;
}

/* Reading a page that was never touched would allocate it. Only swap hides a touched one from mincore. */
static int copy_touched_pages(struct page_store *store, char *bytes, uint64_t size, struct error *err)
{
    size_t count = page_aligned(size) / PAGE_BYTES;
    scoped_free unsigned char *resident = malloc(count);
    if (!resident)
        return error_errno(err, "list the pages of a System V segment");
    if (any_segment_is_swapped() || mincore(bytes, size, resident) < 0 || any_segment_is_swapped())
        return page_store_copy_bytes(store, bytes, 0, size, err);

    int r = 0;
    for (size_t first = 0, next; r == 0 && first < count; first = next + 1) {
        for (next = first; next < count && resident[next] & 1;)
            next++;
        r = page_store_copy_bytes(store, bytes, first * PAGE_BYTES, (next - first) * PAGE_BYTES, err);
    }
    return r;
}

static int save_segment(struct capture *capture, int id, const struct shmid_ds *status, struct error *err)
{
    char *bytes = shmat(id, NULL, SHM_RDONLY);
    if (bytes == (char *)-1)
        return error_errno(err, "read System V segment %d", id);
    page_store_compare_with_segment(capture->pages, id);
    page_store_begin(capture->pages, true);
    int r = copy_touched_pages(capture->pages, bytes, status->shm_segsz, err);
    shmdt(bytes);
    *table_add(capture->state.segments) = (struct saved_segment){
        .id = id,
        .key = status->shm_perm.__key,
        .owner = ipc_owner(&status->shm_perm),
        .removed = (status->shm_perm.mode & SHM_DEST) != 0,
        .size = status->shm_segsz,
        .extents = page_store_end(capture->pages),
    };
    return r;
}

static int save_semaphores(struct state *state, int id, const struct semid_ds *status, struct error *err)
{
    size_t total = status->sem_nsems;
    table_for_each (set, state->semaphore_sets)
        total += set->values.size / sizeof(uint16_t);
    if (total > MAX_SEMAPHORES)
        return refuse(err, "the sandbox has more than %d System V semaphores", MAX_SEMAPHORES);
    scoped_free uint16_t *values = xcalloc(status->sem_nsems, sizeof *values);
    if (semctl(id, 0, GETALL, values) < 0)
        return error_errno(err, "read System V semaphore set %d", id);
    struct span kept = state_keep(state, values, status->sem_nsems * sizeof *values);
    *table_add(state->semaphore_sets) =
        (struct saved_semaphore_set){id, status->sem_perm.__key, ipc_owner(&status->sem_perm), kept};
    return 0;
}

static int save_queue(struct state *state, int id, const struct msqid_ds *status, struct error *err)
{
    scoped_free struct msgbuf *message = xcalloc(1, sizeof *message + status->msg_cbytes);
    uint32_t first = state->queue_messages.count;
    for (long position = 0; position < (long)status->msg_qnum; position++) {
        ssize_t size = msgrcv(id, message, status->msg_cbytes, position, MSG_COPY | IPC_NOWAIT);
        if (size < 0)
            return error_errno(err, "read System V message queue %d", id);
        struct span kept = state_keep(state, message, sizeof message->mtype + (size_t)size);
        table_add(state->queue_messages)->bytes = kept;
    }
    *table_add(state->queues) =
        (struct saved_queue){id, status->msg_perm.__key, ipc_owner(&status->msg_perm),
                             (uint32_t)status->msg_qbytes, table_since(state->queue_messages, first)};
    if (state->heap.length > MAX_QUEUED_BYTES || state->queue_messages.count > MAX_QUEUE_MESSAGES)
        return refuse(err, "System V queues hold more than %zu MiB or %d messages", MAX_QUEUED_BYTES / MIB,
                      MAX_QUEUE_MESSAGES);
    return 0;
}

int ipc_save(struct capture *capture, struct error *err)
{
    /* Each INFO call returns the highest slot in use, and each STAT call the ID in a slot. */
    int r = 0;
    for (int slot = shmctl(0, SHM_INFO, (struct shmid_ds *)&(struct shm_info){0}); r == 0 && slot >= 0;
         slot--) {
        struct shmid_ds status;
        int id = shmctl(slot, SHM_STAT_ANY, &status);
        r = id < 0 ? 0 : save_segment(capture, id, &status, err);
    }
    for (int slot = semctl(0, 0, SEM_INFO, &(struct seminfo){0}); r == 0 && slot >= 0; slot--) {
        struct semid_ds status;
        int id = semctl(slot, 0, SEM_STAT_ANY, &status);
        r = id < 0 ? 0 : save_semaphores(&capture->state, id, &status, err);
    }
    for (int slot = msgctl(0, MSG_INFO, (struct msqid_ds *)&(struct msginfo){0}); r == 0 && slot >= 0;
         slot--) {
        struct msqid_ds status;
        int id = msgctl(slot, MSG_STAT_ANY, &status);
        r = id < 0 ? 0 : save_queue(&capture->state, id, &status, err);
    }
    return r;
}
