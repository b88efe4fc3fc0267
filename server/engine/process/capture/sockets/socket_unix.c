/* Unix sockets: where their files are now, who is connected to whom, and who waits at a listener. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/capture/sockets/sockets.h"
#include "engine/process/shared/kernel/paths.h"

#include <linux/sockios.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <zlib.h>

#define NOBODY 65534

/* A file can lose the name that it was bound to, and keep another beside it. */
static char *find_other_name(const struct capture *capture, const char *path, ino_t inode)
{
    scoped_free char *folder = xstrndup(path, (size_t)(strrchr(path, '/') - path) + 1);
    scoped_fd int folder_fd = open_in_root(capture->root_fd, folder, O_PATH | O_DIRECTORY);
    scoped_dir DIR *dir = folder_fd < 0 ? NULL : open_dir_at(folder_fd, ".");
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        struct stat status;
        if (fstatat(folder_fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 && status.st_ino == inode)
            return xasprintf("%s%s", folder, entry->d_name);
    }
    return NULL;
}

/* One that no mount shows is as good as deleted. */
static void save_path_in_tmpfs(const struct capture *capture, const struct stat *file,
                               struct saved_socket *socket)
{
    const struct state *state = &capture->state;
    index_for_each (system, &capture->nesting.file_systems_by_device, file->st_dev)
        range_for_each (entry, state->entries, state->file_systems.rows[system->row].entries)
            if (entry->inode == file->st_ino) {
                socket->tmpfs = system->row + 1;
                socket->path = entry->path;
            }
}

/* The name given to bind may be relative, and the file may have been moved or removed since. */
static int save_path(struct capture *capture, int fd, struct saved_socket *socket, struct error *err)
{
    struct address address = address_load(&capture->state, socket->address);
    if (!address_is_path(&address))
        return 0;
    char link[PATH_MAX];
    struct stat status;
    scoped_fd int file = ioctl(fd, SIOCUNIXFILE);
    if (file < 0 || fstat(file, &status) < 0)
        return error_errno(err, "find its file");
    if (node_read_link(file, link, err) < 0)
        return error_result(err);
    if (status.st_nlink == 0)
        return 0;
    if (status.st_nlink > 1)
        return refuse_for_now(err, "a socket whose file has several names cannot be captured");
    if (status.st_dev != capture->state.sandbox.rows->device) {
        save_path_in_tmpfs(capture, &status, socket);
        return 0;
    }
    const struct known_mount *mount = mount_of_file(capture, file);
    scoped_free char *translated = mount && mount->ns ? mount_own_path(mount, link) : NULL;
    const char *path = translated ? translated : link;
    if (path_leads_to(capture, path, &status)) {
        socket->path = state_keep_text(&capture->state, path);
        return 0;
    }
    scoped_free char *other = find_other_name(capture, path, status.st_ino);
    if (!other)
        return refuse(err, "its file was deleted under this name and lives on under one in another folder");
    socket->path = state_keep_text(&capture->state, other);
    return 0;
}

static uint32_t id_or_nobody(uint32_t host_id)
{
    return inner_id(host_id) < SANDBOX_ID_COUNT ? inner_id(host_id) : NOBODY;
}

static void save_peer_credentials(struct state *state, int fd, struct saved_peer_credentials *saved)
{
    struct ucred peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) < 0 ||
        peer.uid == (uid_t)-1)
        return;
    *saved = (struct saved_peer_credentials){.uid = id_or_nobody(peer.uid), .gid = id_or_nobody(peer.gid)};

    socklen_t size = 0;
    getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &size);
    scoped_buffer struct buffer room = {0};
    gid_t *groups = (void *)buffer_reserve(&room, size);
    if (!size || getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, groups, &size) < 0)
        return;
    for (size_t i = 0; i < size / sizeof *groups; i++)
        groups[i] = id_or_nobody(groups[i]);
    saved->groups = state_keep(state, groups, size);
}

