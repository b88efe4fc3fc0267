#include "programs/zygote/descriptors/sockets.h"

#include <linux/sock_diag.h>
#include <poll.h>

static int open_bound(const struct zygote *zygote, const struct saved_socket *socket)
{
    int fd = move_fd(socket_open(zygote, socket), socket_fd(zygote, socket));
    return fd < 0 || socket_bind(zygote, fd, socket->address) < 0 ? -1 : fd;
}

/* For the moment the receiver is connected to the sender, so that it wins over others on its port. */
static int deliver(const struct zygote *zygote, const struct saved_socket *receiver,
                   const struct saved_message *message)
{
    int fd = socket_fd(zygote, receiver);
    struct address target = {.size = sizeof target.room};
    scoped_fd int sender = socket(receiver->family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (sender < 0 || set_int_option(sender, SOL_SOCKET, SO_REUSEADDR, 1) < 0 ||
        set_int_option(sender, SOL_SOCKET, SO_BROADCAST, 1) < 0 ||
        set_int_option(sender, SOL_IP, IP_TRANSPARENT, 1) < 0 ||
        socket_bind(zygote, sender, message->sender) < 0 || socket_connect(zygote, fd, message->sender) < 0 ||
        getsockname(fd, &target.any, &target.size) < 0 ||
        sendto(sender, state_bytes(&zygote->state, message->bytes), message->bytes.size, 0, &target.any,
               target.size) < 0)
        return -1;
    return connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
}

static int refill(const struct zygote *zygote, const struct saved_socket *socket)
{
    int fd = socket_fd(zygote, socket);
    struct buffer_size size = buffer_size_widen(fd, SO_RCVBUF);
    range_for_each (message, zygote->state.messages, socket->unread)
        if (deliver(zygote, socket, message) < 0)
            return -1;
    uint32_t memory[SK_MEMINFO_VARS];
    if (getsockopt(fd, SOL_SOCKET, SO_MEMINFO, memory, &(socklen_t){sizeof memory}) < 0)
        return -1;
    errno = ENOBUFS;
    return memory[SK_MEMINFO_DROPS] ? -1 : buffer_size_set(fd, size);
}

int udp_create(const struct zygote *zygote, const struct saved_socket *socket)
{
    int fd = open_bound(zygote, socket);
    if (fd < 0 || (socket->unread.count && refill(zygote, socket) < 0))
        return -1;
    return socket->state == SOCKET_CONNECTED ? socket_connect(zygote, fd, socket->peer_address) : 0;
}

/* The refusal comes from the socket's own address, on a port that no other has, so nothing leaves. */
int udp_create_refused(const struct zygote *zygote, const struct saved_socket *socket)
{
    struct address nobody = address_load(&zygote->state, socket->address);
    nobody.v4.sin_port = 0; /* at the same place for IPv6 */
    int fd = open_bound(zygote, socket);
    scoped_fd int placeholder = socket_open(zygote, socket);
    if (fd < 0 || placeholder < 0 || set_int_option(placeholder, SOL_SOCKET, SO_REUSEADDR, 0) < 0 ||
        bind(placeholder, &nobody.any, nobody.size) < 0 ||
        getsockname(placeholder, &nobody.any, &nobody.size) < 0)
        return -1;
    close_fd(&placeholder);
    if (connect(fd, &nobody.any, nobody.size) < 0 || socket_send_whole(fd, "", 0) < 0 ||
        socket_await(fd, POLLERR) < 0)
        return -1;
    return socket_connect(zygote, fd, socket->peer_address);
}
