/* A timerfd runs on while its processes are frozen. From its deadline until the kernel has handled that,
 * which a stalled processor can put off for milliseconds, it reads like one that is not set. */
#include "coppice/parallel.h"
#include "engine/process/capture/capture.h"

#include <sched.h>
#include <string.h>
#include <sys/timerfd.h>

#define NANOSECONDS 1000000000

static int save(struct capture *capture, const struct identity *timer, int fd, struct saved_file *file,
                struct error *err)
{
    /* Asking for its time also brings its ticks up to date. */
    struct saved_timerfd saved = {.unread_ticks = UINT64_MAX};
    struct itimerspec setting;
    scoped_buffer struct buffer info = {0};
    for (int tries = 0; tries < 3; tries++) {
        uint64_t earlier_ticks = saved.unread_ticks;
        if (timerfd_gettime(fd, &setting) < 0)
            return error_errno(err, "read the timer");
        int r = procfs_read_fdinfo(timer->pid, timer->fd, &info, err);
        if (r < 0)
            return r;
        if ((saved.unread_ticks = procfs_number(info.data, "ticks", 10)) == earlier_ticks)
            break;
    }
    saved.clock = (int32_t)procfs_number(info.data, "clockid", 10);
    saved.flags = (uint32_t)procfs_number(info.data, "settime flags", 8);

    int64_t value_ns = setting.it_value.tv_sec * NANOSECONDS + setting.it_value.tv_nsec;
    /* Setting a timer clears its ticks, so one that repeats and has some is due again. */
    if (!value_ns && saved.unread_ticks && (setting.it_interval.tv_sec || setting.it_interval.tv_nsec))
        value_ns = 1;
    if (value_ns && saved.flags & TFD_TIMER_ABSTIME &&
        __builtin_add_overflow(value_ns, sandbox_clock_ns(capture, saved.clock), &value_ns))
        value_ns = INT64_MAX;
    setting.it_value = (struct timespec){value_ns / NANOSECONDS, value_ns % NANOSECONDS};
    memcpy(saved.setting, &setting, sizeof saved.setting);
    file->details = state_keep(&capture->state, &saved, sizeof saved);
    return 0;
}

int timerfd_save(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                 struct error *err)
{
    return save(capture, &(struct identity){.pid = descriptor->pid, .fd = descriptor->number}, descriptor->fd,
                file, err);
}

static bool seems_unset(const struct state *state, const struct saved_file *file)
{
    const struct saved_timerfd *saved =
        file->kind == FILE_TIMERFD ? state_record(state, file->details, sizeof *saved) : NULL;
    const struct itimerspec *setting = saved ? (const struct itimerspec *)saved->setting : NULL;
    return saved && !saved->unread_ticks && !setting->it_value.tv_sec && !setting->it_value.tv_nsec;
}

/* A processor handles all its timers that are due when it ends a sleep. */
static void sleep_on_processor(void *unused, size_t processor)
{
    (void)unused;
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(processor, &only);
    if (sched_setaffinity(0, sizeof only, &only) == 0)
        nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
}

int timerfds_finish(struct capture *capture, struct error *err)
{
    bool have_slept = false;
    table_for_each (file, capture->state.files) {
        if (!seems_unset(&capture->state, file))
            continue;
        if (!have_slept &&
            parallel_for((size_t)sysconf(_SC_NPROCESSORS_CONF), sleep_on_processor, NULL, err) < 0)
            return error_result(err);
        have_slept = true;
        const struct identity *timer = &capture->files.rows[table_index(capture->state.files, file)];
        scoped_fd int fd = task_borrow_fd(timer->pid, timer->fd);
        if (fd < 0 ? error_errno(err, "reach a timer") < 0 : save(capture, timer, fd, file, err) < 0)
            return error_result(err);
    }
    return 0;
}
