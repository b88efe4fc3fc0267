/* The order in which sockets are restored, and what all kinds share. */
#include "programs/zygote/descriptors/sockets.h"

#include "programs/zygote/nesting/nesting.h"

#include <linux/filter.h>
#include <linux/netlink.h>
#include <string.h>

int socket_fd(const struct zygote *zygote, const struct saved_socket *socket)
{
    return zygote->socket_fds[table_index(zygote->state.sockets, socket)];
}

const struct saved_socket *socket_peer(const struct zygote *zygote, const struct saved_socket *socket)
{
    return table_at(zygote->state.sockets, socket->peer);
}

/* A snapshot may not name any other option: they are set with more privilege than its programs have. */
static const struct carried_option *find_option(const struct saved_socket_option *saved)
{
    for (size_t i = 0; i < CARRIED_OPTION_COUNT; i++)
        if (CARRIED_OPTIONS[i].level == saved->level && CARRIED_OPTIONS[i].name == saved->name)
            return &CARRIED_OPTIONS[i];
    errno = EBADMSG;
    return NULL;
}

static int set_options(const struct state *state, int fd, const struct saved_socket *socket, unsigned when)
{
    range_for_each (saved, state->socket_options, socket->options) {
        const struct carried_option *option = find_option(saved);
        if (!option ||
            ((option->scope & BEFORE_BIND) == when &&
             setsockopt(fd, saved->level, saved->name, state_bytes(state, saved->value), saved->value.size)))
            return -1;
    }
    return 0;
}

static bool is_ip(const struct saved_socket *socket)
{
    return socket_kind(socket) & (FOR_TCP | FOR_UDP);
}

int socket_open(const struct zygote *zygote, const struct saved_socket *saved)
{
    scoped_fd int fd = socket(saved->family, saved->type | SOCK_CLOEXEC | SOCK_NONBLOCK, saved->protocol);
    if (fd < 0 || set_owner(fd, saved->owner) < 0 ||
        set_options(&zygote->state, fd, saved, BEFORE_BIND) < 0 ||
        (is_ip(saved) && set_int_option(fd, SOL_SOCKET, SO_REUSEADDR, 1) < 0))
        return -1;
    return take_fd(&fd);
}

static int attach_filter(const struct state *state, int fd, struct span code)
{
    struct sock_fprog program = {(unsigned short)(code.size / sizeof *program.filter),
                                 (void *)state_bytes(state, code)};
    return code.size ? setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program) : 0;
}

static int join_groups(const struct state *state, int fd, struct span span)
{
    const struct group_req *groups = state_bytes(state, span);
    for (size_t i = 0; groups && i < span.size / sizeof *groups; i++)
        if (setsockopt(fd, groups[i].gr_group.ss_family == AF_INET ? SOL_IP : SOL_IPV6, MCAST_JOIN_GROUP,
                       &groups[i], sizeof groups[i]) < 0)
            return -1;
    return 0;
}

int socket_configure(const struct zygote *zygote, const struct saved_socket *socket)
{
    int fd = socket_fd(zygote, socket);
    if ((is_ip(socket) && set_int_option(fd, SOL_SOCKET, SO_REUSEADDR, 0) < 0) ||
        attach_filter(&zygote->state, fd, socket->filter) < 0 ||
        join_groups(&zygote->state, fd, socket->groups) < 0 || set_options(&zygote->state, fd, socket, 0) < 0)
        return -1;
    /* An IP socket that is not connected takes the shutdown, and complains. */
    return socket->shutdown && shutdown(fd, (int)socket->shutdown - 1) < 0 && errno != ENOTCONN ? -1 : 0;
}

int socket_bind(const struct zygote *zygote, int fd, struct span address_span)
{
    struct address address = address_load(&zygote->state, address_span);
    struct endpoint endpoint = endpoint_of(&address);
    bool any_ip = address.any.sa_family == AF_INET ? !address.v4.sin_addr.s_addr
                                                   : IN6_IS_ADDR_UNSPECIFIED(&endpoint.ip);
    return any_ip && !endpoint.port ? 0 : bind(fd, &address.any, address.size);
}

int socket_connect(const struct zygote *zygote, int fd, struct span address_span)
{
    struct address address = address_load(&zygote->state, address_span);
    return connect(fd, &address.any, address.size) < 0 && errno != EINPROGRESS ? -1 : 0;
}

