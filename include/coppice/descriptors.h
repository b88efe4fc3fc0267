/* Messages that carry descriptors over a Unix socket. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

#define MESSAGE_MAX_FDS 8

/* Returns one end of a new pair that keeps messages apart, or -1 like socketpair. */
int message_pair(int *ret_other_fd);

/* These return like sendmsg and recvmsg. Descriptors that did not arrive are -1. */
ssize_t message_send(int socket, const void *bytes, size_t size, const int *fds, size_t fd_count);
ssize_t message_receive(int socket, void *bytes, size_t size, int fds[MESSAGE_MAX_FDS]);
