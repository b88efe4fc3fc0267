#pragma once

#include "net/socket.h"

/* Copies bytes both ways between a socket and a descriptor, with back-pressure, until either closes.
 * `first` goes to the descriptor ahead of anything else. Takes both. */
void relay_start(struct net *net, struct socket *socket, int fd, const void *first, size_t first_length);
