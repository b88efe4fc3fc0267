#include "engine/process/capture/memory/chunk_writer.h"

#include "coppice/fs.h"
#include "coppice/memory.h"

#define THREAD_FROM_BYTES (8 * MIB)

static void write_chunk(struct chunk_writer *writer, unsigned turn)
{
    if (!writer->failure && write_all(writer->fd, writer->chunks[turn], writer->lengths[turn]) < 0)
        writer->failure = errno;
}

/* An empty chunk ends it. */
static void *write_in_turn(void *opaque)
{
    struct chunk_writer *writer = opaque;
    for (unsigned turn = 0;; turn = (turn + 1) % CHUNKS_IN_TURN) {
        TEMP_FAILURE_RETRY(sem_wait(&writer->filled));
        if (!writer->lengths[turn])
            return NULL;
        write_chunk(writer, turn);
        sem_post(&writer->emptied);
    }
}

static int result(const struct chunk_writer *writer)
{
    errno = writer->failure;
    return writer->failure ? -1 : 0;
}

char *chunk_writer_room(struct chunk_writer *writer)
{
    if (!writer->chunks[writer->turn])
        writer->chunks[writer->turn] = xreallocarray(NULL, 2, CHUNK_BYTES);
    return writer->chunks[writer->turn] + writer->gathered;
}

static int hand_over(struct chunk_writer *writer)
{
    writer->lengths[writer->turn] = writer->gathered;
    writer->gathered = 0;
    if (writer->has_thread) {
        sem_post(&writer->filled);
        TEMP_FAILURE_RETRY(sem_wait(&writer->emptied));
        writer->turn = (writer->turn + 1) % CHUNKS_IN_TURN;
        return result(writer);
    }

    write_chunk(writer, 0);
    if (writer->size >= THREAD_FROM_BYTES) {
        sem_init(&writer->filled, 0, 0);
        sem_init(&writer->emptied, 0, CHUNKS_IN_TURN - 1);
        writer->has_thread = pthread_create(&writer->thread, NULL, write_in_turn, writer) == 0;
    }
    return result(writer);
}

int chunk_writer_append(struct chunk_writer *writer, size_t length)
{
    writer->size += length;
    writer->gathered += length;
    return writer->gathered < CHUNK_BYTES ? 0 : hand_over(writer);
}

int chunk_writer_flush(struct chunk_writer *writer)
{
    if (writer->gathered)
        hand_over(writer);
    if (writer->has_thread) {
        writer->lengths[writer->turn] = 0;
        sem_post(&writer->filled);
        pthread_join(writer->thread, NULL);
        writer->has_thread = false;
        writer->turn = 0;
    }
    for (size_t i = 0; i < CHUNKS_IN_TURN; i++)
        free(take_pointer(&writer->chunks[i]));
    return result(writer);
}
