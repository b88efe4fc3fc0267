/* Addresses and options, as both a capture and a restore handle them. Nothing here allocates, and what can
 * fail returns like a system call. */
#pragma once

#include "engine/process/shared/state/state.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

/* Opens a Unix socket's file. From linux/un.h, which clashes with sys/un.h. */
#define SIOCUNIXFILE 0x89e0

/* How long loopback may take to deliver a packet. */
#define LOOPBACK_TIMEOUT_MS 2000

struct address {
    socklen_t size; /* 0 if there is none */
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
        struct sockaddr_storage room; /* leaves a NUL after the longest path */
    };
};

/* None if the span is bad. */
struct address address_load(const struct state *state, struct span span);
bool address_is_path(const struct address *address);

/* An IP address and a port, with IPv4 mapped into IPv6 so that the two ends of a connection compare. */
struct endpoint {
    struct in6_addr ip;
    in_port_t port;
};
struct endpoint endpoint_make(int family, const void *ip, in_port_t port);
struct endpoint endpoint_of(const struct address *address);
bool endpoints_equal(const struct endpoint *one, const struct endpoint *other);
bool endpoint_is_loopback(const struct endpoint *endpoint);

enum option_scope {
    FOR_UNIX = 1 << 0,
    FOR_NETLINK = 1 << 1,
    FOR_TCP = 1 << 2,
    FOR_UDP = 1 << 3,
    BEFORE_BIND = 1 << 4,
};

struct carried_option {
    int level, name;
    unsigned scope;
    int initial; /* its first int in a new socket; the rest is zero */
};
extern const struct carried_option CARRIED_OPTIONS[];
extern const size_t CARRIED_OPTION_COUNT;

/* One of the FOR_ values, or 0 for a kind of socket that is not carried. */
unsigned socket_kind(const struct saved_socket *socket);
/* Of one of the kind FOR_UDP. Its port is the identifier of its echoes. */
bool socket_is_ping(const struct saved_socket *socket);

/* 0 if the socket has no such option. */
int int_option(int fd, int level, int name);
int set_int_option(int fd, int level, int name, int value);

/* SO_BUF_LOCK has a bit for each buffer whose size the program chose, and the kernel does not tune. */
#define SEND_BUFFER_CHOSEN 1
#define RECEIVE_BUFFER_CHOSEN 2

struct buffer_size {
    int name; /* SO_SNDBUF or SO_RCVBUF */
    int bytes, chosen;
};
struct buffer_size buffer_size_get(int fd, int name);
int buffer_size_set(int fd, struct buffer_size size);
/* Makes a buffer as large as the host allows, and returns what it was. */
struct buffer_size buffer_size_widen(int fd, int name);

/* The events that hold now, of POLLIN, POLLPRI, POLLRDHUP, POLLERR and POLLHUP. */
int socket_events(int fd);
int socket_await(int fd, short events);
/* Never blocks: fails with ENOBUFS unless all is taken at once. */
int socket_send_whole(int fd, const void *bytes, size_t size);
/* The same, given the result of a call that sends. */
int socket_sent_whole(ssize_t sent, size_t size);
/* Makes the close of a TCP socket reset its connection. */
int socket_abort_on_close(int fd);
