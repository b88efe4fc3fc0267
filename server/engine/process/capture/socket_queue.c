/* Copies a socket's receive queue by peeking at an offset, and puts the program's own offset back. */
#include "engine/process/capture/sockets.h"

#include <poll.h>

#define NO_PEEK_OFFSET (-1)

static int peek_offset_of(int fd)
{
    int offset = NO_PEEK_OFFSET;
    getsockopt(fd, SOL_SOCKET, SO_PEEK_OFF, &offset, &(socklen_t){sizeof offset});
    return offset;
}

static void set_peek_offset(int fd, int offset)
{
    int saved = errno;
    /* TCP lacks the option before Linux 6.9, but gives its whole queue in one read. */
    set_int_option(fd, SOL_SOCKET, SO_PEEK_OFF, offset);
    errno = saved;
}

/* A stream is not read to its end, which would take a pending error away from the source. */
int socket_peek_bytes(int fd, size_t size, struct buffer *out)
{
    if (!size)
        return 0;
    int own_offset = peek_offset_of(fd);
    set_peek_offset(fd, 0);
    for (ssize_t got; size; size -= (size_t)got, out->length += (size_t)got) {
        errno = ENODATA;
        if ((got = recv(fd, buffer_reserve(out, size), size, MSG_PEEK | MSG_DONTWAIT)) <= 0)
            break;
    }
    set_peek_offset(fd, own_offset);
    return size ? -1 : 0;
}

void socket_keep_bytes(struct state *state, const char *bytes, size_t size)
{
    struct span kept = size ? state_keep(state, bytes, size) : (struct span){0};
    table_add(state->messages)->bytes = kept;
}

/* Returns the datagram's whole size, of which `room` bytes are copied. Fails with EAGAIN after the last. */
static ssize_t peek_datagram(int fd, int type, void *bytes, size_t room, struct address *sender)
{
    char control[CMSG_SPACE(sizeof(struct ucred))];
    struct msghdr message = {.msg_name = &sender->any,
                             .msg_namelen = sizeof sender->room,
                             .msg_iov = &(struct iovec){bytes, room},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    ssize_t size = recvmsg(fd, &message, MSG_PEEK | MSG_DONTWAIT | MSG_TRUNC);
    sender->size = message.msg_namelen;
    if (size == 0 && type == SOCK_SEQPACKET && !message.msg_controllen) {
        errno = EAGAIN;
        return -1;
    }
    return size;
}

static void keep_datagram(struct state *state, const char *bytes, size_t size, const struct address *sender)
{
    struct span kept_sender = address_keep(state, sender);
    socket_keep_bytes(state, bytes, size);
    state->messages.rows[state->messages.count - 1].sender = kept_sender;
}

static int peek_datagrams(struct state *state, int fd, int type, struct error *err)
{
    /* Without an offset, an empty datagram at the front shows every time. */
    struct address sender;
    set_peek_offset(fd, NO_PEEK_OFFSET);
    if (peek_datagram(fd, type, NULL, 0, &sender) == 0)
        keep_datagram(state, NULL, 0, &sender);

    scoped_buffer struct buffer bytes = {0};
    size_t room = 64 * KIB;
    for (int offset = 0; state->heap.length < MAX_QUEUED_BYTES;) {
        set_peek_offset(fd, offset);
        ssize_t size = peek_datagram(fd, type, buffer_reserve(&bytes, room), room, &sender);
        if (size < 0)
            return errno == EAGAIN ? 0 : error_errno(err, "read it");
        if ((size_t)size > room) {
            room = (size_t)size;
        } else {
            keep_datagram(state, bytes.data, (size_t)size, &sender);
            offset += (int)size;
        }
    }
    return refuse_queued_bytes(err);
}

static int save_datagrams(struct state *state, int fd, struct saved_socket *socket, struct error *err)
{
    if (!(socket_events(fd) & POLLIN))
        return 0;
    /* Only a real packet comes with credentials, which tells an empty one from the end of the connection. */
    bool borrow_credentials = socket->type == SOCK_SEQPACKET && !int_option(fd, SOL_SOCKET, SO_PASSCRED);
    if (borrow_credentials)
        set_int_option(fd, SOL_SOCKET, SO_PASSCRED, 1);
    int own_offset = peek_offset_of(fd);
    uint32_t first = state->messages.count;
    int r = peek_datagrams(state, fd, socket->type, err);
    socket->unread = table_since(state->messages, first);
    set_peek_offset(fd, own_offset);
    if (borrow_credentials)
        set_int_option(fd, SOL_SOCKET, SO_PASSCRED, 0);
    return r;
}

static bool has_empty_one_behind(const struct state *state, struct range unread)
{
    for (uint32_t i = 1; i < unread.count; i++)
        if (!state->messages.rows[unread.first + i].bytes.size)
            return true;
    return false;
}

/* A peek at an offset shows an empty datagram only once. So a socket that had one behind others is
 * remembered, and not trusted again until it has been seen with nothing to read. */
int socket_save_datagrams(struct capture *capture, const struct descriptor *descriptor,
                          struct saved_socket *socket, struct error *err)
{
    struct engine_sandbox *sandbox = capture->sandbox;
    int r = save_datagrams(&capture->state, descriptor->fd, socket, err);
    table_for_each (inode, sandbox->peeked_sockets) {
        if (r < 0 || *inode != descriptor->status.st_ino)
            continue;
        if (socket->unread.count)
            return refuse_for_now(err,
                                  "an empty datagram that waits behind others can be captured only once");
        *inode = sandbox->peeked_sockets.rows[--sandbox->peeked_sockets.count];
        return 0;
    }
    if (has_empty_one_behind(&capture->state, socket->unread))
        *table_add(sandbox->peeked_sockets) = descriptor->status.st_ino;
    return r;
}
