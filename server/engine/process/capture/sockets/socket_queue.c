/* Copies a socket's receive queue by peeking at an offset, and puts the program's own offset back. */
#include "engine/process/capture/sockets/sockets.h"

#include <poll.h>
#include <string.h>

#define NO_PEEK_OFFSET (-1)
/* Each is a descriptor of the server's for a moment. */
#define MAX_PASSED_IN_ALL 1024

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

void socket_keep_bytes(struct state *state, const char *bytes, size_t size)
{
    struct span kept = size ? state_keep(state, bytes, size) : (struct span){0};
    table_add(state->messages)->bytes = kept;
}

/* What comes with the bytes of one peek. */
struct envelope {
    struct address sender;
    int fds[MAX_PASSED_FILES];
    size_t fd_count;
    bool has_control;
};

static void envelope_close(struct envelope *envelope)
{
    while (envelope->fd_count)
        close_fd(&envelope->fds[--envelope->fd_count]);
}

/* Returns like recvmsg. A peek gives the server its own descriptors of the files that are passed. */
static ssize_t peek(int fd, int offset, void *bytes, size_t room, int flags, struct envelope *envelope)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof envelope->fds) + KIB];
    struct msghdr message = {.msg_name = &envelope->sender.any,
                             .msg_namelen = sizeof envelope->sender.room,
                             .msg_iov = &(struct iovec){bytes, room},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    envelope_close(envelope);
    set_peek_offset(fd, offset);
    ssize_t size = recvmsg(fd, &message, flags | MSG_PEEK | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size < 0)
        return size;
    envelope->sender.size = message.msg_namelen;
    envelope->has_control = message.msg_controllen;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(&message); part; part = CMSG_NXTHDR(&message, part))
        if (part->cmsg_level == SOL_SOCKET && part->cmsg_type == SCM_RIGHTS) {
            envelope->fd_count = (part->cmsg_len - CMSG_LEN(0)) / sizeof(int);
            memcpy(envelope->fds, CMSG_DATA(part), envelope->fd_count * sizeof(int));
        }
    return size;
}

static int keep_message(struct capture *capture, const char *bytes, size_t size, struct envelope *envelope,
                        struct error *err)
{
    struct state *state = &capture->state;
    if (capture->passed_fds.count + envelope->fd_count > MAX_PASSED_IN_ALL)
        return refuse_for_now(err, "more than %d descriptors are on their way through sockets",
                              MAX_PASSED_IN_ALL);
    struct saved_message message = {
        .sender = address_keep(state, &envelope->sender),
        .passed_files = {state->passed_files.count, (uint32_t)envelope->fd_count}};
    message.bytes = size ? state_keep(state, bytes, size) : (struct span){0};
    *table_add(state->messages) = message;
    for (size_t i = 0; i < envelope->fd_count; i++) {
        table_add(state->passed_files);
        *table_add(capture->passed_fds) = envelope->fds[i];
    }
    envelope->fd_count = 0;
    return 0;
}

/* A peek runs on to the end of the first write that passed descriptors. Returns how many of its `size` bytes
 * came before that write: a peek that has nowhere to put the last byte counts only the writes before it. */
static size_t bytes_before_files(int fd, int offset, char *bytes, size_t size)
{
    struct iovec parts[] = {{bytes, size - 1}, {NULL, 1}};
    set_peek_offset(fd, offset);
    ssize_t before = recvmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = ARRAY_LENGTH(parts)},
                             MSG_PEEK | MSG_DONTWAIT);
    return before < 0 ? 0 : (size_t)before;
}

/* Keeps the bytes of one peek, in which a write that passed descriptors is a message of its own. */
static int keep_piece(struct capture *capture, int fd, int offset, char *bytes, size_t size,
                      struct envelope *envelope, struct error *err)
{
    size_t plain = envelope->fd_count ? bytes_before_files(fd, offset, bytes, size) : 0;
    if (plain)
        socket_keep_bytes(&capture->state, bytes, plain);
    envelope->sender.size = 0;
    return keep_message(capture, bytes + plain, size - plain, envelope, err);
}

