/* A scenario sets up some state, calls fork_point(), and checks the state. The test forks the sandbox while
 * the program waits there, then lets the source and each descendant go on. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE ((size_t)4096)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline void check(bool holds, const char *text, int line)
{
    if (holds)
        return;
    dprintf(STDERR_FILENO, "line %d: %s (errno: %s)\n", line, text, strerror(errno));
    _exit(1);
}
#define CHECK(condition) check(condition, #condition, __LINE__)

static inline void fork_point(void)
{
    char go;
    CHECK(write(STDOUT_FILENO, "ready\n", 6) == 6);
    CHECK(read(STDIN_FILENO, &go, 1) == 1);
}

static inline void put(int fd, const char *text)
{
    CHECK(write(fd, text, strlen(text)) == (ssize_t)strlen(text));
}

/* Whether one read gives exactly this text. */
static inline bool gives(int fd, const char *text)
{
    char found[256] = "";
    return read(fd, found, sizeof found - 1) == (ssize_t)strlen(text) && strcmp(found, text) == 0;
}

static inline bool is_filled(const char *bytes, size_t size, char value)
{
    return bytes[0] == value && memcmp(bytes, bytes + 1, size - 1) == 0;
}

static inline char *map_filled(size_t size, int flags, char value)
{
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
    CHECK(bytes != MAP_FAILED);
    return memset(bytes, value, size);
}

static inline bool exits_well(pid_t pid)
{
    int status;
    return waitpid(pid, &status, 0) == pid && status == 0;
}

/* Waits until a task is in a state of /proc/PID/stat, such as 'S', 'T' or 'Z'. */
static inline void await_state(pid_t tid, char state)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/stat", tid);
    for (;; usleep(1000)) {
        char text[512] = "";
        int fd = open(path, O_RDONLY);
        CHECK(fd >= 0 && read(fd, text, sizeof text - 1) > 0 && close(fd) == 0);
        const char *name_end = strrchr(text, ')');
        if (name_end && name_end[2] == state)
            return;
    }
}

static inline void set_blocked(int how, int signal)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    CHECK(pthread_sigmask(how, &set, NULL) == 0);
}

struct scenario {
    const char *name;
    void (*run)(void);
};
#define SCENARIO(function) \
    { \
#function, function \
    }

/* With no argument, lists the scenarios. */
static inline int run_scenario(int argc, char **argv, const struct scenario *scenarios, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (argc < 2) {
            puts(scenarios[i].name);
        } else if (strcmp(argv[1], scenarios[i].name) == 0) {
            scenarios[i].run();
            put(STDOUT_FILENO, "passed\n");
            return 0;
        }
    }
    return argc >= 2;
}

#define SCENARIOS(...) \
    int main(int argc, char **argv) \
    { \
        static const struct scenario scenarios[] = {__VA_ARGS__}; \
        return run_scenario(argc, argv, scenarios, COUNT(scenarios)); \
    }
