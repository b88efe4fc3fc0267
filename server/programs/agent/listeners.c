/* The ports on which the server answers the sandbox's own programs. Like dials, the listeners are not in the
 * table: each agent makes its own, so a capture never sees them.
 *
 * A listener that has knocked is not watched until the server accepts. So the server sets the pace, and
 * clients wait in the kernel's queue meanwhile. */
#include "programs/agent/agent.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

static struct watch listeners[WIRE_LOCAL_PORT_COUNT];

static void knock(struct watch *listener, uint32_t events)
{
    (void)events;
    watch_set(listener, 0);
    send_number(WIRE_KNOCK, 0, (uint64_t)(listener - listeners));
}

/* On every address, so that one socket serves both families. Nothing connects through the gateway. */
static int listen_on(uint16_t port)
{
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = htons(port)};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    scoped_fd int fd = socket(AF_INET6, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    bool has_v6 = fd >= 0;
    if (!has_v6)
        fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) < 0)
        return -1;
    int r =
        has_v6 ? bind(fd, (struct sockaddr *)&v6, sizeof v6) : bind(fd, (struct sockaddr *)&v4, sizeof v4);
    return r < 0 || listen(fd, SOMAXCONN) < 0 ? -1 : take_fd(&fd);
}

void listeners_open(enum wire_local_service service)
{
    struct watch *listener = &listeners[service];
    if (listener->on_ready)
        return;
    *listener = (struct watch){.fd = listen_on(wire_local_port(service)), .on_ready = knock};
    watch_set(listener, EPOLLIN);
}

static enum wire_client classify_client(int fd)
{
    uid_t uid;
    struct user user;
    if (!client_find_user(fd, &uid))
        return WIRE_CLIENT_OTHER;
    if (uid == 0)
        return WIRE_CLIENT_ROOT;
    bool is_default = user_find("", &user, &(struct error){0}) == 0 && user.uid == uid;
    return is_default ? WIRE_CLIENT_DEFAULT_USER : WIRE_CLIENT_OTHER;
}

void listeners_accept(struct wire_frame *frame)
{
    struct watch *listener = &listeners[wire_get_number(&frame->payload, WIRE_LOCAL_PORT_COUNT - 1)];
    require(wire_is_complete(&frame->payload) && listener->on_ready);
    watch_set(listener, EPOLLIN);
    scoped_fd int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) < 0) {
        struct error err;
        error_describe_errno(&err, "accept a connection");
        send_failure(frame->id, &err);
        return;
    }
    enum wire_client client = classify_client(fd);
    if (dials_adopt(frame->id, take_fd(&fd)))
        send_number(WIRE_REPLY, frame->id, client);
}

void listeners_rearm(void)
{
    for (size_t i = 0; i < WIRE_LOCAL_PORT_COUNT; i++)
        if (listeners[i].on_ready)
            watch_set(&listeners[i], EPOLLIN);
}
