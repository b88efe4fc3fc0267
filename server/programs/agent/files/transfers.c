/* File reads and writes, a chunk at a time. */
#include "programs/agent/files/files.h"

#include "coppice/engine.h"
#include "coppice/fs.h"
#include "coppice/memory.h"

#include <fcntl.h>
#include <sys/socket.h>

struct transfer {
    struct exchange exchange; /* unlinked, but still counted, while it is being published */
    struct job publishing;
    char path[PATH_MAX];
    int read_fd;
    int conduit[2]; /* a pipe, through which a large file's pages reach the channel without being copied */
    struct draft draft;
    int replaced_fd;
    struct error failure;
    bool failed;
};

static struct exchanges transfers = NO_EXCHANGES(transfers);

static void drop(struct transfer *transfer)
{
    exchanges_remove(&transfers, &transfer->exchange);
    struct stat status;
    if (transfer->read_fd >= 0 && fstat(transfer->read_fd, &status) == 0 && status.st_nlink)
        close_fd(&transfer->read_fd);
    job_close(&transfer->read_fd);
    close_fd(&transfer->conduit[0]);
    close_fd(&transfer->conduit[1]);
    job_close(&transfer->draft.fd);
    job_close(&transfer->replaced_fd);
    pairs_free(&transfer->draft.metadata);
    free(transfer);
}

static void fail(struct transfer *transfer, const char *action)
{
    error_describe_errno(&transfer->failure, "%s '%s'", action, transfer->path);
    send_failure(transfer->exchange.id, &transfer->failure);
    drop(transfer);
}

/* A transfer can do without it. */
static void open_conduit(struct transfer *transfer)
{
    wire_widen(ENGINE_AGENT_CHANNEL_FD);
    if (pipe2(transfer->conduit, O_CLOEXEC) == 0)
        fcntl(transfer->conduit[0], F_SETPIPE_SZ, (int)WIRE_FILE_CHUNK_BYTES);
}

static bool splice_chunk(struct transfer *transfer)
{
    ssize_t left = transfer->conduit[1] < 0 ? 0
                                            : splice(transfer->read_fd, NULL, transfer->conduit[1], NULL,
                                                     WIRE_FILE_CHUNK_BYTES, 0);
    if (left <= 0)
        return false;
    buffer_append(&outgoing, &(struct wire_header){(uint32_t)left, WIRE_DATA, transfer->exchange.id},
                  sizeof(struct wire_header));
    for (bool is_open = send_now(); is_open && left;) {
        ssize_t sent = splice(transfer->conduit[0], NULL, ENGINE_AGENT_CHANNEL_FD, NULL, (size_t)left, 0);
        is_open = sent > 0 || (sent < 0 && errno == EINTR);
        left -= sent > 0 ? sent : 0;
    }
    if (left) {
        /* The server has gone, or must be made to: half a frame was sent. */
        shutdown(ENGINE_AGENT_CHANNEL_FD, SHUT_RDWR);
        drop(transfer);
    }
    return true;
}

static int open_for_reading(struct transfer *transfer, struct wire_reader *in, struct error *err)
{
    int64_t offset = (int64_t)wire_get_number(in, UINT64_MAX);
    require(wire_is_complete(in));
    struct stat status = {0};
    transfer->read_fd = open(transfer->path, O_RDONLY | OPEN_FLAGS);
    if (transfer->read_fd < 0 ? errno != ENXIO : fstat(transfer->read_fd, &status) < 0)
        return path_error(err, "open", transfer->path);
    if (check_regular(status.st_mode, transfer->path, err) < 0)
        return error_result(err);
    if (status.st_size > (off_t)WIRE_FILE_CHUNK_BYTES)
        open_conduit(transfer);
    if (offset < 0)
        offset = offset < -status.st_size ? 0 : status.st_size + offset;
    if (offset && status.st_size)
        lseek(transfer->read_fd, offset < status.st_size ? offset : status.st_size, SEEK_SET);

    size_t reply = wire_begin(&outgoing, WIRE_REPLY, transfer->exchange.id);
    wire_put_number(&outgoing, (uint64_t)status.st_size);
    wire_put_number(&outgoing, (uint64_t)modified_ms(&status));
    wire_end(&outgoing, reply);
    return 0;
}

