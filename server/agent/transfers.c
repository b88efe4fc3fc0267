/* File reads and writes. They are not in the table: a transfer belongs to a request, and children drop those.
 */
#include "agent/agent.h"

#include "coppice/fs.h"
#include "coppice/list.h"
#include "coppice/memory.h"

#include <fcntl.h>
#include <sys/stat.h>

/* Opening a FIFO or a terminal must not hang the agent, or become its terminal. */
#define OPEN_FLAGS (O_CLOEXEC | O_NONBLOCK | O_NOCTTY)

struct transfer {
    struct list link;
    uint64_t id;
    int fd;
    char *path;
};

static struct list transfers = {&transfers, &transfers};
static size_t transfer_count;

static struct transfer *find(uint64_t id)
{
    list_for_each (struct transfer, transfer, &transfers, link)
        if (transfer->id == id)
            return transfer;
    return NULL;
}

static void drop(struct transfer *transfer)
{
    list_remove(&transfer->link);
    transfer_count--;
    close(transfer->fd);
    free(transfer->path);
    free(transfer);
}

static void fail(struct transfer *transfer, const char *action)
{
    struct error err;
    error_describe_errno(&err, "%s '%s'", action, transfer->path);
    send_failure(transfer->id, &err);
    drop(transfer);
}

static int make_parents(char *path, const struct user *user, struct error *err)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0755) == 0 ? lchown(path, user->uid, user->gid) < 0 : errno != EEXIST)
            return error_errno(err, "create directory '%s'", path);
        *slash = '/';
    }
    return 0;
}

static int open_file(char *path, bool writing, const struct user *user, int *ret_fd, uint64_t *ret_size,
                     struct error *err)
{
    int flags = OPEN_FLAGS | (writing ? O_WRONLY | O_CREAT | O_TRUNC : O_RDONLY);
    scoped_fd int fd = open(path, flags, 0644);
    if (fd < 0 && errno == ENOENT && writing) {
        if (make_parents(path, user, err) < 0)
            return error_result(err);
        fd = open(path, flags, 0644);
    }
    if (fd < 0 && errno == ENOENT)
        return error_set(err, ENOENT, "path '%s' does not exist", path);
    if (fd < 0 && errno != EISDIR && errno != ENXIO)
        return error_errno(err, "open '%s'", path);

    struct stat status = {.st_mode = fd < 0 && errno == EISDIR ? S_IFDIR : 0};
    if (fd >= 0 && fstat(fd, &status) < 0)
        return error_errno(err, "examine '%s'", path);
    if (S_ISDIR(status.st_mode))
        return error_set(err, EISDIR, "path '%s' is a directory", path);
    if (!S_ISREG(status.st_mode))
        return error_set(err, EINVAL, "path '%s' is not a regular file", path);
    if (writing && fchown(fd, user->uid, user->gid) < 0)
        return error_errno(err, "give '%s' to %s", path, user->name);
    *ret_fd = take_fd(&fd);
    *ret_size = (uint64_t)status.st_size;
    return 0;
}

static int open_transfer(struct wire_frame *frame, struct error *err)
{
    const char *user_name = wire_get_text(&frame->payload);
    const char *given_path = wire_get_text(&frame->payload);
    require(wire_is_complete(&frame->payload));
    if (transfer_count >= WIRE_MAX_TRANSFERS)
        return error_set(err, EAGAIN, "%d files are already being transferred", WIRE_MAX_TRANSFERS);

    bool writing = frame->type == WIRE_OPEN_WRITE;
    struct user user;
    char path[PATH_MAX];
    int fd = -1;
    uint64_t size_bytes = 0;
    if (user_find(user_name, &user, err) < 0 || user_resolve_path(&user, given_path, path, err) < 0 ||
        open_file(path, writing, &user, &fd, &size_bytes, err) < 0)
        return error_result(err);

    struct transfer *transfer = xcalloc(1, sizeof *transfer);
    *transfer = (struct transfer){.id = frame->id, .fd = fd, .path = xstrdup(path)};
    list_append(&transfers, &transfer->link);
    transfer_count++;
    if (!writing)
        send_number(WIRE_REPLY, frame->id, size_bytes);
    return 0;
}

void transfers_open(struct wire_frame *frame)
{
    struct error err;
    if (open_transfer(frame, &err) < 0)
        send_failure(frame->id, &err);
}

void transfers_read(struct wire_frame *frame)
{
    struct transfer *transfer = find(frame->id);
    if (!transfer)
        return;
    size_t data = wire_begin(&outgoing, WIRE_DATA, frame->id);
    char *room = buffer_reserve(&outgoing, WIRE_FILE_CHUNK_BYTES);
    ssize_t length = read(transfer->fd, room, WIRE_FILE_CHUNK_BYTES);
    if (length < 0) {
        outgoing.length = data;
        fail(transfer, "read");
        return;
    }
    buffer_commit(&outgoing, (size_t)length);
    wire_end(&outgoing, data);
    if (length == 0)
        drop(transfer);
}

void transfers_write(struct wire_frame *frame)
{
    struct transfer *transfer = find(frame->id);
    if (!transfer)
        return;
    if (write_all(transfer->fd, frame->payload.next, frame->payload.left) < 0)
        fail(transfer, "write");
    else
        send_number(WIRE_WRITTEN, frame->id, frame->payload.left);
}

void transfers_close(struct wire_frame *frame)
{
    struct transfer *transfer = find(frame->id);
    if (!transfer)
        return;
    size_t reply = wire_begin(&outgoing, WIRE_REPLY, frame->id);
    wire_put_text(&outgoing, transfer->path);
    wire_end(&outgoing, reply);
    drop(transfer);
}
