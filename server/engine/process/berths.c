#include "engine/process/berths.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/cgroups.h"
#include "engine/process/demand.h"
#include "engine/process/process_engine.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#define MAX_RETIRED 2048
/* Neither a burst of restores nor its children's first work should share the processors with the making of
 * more. A host that stays busy gets its stock all the same. */
#define IDLE_AFTER_US (250 * 1000)
#define GIVE_WAY_FOR_US (2000 * 1000)
#define LOOK_AGAIN_AFTER_US (50 * 1000)

struct berths {
    struct engine *engine;
    atomic_uint serial;
    pthread_t stocker;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct demand demand;
    TABLE(struct berth) stock;
    TABLE(struct network) returned; /* not yet checked for traces */
    char retired[MAX_RETIRED][BERTH_NAME_SIZE];
    size_t retired_count;
    int64_t last_taken_us;
    bool stuck;      /* until the next is taken, which reports the cause if it lasts */
    bool has_chores; /* so the stocker will look again without being woken */
    bool closing;
    struct buffer new_traces; /* those of a network that nobody has used */
};

static int make_folder(const struct engine *engine, const char *name, struct error *err)
{
    return mkdirat(engine->berths_fd, name, 0700) < 0 ? error_errno(err, "create the sandbox's folder") : 0;
}

void berth_forget(const struct engine *engine, const char *name)
{
    sys_folder_remove(engine->files, name);
    cgroup_remove(engine->cgroups, name);
}

static void remove_folder_and_cgroup(const struct engine *engine, const char *name)
{
    folder_discard(engine->berths_fd, name);
    berth_forget(engine, name);
}

static void berth_clear(const struct engine *engine, struct berth *berth)
{
    network_close(&berth->network);
    remove_folder_and_cgroup(engine, berth->name);
}

static bool take_returned_network(struct berths *berths, struct network *ret)
{
    pthread_mutex_lock(&berths->lock);
    bool any = berths->returned.count > 0;
    if (any)
        *ret = berths->returned.rows[--berths->returned.count];
    pthread_mutex_unlock(&berths->lock);
    return any;
}

static int find_network(struct berths *berths, struct network *ret, struct error *err)
{
    if (take_returned_network(berths, ret)) {
        scoped_buffer struct buffer traces = {0};
        if (network_read_traces(ret, &traces) == 0 && strcmp(traces.data, berths->new_traces.data) == 0)
            return 0;
        network_close(ret);
    }
    const struct engine *engine = berths->engine;
    int r =
        network_make(engine->makes_links, cgroups_unkept_limit(engine->cgroups, CONTROLLER_PIDS), ret, err);
    if (r < 0)
        return r;
    pthread_mutex_lock(&berths->lock);
    if (!berths->new_traces.length && network_read_traces(ret, &berths->new_traces) < 0)
        buffer_clear(&berths->new_traces);
    pthread_mutex_unlock(&berths->lock);
    return 0;
}

static int make_berth(struct berths *berths, struct berth *ret, struct error *err)
{
    int r = find_network(berths, &ret->network, err);
    if (r < 0)
        return r;
    snprintf(ret->name, sizeof ret->name, "%u", berths->serial++);
    sys_folder_prepare(berths->engine->files, ret->name);
    if ((r = make_folder(berths->engine, ret->name, err)) < 0 ||
        (r = cgroup_create(berths->engine->cgroups, ret->name, err)) < 0)
        berth_clear(berths->engine, ret);
    return r;
}

/* A chore is one step of the idle work. It is called with the lock, and lets go of it while it works. */
typedef void chore(struct berths *berths);

static void add_a_berth(struct berths *berths)
{
    pthread_mutex_unlock(&berths->lock);
    struct berth berth;
    bool made = make_berth(berths, &berth, &(struct error){0}) == 0;
    pthread_mutex_lock(&berths->lock);
    if (made)
        *table_add(berths->stock) = berth;
    berths->stuck = !made;
}

static void drop_a_berth(struct berths *berths)
{
    struct berth berth = berths->stock.rows[--berths->stock.count];
    pthread_mutex_unlock(&berths->lock);
    berth_clear(berths->engine, &berth);
    pthread_mutex_lock(&berths->lock);
}

static void drop_a_network(struct berths *berths)
{
    struct network network = berths->returned.rows[--berths->returned.count];
    pthread_mutex_unlock(&berths->lock);
    network_close(&network);
    pthread_mutex_lock(&berths->lock);
}

static void remove_a_retired_one(struct berths *berths)
{
    char name[BERTH_NAME_SIZE];
    memcpy(name, berths->retired[--berths->retired_count], sizeof name);
    pthread_mutex_unlock(&berths->lock);
    remove_folder_and_cgroup(berths->engine, name);
    pthread_mutex_lock(&berths->lock);
}

static chore *next_chore(const struct berths *berths, size_t wanted)
{
    if (berths->stock.count < wanted && !berths->stuck)
        return add_a_berth;
    if (berths->stock.count > wanted)
        return drop_a_berth;
    if (berths->returned.count)
        return drop_a_network;
    return berths->retired_count ? remove_a_retired_one : NULL;
}

