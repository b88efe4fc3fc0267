/* Pipes and FIFOs, with their unread bytes. */
#include "coppice/fs.h"
#include "engine/process/shared/kernel/paths.h"
#include "engine/process/shared/kernel/processor.h"
#include "programs/zygote/zygote.h"

/* The kernel charges a pipe's buffer to the real user who made it, across all sandboxes, and shrinks the
 * pipes of a user who has about a thousand. So children take turns among these otherwise unused IDs. */
#define FIRST_PIPE_UID 61000
#define PIPE_UID_COUNT 2048

static int open_ends(const struct zygote *zygote, const struct saved_pipe *pipe, int ends[2])
{
    const struct saved_node *fifo = table_at(zygote->state.nodes, pipe->fifo_node);
    if (!fifo)
        return pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0 ? -1 : set_owner(ends[0], pipe->owner);
    ends[0] = open_saved_node(zygote, fifo, O_RDONLY | O_NONBLOCK);
    ends[1] = ends[0] < 0 ? -1 : reopen(ends[0], O_WRONLY | O_NONBLOCK);
    return ends[1];
}

static int make_ends(const struct zygote *zygote, const struct saved_pipe *pipe, const int numbers[2])
{
    int ends[2];
    if (open_ends(zygote, pipe, ends) < 0 || move_fd(ends[0], numbers[0]) < 0 ||
        move_fd(ends[1], numbers[1]) < 0)
        return -1;
    return fcntl(numbers[1], F_SETPIPE_SZ, pipe->capacity);
}

static int change_user(unsigned turn)
{
    return (int)syscall(SYS_setresuid, FIRST_PIPE_UID + turn % PIPE_UID_COUNT, -1, -1);
}

static int create_pipe(const struct zygote *zygote, const struct saved_pipe *pipe, unsigned *turn,
                       struct error *err)
{
    const int *numbers = &zygote->pipe_fds[2 * (size_t)table_index(zygote->state.pipes, pipe)];
    for (unsigned tries = 1; make_ends(zygote, pipe, numbers) < 0; tries++) {
        if (errno != EPERM || tries == PIPE_UID_COUNT || change_user(++*turn) < 0)
            return error_errno(err, "create a pipe of %u bytes (see the fs.pipe-user-pages-soft setting)",
                               pipe->capacity);
        /* A FIFO's buffer lasts while it is open. */
        close(numbers[0]);
        close(numbers[1]);
    }
    if (write_all(numbers[1], state_bytes(&zygote->state, pipe->unread), pipe->unread.size) < 0)
        return error_errno(err, "refill a pipe with %u bytes", pipe->unread.size);
    return 0;
}

int pipes_create(const struct zygote *zygote, unsigned serial, struct error *err)
{
    if (!zygote->state.pipes.count)
        return 0;
    if (change_user(serial) < 0)
        return error_errno(err, "change user to create pipes");
    table_for_each (pipe, zygote->state.pipes) {
        int r = create_pipe(zygote, pipe, &serial, err);
        if (r < 0)
            return r;
    }
    return syscall(SYS_setresuid, 0, -1, -1) < 0 ? error_errno(err, "change back to root") : 0;
}

int pipe_open(const struct zygote *zygote, const struct saved_file *file)
{
    const int *ends = &zygote->pipe_fds[2 * (size_t)file->object];
    /* The kernel marks whatever came from open, and never the two ends that pipe returned. */
    if (file->flags & KERNEL_O_LARGEFILE)
        return reopen(ends[0], (int)(file->flags & O_ACCMODE) | O_NONBLOCK);
    return dup(ends[(file->flags & O_ACCMODE) == O_WRONLY]);
}

/* A reader sees a hang-up once any writer has come and gone, and the end that refilled the FIFO is one. */
static int await_writers(const struct zygote *zygote, struct error *err)
{
    table_for_each (file, zygote->state.files) {
        if (file->kind != FILE_PIPE || !file->awaits_writer)
            continue;
        close(zygote->pipe_fds[2 * (size_t)file->object + 1]);
        if (file_put_in_place(zygote, file, pipe_open(zygote, file)) < 0)
            return error_errno(err, "reopen a FIFO");
    }
    return 0;
}

/* An end that no process has goes now, before its closing could raise a signal. */
int pipes_finish(const struct zygote *zygote, struct error *err)
{
    int r = await_writers(zygote, err);
    table_for_each (fd, zygote->spare_pipe_fds)
        close(*fd);
    return r;
}
