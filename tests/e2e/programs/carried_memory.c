#include "scenario.h"

#include <sys/sysinfo.h>
#include <sys/time.h>
#include <time.h>

static void discarded_pages_are_zero(void)
{
    char *bytes = map_filled(64 * PAGE, MAP_PRIVATE, 'x');
    fork_point();
    CHECK(is_filled(bytes, 64 * PAGE, 'x'));
    CHECK(madvise(bytes + PAGE, 8 * PAGE, MADV_DONTNEED) == 0);
    CHECK(is_filled(bytes + PAGE, 8 * PAGE, 0) && is_filled(bytes + 9 * PAGE, 55 * PAGE, 'x'));
    CHECK(madvise(bytes + 16 * PAGE, PAGE, MADV_FREE) == 0);
    CHECK(madvise(bytes + 32 * PAGE, PAGE, MADV_WIPEONFORK) == 0);
}

static void discarded_file_pages_are_the_files(void)
{
    int fd = open("mapped", O_RDWR | O_CREAT, 0600);
    put(fd, "file");
    char *bytes = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    close(fd);
    stpcpy(bytes, "mine");
    fork_point();
    CHECK(strcmp(bytes, "mine") == 0);
    CHECK(madvise(bytes, PAGE, MADV_DONTNEED) == 0 && strcmp(bytes, "file") == 0);
}

static void mappings_grow_and_move(void)
{
    /* Holes make several extents of one mapping. */
    char *bytes = map_filled(64 * PAGE, MAP_PRIVATE, 'x');
    CHECK(madvise(bytes + 8 * PAGE, 8 * PAGE, MADV_DONTNEED) == 0);
    fork_point();
    bytes = mremap(bytes, 64 * PAGE, 4096 * PAGE, MREMAP_MAYMOVE);
    CHECK(bytes != MAP_FAILED);
    CHECK(is_filled(bytes, 8 * PAGE, 'x') && is_filled(bytes + 8 * PAGE, 8 * PAGE, 0));
    CHECK(is_filled(bytes + 16 * PAGE, 48 * PAGE, 'x') && is_filled(bytes + 64 * PAGE, 4032 * PAGE, 0));
}

static volatile sig_atomic_t storm_signals;

static void count_signal(int signal)
{
    (void)signal;
    storm_signals++;
}

static void discarding_and_growing_survive_a_signal_storm(void)
{
    enum {
        REGIONS = 4000
    };
    char *bytes = map_filled(REGIONS * 2 * PAGE, MAP_PRIVATE, 'x');
    /* No SA_RESTART, and the storm is already blowing while the sandbox is captured. */
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_signal}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL) == 0);
    put(STDOUT_FILENO, "ready\n");
    for (char go; read(STDIN_FILENO, &go, 1) != 1;)
        CHECK(errno == EINTR);

    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 50}, {0, 50}}, NULL) == 0);
    storm_signals = 0;
    for (size_t i = 0; i < REGIONS; i++) {
        char *region = bytes + i * 2 * PAGE;
        CHECK(madvise(region, PAGE, MADV_DONTNEED) == 0 && is_filled(region, PAGE, 0));
        char *grown = mremap(region + PAGE, PAGE, 3 * PAGE, MREMAP_MAYMOVE);
        CHECK(grown != MAP_FAILED && is_filled(grown, PAGE, 'x') && is_filled(grown + PAGE, 2 * PAGE, 0));
        CHECK(munmap(grown, 3 * PAGE) == 0);
    }
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0 && storm_signals > 0);
}

static int descend(int levels)
{
    volatile char frame[PAGE];
    frame[0] = 1;
    return levels ? descend(levels - 1) + frame[0] : 0;
}

static void the_stack_and_the_heap_grow(void)
{
    char *heap = memset(sbrk(4 * PAGE), 'h', 4 * PAGE);
    fork_point();
    CHECK(descend(1000) == 1000);
    CHECK(sbrk(64 * PAGE) == heap + 4 * PAGE);
    CHECK(is_filled(heap, 4 * PAGE, 'h') && is_filled(heap + 4 * PAGE, 64 * PAGE, 0));
}

static bool is_readable(const void *address)
{
    int ends[2];
    CHECK(pipe(ends) == 0);
    return write(ends[1], address, 1) == 1;
}

