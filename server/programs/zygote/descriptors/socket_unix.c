/* Unix sockets. SO_PEERCRED reports whoever called listen, connect or socketpair, so those calls are made
 * with the saved IDs. The process that it reports is PID 1. */
#include "programs/zygote/descriptors/sockets.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/securebits.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static bool is_root(const struct saved_peer_credentials *who)
{
    return !who->uid && !who->gid && !who->groups.size;
}

/* Capabilities stay. The raw calls leave out glibc's signals to threads, which belong to the forkserver. */
static int set_ids(const struct zygote *zygote, const struct saved_peer_credentials *who)
{
    if (syscall(SYS_setgroups, who->groups.size / sizeof(gid_t), state_bytes(&zygote->state, who->groups)) <
            0 ||
        syscall(SYS_setresgid, -1, who->gid, -1) < 0)
        return -1;
    return (int)syscall(SYS_setresuid, -1, who->uid, -1);
}

static int act_as(const struct zygote *zygote, const struct saved_peer_credentials *who)
{
    if (is_root(who))
        return 0;
    return prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP) < 0 ? -1 : set_ids(zygote, who);
}

/* Passes on the result of the call that was made in between. */
static int stop_acting(const struct zygote *zygote, const struct saved_peer_credentials *who, int result)
{
    if (is_root(who) || result < 0)
        return result;
    return set_ids(zygote, &(struct saved_peer_credentials){0}) < 0 ? -1 : prctl(PR_SET_SECUREBITS, 0);
}

static int listen_as(const struct zygote *zygote, const struct saved_peer_credentials *who, int fd,
                     int backlog)
{
    return act_as(zygote, who) < 0 ? -1 : stop_acting(zygote, who, listen(fd, backlog));
}

static int connect_to(int fd, int target_fd)
{
    struct address address;
    scoped_fd int file = -1;
    return unix_locate(target_fd, &address, &file) < 0 ? -1 : connect(fd, &address.any, address.size);
}

static int connect_as(const struct zygote *zygote, const struct saved_peer_credentials *who, int fd,
                      int target_fd)
{
    return act_as(zygote, who) < 0 ? -1 : stop_acting(zygote, who, connect_to(fd, target_fd));
}

static int open_named(const struct zygote *zygote, const struct saved_socket *socket)
{
    scoped_fd int fd = socket_open(zygote, socket);
    return fd < 0 || unix_bind(zygote, fd, socket->address, socket) < 0 ? -1 : take_fd(&fd);
}

int unix_create_named(const struct zygote *zygote, const struct saved_socket *socket)
{
    return move_fd(open_named(zygote, socket), socket_fd(zygote, socket));
}

static struct saved_socket stand_in(const struct saved_socket *socket, struct span name)
{
    return (struct saved_socket){.family = AF_UNIX, .type = socket->type, .address = name};
}

/* An abstract name may have gone to another socket since its owner closed. The stand-in then does without. */
static int name_end(const struct zygote *zygote, int fd, const struct saved_socket *end, bool is_stand_in)
{
    return unix_bind(zygote, fd, end->address, end) < 0 && !(is_stand_in && errno == EADDRINUSE) ? -1 : 0;
}

static int refill(const struct zygote *zygote, int sender_fd, struct range messages)
{
    if (!messages.count)
        return 0;
    struct buffer_size size = buffer_size_widen(sender_fd, SO_SNDBUF);
    return socket_send_messages(zygote, sender_fd, messages) < 0 ? -1 : buffer_size_set(sender_fd, size);
}

/* The two ends of a connection in the making. The second may be a stand-in. */
struct pair {
    const struct saved_socket *ends[2];
    int fds[2];
    bool has_stand_in;
};

static void pair_done(struct pair *pair)
{
    close_fd(&pair->fds[0]);
    close_fd(&pair->fds[1]);
}

