/* Appends to a file in chunks. Once there have been many, a thread writes each while the caller fills the
 * next.
 */
#pragma once

#include "coppice/scope.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdint.h>

#define CHUNK_BYTES (256 * KIB)
#define CHUNKS_IN_TURN 4

/* Zeroed, with `fd` set, it is ready. */
struct chunk_writer {
    int fd;
    uint64_t size; /* of the file, once all is written */
    _Atomic int failure;

    bool has_thread;
    pthread_t thread;
    sem_t filled, emptied;
    unsigned turn;
    size_t gathered; /* in the chunk whose turn it is */
    size_t lengths[CHUNKS_IN_TURN];
    char *chunks[CHUNKS_IN_TURN]; /* from their first use until a flush */
};

/* Room for CHUNK_BYTES; it changes with each append. */
char *chunk_writer_room(struct chunk_writer *writer);
/* These return -1 and set errno if this write or an earlier one failed. */
int chunk_writer_append(struct chunk_writer *writer, size_t length);
int chunk_writer_flush(struct chunk_writer *writer);
