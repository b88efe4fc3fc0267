/* Sockets are made anew with ordinary calls: connections are really made and unread data really sent again.
 * An end that had closed, or was outside the sandbox, is played by a stand-in that closes when it is done.
 * Everything here returns like a system call. */
#pragma once

#include "engine/process/shared/socket_calls.h"
#include "programs/zygote/zygote.h"

typedef int socket_step(const struct zygote *zygote, const struct saved_socket *socket);

/* sockets.c */
int socket_fd(const struct zygote *zygote, const struct saved_socket *socket);
/* NULL if it has none. */
const struct saved_socket *socket_peer(const struct zygote *zygote, const struct saved_socket *socket);
/* A non-blocking socket with the owner and the options that bind looks at. An IP socket may share its address
 * until socket_configure. */
int socket_open(const struct zygote *zygote, const struct saved_socket *saved);
int socket_configure(const struct zygote *zygote, const struct saved_socket *socket);
int socket_bind(const struct zygote *zygote, int fd, struct span address_span);
int socket_connect(const struct zygote *zygote, int fd, struct span address_span);
/* `target` may be NULL. */
int socket_send_message(const struct zygote *zygote, int fd, const struct saved_message *message,
                        struct address *target);
int socket_send_messages(const struct zygote *zygote, int fd, struct range messages);

/* socket_names.c */
/* Gives a Unix socket its name. Its file replaces the one at the owner's path, or is removed if there is
 * none. */
int unix_bind(const struct zygote *zygote, int fd, struct span name, const struct saved_socket *owner);
/* An address that leads to a bound socket wherever its file is. The caller closes *ret_file afterwards. */
int unix_locate(int fd, struct address *ret, int *ret_file);

/* The steps of each kind, in their order. */
socket_step unix_create_named, unix_create_connection, unix_create_other, unix_queue_client, unix_listen,
    unix_fill_connection, unix_fill_datagrams;
socket_step tcp_create_connection, tcp_create_listener, tcp_create_idle, tcp_queue_client, tcp_limit_backlog,
    tcp_start_connecting;
socket_step udp_create_refused, udp_create;
