/* The threads that take one mount's requests.
 *
 * Waking a thread costs more than most requests do. So one thread listens, and others join only while
 * requests queue up, or while it is held up. A watchdog looks for that as long as there is work. While a
 * single sandbox is asking, the listener keeps looking for a moment before it sleeps, and does so on the
 * caller's processor: see following.c. With several, the processors are better left to them. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "programs/files/daemon.h"

#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/sysinfo.h>
#include <sys/uio.h>

#define SPIN_US 60
#define SPIN_AFTER_REQUESTS 32 /* in a row from one volume; more than a restore makes */
#define FOLLOW_AGAIN_EVERY 64  /* requests */
#define MAX_FOLLOW_AFTER 4096
#define FOLLOWING_WORKS_AFTER 256 /* requests without a rescue */
#define BULK_BYTES (32 * KIB)     /* the next write as large as this takes longer to come */
#define QUEUED_WITHIN_US 2        /* a request that comes this soon was waiting */
#define WATCH_INTERVAL_US 1000
#define REST_LIMIT_S 5
#define MAX_HELD_UP_THREADS 256
/* The kernel insists on room for a write and its headers. */
#define REQUEST_BYTES (MAX_TRANSFER_BYTES + 8 * KIB)

struct connection {
    int fd;
    handler *serve_request;
    unsigned processors;
    pthread_mutex_t lock;
    pthread_cond_t called, work_began;
    unsigned listening, working, resting;
    unsigned calls;         /* for a resting thread to listen, not yet heard */
    _Atomic uint64_t taken; /* requests */
    struct follower follower;
    _Atomic bool was_rescued;
    _Atomic uint64_t
        follow_after; /* requests in a row from one volume; it doubles whenever following starves */
    bool watchdog_sleeps, has_ended;
};

static atomic_uint open_count;

unsigned connections_open(void)
{
    return open_count;
}

void answer_send(struct caller caller, int result, const void *bytes, size_t size)
{
    size = result < 0 ? 0 : size;
    struct fuse_out_header header = {(uint32_t)(sizeof header + size), result, caller.unique};
    /* It fails only if nobody waits for it any more. */
    (void)!writev(caller.fd, (struct iovec[]){{&header, sizeof header}, {(void *)bytes, size}}, 2);
}

static void *serve(void *opaque);

/* With the lock. */
static void ensure_listener(struct connection *connection)
{
    if (connection->listening)
        return;
    connection->listening++;
    if (!connection->resting) {
        start_thread(serve, connection);
        return;
    }
    connection->resting--;
    connection->calls++;
    pthread_cond_signal(&connection->called);
}

void connection_hand_over(struct connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    ensure_listener(connection);
    pthread_mutex_unlock(&connection->lock);
}

void drop_cached_pages(struct request *request, uint64_t inode, uint64_t offset, uint64_t size)
{
    struct fuse_notify_inval_inode_out range = {node_id(request->served, inode), (int64_t)offset,
                                                (int64_t)size};
    connection_hand_over(request->connection);
    pthread_mutex_unlock(&request->served->lock);
    answer_send((struct caller){.fd = request->caller.fd}, FUSE_NOTIFY_INVAL_INODE, &range, sizeof range);
    pthread_mutex_lock(&request->served->lock);
}

static bool is_readable(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) != 0;
}

static bool spin_until_readable(int fd)
{
    for (int64_t until_us = monotonic_us() + SPIN_US; !is_readable(fd); sched_yield())
        if (monotonic_us() >= until_us)
            return false;
    return true;
}

/* Returns 0 once the mount is gone. */
static size_t receive(struct connection *connection, char *bytes, bool spins, bool *ret_was_queued)
{
    int64_t since_us = monotonic_us();
    if (!spins || !spin_until_readable(connection->fd))
        stop_following(&connection->follower);
    ssize_t size;
    while ((size = read(connection->fd, bytes, REQUEST_BYTES - 1)) < 0 && errno != ENODEV)
        continue;
    *ret_was_queued = monotonic_us() - since_us <= QUEUED_WITHIN_US;
    return size < 0 ? 0 : (size_t)size;
}

/* A caller that gets its answer may ask again before this thread looks, so one such request is no queue. */
static void begin_work(struct connection *connection, uint64_t queued_in_a_row)
{
    pthread_mutex_lock(&connection->lock);
    connection->listening--;
    connection->working++;
    connection->taken++;
    if (queued_in_a_row > 2 && connection->working < connection->processors / 2)
        ensure_listener(connection);
    if (connection->watchdog_sleeps) {
        connection->watchdog_sleeps = false;
        pthread_cond_signal(&connection->work_began);
    }
    pthread_mutex_unlock(&connection->lock);
}

