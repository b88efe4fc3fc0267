/* What the activities of busy.c share. */
#pragma once

#include "scenario.h"

static _Thread_local uint64_t random_state;

static inline uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 31) * 0x9e3779b97f4a7c15;
    value = (value ^ value >> 29) * 0xd6e8feb86659fd93;
    return value ^ value >> 32;
}

static inline uint64_t random_key(void)
{
    return mix(++random_state);
}

static inline size_t random_below(size_t limit)
{
    return random_key() % limit;
}

/* Each key names an endless stream of bytes, so any part can be checked without keeping a copy. */
static inline uint8_t stream_byte(uint64_t key, size_t position)
{
    return (uint8_t)(mix(key + position / 8) >> position % 8 * 8);
}

static inline void fill(uint8_t *bytes, size_t size, uint64_t key, size_t position)
{
    for (size_t i = 0; i < size; i++)
        bytes[i] = stream_byte(key, position + i);
}

static inline bool matches(const uint8_t *bytes, size_t size, uint64_t key, size_t position)
{
    for (size_t i = 0; i < size; i++)
        if (bytes[i] != stream_byte(key, position + i))
            return false;
    return true;
}

static inline pid_t checked_fork(void)
{
    uint64_t child_state = random_key();
    pid_t pid = fork();
    CHECK(pid >= 0);
    if (pid == 0)
        random_state = child_state;
    return pid;
}

static inline int status_of(pid_t pid)
{
    int status;
    CHECK(waitpid(pid, &status, 0) == pid);
    return status;
}

static inline pthread_t start_thread(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, run, argument) == 0);
    return thread;
}
