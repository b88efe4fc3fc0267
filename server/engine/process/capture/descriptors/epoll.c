/* Saves the targets of epoll instances. The kernel knows each by its file and the number that it was added
 * under, and shows only the number. */
#include "engine/process/capture/capture.h"

#include <limits.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/pidfd.h>

struct instance {
    int pidfd, fd; /* of its process, and of itself */
};

/* Whether the number still stands for a file that the instance has under it. Asking kcmp for a target takes
 * time for each of the others, and trying to add it again does not. */
static bool is_still_open(const struct instance *instance, int number)
{
    if (number <= STDERR_FILENO || number == instance->pidfd || number == instance->fd)
        return false;
    scoped_fd int borrowed = pidfd_getfd(instance->pidfd, number, 0);
    scoped_fd int placed = borrowed == number ? take_fd(&borrowed) : dup2(borrowed, number);
    if (placed < 0)
        return false;
    if (epoll_ctl(instance->fd, EPOLL_CTL_ADD, number, &(struct epoll_event){0}) < 0)
        return errno == EEXIST;
    epoll_ctl(instance->fd, EPOLL_CTL_DEL, number, NULL);
    return false;
}

static uint32_t count_with_key(const struct index *index, int number)
{
    uint32_t count = 0;
    index_for_each (entry, index, (uint64_t)number)
        count++;
    return count;
}

static int save_targets(struct capture *capture, const struct identity *epoll, struct saved_file *file,
                        struct error *err)
{
    scoped_buffer struct buffer info = {0}, targets = {0};
    int r = procfs_read_fdinfo(epoll->pid, epoll->fd, &info, err);
    scoped_fd int pidfd = task_open_pidfd(epoll->pid), epoll_fd = pidfd_getfd(pidfd, epoll->fd, 0);
    struct instance instance = {pidfd, epoll_fd};

    /* One number can be in an instance several times, for different files. */
    scoped(index_free) struct index listed = {0}, saved = {0};
    for (const char *line = info.data; r == 0 && line; line = strchr(line + 1, '\n'))
        if (strncmp(line, "\ntfd:", 5) == 0)
            index_add(&listed, strtoul(line + 5, NULL, 10), 0);

    char *rest = info.data;
    for (char *line; r == 0 && (line = strsep(&rest, "\n"));) {
        if (strncmp(line, "tfd:", 4) != 0)
            continue;
        struct saved_epoll_target target = {.fd = (int32_t)procfs_inline_number(line, "tfd:", 10),
                                            .events = (uint32_t)procfs_inline_number(line, " events:", 16),
                                            .data = procfs_inline_number(line, " data:", 16)};
        struct kcmp_epoll_slot slot = {(uint32_t)epoll->fd, (uint32_t)target.fd,
                                       count_with_key(&saved, target.fd)};
        bool is_plain = count_with_key(&listed, target.fd) == 1 && is_still_open(&instance, target.fd);
        target.file =
            kcmp_find(&capture->kernel_objects,
                      (struct kcmp_key){KCMP_FILE, epoll->pid, target.fd,
                                        procfs_inline_number(line, " ino:", 16), is_plain ? NULL : &slot});
        if (target.file == NO_ROW)
            return refuse(err, "it watches descriptor %d, which no process has open any more", target.fd);
        index_add(&saved, (uint64_t)target.fd, 0);
        buffer_append(&targets, &target, sizeof target);
    }
    file->details = state_keep(&capture->state, targets.data, targets.length);
    return r;
}

struct job {
    struct capture *capture;
    struct error *err;
    int result;
};

/* On a thread with an empty table of descriptors, where any number can be borrowed. */
static void *save_instances(void *opaque)
{
    struct job *job = opaque;
    struct capture *capture = job->capture;
    if (close_range(STDERR_FILENO + 1, UINT_MAX, CLOSE_RANGE_UNSHARE) < 0)
        job->result = error_errno(job->err, "set a thread's descriptors apart");
    table_for_each (file, capture->state.files) {
        const struct identity *epoll = &capture->files.rows[table_index(capture->state.files, file)];
        if (job->result == 0 && file->kind == FILE_EPOLL && save_targets(capture, epoll, file, job->err) < 0)
            job->result =
                error_wrap(job->err, "%s: descriptor %d (epoll)", process_label(epoll->pid).text, epoll->fd);
    }
    return NULL;
}

int epolls_finish(struct capture *capture, struct error *err)
{
    bool any = false;
    table_for_each (file, capture->state.files)
        any |= file->kind == FILE_EPOLL;
    if (!any)
        return 0;
    struct job job = {capture, err, 0};
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, save_instances, &job)))
        return error_errno(err, "start a thread");
    pthread_join(thread, NULL);
    return job.result;
}
