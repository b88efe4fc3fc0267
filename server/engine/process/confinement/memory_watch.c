#include "engine/process/confinement/memory_watch.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/procfs.h"

#include <ctype.h>
#include <signal.h>
#include <string.h>
#include <sys/param.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>

#define MIN_REST_US (100 * 1000)
/* So it takes at most a tenth of a processor, however many sandboxes there are. */
#define REST_PER_WORK 9

struct memory_watch {
    const struct engine *engine;
    struct limits limits;
    pthread_t thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct list sandboxes;
    const struct watched_memory *current; /* is being looked at, and must stay */
    bool stopping;
};

/* Where a process's memory is read from. */
struct gauge {
    const char *file, *anonymous, *shared;
};

/* The first is quick, but counts a page once for each process that has it. */
static const struct gauge RESIDENT = {"status", "RssAnon", "RssShmem"};
static const struct gauge PROPORTIONAL = {"smaps_rollup", "Pss_Anon", "Pss_Shmem"};

struct tally {
    uint64_t bytes, twins_bytes, threads;
    uint64_t largest_bytes;
    int largest_fd; /* its folder in /proc; never the agent's */
};

static void tally_close(struct tally *tally)
{
    close_fd(&tally->largest_fd);
}

static void add_process(struct tally *tally, DIR *proc, const char *pid, const struct gauge *gauge)
{
    scoped_fd int fd = openat(dirfd(proc), pid, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    scoped_buffer struct buffer text = {0};
    struct error ignored;
    if (fd < 0 || read_file_at(fd, RESIDENT.file, MIB, &text, &ignored) < 0 || !text.length)
        return;
    bool is_twin = text_after(procfs_field(text.data, "Name"), "coppice-twin\n");
    tally->threads += procfs_number(text.data, "Threads", 10);
    if (gauge != &RESIDENT && (read_file_at(fd, gauge->file, MIB, &text, &ignored) < 0 || !text.length))
        return;
    uint64_t bytes =
        KIB * (procfs_number(text.data, gauge->anonymous, 10) + procfs_number(text.data, gauge->shared, 10));
    *(is_twin ? &tally->twins_bytes : &tally->bytes) += bytes;
    if (bytes > tally->largest_bytes && strcmp(pid, "1") != 0) {
        tally_close(tally);
        tally->largest_fd = take_fd(&fd);
        tally->largest_bytes = bytes;
    }
}

/* By the sandbox's own /proc, which lists nothing else. As under cgroups, what it inherited is the
 * server's, and a capture's copies may take as much again. */
static bool is_over_limit(const struct memory_watch *watch, const struct watched_memory *sandbox,
                          const struct gauge *gauge, struct tally *tally)
{
    tally_close(tally);
    *tally = (struct tally){.largest_fd = -1};
    scoped_free char *path = xasprintf("/proc/%d/root/proc", sandbox->agent);
    scoped_dir DIR *proc = open_dir_at(AT_FDCWD, path);
    /* The number of an adopted agent that has ended may be any process's. */
    if (sandbox->agent_pidfd >= 0 && process_exits_within(sandbox->agent_pidfd, 0))
        return false;
    for (struct dirent *entry; proc && (entry = next_entry(proc));)
        if (isdigit((unsigned char)*entry->d_name))
            add_process(tally, proc, entry->d_name, gauge);
    return MAX(tally->bytes, tally->twins_bytes) > watch->limits.memory_bytes + sandbox->inherited_bytes;
}

static void look_at(const struct memory_watch *watch, struct watched_memory *sandbox)
{
    scoped(tally_close) struct tally tally = {.largest_fd = -1};
    if (is_over_limit(watch, sandbox, &RESIDENT, &tally) &&
        is_over_limit(watch, sandbox, &PROPORTIONAL, &tally) && tally.largest_fd >= 0) {
        sandbox->kills++; /* first, since the command's end is blamed by it */
        pidfd_send_signal(tally.largest_fd, SIGKILL, NULL, 0);
    }
    struct sys_report report = {.limits = watch->limits,
                                .used_bytes = MIN(tally.bytes, watch->limits.memory_bytes),
                                .processes = tally.threads};
    sys_folder_report(watch->engine->files, sandbox->slot_name, report, &(struct error){0});
}

/* With the lock, which it lets go of for each. */
static void look_at_all(struct memory_watch *watch)
{
    for (struct watched_memory *each = list_first(&watch->sandboxes, struct watched_memory, link); each;
         each = list_after(&watch->sandboxes, &each->link, struct watched_memory, link)) {
        watch->current = each;
        pthread_mutex_unlock(&watch->lock);
        look_at(watch, each);
        pthread_mutex_lock(&watch->lock);
        watch->current = NULL;
        pthread_cond_broadcast(&watch->changed);
    }
}

static void *keep_watch(void *opaque)
{
    struct memory_watch *watch = opaque;
    prctl(PR_SET_NAME, "memory-watch");
    pthread_mutex_lock(&watch->lock);
    while (!watch->stopping) {
        int64_t start_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
        look_at_all(watch);
        int64_t work_us = (clock_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns) / 1000;
        int64_t next_us = monotonic_us() + MAX(MIN_REST_US, REST_PER_WORK * work_us);
        if (!watch->stopping)
            pthread_cond_clockwait(&watch->changed, &watch->lock, CLOCK_MONOTONIC,
                                   &(struct timespec){next_us / 1000000, next_us % 1000000 * 1000});
    }
    pthread_mutex_unlock(&watch->lock);
    return NULL;
}

int memory_watch_start(const struct engine *engine, struct memory_watch **ret, struct error *err)
{
    *ret = NULL;
    if (!cgroups_unkept_limit(engine->cgroups, CONTROLLER_MEMORY))
        return 0;
    scoped_free struct memory_watch *watch = xcalloc(1, sizeof *watch);
    *watch = (struct memory_watch){.engine = engine,
                                   .limits = cgroups_limits(engine->cgroups, (struct sandbox_size){0}),
                                   .lock = PTHREAD_MUTEX_INITIALIZER,
                                   .changed = PTHREAD_COND_INITIALIZER};
    list_init(&watch->sandboxes);
    if ((errno = pthread_create(&watch->thread, NULL, keep_watch, watch)))
        return error_errno(err, "start a thread");
    *ret = take_pointer(&watch);
    return 0;
}

void memory_watch_stop(struct memory_watch *watch)
{
    if (!watch)
        return;
    pthread_mutex_lock(&watch->lock);
    watch->stopping = true;
    pthread_cond_broadcast(&watch->changed);
    pthread_mutex_unlock(&watch->lock);
    pthread_join(watch->thread, NULL);
    free(watch);
}

void memory_watch_add(struct memory_watch *watch, struct watched_memory *sandbox)
{
    if (!watch)
        return;
    pthread_mutex_lock(&watch->lock);
    list_append(&watch->sandboxes, &sandbox->link);
    pthread_mutex_unlock(&watch->lock);
}

void memory_watch_remove(struct memory_watch *watch, struct watched_memory *sandbox)
{
    if (!watch)
        return;
    pthread_mutex_lock(&watch->lock);
    while (watch->current == sandbox)
        pthread_cond_wait(&watch->changed, &watch->lock);
    list_remove(&sandbox->link);
    pthread_mutex_unlock(&watch->lock);
}