static int save_unread(struct capture *capture, const struct descriptor *descriptor,
                       struct saved_socket *socket, struct error *err)
{
    struct state *state = &capture->state;
    int fd = descriptor->fd, size = 0;
    if (ioctl(fd, SIOCINQ, &size) < 0)
        return error_errno(err, "measure it");
    if (socket_events(fd) & POLLERR) {
        /* Where packets wait, even a peek reports the error first, and takes it away from the source. */
        if (socket->type == SOCK_DGRAM || (socket->type == SOCK_SEQPACKET && size))
            return refuse_for_now(err, "an error waiting on this Unix socket cannot be captured");
        socket->state = SOCKET_RESET;
    }
    if (socket->type != SOCK_STREAM)
        return socket->state == SOCKET_RESET ? 0 : socket_save_datagrams(capture, descriptor, socket, err);

    if (state->heap.length + (size_t)size > MAX_QUEUED_BYTES)
        return refuse_queued_bytes(err);
    return socket_save_unix_stream(capture, descriptor, (size_t)size, socket, err);
}

int unix_save(struct capture *capture, const struct descriptor *descriptor, struct saved_socket *socket,
              struct socket_note *note, struct error *err)
{
    int fd = descriptor->fd;
    struct unix_diagnosis diagnosis;
    int r = diagnose_unix(capture, descriptor->status.st_ino, &diagnosis, err);
    if (r < 0 || (r = save_path(capture, fd, socket, err)) < 0)
        return r;

    socket->state = diagnosis.listening   ? SOCKET_LISTENING
                    : diagnosis.connected ? SOCKET_CONNECTED
                                          : SOCKET_IDLE;
    socket->shutdown = diagnosis.shutdown;
    socket->backlog = diagnosis.backlog;
    *note = (struct socket_note){.peer_inode = diagnosis.peer_inode, .waiting = diagnosis.waiting.count};
    save_peer_credentials(&capture->state, fd, &socket->peer_credentials);
    if (!diagnosis.connected && socket->type != SOCK_DGRAM)
        return 0;
    uint32_t first_passed = capture->passed_fds.count;
    r = save_unread(capture, descriptor, socket, err);
    if (r == 0 && socket->unread.count && int_option(fd, SOL_SOCKET, SO_PASSCRED))
        return refuse_for_now(err, "unread messages with credentials cannot be captured");
    if (r == 0 && capture->passed_fds.count - first_passed != procfs_number(descriptor->info, "scm_fds", 10))
        return refuse_for_now(err, "the descriptors on their way through it could not all be seen");
    return r;
}

static uint32_t find_by_inode(const struct capture *capture, uint32_t inode)
{
    const struct index_entry *entry = index_next(&capture->sockets_by_inode, inode, NULL);
    return entry ? entry->row : NO_ROW;
}

/* What a client sent can be read only by accepting it, and a Unix socket cannot connect a second time. */
static int save_waiting_client(struct capture *capture, uint32_t listener, uint32_t inode, struct error *err)
{
    uint32_t client = find_by_inode(capture, inode);
    if (inode && client == NO_ROW)
        return 0; /* it is outside, and does not wait for a child */
    int unsent = 0;
    scoped_fd int fd = inode ? socket_borrow(capture, client) : -1;
    if (inode && (fd < 0 || ioctl(fd, SIOCOUTQ, &unsent) < 0))
        return error_errno(err, "examine a client");
    if (!inode || unsent)
        return refuse_for_now(err, "a Unix connection that was written to or closed before being accepted "
                                   "cannot be captured");

    const struct saved_socket *server = &capture->state.sockets.rows[listener];
    struct saved_owner owner = capture->state.sockets.rows[client].owner;
    struct saved_socket end = {.family = AF_UNIX,
                               .type = server->type,
                               .listener = listener,
                               .peer_credentials = {.uid = owner.uid, .gid = owner.gid}};
    socket_add_unaccepted(capture, end, client);
    return 0;
}

