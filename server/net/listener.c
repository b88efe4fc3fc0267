/* The port is bound here and not by libwebsockets, which cannot say why binding failed. */
#include "coppice/memory.h"
#include "coppice/text.h"
#include "net/internal.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <string.h>

/* A peer that has vanished is probed after this, and given up some minutes later. */
#define KEEPALIVE_IDLE_SECONDS 300

static int resolve(const char *address, struct addrinfo **ret, struct error *err)
{
    const char *colon = strrchr(address, ':');
    int64_t port;
    if (!colon || colon == address || !parse_integer(colon + 1, 0, UINT16_MAX, &port))
        return error_set(err, EINVAL, "expected HOST:PORT, such as 127.0.0.1:7862");

    size_t bracket = address[0] == '[' && colon[-1] == ']';
    scoped_free char *host = xstrndup(address + bracket, (size_t)(colon - address) - 2 * bracket);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int r = getaddrinfo(host, colon + 1, &hints, ret);
    return r ? error_set(err, EINVAL, "%s", gai_strerror(r)) : 0;
}

static int bind_port(const struct addrinfo *address, int *ret_fd, struct error *err)
{
    scoped_fd int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return error_errno(err, "create a socket");

    /* Accepted sockets inherit all but the first. */
    const int on = 1, idle = KEEPALIVE_IDLE_SECONDS;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) < 0 ||
        setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on) < 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &idle, sizeof idle) < 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) < 0)
        return error_errno(err, "set socket options");
    if (bind(fd, address->ai_addr, address->ai_addrlen) < 0 || listen(fd, SOMAXCONN) < 0)
        return error_errno(err, "bind");
    *ret_fd = take_fd(&fd);
    return 0;
}

static int local_authority(int fd, char **ret, struct error *err)
{
    struct sockaddr_storage bound = {0};
    socklen_t size = sizeof bound;
    char host[NI_MAXHOST], port[NI_MAXSERV];
    if (getsockname(fd, (struct sockaddr *)&bound, &size) < 0 ||
        getnameinfo((struct sockaddr *)&bound, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        return error_errno(err, "read the bound address");

    if (bound.ss_family == AF_INET6)
        *ret = xasprintf("[%s]:%s", text_equal(host, "::") ? "::1" : host, port);
    else
        *ret = xasprintf("%s:%s", text_equal(host, "0.0.0.0") ? "127.0.0.1" : host, port);
    return 0;
}

int listen_on(const char *address, int *ret_fd, char **ret_authority, struct error *err)
{
    struct addrinfo *found = NULL;
    if (resolve(address, &found, err) < 0)
        return error_wrap(err, "listen on %s", address);

    scoped_fd int fd = -1;
    int r = bind_port(found, &fd, err);
    freeaddrinfo(found);
    if (r < 0 || local_authority(fd, ret_authority, err) < 0)
        return error_wrap(err, "listen on %s", address);
    *ret_fd = take_fd(&fd);
    return 0;
}