static int join_directly(const struct zygote *zygote, struct pair *pair)
{
    const struct saved_peer_credentials *maker = &pair->ends[0]->peer_credentials;
    if (act_as(zygote, maker) < 0 ||
        stop_acting(zygote, maker, socketpair(AF_UNIX, pair->ends[0]->type | SOCK_CLOEXEC, 0, pair->fds)) <
            0 ||
        name_end(zygote, pair->fds[0], pair->ends[0], false) < 0)
        return -1;
    return name_end(zygote, pair->fds[1], pair->ends[1], pair->has_stand_in);
}

static int join_through_listener(const struct zygote *zygote, struct pair *pair)
{
    int accepted = pair->ends[0]->flags & SOCKET_WAS_ACCEPTED ? 0 : 1, client = !accepted;
    const struct saved_socket *server = pair->ends[accepted];
    const struct saved_socket *listener = table_at(zygote->state.sockets, pair->ends[0]->listener);
    scoped_fd int own_listener = listener ? -1 : socket_open(zygote, server);
    if (!listener && (own_listener < 0 || unix_bind(zygote, own_listener, server->address, NULL) < 0))
        return -1;
    int listener_fd = listener ? socket_fd(zygote, listener) : own_listener;

    if (listen_as(zygote, &pair->ends[client]->peer_credentials, listener_fd, 1) < 0 ||
        (pair->fds[client] = socket_open(zygote, pair->ends[client])) < 0 ||
        name_end(zygote, pair->fds[client], pair->ends[client], pair->has_stand_in && client == 1) < 0 ||
        connect_as(zygote, &server->peer_credentials, pair->fds[client], listener_fd) < 0)
        return -1;
    return pair->fds[accepted] = accept4(listener_fd, NULL, NULL, SOCK_CLOEXEC);
}

/* Datagram sockets are connected one by one, to a name. Those that lack one were made as a pair. */
static bool is_paired(const struct zygote *zygote, const struct saved_socket *socket)
{
    const struct saved_socket *peer = socket_peer(zygote, socket);
    if (socket->state == SOCKET_IDLE || socket->type != SOCK_DGRAM)
        return socket->state != SOCKET_IDLE;
    return !socket->peer_address.size ||
           (!socket->address.size && (!peer || socket_peer(zygote, peer) == socket));
}

static int stand_in_fd(const struct zygote *zygote, const struct saved_socket *socket)
{
    return zygote->stand_in_fds[table_index(zygote->state.sockets, socket)];
}

int unix_create_connection(const struct zygote *zygote, const struct saved_socket *socket)
{
    const struct saved_socket *peer = socket_peer(zygote, socket);
    if (!is_paired(zygote, socket) || (peer && (peer < socket || peer->state == SOCKET_UNACCEPTED)))
        return 0;
    struct saved_socket closed = stand_in(socket, socket->peer_address);
    scoped(pair_done) struct pair pair = {{socket, peer ? peer : &closed}, {-1, -1}, !peer};
    bool had_listener =
        socket->type != SOCK_DGRAM && (socket->flags & SOCKET_WAS_ACCEPTED || socket->peer_address.size);
    if ((had_listener ? join_through_listener : join_directly)(zygote, &pair) < 0)
        return -1;
    /* Closing with unread data is what resets the other end. */
    if (socket->state == SOCKET_RESET && socket_send_whole(pair.fds[0], "", 1) < 0)
        return -1;
    if (stand_in_fd(zygote, socket) >= 0 && move_fd(take_fd(&pair.fds[1]), stand_in_fd(zygote, socket)) < 0)
        return -1;
    for (int i = 0; i < (peer ? 2 : 1); i++)
        if (set_owner(pair.fds[i], pair.ends[i]->owner) < 0 ||
            move_fd(take_fd(&pair.fds[i]), socket_fd(zygote, pair.ends[i])) < 0)
            return -1;
    return 0;
}

int unix_fill_connection(const struct zygote *zygote, const struct saved_socket *socket)
{
    const struct saved_socket *peer = socket_peer(zygote, socket);
    if (!is_paired(zygote, socket))
        return 0;
    scoped_fd int stand_in = stand_in_fd(zygote, socket);
    return refill(zygote, peer ? socket_fd(zygote, peer) : stand_in, socket->unread);
}

