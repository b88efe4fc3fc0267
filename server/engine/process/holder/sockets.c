/* Connected pairs of Unix sockets, with their unread messages. */
#include "engine/process/holder/holder.h"

#include <limits.h>
#include <sys/socket.h>

static int socket_fd(const struct holder *holder, const struct saved_socket *socket)
{
    return holder->socket_fds[table_index(holder->state.sockets, socket)];
}

static int refill(const struct state *state, const struct saved_socket *receiver, int sender_fd)
{
    /* The sender's real size is set afterwards. */
    if (receiver->unread.count &&
        setsockopt(sender_fd, SOL_SOCKET, SO_SNDBUF, &(int){INT_MAX}, sizeof(int)) < 0)
        return -1;
    range_for_each (message, state->messages, receiver->unread) {
        errno = ENOBUFS;
        if (send(sender_fd, state_bytes(state, message->bytes), message->bytes.size,
                 MSG_DONTWAIT | MSG_NOSIGNAL) != message->bytes.size)
            return -1;
    }
    return 0;
}

static int create_pair(const struct holder *holder, const struct saved_socket *socket)
{
    const struct saved_socket *peer = table_at(holder->state.sockets, socket->peer);
    int ends[2];
    if (socketpair(AF_UNIX, socket->type | SOCK_CLOEXEC, 0, ends) < 0)
        return -1;
    scoped_fd int other_end = ends[1];
    if (refill(&holder->state, socket, ends[1]) < 0 || (peer && refill(&holder->state, peer, ends[0]) < 0) ||
        move_fd(ends[0], socket_fd(holder, socket)) < 0)
        return -1;
    if (socket->state == SOCKET_RESET && send(socket_fd(holder, socket), "", 1, MSG_NOSIGNAL) < 0)
        return -1;
    return peer ? move_fd(take_fd(&other_end), socket_fd(holder, peer)) : 0;
}

static int configure(const struct holder *holder, const struct saved_socket *socket)
{
    int fd = socket_fd(holder, socket);
    range_for_each (option, holder->state.socket_options, socket->options)
        if (setsockopt(fd, option->level, option->name, state_bytes(&holder->state, option->value),
                       option->value.size) < 0)
            return -1;
    if (socket->shutdown && shutdown(fd, (int)socket->shutdown - 1) < 0)
        return -1;
    return set_owner(fd, socket->owner);
}

int sockets_create(const struct holder *holder, struct error *err)
{
    table_for_each (socket, holder->state.sockets)
        if (socket->peer > table_index(holder->state.sockets, socket) && create_pair(holder, socket) < 0)
            return error_errno(err, "recreate a Unix socket pair");
    table_for_each (socket, holder->state.sockets)
        if (configure(holder, socket) < 0)
            return error_errno(err, "set a socket's options");
    return 0;
}