static void protections_and_hidden_contents_stay(void)
{
    char *bytes = map_filled(3 * PAGE, MAP_PRIVATE, 'p');
    CHECK(mprotect(bytes + PAGE, PAGE, PROT_NONE) == 0);
    char *reserved =
        mmap(NULL, (size_t)1 << 40, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(reserved != MAP_FAILED);
    fork_point();
    CHECK(is_readable(bytes) && !is_readable(bytes + PAGE));
    CHECK(mprotect(bytes + PAGE, PAGE, PROT_READ) == 0 && is_filled(bytes, 3 * PAGE, 'p'));
    CHECK(mprotect(reserved + ((size_t)1 << 39), PAGE, PROT_READ) == 0);
}

static void fork_advice_stays(void)
{
    char *kept_out = map_filled(256 * PAGE, MAP_PRIVATE, 'k');
    char *wiped = map_filled(PAGE, MAP_PRIVATE, 'w');
    CHECK(madvise(kept_out, 256 * PAGE, MADV_DONTFORK) == 0 && madvise(wiped, PAGE, MADV_WIPEONFORK) == 0);
    char source[64] = "", now[64] = "";
    CHECK(getdomainname(source, sizeof source) == 0);
    fork_point();
    CHECK(getdomainname(now, sizeof now) == 0);
    CHECK(is_filled(kept_out, 256 * PAGE, 'k'));
    CHECK(is_filled(wiped, PAGE, strcmp(source, now) == 0 ? 'w' : 0));

    wiped[0] = 'w';
    pid_t child = fork();
    if (child == 0)
        _exit(is_readable(kept_out) || wiped[0]);
    CHECK(exits_well(child));
}

static void locked_memory_stays_locked(void)
{
    char *bytes = map_filled(256 * PAGE, MAP_PRIVATE, 'l');
    CHECK(mlock(bytes, 4 * PAGE) == 0);
    fork_point();
    CHECK(madvise(bytes, PAGE, MADV_DONTNEED) < 0 && is_filled(bytes, 256 * PAGE, 'l'));
}

static void large_memory_is_whole(void)
{
    size_t count = 16 * 1024 * 1024;
    uint64_t *words = (uint64_t *)map_filled(count * sizeof *words, MAP_PRIVATE, 0);
    for (size_t i = 0; i < count; i++)
        words[i] = i * 0x9e3779b97f4a7c15;
    fork_point();
    for (size_t i = 0; i < count; i++)
        CHECK(words[i] == i * 0x9e3779b97f4a7c15);
    CHECK(madvise(words + 512, PAGE, MADV_DONTNEED) == 0 && !words[512] && words[511] && words[1024]);
    CHECK(waitpid(-1, NULL, WNOHANG | __WALL) < 0 && errno == ECHILD);
}

static void shared_memory_is_shared_within_a_sandbox_only(void)
{
    char *shared = map_filled(2 * PAGE, MAP_SHARED, 's');
    int go[2];
    CHECK(pipe(go) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(gives(go[0], "go"));
        shared[PAGE]++;
        _exit(0);
    }
    fork_point();
    CHECK(is_filled(shared, 2 * PAGE, 's'));
    put(go[1], "go");
    CHECK(exits_well(child) && shared[PAGE] == 's' + 1);
}

static void shared_file_mappings_reach_the_file(void)
{
    int fd = open("shared", O_RDWR | O_CREAT, 0600), reader = open("shared", O_RDONLY);
    CHECK(ftruncate(fd, PAGE) == 0);
    char *writable = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    const char *view = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, reader, 0);
    close(fd);
    stpcpy(writable, "before");
    fork_point();
    CHECK(strcmp(view, "before") == 0);
    stpcpy(writable, "after");
    char text[8];
    CHECK(strcmp(view, "after") == 0 && pread(reader, text, 6, 0) == 6 && strcmp(text, "after") == 0);
}

static void the_clocks_in_the_vdso_work(void)
{
    struct timespec before, after, kernel;
    clock_gettime(CLOCK_MONOTONIC, &before);
    fork_point();
    clock_gettime(CLOCK_MONOTONIC, &after);
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &kernel);
    int64_t after_ns = after.tv_sec * 1000000000 + after.tv_nsec;
    CHECK(before.tv_sec * 1000000000 + before.tv_nsec < after_ns);
    CHECK(after_ns <= kernel.tv_sec * 1000000000 + kernel.tv_nsec);
}

/* The kernel joins the parts into one mapping, which it would not have granted at once. */
static void allocations_that_add_up_to_more_than_the_host_has_stay(void)
{
    struct sysinfo host;
    CHECK(sysinfo(&host) == 0);
    size_t part = (host.totalram + host.totalswap) / 2 / PAGE * PAGE;
    char *bytes = mmap(NULL, 3 * part, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t i = 0; i < 3; i++) {
        CHECK(mprotect(bytes + i * part, part, PROT_READ | PROT_WRITE) == 0);
        bytes[i * part] = 'a';
    }
    fork_point();
    for (size_t i = 0; i < 3; i++)
        CHECK(bytes[i * part] == 'a' && bytes[i * part + PAGE] == 0);
}