int socket_send_message(const struct zygote *zygote, int fd, const struct saved_message *message,
                        struct address *target)
{
    const struct state *state = &zygote->state;
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(MAX_PASSED_FILES * sizeof(int))];
    } control = {.header = {.cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    size_t size = 0;
    range_for_each (passed, state->passed_files, message->passed_files) {
        errno = EBADMSG;
        if (passed->file >= state->files.count || size == MAX_PASSED_FILES * sizeof(int))
            return -1;
        memcpy(control.room + CMSG_LEN(size), &zygote->file_fds[passed->file], sizeof(int));
        size += sizeof(int);
    }
    control.header.cmsg_len = CMSG_LEN(size);
    struct msghdr whole = {
        .msg_name = target ? &target->any : NULL,
        .msg_namelen = target ? target->size : 0,
        .msg_iov = &(struct iovec){(void *)state_bytes(state, message->bytes), message->bytes.size},
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = size ? CMSG_SPACE(size) : 0};
    return socket_sent_whole(sendmsg(fd, &whole, MSG_DONTWAIT | MSG_NOSIGNAL), message->bytes.size);
}

int socket_send_messages(const struct zygote *zygote, int fd, struct range messages)
{
    range_for_each (message, zygote->state.messages, messages)
        if (socket_send_message(zygote, fd, message, NULL) < 0)
            return -1;
    return 0;
}

static int netlink_create(const struct zygote *zygote, const struct saved_socket *socket)
{
    const struct sockaddr_nl *address = state_record(&zygote->state, socket->address, sizeof *address);
    int fd = move_fd(socket_open(zygote, socket), socket_fd(zygote, socket));
    return fd >= 0 && address && address->nl_pid ? bind(fd, (const void *)address, sizeof *address) : fd;
}

#define IN(state) (1U << SOCKET_##state)
#define HAS_DESCRIPTOR (~IN(UNACCEPTED))

/* Each step is taken for all its sockets before the next. */
struct stage {
    unsigned kinds, states;
    socket_step *take;
    const char *action;
};

static const struct stage CREATING[] = {
    {FOR_NETLINK, HAS_DESCRIPTOR, netlink_create, "recreate a netlink socket"},

    {FOR_UNIX, IN(LISTENING), unix_create_named, "recreate a Unix listener"},
    {FOR_UNIX, IN(CONNECTED) | IN(RESET), unix_create_connection, "recreate a Unix connection"},
    {FOR_UNIX, IN(IDLE) | IN(CONNECTED), unix_create_other, "recreate a Unix socket"},
    {FOR_UNIX, IN(UNACCEPTED), unix_queue_client, "queue a Unix connection"},
    {FOR_UNIX, IN(LISTENING), unix_listen, "listen on a Unix socket"},

    /* Refusals and connections come while no real listener is in the way. */
    {FOR_UDP, IN(REFUSED), udp_create_refused, "recreate a UDP socket's error"},
    {FOR_UDP, IN(IDLE) | IN(CONNECTED), udp_create, "recreate a UDP socket"},
    {FOR_TCP, IN(CONNECTED) | IN(RESET) | IN(REFUSED), tcp_create_connection, "recreate a TCP connection"},
    {FOR_TCP, IN(IDLE) | IN(CONNECTING), tcp_create_idle, "recreate a TCP socket"},
    {FOR_TCP, IN(LISTENING), tcp_create_listener, "recreate a TCP listener"},
    /* A waiting connection inherits its listener's options. */
    {FOR_TCP, IN(LISTENING), socket_configure, "set a TCP listener's options"},
    {FOR_TCP, IN(UNACCEPTED), tcp_queue_client, "queue a TCP connection"},
    {FOR_TCP, IN(LISTENING), tcp_limit_backlog, "set a TCP listener's backlog"},
    {FOR_TCP, IN(CONNECTING), tcp_start_connecting, "start a TCP connection"},
};

/* A message may pass any other file. */
static const struct stage FINISHING[] = {
    {FOR_UNIX, IN(CONNECTED) | IN(RESET), unix_fill_connection, "refill a Unix connection"},
    {FOR_UNIX, IN(IDLE) | IN(CONNECTED), unix_fill_datagrams, "refill a Unix datagram socket"},
    {FOR_TCP, HAS_DESCRIPTOR & ~IN(LISTENING), socket_configure, "set a TCP socket's options"},
    {FOR_UNIX | FOR_UDP | FOR_NETLINK, HAS_DESCRIPTOR, socket_configure, "set a socket's options"},
};

static int enter_network(const struct zygote *zygote, uint32_t *current, uint32_t wanted)
{
    return *current == wanted ? 0 : namespace_switch(zygote, NAMESPACE_NETWORK, *current = wanted);
}

static int take_steps(const struct zygote *zygote, const struct stage *stages, size_t count,
                      struct error *err)
{
    uint32_t network = 0;
    for (const struct stage *stage = stages; stage < stages + count; stage++)
        table_for_each (socket, zygote->state.sockets)
            if (socket_kind(socket) & stage->kinds && 1U << socket->state & stage->states &&
                (enter_network(zygote, &network, socket->network) < 0 || stage->take(zygote, socket) < 0))
                return error_errno(err, "%s", stage->action);
    return enter_network(zygote, &network, 0) < 0 ? error_errno(err, "leave a nested network namespace") : 0;
}

int sockets_create(const struct zygote *zygote, struct error *err)
{
    table_for_each (socket, zygote->state.sockets)
        if (!socket_kind(socket) || socket->state > SOCKET_UNACCEPTED)
            return error_set(err, EBADMSG, "a socket of family %d cannot be restored", socket->family);
    return take_steps(zygote, CREATING, ARRAY_LENGTH(CREATING), err);
}

int sockets_finish(const struct zygote *zygote, struct error *err)
{
    return take_steps(zygote, FINISHING, ARRAY_LENGTH(FINISHING), err);
}
