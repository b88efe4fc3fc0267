/* Some things that wait to be read can be neither copied nor put back. A reader that is always behind never
 * leaves an instant without them. So it runs alone for a while, with the writers frozen. */
#include "coppice/clock.h"
#include "engine/process/capture/capture.h"

#include <poll.h>
#include <sys/param.h>

#define FIRST_PATIENCE_US 2000
/* Over all attempts, since a reader may never read. */
#define MAX_SPENT_US (2 * 1000 * 1000)
#define LOOK_EVERY_US 100

static bool is_in_the_way(const struct obstacle *obstacle)
{
    scoped_fd int fd = task_borrow_fd(obstacle->pid, obstacle->fd);
    struct pollfd poller = {.fd = fd, .events = POLLIN | POLLPRI};
    return fd >= 0 && poll(&poller, 1, 0) > 0 && poller.revents & (POLLIN | POLLPRI | POLLERR);
}

void obstacle_note(struct capture *capture, pid_t pid, int fd)
{
    table_for_each (known, capture->obstacles->list)
        if (known->pid == pid && known->fd == fd)
            return;
    *table_add(capture->obstacles->list) = (struct obstacle){pid, fd};
}

/* Any of the processes that share a listener may be the one that accepts. */
void obstacle_note_socket(struct capture *capture, uint32_t socket)
{
    const struct state *state = &capture->state;
    table_for_each (frozen, capture->freezer.processes) {
        const struct saved_process *process =
            table_at(state->processes, table_index(capture->freezer.processes, frozen) + 1);
        range_for_each (descriptor, state->descriptors, process ? process->descriptors : (struct range){0}) {
            const struct saved_file *file = &state->files.rows[descriptor->file];
            if (file->kind == FILE_SOCKET && file->object == socket)
                obstacle_note(capture, frozen->tid, descriptor->fd);
        }
    }
}

void obstacles_wait_out(struct capture *capture)
{
    struct obstacles *obstacles = capture->obstacles;
    obstacles->patience_us =
        MIN(MAX(2 * obstacles->patience_us, FIRST_PATIENCE_US), MAX_SPENT_US - obstacles->spent_us);
    if (obstacles->patience_us <= 0)
        return;
    int64_t start_us = monotonic_us();
    table_for_each (obstacle, obstacles->list)
        if (is_in_the_way(obstacle))
            freezer_thaw_process(&capture->freezer, obstacle->pid);
    table_for_each (obstacle, obstacles->list)
        while (monotonic_us() - start_us < obstacles->patience_us && is_in_the_way(obstacle))
            usleep(LOOK_EVERY_US);
    obstacles->spent_us += monotonic_us() - start_us;
}
