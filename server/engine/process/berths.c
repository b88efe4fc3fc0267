#include "engine/process/berths.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/cgroups.h"
#include "engine/process/process_engine.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#define STOCK 128
#define MAX_RETIRED 2048
/* A burst of restores should not share the processors with the making of more. */
#define IDLE_AFTER_US (250 * 1000)

struct berths {
    struct engine *engine;
    atomic_uint serial;
    pthread_t stocker;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct berth stock[STOCK];
    size_t count;
    char retired[MAX_RETIRED][BERTH_NAME_SIZE];
    size_t retired_count;
    int64_t last_taken_us;
    bool stuck; /* until the next is taken, which reports the cause if it lasts */
    bool closing;
    struct buffer new_traces; /* those of a network that nobody has used */
};

static int make_folders(const struct engine *engine, const char *name, struct error *err)
{
    static const char *const parts[] = {"", "/upper", "/work", "/work/index"};
    for (size_t i = 0; i < ARRAY_LENGTH(parts); i++) {
        scoped_free char *path = xasprintf("%s%s", name, parts[i]);
        if (mkdirat(engine->berths_fd, path, 0700) < 0)
            return error_errno(err, "create the sandbox's folder");
    }
    return quota_impose(engine, engine->berths_fd, name, err);
}

static void remove_folder_and_cgroup(const struct engine *engine, const char *name)
{
    struct error err;
    quota_lift(engine, engine->berths_fd, name);
    if (remove_tree_at(engine->berths_fd, name, &err) < 0)
        log_error("%s", err.message);
    cgroup_remove(engine->cgroups, name);
}

static void berth_clear(const struct engine *engine, struct berth *berth)
{
    network_close(&berth->network);
    remove_folder_and_cgroup(engine, berth->name);
}

/* Takes the network, whatever the outcome. */
static int make_berth_around(struct berths *berths, struct network network, struct berth *ret,
                             struct error *err)
{
    snprintf(ret->name, sizeof ret->name, "%u", berths->serial++);
    ret->network = network;
    int r;
    if ((r = make_folders(berths->engine, ret->name, err)) < 0 ||
        (r = cgroup_create(berths->engine->cgroups, ret->name, err)) < 0)
        berth_clear(berths->engine, ret);
    return r;
}

static int make_berth(struct berths *berths, struct berth *ret, struct error *err)
{
    struct network network;
    int r = network_make(berths->engine->makes_links, &network, err);
    if (r < 0)
        return r;
    pthread_mutex_lock(&berths->lock);
    if (!berths->new_traces.length && network_read_traces(&network, &berths->new_traces) < 0)
        buffer_clear(&berths->new_traces);
    pthread_mutex_unlock(&berths->lock);
    return make_berth_around(berths, network, ret, err);
}

static void add_to_stock(struct berths *berths, struct berth *berth)
{
    pthread_mutex_lock(&berths->lock);
    bool has_room = berths->count < STOCK;
    if (has_room)
        berths->stock[berths->count++] = *berth;
    pthread_mutex_unlock(&berths->lock);
    if (!has_room)
        berth_clear(berths->engine, berth);
}

static void *keep_stocked(void *opaque)
{
    struct berths *berths = opaque;
    prctl(PR_SET_NAME, "berths");
    pthread_mutex_lock(&berths->lock);
    while (!berths->closing) {
        int64_t idle_at_us = berths->last_taken_us + IDLE_AFTER_US;
        bool is_stocked = berths->count == STOCK || berths->stuck;
        if (is_stocked && !berths->retired_count) {
            pthread_cond_wait(&berths->changed, &berths->lock);
        } else if (monotonic_us() < idle_at_us) {
            pthread_cond_clockwait(&berths->changed, &berths->lock, CLOCK_MONOTONIC,
                                   &(struct timespec){idle_at_us / 1000000, idle_at_us % 1000000 * 1000});
        } else if (is_stocked) {
            char name[BERTH_NAME_SIZE];
            memcpy(name, berths->retired[--berths->retired_count], sizeof name);
            pthread_mutex_unlock(&berths->lock);
            remove_folder_and_cgroup(berths->engine, name);
            pthread_mutex_lock(&berths->lock);
        } else {
            pthread_mutex_unlock(&berths->lock);
            struct berth berth;
            bool made = make_berth(berths, &berth, &(struct error){0}) == 0;
            if (made)
                add_to_stock(berths, &berth);
            pthread_mutex_lock(&berths->lock);
            berths->stuck = !made;
        }
    }
    pthread_mutex_unlock(&berths->lock);
    return NULL;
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
    for (size_t i = 0; i < berths->count; i++)
        berth_clear(berths->engine, &berths->stock[i]);
    for (size_t i = 0; i < berths->retired_count; i++)
        remove_folder_and_cgroup(berths->engine, berths->retired[i]);
    buffer_free(&berths->new_traces);
    free(berths);
}

static bool take_from_stock(struct berths *berths, struct berth *ret)
{
    pthread_mutex_lock(&berths->lock);
    if (berths->count == STOCK || berths->stuck)
        pthread_cond_signal(&berths->changed);
    bool in_stock = berths->count > 0;
    if (in_stock)
        *ret = berths->stock[--berths->count];
    berths->last_taken_us = monotonic_us();
    berths->stuck = false;
    pthread_mutex_unlock(&berths->lock);
    return in_stock;
}

int berth_take(struct berths *berths, const char *id, struct berth *ret, struct error *err)
{
    int r = take_from_stock(berths, ret) ? 0 : make_berth(berths, ret, err);
    if (r < 0)
        return r;
    scoped_free char *folder = xasprintf("%s.%s", id, ret->name);
    if (renameat(berths->engine->berths_fd, ret->name, berths->engine->sandboxes_fd, folder) < 0) {
        r = error_errno(err, "create the sandbox's folder");
        berth_clear(berths->engine, ret);
    }
    return r;
}

void berths_return_network(struct berths *berths, struct network *network)
{
    pthread_mutex_lock(&berths->lock);
    bool is_wanted = berths->count < STOCK && berths->new_traces.length;
    pthread_mutex_unlock(&berths->lock);

    scoped_buffer struct buffer traces = {0};
    struct berth berth;
    if (!is_wanted || network_read_traces(network, &traces) != 0 ||
        strcmp(traces.data, berths->new_traces.data) != 0)
        network_close(network);
    else if (make_berth_around(berths, *network, &berth, &(struct error){0}) == 0)
        add_to_stock(berths, &berth);
}

bool berths_retire(struct berths *berths, const char *folder, const char *name)
{
    const struct engine *engine = berths->engine;
    scoped_free char *upper = xasprintf("%s/upper", folder);
    scoped_dir DIR *files = open_dir_at(engine->sandboxes_fd, upper);
    if (!files || next_entry(files) || renameat(engine->sandboxes_fd, folder, engine->berths_fd, name) < 0)
        return false;

    pthread_mutex_lock(&berths->lock);
    bool has_room = berths->retired_count < MAX_RETIRED;
    if (has_room)
        snprintf(berths->retired[berths->retired_count++], BERTH_NAME_SIZE, "%s", name);
    if (berths->retired_count == 1)
        pthread_cond_signal(&berths->changed);
    pthread_mutex_unlock(&berths->lock);
    if (!has_room)
        remove_folder_and_cgroup(engine, name);
    return true;
}
