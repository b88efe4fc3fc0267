/* What each process does for its own descriptors once the tree exists. Files that name a process could not be
 * opened earlier. An epoll instance is filled by its first zygote, since a signalfd in it wakes whoever added
 * it. */
#include "engine/process/shared/kernel/paths.h"
#include "programs/zygote/nesting/nesting.h"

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

static int open_late(const struct zygote *zygote, const struct saved_file *file)
{
    const struct state *state = &zygote->state;
    if (file->kind == FILE_PROC) {
        struct open_how how = {.flags = file->flags & (O_ACCMODE | O_PATH | O_DIRECTORY),
                               .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_SYMLINKS};
        return (int)syscall(SYS_openat2, file->object ? AT_FDCWD : zygote->nesting.root,
                            state_text(state, file->details), &how, sizeof how);
    }
    const int32_t *pid = state_record(state, file->details, sizeof *pid);
    return pid && *pid ? pidfd_open(local_pid(zygote, *pid), 0) : open_dead_pidfd();
}

static int add_targets(const struct zygote *zygote, const struct saved_process *process, bool spent,
                       struct error *err)
{
    const struct state *state = &zygote->state;
    int r = 0;
    table_for_each (file, state->files) {
        size_t count;
        const struct saved_epoll_target *targets = epoll_targets(state, file, &count);
        if (!count)
            continue;
        bool holds_epoll_first = process_holds_first(zygote, process, table_index(state->files, file));
        for (size_t i = 0; r == 0 && i < count; i++) {
            /* An entry lasts only as long as its file, so a late one is added by a process that keeps it. */
            bool adds = file_is_late(&state->files.rows[targets[i].file])
                            ? process_holds_first(zygote, process, targets[i].file)
                            : holds_epoll_first;
            if (adds && epoll_target_is_spent(&targets[i]) == spent)
                r = epoll_add_target(zygote, file, &targets[i], err);
        }
    }
    return r;
}

int late_files_open(const struct zygote *zygote, const struct saved_process *process, struct error *err)
{
    const struct state *state = &zygote->state;
    range_for_each (descriptor, state->descriptors, process->descriptors) {
        const struct saved_file *file = &state->files.rows[descriptor->file];
        if (file_is_late(file) && file_put_in_place(zygote, file, open_late(zygote, file)) < 0)
            return error_errno(err, "reopen descriptor %d", descriptor->fd);
    }
    /* Spent targets go first, so that firing them takes no other target's event. */
    int r = add_targets(zygote, process, true, err);
    return r < 0 ? r : add_targets(zygote, process, false, err);
}
