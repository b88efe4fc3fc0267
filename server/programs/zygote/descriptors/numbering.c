/* Chooses the descriptor numbers under which PID 1 gathers every file of a sandbox. They all count against
 * one limit, so a file has the number of its first descriptor unless a process has another file there, and a
 * socket or a pipe's end is made under its file's. */
#include "coppice/memory.h"
#include "engine/process/shared/kernel/processor.h"
#include "engine/process/shared/terminal.h"
#include "programs/zygote/zygote.h"

#include <fcntl.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/socket.h>

#define MAX_FD (1 << 20)
#define CONTESTED UINT32_MAX

struct numbering {
    uint32_t *users; /* for each number: 0, the row of its only file plus 1, or CONTESTED */
    int next, highest;
};

static int spare_number(struct numbering *numbering)
{
    while (numbering->next < MAX_FD && numbering->users[numbering->next])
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

/* For those that are still 0. */
static void fill_with_spares(struct numbering *numbering, int *numbers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        numbers[i] = numbers[i] ? numbers[i] : spare_number(numbering);
}

static int take_number(const struct state *state, struct numbering *numbering, int32_t fd, uint32_t file,
                       struct error *err)
{
    if (fd < 0 || fd >= MAX_FD || file >= state->files.count)
        return error_set(err, EBADMSG, "descriptor %d cannot be restored", fd);
    uint32_t *user = &numbering->users[fd];
    *user = !*user || *user == file + 1 ? file + 1 : CONTESTED;
    numbering->highest = MAX(numbering->highest, fd);
    return 0;
}

static int take_numbers(const struct state *state, struct numbering *numbering, struct error *err)
{
    int r = 0;
    table_for_each (descriptor, state->descriptors)
        r = r < 0 ? r : take_number(state, numbering, descriptor->fd, descriptor->file, err);
    table_for_each (file, state->files) {
        size_t count;
        const struct saved_epoll_target *targets = epoll_targets(state, file, &count);
        for (size_t i = 0; r == 0 && i < count; i++)
            r = take_number(state, numbering, targets[i].fd, targets[i].file, err);
    }
    return r;
}

static void number_files(struct zygote *zygote, struct numbering *numbering)
{
    const struct state *state = &zygote->state;
    zygote->file_fds = xcalloc(state->files.count, sizeof *zygote->file_fds);
    zygote->first_descriptors = xcalloc(state->files.count, sizeof *zygote->first_descriptors);
    for (uint32_t file = 0; file < state->files.count; file++)
        zygote->first_descriptors[file] = NO_ROW;
    table_for_each (descriptor, state->descriptors) {
        if (zygote->first_descriptors[descriptor->file] != NO_ROW)
            continue;
        zygote->first_descriptors[descriptor->file] = table_index(state->descriptors, descriptor);
        if (descriptor->fd >= FIRST_SPARE_FD && numbering->users[descriptor->fd] != CONTESTED)
            zygote->file_fds[descriptor->file] = descriptor->fd;
    }
    fill_with_spares(numbering, zygote->file_fds, state->files.count);
}

static void number_objects(struct zygote *zygote, struct numbering *numbering)
{
    const struct state *state = &zygote->state;
    zygote->pipe_fds = xcalloc(2 * (size_t)state->pipes.count, sizeof *zygote->pipe_fds);
    zygote->socket_fds = xcalloc(state->sockets.count, sizeof *zygote->socket_fds);
    table_for_each (file, state->files) {
        int number = zygote->file_fds[table_index(state->files, file)];
        if (file->kind == FILE_SOCKET && file->object < state->sockets.count)
            zygote->socket_fds[file->object] = number;
        if (file->kind == FILE_PIPE && file->object < state->pipes.count &&
            !(file->flags & KERNEL_O_LARGEFILE))
            zygote->pipe_fds[2 * (size_t)file->object + ((file->flags & O_ACCMODE) == O_WRONLY)] = number;
    }
    for (size_t end = 0; end < 2 * (size_t)state->pipes.count; end++)
        if (!zygote->pipe_fds[end])
            *table_add(zygote->spare_pipe_fds) = zygote->pipe_fds[end] = spare_number(numbering);
    fill_with_spares(numbering, zygote->socket_fds, state->sockets.count);

    zygote->stand_in_fds = xcalloc(state->sockets.count, sizeof *zygote->stand_in_fds);
    table_for_each (socket, state->sockets)
        zygote->stand_in_fds[table_index(state->sockets, socket)] =
            socket->family == AF_UNIX && socket->peer == NO_ROW && socket->unread.count
                ? spare_number(numbering)
                : -1;
    zygote->terminal_fds = spare_numbers(numbering, 2 * (size_t)state->terminals.count);
    zygote->terminal_gap_fds = spare_numbers(numbering, state->terminals.count ? MAX_TERMINALS : 0);
    zygote->node_fds = xcalloc(state->nodes.count, sizeof *zygote->node_fds);
    table_for_each (node, state->nodes)
        zygote->node_fds[table_index(state->nodes, node)] =
            node->kind == NODE_PATH || node->kind == NODE_CONTENTS ? -1 : spare_number(numbering);
}

static void number_nesting(struct zygote *zygote, struct numbering *numbering)
{
    const struct state *state = &zygote->state;
    struct nesting_fds *fds = &zygote->nesting;
    fds->root = AT_FDCWD;
    if (!state->namespaces.count)
        return;
    fds->namespaces = spare_numbers(numbering, NAMESPACE_KINDS + state->namespaces.count);
    fds->file_systems = spare_numbers(numbering, state->file_systems.count);
    int *singles[] = {&fds->root,    &fds->proc,        &fds->workshop, &fds->turn,
                      fds->requests, fds->requests + 1, fds->answers,   fds->answers + 1};
    for (size_t i = 0; i < ARRAY_LENGTH(singles); i++)
        *singles[i] = spare_number(numbering);
    zygote->processes_must_meet = true;
}

int files_plan(struct zygote *zygote, struct error *err)
{
    const struct state *state = &zygote->state;
    scoped_free uint32_t *users = xcalloc(MAX_FD, sizeof *users);
    struct numbering numbering = {users, FIRST_SPARE_FD, 0};
    int r = take_numbers(state, &numbering, err);
    if (r < 0)
        return r;

    zygote->report_fd = spare_number(&numbering);
    zygote->release_fd = spare_number(&numbering);
    zygote->channel_fd = spare_number(&numbering);
    zygote->agent_fd = spare_number(&numbering);
    number_files(zygote, &numbering);
    number_objects(zygote, &numbering);
    number_nesting(zygote, &numbering);

    struct rlimit limit;
    int needed = MAX(numbering.next, numbering.highest + 1);
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)needed > limit.rlim_cur)
        return error_set(err, EMFILE, "restoring takes %d descriptors, and the server's limit is %lu", needed,
                         limit.rlim_cur);

    table_for_each (process, state->processes)
        zygote->processes_must_meet |= process->continued || process->shares_folders ||
                                       (process->group != process->session && process->group != process->pid);
    table_for_each (file, state->files)
        zygote->processes_must_meet |= file_is_late(file) || file->recipient.id;
    return 0;
}

bool process_holds_first(const struct zygote *zygote, const struct saved_process *process, uint32_t file)
{
    return zygote->first_descriptors[file] - process->descriptors.first < process->descriptors.count;
}
