#include "engine/process/slots/slots.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/process_engine.h"
#include "engine/process/slots/demand.h"
#include "host/cgroups/cgroups.h"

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

struct slots {
    struct engine *engine;
    atomic_uint serial;
    pthread_t stocker;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct demand demand;
    TABLE(struct slot) stock;
    TABLE(struct network) returned; /* not yet checked for traces */
    char retired[MAX_RETIRED][SLOT_NAME_SIZE];
    size_t retired_count;
    int64_t last_taken_us;
    bool stuck;      /* until the next is taken, which reports the cause if it lasts */
    bool has_chores; /* so the stocker will look again without being woken */
    bool closing;
    struct buffer new_traces; /* those of a network that nobody has used */
};

static int make_folder(const struct engine *engine, const char *name, struct error *err)
{
    return mkdirat(engine->slots_fd, name, 0700) < 0 ? error_errno(err, "create the sandbox's folder") : 0;
}

void slot_forget(const struct engine *engine, const char *name)
{
    sys_folder_remove(engine->files, name);
    cgroup_remove(engine->cgroups, name);
}

static void remove_folder_and_cgroup(const struct engine *engine, const char *name)
{
    folder_discard(engine->slots_fd, name);
    slot_forget(engine, name);
}

static void slot_clear(const struct engine *engine, struct slot *slot)
{
    network_close(&slot->network);
    remove_folder_and_cgroup(engine, slot->name);
}

static bool take_returned_network(struct slots *slots, struct network *ret)
{
    pthread_mutex_lock(&slots->lock);
    bool any = slots->returned.count > 0;
    if (any)
        *ret = slots->returned.rows[--slots->returned.count];
    pthread_mutex_unlock(&slots->lock);
    return any;
}

static int find_network(struct slots *slots, struct network *ret, struct error *err)
{
    if (take_returned_network(slots, ret)) {
        scoped_buffer struct buffer traces = {0};
        if (network_read_traces(ret, &traces) == 0 && strcmp(traces.data, slots->new_traces.data) == 0)
            return 0;
        network_close(ret);
    }
    const struct engine *engine = slots->engine;
    int r =
        network_make(engine->makes_links, cgroups_unkept_limit(engine->cgroups, CONTROLLER_PIDS), ret, err);
    if (r < 0)
        return r;
    pthread_mutex_lock(&slots->lock);
    if (!slots->new_traces.length && network_read_traces(ret, &slots->new_traces) < 0)
        buffer_clear(&slots->new_traces);
    pthread_mutex_unlock(&slots->lock);
    return 0;
}

static int make_slot(struct slots *slots, struct slot *ret, struct error *err)
{
    int r = find_network(slots, &ret->network, err);
    if (r < 0)
        return r;
    snprintf(ret->name, sizeof ret->name, "%u", slots->serial++);
    sys_folder_prepare(slots->engine->files, ret->name);
    if ((r = make_folder(slots->engine, ret->name, err)) < 0 ||
        (r = cgroup_create(slots->engine->cgroups, ret->name, err)) < 0)
        slot_clear(slots->engine, ret);
    return r;
}

/* A chore is one step of the idle work. It is called with the lock, and lets go of it while it works. */
typedef void chore(struct slots *slots);

static void add_a_slot(struct slots *slots)
{
    pthread_mutex_unlock(&slots->lock);
    struct slot slot;
    bool made = make_slot(slots, &slot, &(struct error){0}) == 0;
    pthread_mutex_lock(&slots->lock);
    if (made)
        *table_add(slots->stock) = slot;
    slots->stuck = !made;
}

static void drop_a_slot(struct slots *slots)
{
    struct slot slot = slots->stock.rows[--slots->stock.count];
    pthread_mutex_unlock(&slots->lock);
    slot_clear(slots->engine, &slot);
    pthread_mutex_lock(&slots->lock);
}

static void drop_a_network(struct slots *slots)
{
    struct network network = slots->returned.rows[--slots->returned.count];
    pthread_mutex_unlock(&slots->lock);
    network_close(&network);
    pthread_mutex_lock(&slots->lock);
}

static void remove_a_retired_one(struct slots *slots)
{
    char name[SLOT_NAME_SIZE];
    memcpy(name, slots->retired[--slots->retired_count], sizeof name);
    pthread_mutex_unlock(&slots->lock);
    remove_folder_and_cgroup(slots->engine, name);
    pthread_mutex_lock(&slots->lock);
}

