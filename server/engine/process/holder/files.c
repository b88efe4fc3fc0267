/* Opens every saved file once, in PID 1, so that the forks share offsets and flags as the originals did. */
#include "coppice/memory.h"
#include "engine/process/holder/holder.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define MAX_FD (1 << 20)

struct numbering {
    bool *taken;
    int next;
};

static int spare_number(struct numbering *numbering)
{
    while (numbering->next < MAX_FD && numbering->taken[numbering->next])
        numbering->next++;
    return numbering->next++;
}

static int *spare_numbers(struct numbering *numbering, size_t count)
{
    int *numbers = xcalloc(count, sizeof *numbers);
    for (size_t i = 0; i < count; i++)
        numbers[i] = spare_number(numbering);
    return numbers;
}

int files_plan(struct holder *holder, struct error *err)
{
    const struct state *state = &holder->state;
    scoped_free bool *taken = xcalloc(MAX_FD, sizeof *taken);
    table_for_each (descriptor, state->descriptors) {
        if (descriptor->fd < 0 || descriptor->fd >= MAX_FD || descriptor->file >= state->files.count)
            return error_set(err, EBADMSG, "descriptor %d cannot be restored", descriptor->fd);
        taken[descriptor->fd] = true;
    }

    struct numbering numbering = {taken, FIRST_SPARE_FD};
    holder->report_fd = spare_number(&numbering);
    holder->release_fd = spare_number(&numbering);
    holder->channel_fd = spare_number(&numbering);
    holder->agent_fd = spare_number(&numbering);
    holder->file_fds = spare_numbers(&numbering, state->files.count);
    holder->pipe_fds = spare_numbers(&numbering, 2 * (size_t)state->pipes.count);
    holder->socket_fds = spare_numbers(&numbering, state->sockets.count);
    holder->node_fds = xcalloc(state->nodes.count, sizeof *holder->node_fds);
    table_for_each (node, state->nodes)
        holder->node_fds[table_index(state->nodes, node)] =
            node->kind == NODE_PATH ? -1 : spare_number(&numbering);

    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)numbering.next > limit.rlim_cur)
        return error_set(err, EMFILE, "restoring takes %d descriptors, and the limit is %lu", numbering.next,
                         limit.rlim_cur);

    table_for_each (process, state->processes)
        holder->processes_must_meet |= process->group != process->session && process->group != process->pid;
    return 0;
}

int move_fd(int fd, int number)
{
    scoped_fd int owned = fd;
    return owned < 0 ? -1 : dup3(owned, number, O_CLOEXEC);
}

int set_owner(int fd, struct saved_owner owner)
{
    return fchown(fd, owner.uid, owner.gid) < 0 ? -1 : fchmod(fd, owner.mode);
}

/* Returns like open. */
static int open_file(const struct holder *holder, const struct saved_file *file)
{
    const struct state *state = &holder->state;
    errno = EBADMSG;
    switch (file->kind) {
    case FILE_NODE:
        return file->object < state->nodes.count ? node_open(holder, file) : -1;
    case FILE_PIPE:
        return file->object < state->pipes.count ? pipe_open(holder, file) : -1;
    case FILE_SOCKET:
        return file->object < state->sockets.count ? dup(holder->socket_fds[file->object]) : -1;
    default:
        return -1;
    }
}

static const char *describe(const struct state *state, const struct saved_file *file)
{
    const struct saved_node *node = file->kind == FILE_NODE ? table_at(state->nodes, file->object) : NULL;
    return node ? state_text(state, node->path) : "a descriptor";
}

static int open_files(const struct holder *holder, bool writable, struct error *err)
{
    const struct state *state = &holder->state;
    table_for_each (file, state->files) {
        if (((file->flags & O_ACCMODE) != O_RDONLY) != writable)
            continue;
        int fd = move_fd(open_file(holder, file), holder->file_fds[table_index(state->files, file)]);
        if (fd < 0 || (!(file->flags & O_PATH) && fcntl(fd, F_SETFL, file->flags) < 0) ||
            (file->offset && lseek(fd, file->offset, SEEK_SET) < 0))
            return error_errno(err, "reopen %s", describe(state, file));
    }
    return 0;
}

int files_open(const struct holder *holder, unsigned serial, struct error *err)
{
    /* Writers go first: a reader opened before the copy-up would map the layer's file, not the child's. */
    int r;
    if ((r = nodes_create(holder, err)) < 0 || (r = pipes_create(holder, serial, err)) < 0 ||
        (r = sockets_create(holder, err)) < 0 || (r = open_files(holder, true, err)) < 0 ||
        (r = open_files(holder, false, err)) < 0)
        return r;

    /* A deleted program cannot become a process's executable while it is open for writing. */
    for (uint32_t i = 0; i < holder->state.nodes.count; i++)
        if (holder->node_fds[i] >= 0)
            close(holder->node_fds[i]);
    return 0;
}
