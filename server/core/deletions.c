#include "core/deletions.h"

#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/scope.h"

#include <fcntl.h>
#include <sys/file.h>

struct deletion {
    const struct core *core;
    job_function *run, *done;
    void *job;
};

int deletions_begin(const struct core *core)
{
    int fd = openat(core->data_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (flock(fd, LOCK_SH | LOCK_NB) < 0 && errno == EWOULDBLOCK) {
        log_info("waiting for a backup to end");
        TEMP_FAILURE_RETRY(flock(fd, LOCK_SH));
    }
    return fd;
}

static void run_locked(void *job)
{
    const struct deletion *deletion = job;
    scoped_fd int lock_fd = deletions_begin(deletion->core);
    deletion->run(deletion->job);
}

static void finish(void *job)
{
    scoped_free struct deletion *deletion = job;
    if (deletion->done)
        deletion->done(deletion->job);
}

void deletion_submit(struct core *core, job_function *run, job_function *done, void *job)
{
    struct deletion *deletion = xcalloc(1, sizeof *deletion);
    *deletion = (struct deletion){core, run, done, job};
    workers_submit(core->deletions, run_locked, finish, deletion);
}
