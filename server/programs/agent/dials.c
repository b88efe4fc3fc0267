/* Connections to the sandbox's own servers, and from its clients of the local ports. They are not in the
 * table, so a child's agent does not hold them.
 *
 * CONNECTING -> OPEN -> FLUSHING
 * FLUSHING: the exchange is over. What is left is written, and input is discarded. */
#include "programs/agent/agent.h"

#include "coppice/memory.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#define READ_BYTES (128 * KIB)
/* 127.255.255.254: only a server that listens on every address is there. */
#define INADDR_NOT_LOCALHOST 0x7ffffffe

struct dial {
    struct exchange exchange;
    struct watch watch;
    uint16_t port;
    in_addr_t address;
    int family;
    enum {
        CONNECTING,
        OPEN,
        FLUSHING
    } state;
    size_t credit_bytes;
    struct buffer unwritten;
};

static struct exchanges dials = NO_EXCHANGES(dials);

static void drop(struct dial *dial)
{
    watch_close(&dial->watch);
    exchanges_remove(&dials, &dial->exchange);
    buffer_free(&dial->unwritten);
    free(dial);
}

static void fail(struct dial *dial, int code)
{
    struct error err;
    error_describe(&err, code, "port %u: %s", dial->port, strerror(code));
    if (dial->state != FLUSHING)
        send_failure(dial->exchange.id, &err);
    drop(dial);
}

static void settle(struct dial *dial)
{
    bool writes = dial->state == CONNECTING || dial->unwritten.length;
    bool reads = dial->state == FLUSHING || (dial->state == OPEN && dial->credit_bytes);
    if (dial->state == FLUSHING && !writes)
        drop(dial);
    else
        watch_set(&dial->watch, (reads ? EPOLLIN : 0) | (writes ? EPOLLOUT : 0));
}

static bool start_connecting(struct dial *dial, int family)
{
    struct sockaddr_in v4 = {AF_INET, htons(dial->port), {htonl(dial->address)}, {0}};
    struct sockaddr_in6 v6 = {AF_INET6, htons(dial->port), .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    watch_close(&dial->watch);
    dial->family = family;
    int fd = dial->watch.fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) < 0)
        return false;
    int r = family == AF_INET ? connect(fd, (struct sockaddr *)&v4, sizeof v4)
                              : connect(fd, (struct sockaddr *)&v6, sizeof v6);
    return r == 0 || errno == EINPROGRESS;
}

/* A server that is told to listen on "localhost" may take only ::1. */
static void on_not_connected(struct dial *dial, int code)
{
    if (code == ECONNREFUSED && dial->family == AF_INET && dial->address == INADDR_LOOPBACK &&
        start_connecting(dial, AF_INET6))
        settle(dial);
    else
        fail(dial, code);
}

static int connecting_error(const struct dial *dial)
{
    int code = 0;
    struct sockaddr_in6 own = {0}; /* the port is at the same place in both families */
    if (getsockopt(dial->watch.fd, SOL_SOCKET, SO_ERROR, &code, &(socklen_t){sizeof code}) < 0 ||
        getsockname(dial->watch.fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) < 0)
        return errno;
    /* Given a closed port as its own, a socket connects to itself. */
    return !code && ntohs(own.sin6_port) == dial->port ? ECONNREFUSED : code;
}

static void write_some(struct dial *dial)
{
    if (dial->state == CONNECTING || !dial->unwritten.length)
        return;
    ssize_t length = send(dial->watch.fd, dial->unwritten.data, dial->unwritten.length, MSG_NOSIGNAL);
    if (length < 0 && errno == EAGAIN)
        return;
    /* A server may answer and close without reading everything, and its answer is still wanted. */
    size_t done = length < 0 ? dial->unwritten.length : (size_t)length;
    buffer_consume(&dial->unwritten, done);
    if (!dial->unwritten.length)
        buffer_free(&dial->unwritten);
    if (dial->state == OPEN)
        send_number(WIRE_WRITTEN, dial->exchange.id, done);
}

