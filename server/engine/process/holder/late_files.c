/* What each process does for its own descriptors once the tree exists. Files that name a process could not be
 * opened earlier. An epoll instance is filled by its first holder, since a signalfd in it wakes whoever added
 * it. */
#include "engine/process/holder/holder.h"
#include "engine/process/shared/paths.h"

#include <linux/sched.h>
#include <sys/pidfd.h>
#include <sys/wait.h>

bool file_is_late(const struct saved_file *file)
{
    return file->kind == FILE_PIDFD || file->kind == FILE_PROC;
}

static int open_dead_pidfd(void)
{
    int pidfd = -1;
    struct clone_args arguments = {.flags = CLONE_PIDFD, .pidfd = (uintptr_t)&pidfd};
    pid_t pid = (pid_t)syscall(SYS_clone3, &arguments, sizeof arguments);
    if (pid == 0)
        _exit(0);
    return pid < 0 || waitpid(pid, NULL, __WALL) < 0 ? -1 : pidfd;
}

static int open_late(const struct state *state, const struct saved_file *file)
{
    if (file->kind == FILE_PROC) {
        struct open_how how = {.flags = file->flags & (O_ACCMODE | O_PATH | O_DIRECTORY),
                               .resolve = RESOLVE_NO_SYMLINKS};
        return (int)syscall(SYS_openat2, AT_FDCWD, state_text(state, file->details), &how, sizeof how);
    }
    const int32_t *pid = state_record(state, file->details, sizeof *pid);
    return pid && *pid ? pidfd_open(*pid, 0) : open_dead_pidfd();
}

static bool is_first_holder(const struct state *state, const struct saved_descriptor *descriptor)
{
    for (const struct saved_descriptor *other = state->descriptors.rows; other < descriptor; other++)
        if (other->file == descriptor->file)
            return false;
    return true;
}

int late_files_open(const struct holder *holder, const struct saved_process *process, struct error *err)
{
    const struct state *state = &holder->state;
    range_for_each (descriptor, state->descriptors, process->descriptors) {
        const struct saved_file *file = &state->files.rows[descriptor->file];
        if (file_is_late(file) && file_put_in_place(holder, file, open_late(state, file)) < 0)
            return error_errno(err, "reopen descriptor %d", descriptor->fd);
    }
    range_for_each (descriptor, state->descriptors, process->descriptors) {
        const struct saved_file *file = &state->files.rows[descriptor->file];
        int r = file->kind == FILE_EPOLL && is_first_holder(state, descriptor)
                    ? epoll_add_targets(holder, file, err)
                    : 0;
        if (r < 0)
            return r;
    }
    return 0;
}
