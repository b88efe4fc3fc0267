/* What all sockets have in common, and the two kinds that need little more: UDP and netlink. */
#include "engine/process/capture/sockets/sockets.h"

#include "coppice/memory.h"

#include <linux/filter.h>
#include <linux/netlink.h>
#include <linux/sockios.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>

int socket_borrow(const struct capture *capture, uint32_t row)
{
    const struct identity *identity = &capture->sockets.rows[row];
    return task_borrow_fd(identity->pid, identity->fd);
}

int socket_blame(struct capture *capture, uint32_t row, struct error *err)
{
    if (err->code == EAGAIN)
        obstacle_note_socket(capture, row);
    const struct identity *identity = &capture->sockets.rows[row];
    return error_wrap(err, "%s: descriptor %d", process_label(identity->pid).text, identity->fd);
}

static uint32_t add_socket(struct capture *capture, struct saved_socket socket, struct identity identity,
                           struct socket_note note)
{
    *table_add(capture->state.sockets) = socket;
    *table_add(capture->sockets) = identity;
    *table_add(capture->socket_notes) = note;
    return capture->sockets.count - 1;
}

bool socket_is_tcp_here(const struct capture *capture, uint32_t row)
{
    return capture->socket_notes.rows[row].tcp_state &&
           capture->state.sockets.rows[row].network == capture->survey->network;
}

uint32_t socket_add_unaccepted(struct capture *capture, struct saved_socket socket, uint32_t client)
{
    socket.state = SOCKET_UNACCEPTED;
    socket.peer = client;
    socket.network =
        client == NO_ROW ? capture->survey->network : capture->state.sockets.rows[client].network;
    uint32_t row = add_socket(capture, socket, (struct identity){0}, (struct socket_note){0});
    if (client != NO_ROW)
        capture->state.sockets.rows[client].peer = row;
    return row;
}

struct span address_keep(struct state *state, const struct address *address)
{
    bool named = address->size > sizeof(sa_family_t);
    return named ? state_keep(state, &address->any, address->size) : (struct span){0};
}

static void save_addresses(struct state *state, int fd, struct saved_socket *socket)
{
    struct address own = {.size = sizeof own.room}, peer = {.size = sizeof peer.room};
    if (getsockname(fd, &own.any, &own.size) == 0)
        socket->address = address_keep(state, &own);
    /* Unlike getpeername, this answers before a TCP connection is up and after it is down. */
    if (socket_kind(socket) == FOR_TCP)
        peer.size = own.size;
    if ((socket_kind(socket) == FOR_TCP ? getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &peer.any, &peer.size)
                                        : getpeername(fd, &peer.any, &peer.size)) == 0)
        socket->peer_address = address_keep(state, &peer);
}

static void save_options(struct state *state, int fd, struct saved_socket *socket)
{
    uint32_t first = state->socket_options.count;
    int chosen = int_option(fd, SOL_SOCKET, SO_BUF_LOCK);
    for (size_t i = 0; i < CARRIED_OPTION_COUNT; i++) {
        const struct carried_option *option = &CARRIED_OPTIONS[i];
        int value[4] = {0}, initial[4] = {option->initial};
        socklen_t size = sizeof value;
        if (!(option->scope & socket_kind(socket)) ||
            getsockopt(fd, option->level, option->name, value, &size) < 0 ||
            memcmp(value, initial, sizeof value) == 0)
            continue;
        if (option->level == SOL_SOCKET && (option->name == SO_SNDBUF || option->name == SO_RCVBUF)) {
            if (!(chosen & (option->name == SO_SNDBUF ? SEND_BUFFER_CHOSEN : RECEIVE_BUFFER_CHOSEN)))
                continue;
            value[0] /= 2; /* the kernel doubles what it is given */
        }
        struct span kept = state_keep(state, value, size);
        *table_add(state->socket_options) = (struct saved_socket_option){option->level, option->name, kept};
    }
    socket->options = table_since(state->socket_options, first);
}

/* The length counts instructions. */
static int save_filter(struct state *state, int fd, struct saved_socket *socket, struct error *err)
{
    socklen_t length = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_GET_FILTER, NULL, &length) < 0)
        return error_errno(err, "measure its packet filter");
    if (!length)
        return 0;
    scoped_free struct sock_filter *code = xcalloc(length, sizeof *code);
    if (getsockopt(fd, SOL_SOCKET, SO_GET_FILTER, code, &length) < 0)
        return error_errno(err, "read its packet filter");
    socket->filter = state_keep(state, code, length * sizeof *code);
    return 0;
}

static int udp_save(struct capture *capture, const struct descriptor *descriptor, struct saved_socket *socket,
                    struct error *err)
{
    int fd = descriptor->fd, events = socket_events(fd), unsent = 0;
    if (multicast_save(&capture->state, fd, socket, err) < 0 ||
        (socket_is_ping(socket) &&
         ping_save_peer(&capture->state, descriptor->status.st_ino, socket, err) < 0))
        return error_result(err);
    socket->state = socket->peer_address.size ? SOCKET_CONNECTED : SOCKET_IDLE;
    if (events & POLLRDHUP)
        socket->shutdown = events & POLLHUP ? SHUT_FOR_READING | SHUT_FOR_WRITING : SHUT_FOR_READING;
    /* Only the first of its replies can be seen, so a child loses them, as a network may. */
    if (socket_is_ping(socket))
        return 0;
    if (ioctl(fd, SIOCOUTQ, &unsent) < 0 || unsent)
        return refuse_for_now(err, "a datagram that is partly written cannot be captured");
    if (!(events & POLLERR))
        return socket_save_datagrams(capture, descriptor, socket, err);