/* Appends the bytes to `out`, and with a capture keeps them as messages too. A stream is not read to its end,
 * which would take a pending error away from the source. */
static int peek_stream(struct capture *capture, int fd, size_t size, struct buffer *out, struct error *err)
{
    if (!size)
        return 0;
    scoped(envelope_close) struct envelope envelope = {.fd_count = 0};
    int own_offset = peek_offset_of(fd), r = 0;
    for (size_t offset = 0; r == 0 && offset < size;) {
        char *bytes = buffer_reserve(out, size - offset);
        errno = ENODATA;
        ssize_t got = peek(fd, (int)offset, bytes, size - offset, 0, &envelope);
        if (got <= 0) {
            r = error_errno(err, "read it");
            break;
        }
        buffer_commit(out, (size_t)got);
        r = capture ? keep_piece(capture, fd, (int)offset, bytes, (size_t)got, &envelope, err) : 0;
        offset += (size_t)got;
    }
    set_peek_offset(fd, own_offset);
    return r;
}

int socket_peek_bytes(int fd, size_t size, struct buffer *out)
{
    struct error err;
    if (peek_stream(NULL, fd, size, out, &err) == 0)
        return 0;
    errno = err.code;
    return -1;
}

int socket_save_unix_stream(struct capture *capture, const struct descriptor *descriptor, size_t size,
                            struct saved_socket *socket, struct error *err)
{
    scoped_buffer struct buffer bytes = {0};
    uint32_t first = capture->state.messages.count;
    int r = peek_stream(capture, descriptor->fd, size, &bytes, err);
    if (size)
        socket->unread = table_since(capture->state.messages, first);
    return r;
}

/* Returns the datagram's whole size, of which `room` bytes are copied. Fails with EAGAIN after the last. */
static ssize_t peek_datagram(int fd, int type, int offset, void *bytes, size_t room,
                             struct envelope *envelope)
{
    ssize_t size = peek(fd, offset, bytes, room, MSG_TRUNC, envelope);
    if (size == 0 && type == SOCK_SEQPACKET && !envelope->has_control) {
        errno = EAGAIN;
        return -1;
    }
    return size;
}

static int peek_datagrams(struct capture *capture, int fd, int type, struct error *err)
{
    /* Without an offset, an empty datagram at the front shows every time. */
    scoped(envelope_close) struct envelope envelope = {.fd_count = 0};
    int r = peek_datagram(fd, type, NO_PEEK_OFFSET, NULL, 0, &envelope) == 0
                ? keep_message(capture, NULL, 0, &envelope, err)
                : 0;

    scoped_buffer struct buffer bytes = {0};
    size_t room = 64 * KIB;
    for (int offset = 0; r == 0 && capture->state.heap.length < MAX_QUEUED_BYTES;) {
        ssize_t size = peek_datagram(fd, type, offset, buffer_reserve(&bytes, room), room, &envelope);
        if (size < 0)
            return errno == EAGAIN ? 0 : error_errno(err, "read it");
        if ((size_t)size > room) {
            room = (size_t)size;
        } else {
            r = keep_message(capture, bytes.data, (size_t)size, &envelope, err);
            offset += (int)size;
        }
    }
    return r < 0 ? r : refuse_queued_bytes(err);
}

static int save_datagrams(struct capture *capture, int fd, struct saved_socket *socket, struct error *err)
{
    struct state *state = &capture->state;
    if (!(socket_events(fd) & POLLIN))
        return 0;
    /* Only a real packet comes with credentials, which tells an empty one from the end of the connection. */
    bool borrow_credentials = socket->type == SOCK_SEQPACKET && !int_option(fd, SOL_SOCKET, SO_PASSCRED);
    if (borrow_credentials)
        set_int_option(fd, SOL_SOCKET, SO_PASSCRED, 1);
    int own_offset = peek_offset_of(fd);
    uint32_t first = state->messages.count;
    int r = peek_datagrams(capture, fd, socket->type, err);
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
    int r = save_datagrams(capture, descriptor->fd, socket, err);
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
