/* Scope cleanup and the few macros that every folder shares. Cleanup does not run on _exit or exec. */
#pragma once

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#define ARRAY_LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((size_t)1024)
#define MIB (1024 * KIB)

#define scoped(cleanup_function) __attribute__((cleanup(cleanup_function)))
#define scoped_fd scoped(close_fd)
#define scoped_free scoped(free_pointer)
#define scoped_dir scoped(close_dir)

/* Closes *fd if it is open, marks it closed and keeps errno. */
static inline void close_fd(int *fd)
{
    if (*fd >= 0) {
        int saved = errno;
        close(*fd);
        errno = saved;
    }
    *fd = -1;
}

static inline void close_dir(DIR **dir)
{
    if (*dir)
        closedir(*dir);
}

static inline void free_pointer(void *pointer_address)
{
    free(*(void **)pointer_address);
}

/* Moves ownership out of a scoped variable. */
static inline int take_fd(int *fd)
{
    int taken = *fd;
    *fd = -1;
    return taken;
}

static inline void *take_pointer(void *pointer_address)
{
    void *taken = *(void **)pointer_address;
    *(void **)pointer_address = NULL;
    return taken;
}