    /* Any read would take the error away from the source. */
    if (events & POLLIN || socket->state != SOCKET_CONNECTED)
        return refuse_for_now(err, "an error waiting on this UDP socket cannot be captured");
    socket->state = SOCKET_REFUSED;
    return 0;
}

static int netlink_save(const struct state *state, int fd, const struct saved_socket *socket,
                        struct error *err)
{
    if (socket_events(fd))
        return refuse_for_now(err, "a netlink socket with unread messages cannot be captured");
    /* An address has room for the first 32 groups. */
    uint32_t groups[8] = {0};
    getsockopt(fd, SOL_NETLINK, NETLINK_LIST_MEMBERSHIPS, groups, &(socklen_t){sizeof groups});
    for (size_t i = 1; i < ARRAY_LENGTH(groups); i++)
        if (groups[i])
            return refuse(err, "a netlink socket in a group above 32 cannot be captured");
    const struct sockaddr_nl *peer = state_record(state, socket->peer_address, sizeof *peer);
    if (peer && (peer->nl_pid || peer->nl_groups))
        return refuse(err, "a netlink socket that is connected to another cannot be captured");
    return 0;
}

static int save_by_kind(struct capture *capture, const struct descriptor *descriptor,
                        struct saved_socket *socket, struct socket_note *note, struct error *err)
{
    switch (socket_kind(socket)) {
    case FOR_UNIX:
        return unix_save(capture, descriptor, socket, note, err);
    case FOR_TCP:
        return tcp_save(&capture->state, descriptor->fd, socket, note, err);
    case FOR_UDP:
        return udp_save(capture, descriptor, socket, err);
    case FOR_NETLINK:
        return netlink_save(&capture->state, descriptor->fd, socket, err);
    default:
        return refuse(err, "a socket of family %d and protocol %d cannot be captured", socket->family,
                      socket->protocol);
    }
}

static uint64_t network_cookie(int fd)
{
    uint64_t cookie = 0;
    getsockopt(fd, SOL_SOCKET, SO_NETNS_COOKIE, &cookie, &(socklen_t){sizeof cookie});
    return cookie;
}

static struct socket_survey *survey_new(void)
{
    struct socket_survey *survey = xcalloc(1, sizeof *survey);
    survey->diagnostics_fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    survey->own_cookie = network_cookie(survey->diagnostics_fd);
    return survey;
}

static int enter_network(struct capture *capture, uint32_t network, struct error *err)
{
    struct socket_survey *survey = capture->survey;
    if (survey->network == network)
        return 0;
    scoped_fd int fd = namespace_open(capture, NAMESPACE_NETWORK, network);
    if (setns(fd, CLONE_NEWNET) < 0)
        return error_errno(err, "enter its network namespace");
    close_fd(&survey->diagnostics_fd);
    survey->has_unix = false;
    survey->network = network;
    return 0;
}

/* A socket stays in the namespace where it was made, whoever has it now. */
static int save_network(struct capture *capture, int fd, struct saved_socket *socket, struct error *err)
{
    if (network_cookie(fd) != capture->survey->own_cookie) {
        scoped_fd int network_fd = ioctl(fd, SIOCGSKNS);
        if (namespace_save(capture, network_fd, NAMESPACE_NETWORK, &socket->network, err) < 0)
            return error_result(err);
    }
    return enter_network(capture, socket->network, err);
}

int socket_save(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                struct error *err)
{
    int fd = descriptor->fd;
    struct saved_socket socket = {.family = int_option(fd, SOL_SOCKET, SO_DOMAIN),
                                  .type = int_option(fd, SOL_SOCKET, SO_TYPE),
                                  .protocol = int_option(fd, SOL_SOCKET, SO_PROTOCOL),
                                  .peer = NO_ROW,
                                  .listener = NO_ROW,
                                  .owner = owner_of(&descriptor->status)};
    if (!capture->survey)
        capture->survey = survey_new();
    if (save_network(capture, fd, &socket, err) < 0 || save_filter(&capture->state, fd, &socket, err) < 0)
        return error_result(err);
    if (socket_events(fd) & POLLPRI)
        return refuse_for_now(err, "urgent data waiting on a socket cannot be captured");
    save_addresses(&capture->state, fd, &socket);
    save_options(&capture->state, fd, &socket);

    struct socket_note note = {0};
    int r = save_by_kind(capture, descriptor, &socket, &note, err);
    if (r < 0)
        return r;
    file->kind = FILE_SOCKET;
    file->object = add_socket(capture, socket, identity_of(descriptor), note);
    index_add(&capture->sockets_by_inode, descriptor->status.st_ino, file->object);
    return 0;
}

int sockets_join(struct capture *capture, struct error *err)
{
    if (!capture->survey)
        return 0;
    int r = unix_join(capture, err);
    for (uint32_t network = 0; r == 0 && network <= capture->state.namespaces.count; network++)
        if ((!network || state_namespace(&capture->state, network)->kind == NAMESPACE_NETWORK) &&
            (r = enter_network(capture, network, err)) == 0)
            r = tcp_join(capture, err);
    return r;
}

void socket_survey_free(struct socket_survey *survey)
{
    if (!survey)
        return;
    close_fd(&survey->diagnostics_fd);
    free(survey->unix_sockets.rows);
    free(survey->waiting.rows);
    index_free(&survey->unix_by_inode);
    index_free(&survey->by_address);
    free(survey);
}