static chore *next_chore(const struct slots *slots, size_t wanted)
{
    if (slots->stock.count < wanted && !slots->stuck)
        return add_a_slot;
    if (slots->stock.count > wanted)
        return drop_a_slot;
    if (slots->returned.count)
        return drop_a_network;
    return slots->retired_count ? remove_a_retired_one : NULL;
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

static int64_t time_for_chores(const struct slots *slots, int64_t now_us)
{
    int64_t since_us = now_us - slots->last_taken_us;
    if (since_us < IDLE_AFTER_US)
        return slots->last_taken_us + IDLE_AFTER_US;
    return since_us < GIVE_WAY_FOR_US && tasks_are_queueing() ? now_us + LOOK_AGAIN_AFTER_US : now_us;
}

static void wait_until(struct slots *slots, int64_t at_us)
{
    pthread_cond_clockwait(&slots->changed, &slots->lock, CLOCK_MONOTONIC,
                           &(struct timespec){at_us / 1000000, at_us % 1000000 * 1000});
}

static void *keep_stocked(void *opaque)
{
    struct slots *slots = opaque;
    prctl(PR_SET_NAME, "slots");
    pthread_mutex_lock(&slots->lock);
    while (!slots->closing) {
        int64_t now_us = monotonic_us(), idle_at_us = time_for_chores(slots, now_us);
        size_t wanted = demand_spare(&slots->demand, now_us);
        chore *next = next_chore(slots, wanted);
        slots->has_chores = next;
        if (next && now_us >= idle_at_us)
            next(slots);
        else if (next || wanted > DEMAND_MIN_SPARE)
            wait_until(slots, next ? idle_at_us : slots->demand.peak_ends_us);
        else
            pthread_cond_wait(&slots->changed, &slots->lock);
    }
    /* If sandboxes run on, a next server is waiting, and will do this when it is idle. */
    for (chore *next; !slots->engine->sandbox_count && (next = next_chore(slots, 0));)
        next(slots);
    pthread_mutex_unlock(&slots->lock);
    return NULL;
}

/* With the lock. */
static void note_change(struct slots *slots)
{
    if (!slots->has_chores)
        pthread_cond_signal(&slots->changed);
}

/* With the lock. False if there is no room. */
static bool add_retired(struct slots *slots, const char *name)
{
    bool has_room = slots->retired_count < MAX_RETIRED && strlen(name) < SLOT_NAME_SIZE;
    if (has_room)
        snprintf(slots->retired[slots->retired_count++], SLOT_NAME_SIZE, "%s", name);
    return has_room;
}

/* With the lock. */
static void reserve_name(struct slots *slots, const char *name)
{
    unsigned serial = (unsigned)strtoul(name, NULL, 10);
    if (serial >= slots->serial)
        slots->serial = serial + 1;
}

int slots_open(struct engine *engine, struct slots **ret, struct error *err)
{
    scoped_free struct slots *slots = xcalloc(1, sizeof *slots);
    /* Nothing is made before the first sandbox. */
    *slots = (struct slots){.engine = engine,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .changed = PTHREAD_COND_INITIALIZER,
                            .last_taken_us = monotonic_us(),
                            .stuck = true};
    scoped_dir DIR *stale = open_dir_at(engine->slots_fd, ".");
    for (struct dirent *entry; stale && (entry = next_entry(stale));)
        if (engine->survivors.count && add_retired(slots, entry->d_name))
            reserve_name(slots, entry->d_name);
        else
            remove_folder_and_cgroup(engine, entry->d_name);
    if ((errno = pthread_create(&slots->stocker, NULL, keep_stocked, slots)))
        return error_errno(err, "start a thread");
    *ret = take_pointer(&slots);
    return 0;
}

void slots_close(struct slots *slots)
{
    if (!slots)
        return;
    pthread_mutex_lock(&slots->lock);
    slots->closing = true;
    pthread_cond_signal(&slots->changed);
    pthread_mutex_unlock(&slots->lock);
    pthread_join(slots->stocker, NULL);
    free(slots->stock.rows);
    free(slots->returned.rows);
    buffer_free(&slots->new_traces);
    free(slots);
}

void slots_occupy(struct slots *slots, const char *name)
{
    pthread_mutex_lock(&slots->lock);
    reserve_name(slots, name);
    demand_rise(&slots->demand, monotonic_us());
    pthread_mutex_unlock(&slots->lock);
}

static bool take_from_stock(struct slots *slots, struct slot *ret)
{
    pthread_mutex_lock(&slots->lock);
    bool in_stock = slots->stock.count > 0;
    if (in_stock)
        *ret = slots->stock.rows[--slots->stock.count];
    slots->last_taken_us = monotonic_us();
    demand_rise(&slots->demand, slots->last_taken_us);
    slots->stuck = false;
    note_change(slots);
    pthread_mutex_unlock(&slots->lock);
    return in_stock;
}

int slot_take(struct slots *slots, const char *id, struct slot *ret, struct error *err)
{
    int r = take_from_stock(slots, ret) ? 0 : make_slot(slots, ret, err);
    scoped_free char *folder = r < 0 ? NULL : xasprintf("%s.%s", id, ret->name);
    if (folder && renameat(slots->engine->slots_fd, ret->name, slots->engine->sandboxes_fd, folder) < 0) {
        r = error_errno(err, "create the sandbox's folder");
        slot_clear(slots->engine, ret);
    }
    if (r < 0)
        slots_vacate(slots, &(struct network){-1, -1});
    return r;
}

void slots_vacate(struct slots *slots, struct network *network)
{
    pthread_mutex_lock(&slots->lock);
    int64_t now_us = monotonic_us();
    demand_fall(&slots->demand, now_us);
    bool is_wanted = network->namespace_fd >= 0 && slots->new_traces.length &&
                     slots->stock.count + slots->returned.count < demand_spare(&slots->demand, now_us);
    if (is_wanted)
        *table_add(slots->returned) = *network;
    note_change(slots);
    pthread_mutex_unlock(&slots->lock);
    if (!is_wanted)
        network_close(network);
}

bool slots_retire(struct slots *slots, const char *folder, const char *name)
{
    const struct engine *engine = slots->engine;
    scoped_dir DIR *files = open_dir_at(engine->sandboxes_fd, folder);
    if (!files || next_entry(files) || renameat(engine->sandboxes_fd, folder, engine->slots_fd, name) < 0)
        return false;

    pthread_mutex_lock(&slots->lock);
    bool has_room = add_retired(slots, name);
    note_change(slots);
    pthread_mutex_unlock(&slots->lock);
    if (!has_room)
        remove_folder_and_cgroup(engine, name);
    return true;
}
