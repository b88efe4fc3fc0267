/* The activities of busy.c that move data about. */
#pragma once

#include "busy.h"

#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

#define TRANSFER_BYTES (128 * PAGE)
#define MAX_PIECE_BYTES (24 * PAGE)

/* Sends a stream from a child in pieces of random sizes. Packets must also keep those sizes. */
static void transfer(const int ends[2], bool packets)
{
    static uint8_t piece[MAX_PIECE_BYTES];
    uint64_t key = random_key();
    size_t position = 0;
    pid_t writer = checked_fork();
    while (position < TRANSFER_BYTES) {
        size_t size = 1 + mix(key ^ position) % (packets ? PAGE : MAX_PIECE_BYTES);
        if (size > TRANSFER_BYTES - position)
            size = TRANSFER_BYTES - position;
        if (writer == 0)
            fill(piece, size, key, position);
        ssize_t moved = writer == 0 ? write(ends[1], piece, size) : read(ends[0], piece, PAGE);
        CHECK(packets ? moved == (ssize_t)size : moved > 0);
        CHECK(writer == 0 || matches(piece, (size_t)moved, key, position));
        position += (size_t)moved;
    }
    if (writer == 0)
        _exit(0);
    CHECK(exits_well(writer) && position == TRANSFER_BYTES);
    CHECK(fcntl(ends[0], F_SETFL, O_NONBLOCK) == 0 && read(ends[0], piece, 1) < 0 && errno == EAGAIN);
    CHECK(close(ends[0]) == 0 && close(ends[1]) == 0);
}

static void pipes(void)
{
    int ends[2];
    CHECK(pipe(ends) == 0);
    transfer(ends, false);
}

static void socket_pairs(void)
{
    int ends[2], type = (int[]){SOCK_STREAM, SOCK_DGRAM, SOCK_SEQPACKET}[random_below(3)];
    CHECK(socketpair(AF_UNIX, type, 0, ends) == 0);
    transfer(ends, type != SOCK_STREAM);
}

/* A connection's whole life: waiting to be accepted, carrying data, half closed and closed. */
static void tcp(void)
{
    static int listener;
    struct sockaddr_in address = {AF_INET, htons(8000), {htonl(INADDR_LOOPBACK)}, {0}};
    if (!listener) {
        listener = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(bind(listener, (void *)&address, sizeof address) == 0 && listen(listener, 4) == 0);
    }
    int client = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(client, (void *)&address, sizeof address) == 0);
    put(client, "request");
    CHECK(shutdown(client, SHUT_WR) == 0);
    usleep((useconds_t)random_below(300));
    int served = accept(listener, NULL, NULL);
    CHECK(gives(served, "request") && gives(served, ""));
    transfer((int[]){client, served}, false);
}

/* An edge that is lost stalls the loop. */
static void events(void)
{
    int poller = epoll_create1(0), counter = eventfd(0, EFD_NONBLOCK);
    int timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK);
    CHECK(epoll_ctl(poller, EPOLL_CTL_ADD, counter,
                    &(struct epoll_event){EPOLLIN | EPOLLET, {.fd = counter}}) == 0);
    CHECK(epoll_ctl(poller, EPOLL_CTL_ADD, timer,
                    &(struct epoll_event){EPOLLIN | EPOLLONESHOT, {.fd = timer}}) == 0);
    CHECK(timerfd_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1 + (long)random_below(500000)},
                          NULL) == 0);
    pid_t pid = checked_fork();
    if (pid == 0) {
        for (int i = 0; i < 100; i++)
            CHECK(eventfd_write(counter, 1) == 0);
        _exit(0);
    }
    uint64_t counted = 0, expired = 0;
    while (counted < 100 || !expired) {
        struct epoll_event event;
        uint64_t value = 0;
        CHECK(epoll_wait(poller, &event, 1, -1) == 1);
        CHECK(read(event.data.fd, &value, sizeof value) == sizeof value || event.data.fd == counter);
        *(event.data.fd == counter ? &counted : &expired) += value;
    }
    CHECK(exits_well(pid) && counted == 100 && expired == 1);
    CHECK(close(poller) == 0 && close(counter) == 0 && close(timer) == 0);
}

/* So many and so quick that a capture finds some just past their deadline. None may stop. */
static void timers(void)
{
    int fds[200];
    for (size_t i = 0; i < COUNT(fds); i++) {
        struct timespec first = {.tv_nsec = 1 + (long)random_below(10000000)};
        struct timespec interval = {.tv_nsec = i % 2 ? 0 : 1 + (long)random_below(100000)};
        fds[i] = timerfd_create(CLOCK_MONOTONIC, 0);
        CHECK(timerfd_settime(fds[i], 0, &(struct itimerspec){interval, first}, NULL) == 0);
    }
    usleep(5000);
    for (size_t i = 0; i < COUNT(fds); i++) {
        uint64_t ticks;
        CHECK(read(fds[i], &ticks, sizeof ticks) == sizeof ticks);
        CHECK(i % 2 ? ticks == 1 : read(fds[i], &ticks, sizeof ticks) == sizeof ticks);
        CHECK(close(fds[i]) == 0);
    }
}

