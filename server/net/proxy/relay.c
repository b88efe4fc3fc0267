#include "net/proxy/relay.h"

#include "coppice/memory.h"

#include <stdlib.h>

struct relay_end {
    struct socket *socket;
    struct relay_end *other; /* NULL once that has closed */
};

static void on_received(void *owner, const char *bytes, size_t length)
{
    struct relay_end *end = owner;
    socket_write(end->other->socket, bytes, length);
    if (socket_queued_bytes(end->other->socket) >= SOCKET_HIGH_WATER_BYTES)
        socket_set_reading(end->socket, false);
}

static void on_drained(void *owner)
{
    struct relay_end *end = owner;
    socket_set_reading(end->other->socket, true);
}

static void on_closed(void *owner)
{
    struct relay_end *end = owner;
    if (end->other) {
        end->other->other = NULL;
        socket_finish(end->other->socket);
    }
    free(end);
}

void relay_start(struct net *net, struct socket *socket, int fd, const void *first, size_t first_length)
{
    static const struct socket_events events = {on_received, on_drained, NULL, on_closed};
    struct relay_end *near = xcalloc(1, sizeof *near), *far = xcalloc(1, sizeof *far);
    *near = (struct relay_end){socket, far};
    *far = (struct relay_end){socket_adopt(net, fd, &events, far), near};
    socket_set_owner(socket, &events, near);
    socket_set_reading(socket, true);
    if (far->socket)
        socket_write(far->socket, first, first_length);
    else
        on_closed(far);
}
