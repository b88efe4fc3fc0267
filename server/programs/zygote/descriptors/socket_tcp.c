/* A connection is made through a listener of its own, between the addresses that it had. */
#include "programs/zygote/descriptors/sockets.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>

/* What a new connection takes without help. */
#define SMALL_QUEUE_BYTES (32 * KIB)
#define SPARE_BYTES (128 * KIB)
/* No listener exists yet when a refusal is replayed, and no client is given this port. */
#define CLOSED_PORT 1

static size_t unread_bytes(const struct state *state, struct range messages)
{
    size_t bytes = 0;
    range_for_each (message, state->messages, messages)
        bytes += message->bytes.size;
    return bytes;
}

/* The sizes that a new socket's buffer starts with and may grow to: a setting of the sandbox's own network
 * namespace. It is the only way past the host's limit on SO_SNDBUF, which a tuned buffer may well exceed. */
struct tuning {
    int fd;
    char usual[64];
};

static void tuning_end(struct tuning *tuning)
{
    if (tuning->fd >= 0)
        (void)!pwrite(tuning->fd, tuning->usual, strlen(tuning->usual), 0);
    close_fd(&tuning->fd);
}

static int tuning_begin(struct tuning *tuning, const char *path, size_t bytes, bool may_exceed)
{
    /* The copy lacks the mount that makes /proc/sys read-only. */
    scoped_fd int proc = open_tree(AT_FDCWD, "/proc", OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    if (proc < 0 || (tuning->fd = openat(proc, path, O_RDWR | O_CLOEXEC)) < 0 ||
        read(tuning->fd, tuning->usual, sizeof tuning->usual - 1) < 0)
        return -1;
    char *next = tuning->usual, text[64];
    size_t least = strtoul(next, &next, 10), initial = strtoul(next, &next, 10);
    size_t most = strtoul(next, &next, 10);
    bytes = bytes < initial ? initial : bytes > most && !may_exceed ? most : bytes;
    int length = snprintf(text, sizeof text, "%zu %zu %zu", least, bytes, bytes > most ? bytes : most);
    return pwrite(tuning->fd, text, (size_t)length, 0) < 0 ? -1 : 0;
}

/* A socket that can hold all that it is to send, whatever the other end takes, and all that it had received.
 * While its peer lives, it gets no more room than the kernel would give it, lest each generation hold more.
 */
static int open_end(const struct zygote *zygote, const struct saved_socket *end, struct range outgoing)
{
    const struct state *state = &zygote->state;
    size_t to_send = unread_bytes(state, outgoing);
    size_t arrived = unread_bytes(state, (struct range){end->unread.first, end->unread.count ? 1 : 0});
    scoped(tuning_end) struct tuning sending = {.fd = -1}, receiving = {.fd = -1};
    if ((to_send > SMALL_QUEUE_BYTES &&
         tuning_begin(&sending, "sys/net/ipv4/tcp_wmem", 2 * to_send + SPARE_BYTES, true) < 0) ||
        (arrived > SMALL_QUEUE_BYTES &&
         tuning_begin(&receiving, "sys/net/ipv4/tcp_rmem", arrived + arrived / 8 + SPARE_BYTES,
                      end->peer == NO_ROW) < 0))
        return -1;
    return socket_open(zygote, end);
}

static int send_stream(const struct zygote *zygote, int fd, const struct saved_socket *sender,
                       struct range outgoing)
{
    size_t bytes = unread_bytes(&zygote->state, outgoing);
    if (!bytes)
        return 0;
    struct buffer_size size = buffer_size_get(fd, SO_SNDBUF);
    if (bytes <= SMALL_QUEUE_BYTES)
        buffer_size_widen(fd, SO_SNDBUF);
    else if (sender->send_buffer_bytes)
        size.bytes = (int)sender->send_buffer_bytes;
    return socket_send_messages(zygote, fd, outgoing) < 0 ? -1 : buffer_size_set(fd, size);
}

static struct saved_socket stand_in_for_peer(const struct saved_socket *socket)
{
    return (struct saved_socket){.family = socket->family,
                                 .type = SOCK_STREAM,
                                 .protocol = IPPROTO_TCP,
                                 .address = socket->peer_address,
                                 .peer_address = socket->address};
}

/* The loopback address that a socket bound to `span` can reach. */
static struct address loopback_like(const struct zygote *zygote, struct span span, in_port_t port)
{
    struct address address = address_load(&zygote->state, span);
    address.v4.sin_port = port; /* at the same place for IPv6 */
    if (address.any.sa_family == AF_INET)
        address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    else if (IN6_IS_ADDR_V4MAPPED(&address.v6.sin6_addr))
        address.v6.sin6_addr.s6_addr32[3] = htonl(INADDR_LOOPBACK);
    else
        address.v6.sin6_addr = in6addr_loopback;
    return address;
}

/* Connects two new sockets, of which *server then is the accepted one. */
static int join(int client, const struct address *client_address, int *server, struct address *target)
{
    /* Without this the kernel would compare the listener with every connection that has its port. */
    int reuses_port = int_option(*server, SOL_SOCKET, SO_REUSEPORT);
    if (set_int_option(*server, SOL_SOCKET, SO_REUSEPORT, 1) < 0 ||
        bind(*server, &target->any, target->size) < 0 || listen(*server, 1) < 0 ||
        bind(client, &client_address->any, client_address->size) < 0)
        return -1;
    /* The two may be of different families, and the listener's port may have been the kernel's choice. */
    struct address bound = {.size = sizeof bound.room}, route = *client_address;
    if (getsockname(*server, &bound.any, &bound.size) < 0)
        return -1;
    struct endpoint endpoint = endpoint_of(&bound);
    route.v4.sin_port = endpoint.port;
    if (route.any.sa_family == AF_INET)
        route.v4.sin_addr.s_addr = endpoint.ip.s6_addr32[3];
    else
        route.v6.sin6_addr = endpoint.ip;
    if ((connect(client, &route.any, route.size) < 0 && errno != EINPROGRESS) ||
        socket_await(*server, POLLIN) < 0)
        return -1;
    scoped_fd int listener = take_fd(server);
    *server = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    return *server < 0 ? -1 : set_int_option(*server, SOL_SOCKET, SO_REUSEPORT, reuses_port);
}

/* The kernel lets one call of connect succeed after the handshake. Unless the program is due to make it, it
 * is made here. */
static void finish_connecting(const struct zygote *zygote, int fd, const struct saved_socket *client)
{
    if (!(client->flags & SOCKET_JUST_OPENED))
        socket_connect(zygote, fd, client->peer_address);
}

static int take_error(int fd, const struct saved_socket *socket)
{
    if (socket_await(fd, POLLERR) < 0)
        return -1;
    if (socket->flags & SOCKET_ERROR_FETCHED)
        int_option(fd, SOL_SOCKET, SO_ERROR);
    return 0;
}

/* A reset discards what its sender still holds, so all must have arrived first. */
static int reset(const struct zygote *zygote, int fd, const struct saved_socket *socket, int *stand_in)
{
    size_t bytes = unread_bytes(&zygote->state, socket->unread);
    if (bytes > SMALL_QUEUE_BYTES && (set_int_option(fd, SOL_SOCKET, SO_RCVLOWAT, (int)bytes) < 0 ||
                                      set_int_option(fd, SOL_SOCKET, SO_RCVLOWAT, 1) < 0))
        return -1;
    for (int waited_ms = 0, arrived = 0; ioctl(fd, FIONREAD, &arrived) < 0 || (size_t)arrived < bytes;
         waited_ms++) {
        errno = ETIMEDOUT;
        if (waited_ms == LOOPBACK_TIMEOUT_MS || usleep(1000) < 0)
            return -1;
    }
    if ((socket->flags & SOCKET_END_RECEIVED &&
         (shutdown(*stand_in, SHUT_WR) < 0 || socket_await(fd, POLLRDHUP) < 0)) ||
        socket_abort_on_close(*stand_in) < 0)
        return -1;
    close_fd(stand_in);
    return take_error(fd, socket);
}

static int create_refused(const struct zygote *zygote, const struct saved_socket *socket)
{
    struct address nobody = loopback_like(zygote, socket->peer_address, htons(CLOSED_PORT));
    int fd = move_fd(socket_open(zygote, socket), socket_fd(zygote, socket));
    if (fd < 0 || (connect(fd, &nobody.any, nobody.size) < 0 && errno != EINPROGRESS))
        return -1;
    return take_error(fd, socket);
}

static int connect_alone(const struct zygote *zygote, const struct saved_socket *client,
                         struct range outgoing)
{
    scoped_fd int fd = open_end(zygote, client, outgoing);
    if (fd < 0 || socket_bind(zygote, fd, client->address) < 0 ||
        socket_connect(zygote, fd, client->peer_address) < 0 || socket_await(fd, POLLOUT) < 0 ||
        send_stream(zygote, fd, client, outgoing) < 0)
        return -1;
    finish_connecting(zygote, fd, client);
    return take_fd(&fd);
}

static int create_pair(const struct zygote *zygote, const struct saved_socket *socket,
                       const struct saved_socket *peer, int *fd, int *peer_fd)
{
    struct address own = address_load(&zygote->state, socket->address);
    struct address other = address_load(&zygote->state, peer->address);
    if (socket->state == SOCKET_RESET) {
        /* A socket that is reset no longer tells who its peer was, and its own address may be gone. */
        struct endpoint endpoint = endpoint_of(&own);
        if (!endpoint_is_loopback(&endpoint))
            own = loopback_like(zygote, socket->peer_address, endpoint.port);
        other = loopback_like(zygote, socket->peer_address, 0);
    }
    if ((*fd = open_end(zygote, socket, peer->unread)) < 0 ||
        (*peer_fd = open_end(zygote, peer, socket->unread)) < 0)
        return -1;
    bool connects = socket->flags & SOCKET_JUST_OPENED;
    if ((connects ? join(*fd, &own, peer_fd, &other) : join(*peer_fd, &other, fd, &own)) < 0)
        return -1;
    if (!connects)
        finish_connecting(zygote, *peer_fd, peer);
    if (send_stream(zygote, *fd, socket, peer->unread) < 0)
        return -1;
    return send_stream(zygote, *peer_fd, peer, socket->unread);
}

int tcp_create_connection(const struct zygote *zygote, const struct saved_socket *socket)
{
    const struct saved_socket *peer = socket_peer(zygote, socket);
    if (socket->state == SOCKET_REFUSED)
        return create_refused(zygote, socket);
    if (peer == socket)
        return move_fd(connect_alone(zygote, socket, socket->unread), socket_fd(zygote, socket));
    if (peer && (peer < socket || peer->state == SOCKET_UNACCEPTED))
        return 0;

    struct saved_socket stand_in = stand_in_for_peer(socket);
    scoped_fd int fd = -1, peer_fd = -1;
    if (create_pair(zygote, socket, peer ? peer : &stand_in, &fd, &peer_fd) < 0 ||
        set_owner(fd, socket->owner) < 0 ||
        (peer &&
         (set_owner(peer_fd, peer->owner) < 0 || move_fd(take_fd(&peer_fd), socket_fd(zygote, peer)) < 0)) ||
        (socket->state == SOCKET_RESET && reset(zygote, fd, socket, &peer_fd) < 0))
        return -1;
    return move_fd(take_fd(&fd), socket_fd(zygote, socket));
}

int tcp_create_idle(const struct zygote *zygote, const struct saved_socket *socket)
{
    int fd = move_fd(socket_open(zygote, socket), socket_fd(zygote, socket));
    return fd < 0 ? -1 : socket_bind(zygote, fd, socket->address);
}

/* Its queue takes all who were waiting before it gets its real length. */
int tcp_create_listener(const struct zygote *zygote, const struct saved_socket *socket)
{
    return tcp_create_idle(zygote, socket) < 0 ? -1 : listen(socket_fd(zygote, socket), INT_MAX);
}

int tcp_queue_client(const struct zygote *zygote, const struct saved_socket *end)
{
    const struct saved_socket *client = socket_peer(zygote, end);
    struct saved_socket stand_in = stand_in_for_peer(end);
    scoped_fd int fd = connect_alone(zygote, client ? client : &stand_in, end->unread);
    return client ? move_fd(take_fd(&fd), socket_fd(zygote, client)) : fd < 0 ? -1 : 0;
}

int tcp_limit_backlog(const struct zygote *zygote, const struct saved_socket *socket)
{
    return listen(socket_fd(zygote, socket), (int)socket->backlog);
}

int tcp_start_connecting(const struct zygote *zygote, const struct saved_socket *socket)
{
    return socket_connect(zygote, socket_fd(zygote, socket), socket->peer_address);
}