static int open_for_writing(struct transfer *transfer, struct wire_reader *in, struct error *err)
{
    struct draft *draft = &transfer->draft;
    draft->mode = (mode_t)wire_get_number(in, ALLPERMS);
    draft->needs_folder = wire_get_number(in, true);
    for (uint64_t left = wire_get_number(in, WIRE_MAX_METADATA_PAIRS); left > 0; left--) {
        const char *key = wire_get_text(in);
        pairs_set(&draft->metadata, key, wire_get_text(in));
    }
    require(wire_is_complete(in));
    return draft_open(draft, transfer->path, err);
}

static int open_transfer(struct transfer *transfer, struct wire_frame *frame, struct error *err)
{
    if (transfers.count > WIRE_MAX_TRANSFERS)
        return error_set(err, EAGAIN, "%d files are already being transferred", WIRE_MAX_TRANSFERS);
    struct wire_reader *in = &frame->payload;
    struct user *user = &transfer->draft.user;
    if (user_find(wire_get_text(in), user, err) < 0 ||
        user_resolve_path(user, wire_get_text(in), transfer->path, err) < 0)
        return error_result(err);
    return frame->type == WIRE_OPEN_READ ? open_for_reading(transfer, in, err)
                                         : open_for_writing(transfer, in, err);
}

void transfers_open(struct wire_frame *frame)
{
    struct transfer *transfer = xcalloc(1, sizeof *transfer);
    transfer->read_fd = transfer->conduit[0] = transfer->conduit[1] = -1;
    transfer->draft.fd = transfer->replaced_fd = -1;
    exchanges_add(&transfers, &transfer->exchange, frame->id);
    if (open_transfer(transfer, frame, &transfer->failure) < 0) {
        send_failure(frame->id, &transfer->failure);
        drop(transfer);
    }
}

void transfers_read(struct wire_frame *frame)
{
    struct transfer *transfer = exchanges_find(&transfers, frame->id);
    if (!transfer || splice_chunk(transfer))
        return;
    size_t data = wire_begin(&outgoing, WIRE_DATA, frame->id);
    char *room = buffer_reserve(&outgoing, WIRE_FILE_CHUNK_BYTES);
    ssize_t length = read(transfer->read_fd, room, WIRE_FILE_CHUNK_BYTES);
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
    struct transfer *transfer = exchanges_find(&transfers, frame->id);
    if (!transfer)
        return;
    if (write_all(transfer->draft.fd, frame->payload.next, frame->payload.left) < 0)
        fail(transfer, "write");
    else
        send_number(WIRE_WRITTEN, frame->id, frame->payload.left);
}

static void publish(struct job *job)
{
    struct transfer *transfer = container_of(job, struct transfer, publishing);
    transfer->failed = draft_publish(&transfer->draft, &transfer->replaced_fd, &transfer->failure) < 0;
}

static void on_published(struct job *job)
{
    struct transfer *transfer = container_of(job, struct transfer, publishing);
    if (transfer->failed) {
        send_failure(transfer->exchange.id, &transfer->failure);
    } else {
        size_t reply = wire_begin(&outgoing, WIRE_REPLY, transfer->exchange.id);
        wire_put_text(&outgoing, transfer->path);
        wire_end(&outgoing, reply);
    }
    drop(transfer);
}

void transfers_close(struct wire_frame *frame)
{
    struct transfer *transfer = exchanges_find(&transfers, frame->id);
    if (!transfer)
        return;
    if (!wire_get_number(&frame->payload, true)) {
        drop(transfer);
        return;
    }
    list_remove(&transfer->exchange.link);
    transfer->publishing = (struct job){.run = publish, .finish = on_published};
    job_submit(&transfer->publishing);
}

void transfers_drop_all(void)
{
    list_for_each (struct transfer, transfer, &transfers.list, exchange.link)
        drop(transfer);
}
