/* Saves eventfd, signalfd and pidfd, mostly from what fdinfo shows. */
#include "engine/process/capture/capture.h"

#include <string.h>

/* Before Linux 6.5 the only way to tell is to try, and then put the count right. */
static bool acts_as_semaphore(int fd, uint64_t count)
{
    uint64_t taken = 0;
    if (count > UINT64_MAX - 3 || write(fd, &(uint64_t){2}, sizeof taken) < 0 ||
        read(fd, &taken, sizeof taken) < 0)
        return false;
    if (taken == 1)
        return read(fd, &taken, sizeof taken) > 0;
    return count && write(fd, &count, sizeof count) < 0;
}

static int save_eventfd(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                        struct error *err)
{
    (void)err;
    struct saved_eventfd saved = {.count = procfs_number(descriptor->info, "eventfd-count", 16)};
    const char *mode = procfs_field(descriptor->info, "eventfd-semaphore");
    saved.is_semaphore = *mode ? *mode == '1' : acts_as_semaphore(descriptor->fd, saved.count);
    file->details = state_keep(&capture->state, &saved, sizeof saved);
    return 0;
}

static int save_signalfd(struct capture *capture, const struct descriptor *descriptor,
                         struct saved_file *file, struct error *err)
{
    (void)err;
    uint64_t mask = procfs_number(descriptor->info, "sigmask", 16);
    file->details = state_keep(&capture->state, &mask, sizeof mask);
    return 0;
}

static int save_pidfd(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                      struct error *err)
{
    if (file->flags & O_EXCL) /* PIDFD_THREAD */
        return refuse(err, "the pidfd of a thread cannot be captured");
    int32_t pid = procfs_inner_id(descriptor->info, "NSpid");
    file->details = state_keep(&capture->state, &(int32_t){pid > 0 ? pid : 0}, sizeof pid);
    return 0;
}

/* Its targets may not have been seen yet, so epolls_finish saves them. */
static int save_epoll(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                      struct error *err)
{
    (void)capture, (void)descriptor, (void)file, (void)err;
    return 0;
}

int event_file_save(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                    struct error *err)
{
    static const struct {
        const char *link;
        enum file_kind kind;
        int (*save)(struct capture *, const struct descriptor *, struct saved_file *, struct error *);
    } kinds[] = {
        {"anon_inode:[eventfd]", FILE_EVENTFD, save_eventfd},
        {"anon_inode:[timerfd]", FILE_TIMERFD, timerfd_save},
        {"anon_inode:[signalfd]", FILE_SIGNALFD, save_signalfd},
        {"anon_inode:[pidfd]", FILE_PIDFD, save_pidfd},
        {"anon_inode:[eventpoll]", FILE_EPOLL, save_epoll},
        {"anon_inode:inotify", FILE_INOTIFY, inotify_save},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(kinds); i++)
        if (strcmp(descriptor->link, kinds[i].link) == 0) {
            file->kind = kinds[i].kind;
            return kinds[i].save(capture, descriptor, file, err);
        }
    return refuse(err, "this kind of file cannot be captured");
}
