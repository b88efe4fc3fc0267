/* A volume is committed when its sandbox calls fsync, and a few seconds after any change. A thread of its own
 * does the waiting, and one commit answers every fsync that came before it began. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "programs/files/daemon.h"

#include <fcntl.h>
#include <libgen.h>

#define COMMIT_AFTER_US (5 * 1000 * 1000)
/* With this much waiting to be freed, it is committed at the next look. */
#define URGENT_STALE_BYTES (16 * MIB)
/* Commits that nobody waits for begin only while fewer than this are under way. */
#define MAX_COMMITTERS 16

static atomic_uint committers;

/* A restored process may call fsync just before its sandbox is marked. */
static int sync_mark(const char *path)
{
    scoped_free char *copy = xstrdup(path);
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    scoped_fd int folder_fd = fd < 0 ? -1 : open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return folder_fd < 0 || fsync(fd) < 0 || fsync(folder_fd) < 0 ? -errno : 0;
}

/* Lets go of the lock while it waits. */
static int commit_once(struct served *served)
{
    if (served->has_committed && !volume_has_uncommitted(served->volume))
        return volume_fault(served->volume) ? -EIO : 0;
    struct commit commit;
    int r = commit_begin(served->volume, &commit);
    if (r < 0)
        return r;
    served->commit_due_us = 0;
    pthread_mutex_unlock(&served->lock);
    r = commit_write(&commit);
    int marked = r < 0 || served->has_committed ? 0 : sync_mark(served->opening.mark_path);
    pthread_mutex_lock(&served->lock);
    served->has_committed = marked == 0;
    return commit_end(served->volume, &commit, r) < 0 ? r : marked == -ENOENT ? 0 : marked;
}

static int commit_for_all(struct served *served)
{
    int r;
    do {
        __typeof__(served->awaiting_commit) callers = served->awaiting_commit;
        served->awaiting_commit = (__typeof__(callers)){0};
        r = commit_once(served);
        table_for_each (caller, callers)
            answer_send(*caller, r, NULL, 0);
        free(callers.rows);
    } while (served->awaiting_commit.count);
    served->has_committer = false;
    pthread_cond_broadcast(&served->committer_left);
    return r;
}

static void *run_committer(void *opaque)
{
    struct served *served = opaque;
    pthread_mutex_lock(&served->lock);
    commit_for_all(served);
    served_leave(&served);
    committers--;
    return NULL;
}

void commit_in_background(struct served *served)
{
    if (served->has_committer)
        return;
    served->has_committer = true;
    served->references++;
    committers++;
    start_thread(run_committer, served);
}

int commit_and_wait(struct served *served)
{
    while (served->has_committer)
        pthread_cond_wait(&served->committer_left, &served->lock);
    served->has_committer = true;
    return commit_for_all(served);
}

void commit_if_due(struct served *served)
{
    if (!volume_has_uncommitted(served->volume))
        return;
    int64_t now_us = monotonic_us();
    served->commit_due_us = served->commit_due_us ? served->commit_due_us : now_us + COMMIT_AFTER_US;
    if ((now_us >= served->commit_due_us || volume_stale_bytes(served->volume) >= URGENT_STALE_BYTES) &&
        committers < MAX_COMMITTERS)
        commit_in_background(served);
}

int serve_fsync(struct request *request)
{
    /* The server calls it only to have the kernel write mapped pages. */
    if (request->header->uid - settings.first_id >= VOLUME_ID_COUNT)
        return 0;
    *table_add(request->served->awaiting_commit) = request->caller;
    commit_in_background(request->served);
    return NO_ANSWER;
}

void commit_changes(struct served *served)
{
    if (served->has_committer || volume_has_uncommitted(served->volume))
        commit_and_wait(served);
}