static int save_waiting(struct capture *capture, uint32_t listener, struct error *err)
{
    struct unix_diagnosis diagnosis;
    int r = diagnose_unix(capture, capture->sockets.rows[listener].inode, &diagnosis, err);
    range_for_each (inode, capture->survey->waiting, r < 0 ? (struct range){0} : diagnosis.waiting)
        if (r == 0)
            r = save_waiting_client(capture, listener, *inode, err);
    return r;
}

static uint64_t name_key(const struct state *state, struct span name, enum socket_state its_state)
{
    return (uint64_t)its_state << 32 | crc32_z(0, state_bytes(state, name), name.size);
}

static uint32_t find_named(const struct capture *capture, const struct saved_socket *socket, struct span name,
                           enum socket_state wanted)
{
    const struct state *state = &capture->state;
    index_for_each (entry, &capture->survey->by_address, name_key(state, name, wanted)) {
        const struct saved_socket *other = &state->sockets.rows[entry->row];
        struct address address = address_load(state, name);
        bool is_within_reach = other->network == socket->network || address_is_path(&address);
        if (name.size && is_within_reach && other != socket && other->state == wanted &&
            other->type == socket->type && state_spans_equal(state, other->address, name))
            return entry->row;
    }
    return NO_ROW;
}

/* The kernel does not say which end was accepted, but that one has a listener's name, as its siblings do. */
static void find_listener(struct capture *capture, struct saved_socket *socket)
{
    struct saved_socket *peer = table_at(capture->state.sockets, socket->peer);
    uint32_t own = find_named(capture, socket, socket->address, SOCKET_LISTENING);
    socket->listener =
        own != NO_ROW ? own : find_named(capture, socket, socket->peer_address, SOCKET_LISTENING);
    bool accepted = socket->listener != NO_ROW
                        ? own != NO_ROW
                        : socket->address.size &&
                              (!socket->peer_address.size ||
                               find_named(capture, socket, socket->address, SOCKET_CONNECTED) != NO_ROW);
    if (accepted && !(peer && peer->flags & SOCKET_WAS_ACCEPTED))
        socket->flags |= SOCKET_WAS_ACCEPTED;
}

/* connect refuses a target that has a peer of its own, and only socketpair reaches one without a name. */
static int check_datagram_peer(const struct capture *capture, uint32_t row, struct error *err)
{
    const struct saved_socket *socket = &capture->state.sockets.rows[row];
    const struct saved_socket *peer = table_at(capture->state.sockets, socket->peer);
    if (!peer || capture->socket_notes.rows[socket->peer].peer_inode == capture->sockets.rows[row].inode)
        return 0;
    if (peer->state != SOCKET_IDLE)
        return refuse(err, "a datagram socket whose peer is connected to a third cannot be captured");
    return peer->address.size ? 0 : refuse(err, "a datagram pair that is half undone cannot be captured");
}

static int join_one(struct capture *capture, uint32_t row, struct error *err)
{
    struct saved_socket *socket = &capture->state.sockets.rows[row];
    const struct socket_note *note = &capture->socket_notes.rows[row];
    if (socket->state == SOCKET_LISTENING)
        return note->waiting ? save_waiting(capture, row, err) : 0;
    if (socket->state == SOCKET_IDLE)
        return 0;
    if (note->peer_inode)
        socket->peer = find_by_inode(capture, note->peer_inode);
    if (socket->type == SOCK_DGRAM)
        return check_datagram_peer(capture, row, err);
    if (note->peer_inode && socket->peer == NO_ROW)
        socket->state = SOCKET_RESET;
    find_listener(capture, socket);
    return 0;
}

int unix_join(struct capture *capture, struct error *err)
{
    const struct state *state = &capture->state;
    table_for_each (socket, state->sockets)
        if (socket->family == AF_UNIX && socket->address.size)
            index_add(&capture->survey->by_address, name_key(state, socket->address, socket->state),
                      table_index(state->sockets, socket));
    for (uint32_t row = 0, count = capture->sockets.count; row < count; row++)
        if (capture->state.sockets.rows[row].family == AF_UNIX && join_one(capture, row, err) < 0)
            return socket_blame(capture, row, err);
    return 0;
}