/* Returns whether this thread is to listen again. */
static bool end_work(struct connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    connection->working--;
    bool listens = !connection->listening;
    connection->listening += listens;
    if (!listens) {
        stop_following(&connection->follower);
        struct timespec until = {.tv_sec = monotonic_us() / 1000000 + REST_LIMIT_S};
        connection->resting++;
        while (!connection->calls &&
               pthread_cond_clockwait(&connection->called, &connection->lock, CLOCK_MONOTONIC, &until) == 0)
            continue;
        listens = connection->calls;
        connection->calls -= listens;
        connection->resting -= !listens;
    }
    pthread_mutex_unlock(&connection->lock);
    return listens;
}

/* A mount that ends under a live server was aborted, and the daemon then exits as if that had hung up. */
static void note_end(struct connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    shutdown(FILES_SERVER_FD, SHUT_RD);
    open_count -= !connection->has_ended;
    connection->has_ended = true;
    pthread_mutex_unlock(&connection->lock);
}

/* Returns the new count of requests in a row. */
static uint64_t keep_up_with(struct connection *connection, pid_t caller, uint64_t in_a_row)
{
    if (atomic_exchange(&connection->was_rescued, false)) {
        stop_following(&connection->follower);
        return MIN(in_a_row, SPIN_AFTER_REQUESTS);
    }
    if (in_a_row > connection->follow_after + FOLLOWING_WORKS_AFTER)
        connection->follow_after = SPIN_AFTER_REQUESTS;
    if (in_a_row > connection->follow_after && in_a_row % FOLLOW_AGAIN_EVERY == SPIN_AFTER_REQUESTS + 1)
        follow_caller(&connection->follower, caller);
    return in_a_row;
}

static void *serve(void *opaque)
{
    struct connection *connection = opaque;
    const size_t room = REQUEST_BYTES + MAX_TRANSFER_BYTES;
    char *bytes = mmap(NULL, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        abort();
    const struct fuse_in_header *header = (const void *)bytes;
    uint64_t queued_in_a_row = 0, volume = 0, from_volume = 0;
    do {
        bool was_queued;
        size_t size = receive(connection, bytes, from_volume >= SPIN_AFTER_REQUESTS, &was_queued);
        if (!size) {
            note_end(connection);
            break;
        }
        queued_in_a_row = was_queued ? queued_in_a_row + 1 : 0;
        from_volume = header->nodeid >> INODE_BITS == volume && size < BULK_BYTES ? from_volume + 1 : 0;
        volume = header->nodeid >> INODE_BITS;
        begin_work(connection, queued_in_a_row);
        from_volume = keep_up_with(connection, (pid_t)header->pid, from_volume);
        bytes[size] = '\0';
        struct request request = {.connection = connection,
                                  .caller = {connection->fd, header->unique},
                                  .header = header,
                                  .body = bytes + sizeof *header,
                                  .body_size = size - sizeof *header,
                                  .answer = bytes + REQUEST_BYTES};
        int r = connection->serve_request(&request);
        if (r != NO_ANSWER)
            answer_send(request.caller, r, request.answer, request.answer_size);
    } while (end_work(connection));
    munmap(bytes, room);
    return NULL;
}

static void rescue_follower(struct connection *connection)
{
    if (is_readable(connection->fd) && !connection->was_rescued)
        connection->follow_after = MIN(2 * connection->follow_after, MAX_FOLLOW_AFTER);
    connection->was_rescued = true;
    follower_rescue(&connection->follower);
}

static void *watch(void *opaque)
{
    struct connection *connection = opaque;
    for (uint64_t seen = 0;; usleep(WATCH_INTERVAL_US)) {
        if (connection->taken == seen && connection->follower.tid)
            rescue_follower(connection);
        /* A follower that starves may hold the lock. */
        if (pthread_mutex_trylock(&connection->lock) != 0) {
            seen = connection->taken;
            continue;
        }
        if (connection->taken == seen && connection->working < MAX_HELD_UP_THREADS) {
            ensure_listener(connection);
            connection->watchdog_sleeps = connection->listening && !connection->follower.tid;
        }
        while (connection->watchdog_sleeps)
            pthread_cond_wait(&connection->work_began, &connection->lock);
        seen = connection->taken;
        pthread_mutex_unlock(&connection->lock);
    }
    return NULL;
}

void connection_start(int fd, handler *serve_request)
{
    struct connection *connection = xcalloc(1, sizeof *connection);
    *connection = (struct connection){.fd = fd,
                                      .serve_request = serve_request,
                                      .follow_after = SPIN_AFTER_REQUESTS,
                                      .processors = (unsigned)get_nprocs(),
                                      .lock = PTHREAD_MUTEX_INITIALIZER,
                                      .called = PTHREAD_COND_INITIALIZER,
                                      .work_began = PTHREAD_COND_INITIALIZER};
    open_count++;
    start_thread(watch, connection);
}
