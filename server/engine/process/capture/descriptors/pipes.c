/* Saves pipes and FIFOs. */
#include "coppice/fs.h"
#include "engine/process/capture/capture.h"
#include "engine/process/shared/kernel/paths.h"

#include <poll.h>
#include <sys/ioctl.h>

/* tee copies without consuming. */
static int save_unread(struct capture *capture, const struct descriptor *descriptor,
                       const struct saved_file *file, struct saved_pipe *pipe, struct error *err)
{
    int size;
    if (ioctl(descriptor->fd, FIONREAD, &size) < 0)
        return error_errno(err, "measure it");
    if (!size)
        return 0;

    bool readable = (file->flags & O_ACCMODE) != O_WRONLY;
    scoped_fd int reader = readable ? dup(descriptor->fd) : reopen(descriptor->fd, O_RDONLY | O_NONBLOCK);
    int ends[2];
    if (reader < 0 || pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0)
        return error_errno(err, "read it");
    scoped_fd int copy_reader = ends[0], copy_writer = ends[1];
    if (fcntl(copy_writer, F_SETPIPE_SZ, pipe->capacity) < 0 ||
        tee(reader, copy_writer, (size_t)size, SPLICE_F_NONBLOCK) != size)
        return error_errno(err, "copy its %d unread bytes", size);

    scoped_buffer struct buffer bytes = {0};
    /* A read stops at the end of a packet. */
    if (read(copy_reader, buffer_reserve(&bytes, (size_t)size), (size_t)size) != size)
        return refuse(err, "unread packets in a pipe cannot be captured");
    pipe->unread = state_keep(&capture->state, bytes.data, (size_t)size);
    return 0;
}

int pipe_save(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
              struct error *err)
{
    file->kind = FILE_PIPE;
    if (descriptor->link[0] == '/' && (file->flags & O_ACCMODE) == O_RDONLY)
        file->awaits_writer = poll(&(struct pollfd){.fd = descriptor->fd}, 1, 0) == 0;
    index_for_each (entry, &capture->pipes_by_inode, descriptor->status.st_ino)
        if (capture->pipes.rows[file->object = entry->row].device == descriptor->status.st_dev)
            return 0;

    int capacity = fcntl(descriptor->fd, F_GETPIPE_SZ);
    if (capacity < 0)
        return error_errno(err, "measure it");
    struct saved_pipe pipe = {
        .owner = owner_of(&descriptor->status), .capacity = (uint32_t)capacity, .fifo_node = NO_ROW};
    /* A FIFO that has lost its name is just a pipe. */
    int r = descriptor->link[0] == '/' && descriptor->status.st_nlink
                ? node_save(capture, descriptor->fd, descriptor->link, &pipe.fifo_node, err)
                : 0;
    if (r < 0 || (r = save_unread(capture, descriptor, file, &pipe, err)) < 0)
        return r;
    file->object = capture->pipes.count;
    index_add(&capture->pipes_by_inode, descriptor->status.st_ino, file->object);
    *table_add(capture->state.pipes) = pipe;
    *table_add(capture->pipes) = identity_of(descriptor);
    return 0;
}
