/* eventfd, timerfd, signalfd, inotify and epoll. */
#include "engine/process/shared/kernel/paths.h"
#include "programs/zygote/zygote.h"

#include <fcntl.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/timerfd.h>

/* The kernel's headers for these clash with the C library's. */
#define TIMERFD_SET_TICKS _IOW('T', 0, uint64_t)
#define INOTIFY_SET_NEXT_NUMBER _IOW('I', 0, int32_t)

static int open_eventfd(const struct saved_eventfd *saved)
{
    scoped_fd int fd = saved ? eventfd(0, saved->is_semaphore ? EFD_SEMAPHORE : 0) : -1;
    return fd < 0 || (saved->count && eventfd_write(fd, saved->count) < 0) ? -1 : take_fd(&fd);
}

static int open_timerfd(const struct saved_timerfd *saved)
{
    scoped_fd int fd = saved ? timerfd_create(saved->clock, 0) : -1;
    if (fd < 0 ||
        timerfd_settime(fd, (int)saved->flags, (const struct itimerspec *)saved->setting, NULL) < 0 ||
        (saved->unread_ticks && ioctl(fd, TIMERFD_SET_TICKS, &saved->unread_ticks) < 0))
        return -1;
    return take_fd(&fd);
}

int event_file_open(const struct state *state, const struct saved_file *file)
{
    switch (file->kind) {
    case FILE_EVENTFD:
        return open_eventfd(state_record(state, file->details, sizeof(struct saved_eventfd)));
    case FILE_TIMERFD:
        return open_timerfd(state_record(state, file->details, sizeof(struct saved_timerfd)));
    case FILE_SIGNALFD:
        return (int)syscall(SYS_signalfd4, -1, state_record(state, file->details, sizeof(uint64_t)),
                            sizeof(uint64_t), 0);
    case FILE_INOTIFY:
        return inotify_init1(0);
    default:
        return epoll_create1(0);
    }
}

int inotify_add_watches(const struct zygote *zygote, const struct saved_file *file, struct error *err)
{
    const struct state *state = &zygote->state;
    int fd = zygote->file_fds[table_index(state->files, file)];
    const struct range *watches = state_record(state, file->details, sizeof *watches);
    int32_t next = 1;
    range_for_each (watch, state->watches, watches ? *watches : (struct range){0}) {
        bool is_deleted = !watch->path.size && watch->file < state->files.count;
        struct fd_path link = fd_path(is_deleted ? zygote->file_fds[watch->file] : -1);
        const char *path = is_deleted ? link.text : state_text(state, watch->path);
        if (ioctl(fd, INOTIFY_SET_NEXT_NUMBER, watch->number) < 0 ||
            inotify_add_watch(fd, path, watch->mask | (is_deleted ? 0 : IN_DONT_FOLLOW)) != watch->number)
            return error_errno(err, "watch %s", path);
        next = watch->number >= next ? watch->number + 1 : next;
    }
    ioctl(fd, INOTIFY_SET_NEXT_NUMBER, next);
    return 0;
}

const struct saved_epoll_target *epoll_targets(const struct state *state, const struct saved_file *file,
                                               size_t *ret_count)
{
    const struct saved_epoll_target *targets =
        file->kind == FILE_EPOLL ? state_bytes(state, file->details) : NULL;
    *ret_count = targets ? file->details.size / sizeof *targets : 0;
    return targets;
}

/* The kernel adds EPOLLERR and EPOLLHUP to every target, and only a one-shot target that fires loses them. */
bool epoll_target_is_spent(const struct saved_epoll_target *target)
{
    return target->events & EPOLLONESHOT && !(target->events & EPOLLERR);
}

/* Fires it again. One that is ready for nothing cannot be, and is left waiting for a hang-up. */
static int add_spent(int epoll_fd, int fd, struct epoll_event event)
{
    struct epoll_event anything = {event.events | EPOLLIN | EPOLLOUT, event.data};
    if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &anything) < 0)
        return -1;
    return epoll_wait(epoll_fd, &anything, 1, 0) == 1 ? 0 : epoll_ctl(epoll_fd, EPOLL_CTL_MOD, fd, &event);
}

/* An entry is known by its file and the number that it was added under, so the target borrows that number. */
int epoll_add_target(const struct zygote *zygote, const struct saved_file *file,
                     const struct saved_epoll_target *target, struct error *err)
{
    int epoll_fd = zygote->file_fds[table_index(zygote->state.files, file)];
    struct epoll_event event = {.events = target->events, .data.u64 = target->data};
    int fd = dup2(zygote->file_fds[target->file], target->fd);
    scoped_fd int borrowed = fd == zygote->file_fds[target->file] ? -1 : fd;
    if (fd < 0 || (epoll_target_is_spent(target) ? add_spent(epoll_fd, fd, event)
                                                 : epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event)) < 0)
        return error_errno(err, "add descriptor %d to an epoll instance", target->fd);
    return 0;
}