/* Two processes count in one file, which only the lock keeps them from doing at once. */
static void locks(void)
{
    const off_t turns = 10;
    bool whole_file = random_below(2);
    pid_t pid = checked_fork();
    int fd = open("counted", O_RDWR | O_CREAT, 0600);
    for (off_t i = 0; i < turns; i++) {
        CHECK((whole_file ? flock(fd, LOCK_EX) : lockf(fd, F_LOCK, 0)) == 0);
        struct stat status;
        CHECK(fstat(fd, &status) == 0 && usleep(10) == 0 && ftruncate(fd, status.st_size + 1) == 0);
        CHECK((whole_file ? flock(fd, LOCK_UN) : lockf(fd, F_ULOCK, 0)) == 0);
    }
    if (pid == 0)
        _exit(0);
    CHECK(exits_well(pid) && lseek(fd, 0, SEEK_END) == 2 * turns && ftruncate(fd, 0) == 0 && close(fd) == 0);
}

#define FILE_BYTES (3 * PAGE)

static bool file_matches(int fd, uint64_t key)
{
    static uint8_t bytes[FILE_BYTES + 1];
    return pread(fd, bytes, sizeof bytes, 0) == FILE_BYTES && matches(bytes, FILE_BYTES, key, 0);
}

static void write_in_pieces(int fd, uint64_t key)
{
    uint8_t piece[FILE_BYTES / 12];
    for (size_t position = 0; position < FILE_BYTES; position += sizeof piece) {
        fill(piece, sizeof piece, key, position);
        CHECK(write(fd, piece, sizeof piece) == sizeof piece);
    }
}

/* The files outlast a round, so that some of those changed here were written by an ancestor. */
static void files(void)
{
    static uint64_t keys[64]; /* 0 where there is no file */
    size_t slot = random_below(COUNT(keys));
    uint64_t key = random_key() | 1;
    char name[32];
    snprintf(name, sizeof name, "file-%zu", slot);
    int fd = open(name, O_RDWR);
    CHECK(keys[slot] ? file_matches(fd, keys[slot]) : fd < 0 && errno == ENOENT);

    size_t way = fd < 0 ? 0 : random_below(4);
    if (way == 0) {
        int draft = open("draft", O_WRONLY | O_CREAT | O_EXCL | O_APPEND, 0600);
        write_in_pieces(draft, key);
        CHECK(rename("draft", name) == 0 && close(draft) == 0);
        CHECK(fd < 0 || file_matches(fd, keys[slot]));
    } else if (way == 1) {
        CHECK(ftruncate(fd, 0) == 0);
        write_in_pieces(fd, key);
    } else if (way == 2) {
        uint8_t *bytes = mmap(NULL, FILE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        CHECK(bytes != MAP_FAILED);
        fill(bytes, FILE_BYTES, key, 0);
        CHECK(munmap(bytes, FILE_BYTES) == 0);
    } else {
        CHECK(unlink(name) == 0);
        write_in_pieces(fd, key);
        CHECK(file_matches(fd, key));
        key = 0;
    }
    CHECK(fd < 0 || close(fd) == 0);
    keys[slot] = key;
}

/* As an allocator does: regions come, grow, move, are given back to the kernel and go. */
static void memory(void)
{
    static struct region {
        uint8_t *bytes;
        size_t size;
        uint64_t key;
    } regions[32];
    struct region *region = &regions[random_below(COUNT(regions))];
    size_t size = (1 + random_below(32)) * PAGE, way = region->bytes ? random_below(4) : 0;
    CHECK(matches(region->bytes, region->size, region->key, 0));

    if (way == 0) {
        CHECK(!region->bytes || munmap(region->bytes, region->size) == 0);
        *region = (struct region){(uint8_t *)map_filled(size, MAP_PRIVATE, 0), size, 0};
    } else if (way == 1) {
        region->bytes = mremap(region->bytes, region->size, size, MREMAP_MAYMOVE);
        CHECK(region->bytes != MAP_FAILED);
        CHECK(matches(region->bytes, size < region->size ? size : region->size, region->key, 0));
        CHECK(size <= region->size ||
              is_filled((char *)region->bytes + region->size, size - region->size, 0));
        region->size = size;
    } else if (way == 2) {
        CHECK(madvise(region->bytes, region->size, MADV_DONTNEED) == 0);
        CHECK(is_filled((char *)region->bytes, region->size, 0));
    } else {
        CHECK(mprotect(region->bytes, region->size, PROT_NONE) == 0 && usleep(50) == 0);
        CHECK(mprotect(region->bytes, region->size, PROT_READ | PROT_WRITE) == 0);
        return;
    }
    region->key = random_key();
    fill(region->bytes, region->size, region->key, 0);
}

/* A child counts in shared and in private memory at once, which must be captured at the same instant. */
static void shared_memory(void)
{
    volatile uint32_t *shared = (void *)map_filled(16 * PAGE, MAP_SHARED, 0);
    const size_t words = 16 * PAGE / sizeof *shared;
    const uint32_t passes = 20;
    pid_t pid = checked_fork();
    if (pid == 0) {
        for (uint32_t pass = 0; pass < passes; pass++)
            for (size_t i = 0; i < words; i++)
                CHECK(shared[i]++ == pass);
        _exit(0);
    }
    CHECK(exits_well(pid));
    for (size_t i = 0; i < words; i++)
        CHECK(shared[i] == passes);
    CHECK(munmap((void *)shared, 16 * PAGE) == 0);
}
