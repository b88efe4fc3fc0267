/* Preloaded into a server, this puts its loop's clock ahead by the seconds in the file that
 * SKIPPED_SECONDS_FILE names, so that a test need not wait for a deadline. Workers and other programs keep
 * the real time. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const volatile int64_t *skipped_s;
static pid_t loop_thread;

__attribute__((constructor)) static void map_file(void)
{
    const char *path = getenv("SKIPPED_SECONDS_FILE");
    int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    void *mapping = mmap(NULL, sizeof *skipped_s, PROT_READ, MAP_SHARED, fd, 0);
    if (mapping == MAP_FAILED)
        abort();
    close(fd);
    unsetenv("LD_PRELOAD");
    skipped_s = mapping;
    loop_thread = gettid();
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved */
int clock_gettime(clockid_t clock, struct timespec *time)
{
    int result = (int)syscall(SYS_clock_gettime, clock, time);
    if ((clock == CLOCK_MONOTONIC || clock == CLOCK_MONOTONIC_COARSE) && gettid() == loop_thread)
        time->tv_sec += *skipped_s;
    return result;
}
