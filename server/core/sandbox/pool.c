#include "core/sandbox/pool.h"

#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/snapshot/snapshot.h"

#include <poll.h>
#include <string.h>

#define MAX_POOLS 16
#define MAX_POOLED 1000 /* in all */
/* Refilling waits this long after any request for children, which are then giving their first answers. */
#define REFILL_AFTER_MS 250
#define RETRY_AFTER_MS 10000

struct pool {
    char *name;
    size_t size;
    struct snapshot *snapshot; /* held; NULL while nothing has the name */
    struct started_sandbox *ready;
    size_t count;
    uint64_t retry_at_ms;
};

struct pools {
    struct core *core;
    uv_timer_t refill;
    struct pool list[MAX_POOLS];
    size_t count;

    /* One child is made at a time, which leaves processors to the running ones. */
    struct pool *filling;
    struct started_sandbox next;
    struct error failure;
};

static int parse_sizes(const char *text, struct pools *pools, struct error *err)
{
    scoped_free char *copy = xstrdup(text);
    int64_t total = 0;
    for (char *rest = copy, *item; (item = strsep(&rest, ","));) {
        const char *name = strsep(&item, "=");
        int64_t size;
        if (!*name || !item || !parse_integer(item, 1, MAX_POOLED, &size))
            return error_set(err, EINVAL, "a warm pool is TEMPLATE=N, with N from 1 to %d: \"%s\" is not",
                             MAX_POOLED, text);
        if (pools->count == MAX_POOLS || (total += size) > MAX_POOLED)
            return error_set(err, EINVAL, "at most %d warm pools can hold %d children in all", MAX_POOLS,
                             MAX_POOLED);
        pools->list[pools->count++] =
            (struct pool){.name = xstrdup(name),
                          .size = (size_t)size,
                          .ready = xcalloc((size_t)size, sizeof(struct started_sandbox))};
    }
    return 0;
}

static void free_list(struct pools *pools)
{
    for (size_t i = 0; i < pools->count; i++) {
        free(pools->list[i].name);
        free(pools->list[i].ready);
    }
}

int core_check_pools(const char *sizes, struct error *err)
{
    scoped(free_list) struct pools pools = {0};
    return sizes ? parse_sizes(sizes, &pools, err) : 0;
}

static void empty(struct core *core, struct pool *pool)
{
    while (pool->count)
        started_discard(core, &pool->ready[--pool->count]);
    if (pool->snapshot)
        snapshot_release(take_pointer(&pool->snapshot), "deleted");
}

static void free_pools(uv_handle_t *timer)
{
    free_list(timer->data);
    free(timer->data);
}

static void refill(uv_timer_t *timer);

static void restore_in_engine(void *job)
{
    struct pools *pools = job;
    const struct snapshot *snapshot = pools->filling->snapshot;
    pools->next.size = snapshot->manifest.defaults.size;
    sandbox_restore(snapshot->engine, &pools->next, &pools->failure);
}

static void on_restored(void *job)
{
    struct pools *pools = job;
    struct pool *pool = take_pointer(&pools->filling);
    if (pools->next.engine) {
        pool->ready[pool->count++] = pools->next;
    } else {
        log_error("fill the warm pool of %s: %s", pool->name, pools->failure.message);
        pool->retry_at_ms = uv_now(pools->core->loop) + RETRY_AFTER_MS;
    }
    if (pools->core->closing)
        pools_close(pools);
    else if (!uv_is_active((uv_handle_t *)&pools->refill))
        refill(&pools->refill);
}

static void on_snapshot_open(void *context, const struct error *failure)
{
    struct pools *pools = context;
    pools->next = (struct started_sandbox){.from_pool = true};
    make_id('i', pools->next.id);
    if (!failure) {
        workers_submit(pools->core->restores, restore_in_engine, on_restored, pools);
        return;
    }
    pools->failure = *failure;
    on_restored(pools);
}

static void refill(uv_timer_t *timer)
{
    struct pools *pools = timer->data;
    struct core *core = pools->core;
    for (struct pool *pool = pools->list; pool < pools->list + pools->count && !pools->filling; pool++) {
        struct snapshot *named = core_is_ready(core) ? snapshot_find(core, pool->name) : NULL;
        if (named != pool->snapshot) {
            empty(core, pool);
            if ((pool->snapshot = named))
                snapshot_hold(named);
        }
        if (!named || pool->count == pool->size || pool->retry_at_ms > uv_now(core->loop))
            continue;
        pools->filling = pool;
        snapshot_open(named, on_snapshot_open, pools);
    }
    if (!pools->filling)
        uv_timer_start(timer, refill, REFILL_AFTER_MS, 0);
}

struct pools *pools_open(struct core *core, const char *sizes)
{
    if (!sizes)
        return NULL;
    struct pools *pools = xcalloc(1, sizeof *pools);
    pools->core = core;
    parse_sizes(sizes, pools, &pools->failure);
    uv_timer_init(core->loop, &pools->refill);
    pools->refill.data = pools;
    uv_timer_start(&pools->refill, refill, REFILL_AFTER_MS, 0);
    return pools;
}

void pools_close(struct pools *pools)
{
    if (!pools)
        return;
    uv_timer_stop(&pools->refill);
    if (pools->filling)
        return; /* it comes back here */
    for (size_t i = 0; i < pools->count; i++)
        empty(pools->core, &pools->list[i]);
    uv_close((uv_handle_t *)&pools->refill, free_pools);
}

bool pools_take(struct pools *pools, const struct snapshot *snapshot, struct started_sandbox *ret)
{
    if (!pools)
        return false;
    uv_timer_start(&pools->refill, refill, REFILL_AFTER_MS, 0);
    for (struct pool *pool = pools->list; pool < pools->list + pools->count; pool++)
        while (pool->snapshot == snapshot && pool->count) {
            struct started_sandbox *child = &pool->ready[--pool->count];
            bool has_died = poll(&(struct pollfd){.fd = child->channel_fd}, 1, 0) > 0;
            if (!has_died) {
                *ret = *child;
                return true;
            }
            started_discard(pools->core, child);
        }
    return false;
}

size_t pools_count_ready(const struct pools *pools)
{
    size_t count = 0;
    for (size_t i = 0; pools && i < pools->count; i++)
        count += pools->list[i].count;
    return count;
}
