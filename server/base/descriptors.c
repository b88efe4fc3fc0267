#include "coppice/descriptors.h"

#include <assert.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <errno.h>

union control {
    struct cmsghdr header;
    char room[CMSG_SPACE(MESSAGE_MAX_FDS * sizeof(int))];
};

int message_pair(int *ret_other_fd)
{
    int ends[2] = {-1, -1};
    socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends);
    *ret_other_fd = ends[1];
    return ends[0];
}

ssize_t message_send(int socket, const void *bytes, size_t size, const int *fds, size_t fd_count)
{
    assert(fd_count <= MESSAGE_MAX_FDS);
    union control control = {0};
    struct iovec body = {(void *)bytes, size};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1};
    if (fd_count) {
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
        memcpy(control.room + CMSG_LEN(0), fds, fd_count * sizeof(int));
    }
    return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL));
}

ssize_t message_receive(int socket, void *bytes, size_t size, int fds[MESSAGE_MAX_FDS])
{
    union control control = {0};
    struct iovec body = {bytes, size};
    struct msghdr message = {
        .msg_iov = &body, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));

    for (size_t i = 0; i < MESSAGE_MAX_FDS; i++)
        fds[i] = -1;
    if (received >= 0 && CMSG_FIRSTHDR(&message) && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(fds, control.room + CMSG_LEN(0), control.header.cmsg_len - CMSG_LEN(0));
    return received;
}