/* As large as a sanitizer's shadow memory. */
static void a_vast_sparse_mapping_is_whole(void)
{
    size_t size = (size_t)16 << 40, stride = size / 7;
    char *bytes =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(bytes != MAP_FAILED);
    for (size_t at = 0; at < size; at += stride)
        bytes[at] = 'a';
    fork_point();
    for (size_t at = 0; at < size; at += stride)
        CHECK(bytes[at] == 'a');
}

static void only_the_mapping_from_before_a_seal_can_write(void)
{
    int fd = memfd_create("sealed", MFD_ALLOW_SEALING);
    CHECK(ftruncate(fd, PAGE) == 0);
    char *before = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(before != MAP_FAILED && fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SEAL) == 0);
    char *after = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0);
    fork_point();
    *before = 'a';
    CHECK(*(volatile char *)after == 'a' && fcntl(fd, F_GET_SEALS) & F_SEAL_SEAL);
    CHECK(mprotect(after, PAGE, PROT_READ | PROT_WRITE) < 0 && pwrite(fd, "b", 1, 0) < 0);
}

enum change {
    NONE,
    WRITTEN,
    ZEROED,
    DISCARDED,
    PROTECTED,
    UNMAPPED,
    CHANGES
};
#define WORKERS (2 * CHANGES)

static bool has_only_change(const char *bytes, size_t size, enum change change)
{
    if (change == UNMAPPED)
        return msync((void *)bytes, size, MS_ASYNC) < 0;
    int zeros_fd = open("/dev/zero", O_RDONLY);
    bool is_whole = is_filled(bytes, PAGE,
                              change == WRITTEN                       ? 'w'
                              : change == NONE || change == PROTECTED ? 'x'
                                                                      : 0) &&
                    is_filled(bytes + PAGE, size - PAGE, 'x');
    return is_whole && (read(zeros_fd, (void *)bytes, size) < 0) == (change == PROTECTED);
}

static _Noreturn void work(char *bytes, size_t size, enum change change, int go_fd)
{
    if (change == WRITTEN || change == ZEROED)
        memset(bytes, change == WRITTEN ? 'w' : 0, PAGE);
    CHECK(change != DISCARDED || madvise(bytes, PAGE, MADV_DONTNEED) == 0);
    CHECK(change != PROTECTED || mprotect(bytes, size, PROT_READ) == 0);
    CHECK(change != UNMAPPED || munmap(bytes, size) == 0);
    CHECK(gives(go_fd, ""));
    pid_t later = fork();
    CHECK(later == 0 || exits_well(later));
    _exit(!has_only_change(bytes, size, change));
}

/* Each check overwrites the memory, which no other process may notice. */
static void check_workers(size_t size)
{
    char *bytes = map_filled(size + 2 * PAGE, MAP_PRIVATE, 'x') + PAGE;
    int go[2];
    CHECK(mprotect(bytes - PAGE, PAGE, PROT_NONE) == 0 && mprotect(bytes + size, PAGE, PROT_NONE) == 0);
    CHECK(pipe(go) == 0);
    pid_t workers[WORKERS];
    for (int i = 0; i < WORKERS; i++) {
        if ((workers[i] = fork()) == 0 && close(go[1]) == 0)
            work(bytes, size, i % CHANGES, go[0]);
        await_state(workers[i], 'S');
    }
    fork_point();
    CHECK(close(go[1]) == 0);
    for (int i = 0; i < WORKERS; i++)
        CHECK(exits_well(workers[i]));
    CHECK(has_only_change(bytes, size, NONE));
}

static void small_forks_keep_their_differences(void)
{
    check_workers(4 * PAGE);
}

static void large_forks_keep_their_differences(void)
{
    check_workers(1024 * PAGE);
}

SCENARIOS(SCENARIO(small_forks_keep_their_differences), SCENARIO(large_forks_keep_their_differences),
          SCENARIO(only_the_mapping_from_before_a_seal_can_write), SCENARIO(discarded_pages_are_zero),
          SCENARIO(discarded_file_pages_are_the_files), SCENARIO(mappings_grow_and_move),
          SCENARIO(discarding_and_growing_survive_a_signal_storm), SCENARIO(the_stack_and_the_heap_grow),
          SCENARIO(protections_and_hidden_contents_stay), SCENARIO(fork_advice_stays),
          SCENARIO(locked_memory_stays_locked), SCENARIO(large_memory_is_whole),
          SCENARIO(shared_memory_is_shared_within_a_sandbox_only),
          SCENARIO(shared_file_mappings_reach_the_file), SCENARIO(the_clocks_in_the_vdso_work),
          SCENARIO(allocations_that_add_up_to_more_than_the_host_has_stay),
          SCENARIO(a_vast_sparse_mapping_is_whole))
