/* Saves connected pairs of Unix sockets. */
#include "engine/process/capture/capture.h"

#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

struct diagnosis {
    uint8_t state, shutdown;
    uint32_t peer;
    bool named, connected;
};

static int int_option(int fd, int name)
{
    int value = 0;
    getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof value});
    return value;
}

static int diagnose(struct capture *capture, ino_t inode, struct diagnosis *ret, struct error *err)
{
    struct {
        struct nlmsghdr header;
        struct unix_diag_req body;
    } request = {
        {.nlmsg_len = sizeof request, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
        {.sdiag_family = AF_UNIX,
         .udiag_ino = (uint32_t)inode,
         .udiag_show = UDIAG_SHOW_NAME | UDIAG_SHOW_PEER,
         .udiag_cookie = {UINT32_MAX, UINT32_MAX}},
    };
    union {
        struct nlmsghdr header;
        char room[1024];
    } reply;
    if (capture->socket_diagnostics_fd < 0)
        capture->socket_diagnostics_fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (capture->socket_diagnostics_fd < 0 ||
        send(capture->socket_diagnostics_fd, &request, sizeof request, 0) < 0 ||
        recv(capture->socket_diagnostics_fd, &reply, sizeof reply, 0) < 0)
        return error_errno(err, "ask the kernel about it");
    if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
        return refuse(err, "the kernel does not describe it (is the unix_diag module missing?)");

    const struct unix_diag_msg *body = NLMSG_DATA(&reply.header);
    *ret = (struct diagnosis){.state = body->udiag_state};
    unsigned left = reply.header.nlmsg_len - NLMSG_LENGTH(sizeof *body);
    for (const struct rtattr *field = (const void *)(body + 1); RTA_OK(field, left);
         field = RTA_NEXT(field, left)) {
        ret->named |= field->rta_type == UNIX_DIAG_NAME;
        ret->connected |= field->rta_type == UNIX_DIAG_PEER;
        if (field->rta_type == UNIX_DIAG_PEER)
            memcpy(&ret->peer, RTA_DATA(field), sizeof ret->peer);
        if (field->rta_type == UNIX_DIAG_SHUTDOWN)
            memcpy(&ret->shutdown, RTA_DATA(field), sizeof ret->shutdown);
    }
    return 0;
}

static void save_options(struct state *state, int fd, struct saved_socket *socket)
{
    static const int names[] = {SO_SNDBUF,   SO_RCVBUF,   SO_RCVLOWAT, SO_RCVTIMEO,
                                SO_SNDTIMEO, SO_PASSCRED, SO_PEEK_OFF};
    uint32_t first = state->socket_options.count;
    for (size_t i = 0; i < ARRAY_LENGTH(names); i++) {
        int value[4] = {0};
        socklen_t size = sizeof value;
        if (getsockopt(fd, SOL_SOCKET, names[i], value, &size) < 0 ||
            !memcmp(value, (int[4]){0}, sizeof value))
            continue;
        /* The kernel doubles what it is given. */
        if (names[i] == SO_SNDBUF || names[i] == SO_RCVBUF)
            value[0] /= 2;
        struct span kept = state_keep(state, value, size);
        *table_add(state->socket_options) = (struct saved_socket_option){SOL_SOCKET, names[i], kept};
    }
    socket->options = table_since(state->socket_options, first);
}

static int peek_messages(struct state *state, int fd, const struct saved_socket *socket, struct error *err)
{
    int stream_left = 0;
    if (socket->type == SOCK_STREAM && ioctl(fd, FIONREAD, &stream_left) < 0)
        return error_errno(err, "measure it");
    scoped_buffer struct buffer bytes = {0};
    /* A stream is not read to its end, which would take a pending error away from the source. */
    while (socket->type != SOCK_STREAM || stream_left > 0) {
        size_t room = socket->type == SOCK_STREAM ? (size_t)stream_left : 4 * MIB;
        ssize_t size = recv(fd, buffer_reserve(&bytes, room), room, MSG_PEEK | MSG_DONTWAIT);
        if (size < 0)
            return errno == EAGAIN ? 0 : error_errno(err, "read it");
        if (size == 0 && socket->shutdown & 1)
            return 0;
        struct span kept = state_keep(state, bytes.data, (size_t)size);
        table_add(state->messages)->bytes = kept;
        stream_left -= (int)size;
    }
    return 0;
}

static int save_unread(struct state *state, int fd, struct saved_socket *socket, struct error *err)
{
    int peek_offset = int_option(fd, SO_PEEK_OFF);
    if (setsockopt(fd, SOL_SOCKET, SO_PEEK_OFF, &(int){0}, sizeof(int)) < 0)
        return error_errno(err, "read it");
    uint32_t first = state->messages.count;
    int r = peek_messages(state, fd, socket, err);
    setsockopt(fd, SOL_SOCKET, SO_PEEK_OFF, &peek_offset, sizeof peek_offset);
    socket->unread = table_since(state->messages, first);
    if (r == 0 && socket->unread.count && int_option(fd, SO_PASSCRED))
        return refuse(err, "unread messages with credentials cannot be captured");
    return r;
}

static const char *family_name(int family, int type)
{
    if (family == AF_INET || family == AF_INET6)
        return type == SOCK_STREAM ? "TCP" : "UDP";
    return "netlink";
}

int socket_save(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                struct error *err)
{
    int fd = descriptor->fd;
    struct saved_socket socket = {.family = int_option(fd, SO_DOMAIN),
                                  .type = int_option(fd, SO_TYPE),
                                  .state = SOCKET_CONNECTED,
                                  .peer = NO_ROW,
                                  .owner = owner_of(&descriptor->status)};
    if (socket.family != AF_UNIX)
        return refuse(err, "a %s socket cannot be captured", family_name(socket.family, socket.type));

    struct diagnosis diagnosis;
    int r = diagnose(capture, descriptor->status.st_ino, &diagnosis, err);
    if (r < 0)
        return r;
    if (diagnosis.named || !diagnosis.connected)
        return refuse(err, "a Unix socket that is not one of a pair cannot be captured");
    if (procfs_number(descriptor->info, "scm_fds", 10))
        return refuse(err, "descriptors on their way through a socket cannot be captured");
    struct pollfd poller = {.fd = fd, .events = POLLPRI};
    poll(&poller, 1, 0);
    if (poller.revents & POLLPRI || (poller.revents & POLLERR && socket.type != SOCK_STREAM))
        return refuse(err, "urgent data or an error waiting on a socket cannot be captured");
    if (poller.revents & POLLERR)
        socket.state = SOCKET_RESET;

    socket.shutdown = diagnosis.shutdown;
    save_options(&capture->state, fd, &socket);
    if ((r = save_unread(&capture->state, fd, &socket, err)) < 0)
        return r;
    *file = (struct saved_file){.kind = FILE_SOCKET, .flags = file->flags, .object = capture->sockets.count};
    *table_add(capture->state.sockets) = socket;
    *table_add(capture->sockets) = identity_of(descriptor);
    *table_add(capture->socket_peers) = diagnosis.peer;
    return 0;
}

/* An end that nobody in the sandbox keeps is closed in a child. */
void sockets_pair_up(struct capture *capture)
{
    for (uint32_t i = 0; i < capture->sockets.count; i++)
        table_for_each (other, capture->sockets)
            if (other->inode == capture->socket_peers.rows[i])
                capture->state.sockets.rows[i].peer = table_index(capture->sockets, other);
}