/* The caller is among the tasks that the kernel counts as running. */
static bool tasks_are_queueing(void)
{
    scoped_buffer struct buffer load = {0};
    int running = 0;
    if (read_file_at(AT_FDCWD, "/proc/loadavg", KIB, &load, &(struct error){0}) == 0 && load.length)
        sscanf(load.data, "%*s %*s %*s %d", &running);
    return running > get_nprocs();
}

static int64_t time_for_chores(const struct berths *berths, int64_t now_us)
{
    int64_t since_us = now_us - berths->last_taken_us;
    if (since_us < IDLE_AFTER_US)
        return berths->last_taken_us + IDLE_AFTER_US;
    return since_us < GIVE_WAY_FOR_US && tasks_are_queueing() ? now_us + LOOK_AGAIN_AFTER_US : now_us;
}

static void wait_until(struct berths *berths, int64_t at_us)
{
    pthread_cond_clockwait(&berths->changed, &berths->lock, CLOCK_MONOTONIC,
                           &(struct timespec){at_us / 1000000, at_us % 1000000 * 1000});
}

static void *keep_stocked(void *opaque)
{
    struct berths *berths = opaque;
    prctl(PR_SET_NAME, "berths");
    pthread_mutex_lock(&berths->lock);
    while (!berths->closing) {
        int64_t now_us = monotonic_us(), idle_at_us = time_for_chores(berths, now_us);
        size_t wanted = demand_spare(&berths->demand, now_us);
        chore *next = next_chore(berths, wanted);
        berths->has_chores = next;
        if (next && now_us >= idle_at_us)
            next(berths);
        else if (next || wanted > DEMAND_MIN_SPARE)
            wait_until(berths, next ? idle_at_us : berths->demand.peak_ends_us);
        else
            pthread_cond_wait(&berths->changed, &berths->lock);
    }
    for (chore *next; (next = next_chore(berths, 0));)
        next(berths);
    pthread_mutex_unlock(&berths->lock);
    return NULL;
}

/* With the lock. */
static void note_change(struct berths *berths)
{
    if (!berths->has_chores)
        pthread_cond_signal(&berths->changed);
}

int berths_open(struct engine *engine, struct berths **ret, struct error *err)
{
    scoped_free struct berths *berths = xcalloc(1, sizeof *berths);
    /* Nothing is made before the first sandbox. */
    *berths = (struct berths){.engine = engine,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER,
                              .stuck = true};
    if ((errno = pthread_create(&berths->stocker, NULL, keep_stocked, berths)))
        return error_errno(err, "start a thread");
    *ret = take_pointer(&berths);
    return 0;
}

void berths_close(struct berths *berths)
{
    if (!berths)
        return;
    pthread_mutex_lock(&berths->lock);
    berths->closing = true;
    pthread_cond_signal(&berths->changed);
    pthread_mutex_unlock(&berths->lock);
    pthread_join(berths->stocker, NULL);
    free(berths->stock.rows);
    free(berths->returned.rows);
    buffer_free(&berths->new_traces);
    free(berths);
}

static bool take_from_stock(struct berths *berths, struct berth *ret)
{
    pthread_mutex_lock(&berths->lock);
    bool in_stock = berths->stock.count > 0;
    if (in_stock)
        *ret = berths->stock.rows[--berths->stock.count];
    berths->last_taken_us = monotonic_us();
    demand_rise(&berths->demand, berths->last_taken_us);
    berths->stuck = false;
    note_change(berths);
    pthread_mutex_unlock(&berths->lock);
    return in_stock;
}

int berth_take(struct berths *berths, const char *id, struct berth *ret, struct error *err)
{
    int r = take_from_stock(berths, ret) ? 0 : make_berth(berths, ret, err);
    scoped_free char *folder = r < 0 ? NULL : xasprintf("%s.%s", id, ret->name);
    if (folder && renameat(berths->engine->berths_fd, ret->name, berths->engine->sandboxes_fd, folder) < 0) {
        r = error_errno(err, "create the sandbox's folder");
        berth_clear(berths->engine, ret);
    }
    if (r < 0)
        berths_vacate(berths, &(struct network){-1, -1});
    return r;
}

void berths_vacate(struct berths *berths, struct network *network)
{
    pthread_mutex_lock(&berths->lock);
    int64_t now_us = monotonic_us();
    demand_fall(&berths->demand, now_us);
    bool is_wanted = network->namespace_fd >= 0 && berths->new_traces.length &&
                     berths->stock.count + berths->returned.count < demand_spare(&berths->demand, now_us);
    if (is_wanted)
        *table_add(berths->returned) = *network;
    note_change(berths);
    pthread_mutex_unlock(&berths->lock);
    if (!is_wanted)
        network_close(network);
}

bool berths_retire(struct berths *berths, const char *folder, const char *name)
{
    const struct engine *engine = berths->engine;
    scoped_dir DIR *files = open_dir_at(engine->sandboxes_fd, folder);
    if (!files || next_entry(files) || renameat(engine->sandboxes_fd, folder, engine->berths_fd, name) < 0)
        return false;

    pthread_mutex_lock(&berths->lock);
    bool has_room = berths->retired_count < MAX_RETIRED;
    if (has_room)
        snprintf(berths->retired[berths->retired_count++], BERTH_NAME_SIZE, "%s", name);
    note_change(berths);
    pthread_mutex_unlock(&berths->lock);
    if (!has_room)
        remove_folder_and_cgroup(engine, name);
    return true;
}