/* False if that was the end of it. */
static bool read_some(struct dial *dial)
{
    size_t wanted = dial->state == OPEN && dial->credit_bytes < READ_BYTES ? dial->credit_bytes : READ_BYTES;
    size_t frame = wire_begin(&outgoing, WIRE_DATA, dial->exchange.id);
    ssize_t length = read(dial->watch.fd, buffer_reserve(&outgoing, wanted), wanted);
    if (length >= 0 && dial->state == OPEN) {
        buffer_commit(&outgoing, (size_t)length);
        wire_end(&outgoing, frame);
        dial->credit_bytes -= (size_t)length;
    } else {
        outgoing.length = frame;
    }

    if (length > 0 || (length < 0 && errno == EAGAIN))
        return true;
    if (length < 0)
        fail(dial, errno);
    else
        drop(dial);
    return false;
}

static void on_ready(struct watch *watch, uint32_t events)
{
    struct dial *dial = container_of(watch, struct dial, watch);
    if (dial->state == CONNECTING) {
        int code = connecting_error(dial);
        if (code) {
            on_not_connected(dial, code);
            return;
        }
        dial->state = OPEN;
        send_reply(dial->exchange.id);
    }
    if (watch->events & EPOLLIN && events & ~(uint32_t)EPOLLOUT && !read_some(dial))
        return;
    write_some(dial);
    settle(dial);
}

/* A server that never reads would keep a flushing connection for ever, so those give way. */
static bool make_room(void)
{
    list_for_each (struct dial, dial, &dials.list, exchange.link)
        if (dials.count >= WIRE_MAX_DIALS && dial->state == FLUSHING)
            drop(dial);
    return dials.count < WIRE_MAX_DIALS;
}

/* NULL if it has sent a failure. */
static struct dial *new_dial(uint64_t id)
{
    if (!make_room()) {
        struct error err;
        error_describe(&err, EAGAIN, "%d connections to the sandbox's ports are already open",
                       WIRE_MAX_DIALS);
        send_failure(id, &err);
        return NULL;
    }
    struct dial *dial = xcalloc(1, sizeof *dial);
    *dial = (struct dial){.watch = {.fd = -1, .on_ready = on_ready}, .credit_bytes = WIRE_DIAL_WINDOW_BYTES};
    exchanges_add(&dials, &dial->exchange, id);
    return dial;
}

bool dials_adopt(uint64_t id, int fd)
{
    struct dial *dial = new_dial(id);
    if (!dial) {
        close(fd);
        return false;
    }
    dial->watch.fd = fd;
    dial->state = OPEN;
    watch_set(&dial->watch, EPOLLIN);
    return true;
}

void dials_open(struct wire_frame *frame)
{
    uint64_t port = wire_get_number(&frame->payload, WIRE_DIAL_NOT_LOCALHOST + UINT16_MAX);
    require(wire_is_complete(&frame->payload));
    struct dial *dial = new_dial(frame->id);
    if (!dial)
        return;
    dial->port = (uint16_t)port;
    dial->address = port & WIRE_DIAL_NOT_LOCALHOST ? INADDR_NOT_LOCALHOST : INADDR_LOOPBACK;
    if (start_connecting(dial, AF_INET))
        settle(dial);
    else
        on_not_connected(dial, errno);
}

void dials_send(struct wire_frame *frame)
{
    struct dial *dial = exchanges_find(&dials, frame->id);
    if (!dial)
        return;
    buffer_append(&dial->unwritten, frame->payload.next, frame->payload.left);
    write_some(dial);
    settle(dial);
}

void dials_credit(struct wire_frame *frame)
{
    struct dial *dial = exchanges_find(&dials, frame->id);
    if (!dial)
        return;
    dial->credit_bytes += wire_get_number(&frame->payload, WIRE_DIAL_WINDOW_BYTES);
    settle(dial);
}

void dials_hang_up(struct wire_frame *frame)
{
    struct dial *dial = exchanges_find(&dials, frame->id);
    if (!dial)
        return;
    if (!wire_get_number(&frame->payload, 1) || dial->state == CONNECTING)
        buffer_free(&dial->unwritten);
    dial->state = FLUSHING;
    settle(dial);
}

/* A server must not take a request that was cut short for one that has ended. */
void dials_reset_on_close(void)
{
    list_for_each (struct dial, dial, &dials.list, exchange.link)
        setsockopt(dial->watch.fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                   sizeof(struct linger));
}

void dials_drop_all(void)
{
    dials_reset_on_close();
    list_for_each (struct dial, dial, &dials.list, exchange.link)
        drop(dial);
}
