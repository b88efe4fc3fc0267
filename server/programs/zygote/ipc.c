/* System V segments, semaphores and queues, under their old IDs. The scripts attach the segments. */
#include "programs/zygote/zygote.h"

#include <fcntl.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>

static struct ipc_perm permissions(struct saved_owner owner)
{
    return (struct ipc_perm){.uid = owner.uid, .gid = owner.gid, .mode = owner.mode};
}

static int create_segment(const struct zygote *zygote, const struct saved_segment *segment, struct error *err)
{
    int r = write_number(AT_FDCWD, "/proc/sys/kernel/shm_next_id", segment->id, err);
    if (r < 0)
        return r;
    int id = shmget(segment->key, segment->size, IPC_CREAT | IPC_EXCL | 0600);
    char *bytes = id == segment->id ? shmat(id, NULL, 0) : (char *)-1;
    if (bytes == (char *)-1)
        return error_errno(err, "recreate System V segment %d", segment->id);
    struct saved_mapping whole = {.size = page_aligned(segment->size), .extents = segment->extents};
    r = contents_load_mapping(zygote, &whole, (uintptr_t)bytes, err);
    shmdt(bytes);
    if (r == 0 && shmctl(id, IPC_SET, &(struct shmid_ds){.shm_perm = permissions(segment->owner)}) < 0)
        return error_errno(err, "set the owner of System V segment %d", id);
    return r;
}

static int create_semaphores(const struct state *state, const struct saved_semaphore_set *set,
                             struct error *err)
{
    int r = write_number(AT_FDCWD, "/proc/sys/kernel/sem_next_id", set->id, err);
    if (r == 0 && (semget(set->key, (int)(set->values.size / sizeof(uint16_t)),
                          IPC_CREAT | IPC_EXCL | 0600) != set->id ||
                   semctl(set->id, 0, SETALL, state_bytes(state, set->values)) < 0 ||
                   semctl(set->id, 0, IPC_SET, &(struct semid_ds){.sem_perm = permissions(set->owner)}) < 0))
        return error_errno(err, "recreate System V semaphore set %d", set->id);
    return r;
}

static int create_queue(const struct state *state, const struct saved_queue *queue, struct error *err)
{
    int r = write_number(AT_FDCWD, "/proc/sys/kernel/msg_next_id", queue->id, err);
    if (r < 0)
        return r;
    bool is_whole = msgget(queue->key, IPC_CREAT | IPC_EXCL | 0600) == queue->id;
    range_for_each (message, state->queue_messages, queue->messages)
        is_whole = is_whole && msgsnd(queue->id, state_bytes(state, message->bytes),
                                      message->bytes.size - sizeof(long), IPC_NOWAIT) == 0;
    struct msqid_ds settings = {.msg_perm = permissions(queue->owner), .msg_qbytes = queue->max_bytes};
    if (!is_whole || msgctl(queue->id, IPC_SET, &settings) < 0)
        return error_errno(err, "recreate System V message queue %d", queue->id);
    return 0;
}

int ipc_create(const struct zygote *zygote, struct error *err)
{
    int r = 0;
    table_for_each (segment, zygote->state.segments)
        if (r == 0)
            r = create_segment(zygote, segment, err);
    table_for_each (set, zygote->state.semaphore_sets)
        if (r == 0)
            r = create_semaphores(&zygote->state, set, err);
    table_for_each (queue, zygote->state.queues)
        if (r == 0)
            r = create_queue(&zygote->state, queue, err);
    return r;
}