int unix_create_other(const struct zygote *zygote, const struct saved_socket *socket)
{
    return is_paired(zygote, socket) ? 0 : unix_create_named(zygote, socket);
}

int unix_queue_client(const struct zygote *zygote, const struct saved_socket *end)
{
    const struct saved_socket *client = socket_peer(zygote, end);
    const struct saved_socket *listener = table_at(zygote->state.sockets, end->listener);
    errno = EBADMSG;
    if (!client || !listener || unix_create_named(zygote, client) < 0 ||
        listen_as(zygote, &client->peer_credentials, socket_fd(zygote, listener), INT_MAX) < 0)
        return -1;
    return connect_as(zygote, &end->peer_credentials, socket_fd(zygote, client), socket_fd(zygote, listener));
}

int unix_listen(const struct zygote *zygote, const struct saved_socket *socket)
{
    return listen_as(zygote, &socket->peer_credentials, socket_fd(zygote, socket), (int)socket->backlog);
}

/* A descriptor of the datagram socket with this name, or of a stand-in for it. */
static int open_sender(const struct zygote *zygote, const struct saved_socket *receiver, struct span name)
{
    table_for_each (other, zygote->state.sockets)
        if (name.size && other->type == SOCK_DGRAM && state_spans_equal(&zygote->state, other->address, name))
            return fcntl(socket_fd(zygote, other), F_DUPFD_CLOEXEC, 0);
    struct saved_socket closed = stand_in(receiver, name);
    return open_named(zygote, &closed);
}

static int deliver(const struct zygote *zygote, const struct saved_socket *receiver, int sender_fd,
                   const struct saved_message *message)
{
    struct address target;
    scoped_fd int file = -1;
    struct buffer_size size = buffer_size_widen(sender_fd, SO_SNDBUF);
    if (unix_locate(socket_fd(zygote, receiver), &target, &file) < 0 ||
        socket_send_message(zygote, sender_fd, message, &target) < 0)
        return -1;
    return buffer_size_set(sender_fd, size);
}

/* Once connected, a socket takes datagrams from its peer alone, and takes more of them. */
static int fill_and_connect(const struct zygote *zygote, const struct saved_socket *socket, int peer_fd)
{
    const struct state *state = &zygote->state;
    struct range unread = range_clamp(socket->unread, state->messages.count);
    uint32_t from_others = unread.count;
    while (peer_fd >= 0 && from_others &&
           state_spans_equal(state, state->messages.rows[unread.first + from_others - 1].sender,
                             socket->peer_address))
        from_others--;

    range_for_each (message, state->messages, ((struct range){unread.first, from_others})) {
        scoped_fd int sender = open_sender(zygote, socket, message->sender);
        if (sender < 0 || deliver(zygote, socket, sender, message) < 0)
            return -1;
    }
    if (peer_fd >= 0 && connect_to(socket_fd(zygote, socket), peer_fd) < 0)
        return -1;
    range_for_each (message, state->messages,
                    ((struct range){unread.first + from_others, unread.count - from_others}))
        if (deliver(zygote, socket, peer_fd, message) < 0)
            return -1;
    return 0;
}

int unix_fill_datagrams(const struct zygote *zygote, const struct saved_socket *socket)
{
    const struct saved_socket *peer = socket_peer(zygote, socket);
    if (socket->type != SOCK_DGRAM || is_paired(zygote, socket))
        return 0;
    if (socket->state == SOCKET_IDLE || peer)
        return fill_and_connect(zygote, socket, peer ? socket_fd(zygote, peer) : -1);

    /* Any name will do for a closed peer whose own has been taken since. */
    struct saved_socket closed = stand_in(socket, socket->peer_address);
    scoped_fd int fd = socket_open(zygote, &closed);
    if (fd < 0 || (unix_bind(zygote, fd, closed.address, NULL) < 0 &&
                   (errno != EADDRINUSE ||
                    bind(fd, &(struct sockaddr){.sa_family = AF_UNIX}, sizeof(sa_family_t)) < 0)))
        return -1;
    return fill_and_connect(zygote, socket, fd);
}
