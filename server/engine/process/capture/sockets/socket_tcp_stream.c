/* Reads one direction of a TCP connection.
 *
 * Packets keep moving while tasks are frozen, but two positions stand still: how far the receiver has read
 * and how far the sender has written. A byte between them leaves the sender's queue only after it has reached
 * the receiver's. So copies of the sender's queue and then of the receiver's leave no gap, and sequence
 * numbers tell how much they overlap. */
#include "coppice/clock.h"
#include "engine/process/capture/sockets/sockets.h"

#include <limits.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>

/* The first packet in a send queue comes whole, even if part of it has been acknowledged. */
#define MAX_PACKET_BYTES (512 * KIB)
#define MAX_MEASUREMENTS 100
#define PULL_TIMEOUT_US (50 * 1000)

struct tcp_info tcp_info_of(int fd)
{
    struct tcp_info info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

bool tcp_state_sent_end(uint8_t state)
{
    return state == STATE_FIN_WAIT_1 || state == STATE_FIN_WAIT_2 || state == STATE_CLOSING ||
           state == STATE_LAST_ACK;
}

bool tcp_state_received_end(uint8_t state)
{
    return state == STATE_CLOSE_WAIT || state == STATE_CLOSING || state == STATE_LAST_ACK;
}

static size_t queued_bytes(int fd, unsigned long queue)
{
    int size = 0;
    ioctl(fd, queue, &size);
    return (size_t)size;
}

/* Whether the stream had ended before the reset. Reading would tell, but would take the error away. */
bool tcp_closed_after_end(int fd)
{
    size_t unread = queued_bytes(fd, SIOCINQ);
    if (!unread) {
        struct tcp_zerocopy_receive nothing = {0};
        socklen_t size = offsetof(struct tcp_zerocopy_receive, inq);
        return getsockopt(fd, IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE, &nothing, &size) < 0 && errno == EIO;
    }
    /* Unlike SIOCINQ, this count includes the end. */
    _Alignas(struct cmsghdr) char control[256];
    struct msghdr message = {.msg_control = control, .msg_controllen = sizeof control};
    int was_counting = int_option(fd, IPPROTO_TCP, TCP_INQ);
    set_int_option(fd, IPPROTO_TCP, TCP_INQ, 1);
    bool answered = recvmsg(fd, &message, MSG_PEEK | MSG_DONTWAIT) == 0;
    set_int_option(fd, IPPROTO_TCP, TCP_INQ, was_counting);
    for (struct cmsghdr *part = CMSG_FIRSTHDR(&message); answered && part; part = CMSG_NXTHDR(&message, part))
        if (part->cmsg_level == IPPROTO_TCP && part->cmsg_type == TCP_CM_INQ)
            return *(int *)CMSG_DATA(part) > (int)unread;
    return false;
}

/* Repair mode shows a queue and its sequence number. It is held briefly: what comes due meanwhile is sent
 * only when it is retransmitted. */
struct repair {
    int fd, reuse;
};

static int repair_begin(int fd, int queue, struct repair *ret)
{
    int reuse = int_option(fd, SOL_SOCKET, SO_REUSEADDR);
    if (set_int_option(fd, IPPROTO_TCP, TCP_REPAIR, TCP_REPAIR_ON) < 0)
        return -1;
    *ret = (struct repair){fd, reuse};
    return set_int_option(fd, IPPROTO_TCP, TCP_REPAIR_QUEUE, queue);
}

static void repair_end(struct repair *repair)
{
    if (repair->fd < 0)
        return;
    int saved = errno;
    set_int_option(repair->fd, IPPROTO_TCP, TCP_REPAIR, TCP_REPAIR_OFF_NO_WP);
    set_int_option(repair->fd, SOL_SOCKET, SO_REUSEADDR, repair->reuse);
    errno = saved;
}

/* *ret_end is the sequence number after the last byte written. */
static int peek_sent(int fd, struct buffer *out, uint32_t *ret_end)
{
    bool ended = tcp_state_sent_end(tcp_info_of(fd).tcpi_state);
    size_t room = queued_bytes(fd, SIOCOUTQ) + MAX_PACKET_BYTES;
    char *bytes = buffer_reserve(out, room);
    scoped(repair_end) struct repair repair = {.fd = -1};
    ssize_t size =
        repair_begin(fd, TCP_SEND_QUEUE, &repair) < 0 ? -1 : recv(fd, bytes, room, MSG_PEEK | MSG_DONTWAIT);
    if (size < 0)
        return -1;
    out->length = (size_t)size;
    *ret_end = (uint32_t)int_option(fd, IPPROTO_TCP, TCP_QUEUE_SEQ) - ended;
    return 0;
}

/* How many bytes wait, and the sequence number after the last of them, at one instant. */
static int measure_received(int fd, size_t *ret_size, uint32_t *ret_end)
{
    scoped(repair_end) struct repair repair = {.fd = -1};
    if (repair_begin(fd, TCP_RECV_QUEUE, &repair) < 0)
        return -1;
    for (int i = 0; i < MAX_MEASUREMENTS; i++) {
        int next = int_option(fd, IPPROTO_TCP, TCP_QUEUE_SEQ);
        *ret_size = queued_bytes(fd, SIOCINQ);
        *ret_end = (uint32_t)next - tcp_state_received_end(tcp_info_of(fd).tcpi_state);
        if (int_option(fd, IPPROTO_TCP, TCP_QUEUE_SEQ) == next)
            return 0;
    }
    errno = EAGAIN;
    return -1;
}

/* An urgent byte leaves a mark even after it is read, and the queue is measured only up to that. */
static bool has_urgent_mark(int fd)
{
    if (int_option(fd, SOL_SOCKET, SO_OOBINLINE))
        return false;
    set_int_option(fd, SOL_SOCKET, SO_OOBINLINE, 1);
    size_t whole = queued_bytes(fd, SIOCINQ);
    set_int_option(fd, SOL_SOCKET, SO_OOBINLINE, 0);
    return whole && queued_bytes(fd, SIOCINQ) < whole;
}

int tcp_save_stream(struct state *state, int sender_fd, int receiver_fd, struct range *ret, struct error *err)
{
    scoped_buffer struct buffer sent = {0}, received = {0};
    uint32_t sent_end = 0, received_end = 0;
    if (sender_fd >= 0 && queued_bytes(sender_fd, SIOCOUTQ) && peek_sent(sender_fd, &sent, &sent_end) < 0)
        return error_errno(err, "read what its other end has written");

    size_t missing = sent.length;
    if (receiver_fd >= 0) {
        if (has_urgent_mark(receiver_fd))
            return refuse_for_now(err, "urgent data waiting on a socket cannot be captured");
        size_t size = queued_bytes(receiver_fd, SIOCINQ);
        if ((sent.length && measure_received(receiver_fd, &size, &received_end) < 0) ||
            socket_peek_bytes(receiver_fd, size, &received) < 0)
            return error_errno(err, "read it");
        missing = sent_end - received_end;
    }
    if (sent.length && missing > sent.length)
        return refuse_for_now(err, "its TCP connection keeps changing");
    if (!sent.length)
        missing = 0;
    if (state->heap.length + received.length + missing > MAX_QUEUED_BYTES)
        return refuse_queued_bytes(err);

    uint32_t first = state->messages.count;
    if (received.length || missing)
        socket_keep_bytes(state, received.data, received.length);
    if (missing)
        socket_keep_bytes(state, sent.data + sent.length - missing, missing);
    *ret = table_since(state->messages, first);
    return 0;
}

static bool has_whole_stream(int fd)
{
    uint8_t state = tcp_info_of(fd).tcpi_state;
    return tcp_state_received_end(state) || state == STATE_CLOSED;
}

/* The source gets early what it would have got anyway. */
int tcp_pull_remainder(int fd, struct error *err)
{
    struct buffer_size size = buffer_size_get(fd, SO_RCVBUF);
    int low_water = int_option(fd, SOL_SOCKET, SO_RCVLOWAT);
    /* A high mark grows the buffer as far as the kernel would tune it, and needs no privilege. */
    set_int_option(fd, SOL_SOCKET, SO_BUF_LOCK, size.chosen & ~RECEIVE_BUFFER_CHOSEN);
    set_int_option(fd, SOL_SOCKET, SO_RCVLOWAT, INT_MAX);
    set_int_option(fd, SOL_SOCKET, SO_RCVLOWAT, low_water);

    for (int64_t until_us = monotonic_us() + PULL_TIMEOUT_US;
         !has_whole_stream(fd) && monotonic_us() < until_us;) {
        /* A peek announces the new room. */
        scoped_buffer struct buffer byte = {0};
        socket_peek_bytes(fd, queued_bytes(fd, SIOCINQ) ? 1 : 0, &byte);
        set_int_option(fd, IPPROTO_TCP, TCP_QUICKACK, 1);
        poll(&(struct pollfd){.fd = fd, .events = POLLRDHUP}, 1, 1);
    }
    if (size.chosen & RECEIVE_BUFFER_CHOSEN)
        buffer_size_set(fd, size);
    if (!has_whole_stream(fd))
        return refuse_for_now(err, "its other end has closed, and holds more data than it can take in");
    return 0;
}
