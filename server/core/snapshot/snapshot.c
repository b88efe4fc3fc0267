#include "core/snapshot/snapshot.h"

#include "coppice/image.h"
#include "coppice/memory.h"
#include "coppice/store.h"
#include "coppice/template.h"
#include "core/build/builds.h"
#include "core/deletions.h"
#include "core/sandbox/recovery.h"
#include "core/snapshot/stock.h"

#define COOL_AFTER_MS 30000
#define COOLING_PERIOD_MS 5000
/* E2B's SDKs give up after a minute. */
#define CLIENT_PATIENCE_MS 50000

struct waiter {
    struct list link;
    done_callback *done;
    void *context;
    struct snapshot *snapshot; /* if its patience is counted */
    uv_timer_t patience;
};

struct opening {
    struct snapshot *snapshot;
    struct engine_snapshot *opened;
    struct manifest manifest;
    struct error failure;
};

struct snapshot *snapshot_new(struct core *core, struct tree_node *entry, const struct captured *captured)
{
    struct snapshot *snapshot = xcalloc(1, sizeof *snapshot);
    const struct node *node = &entry->node;
    snapshot->info = (struct snapshot_info){
        .id = node->id,
        .name = node->name,
        .source_id = node->parent_id,
        .engine =
            captured ? engine_of_snapshot(captured->engine) : engine_of_stored(node->id, node->parent_id),
        .is_template = node->kind == NODE_TEMPLATE,
        .created_at_ms = node->created_at_ms,
        .pause_us = node->pause_us,
        .memory_bytes = node->memory_bytes,
        .stored_bytes = node->stored_bytes,
    };
    if (snapshot->info.is_template) {
        snapshot->info.template = snapshot->template = template_from_node(node);
        snapshot->template->engine = snapshot->info.engine;
    }
    snapshot->core = core;
    snapshot->entry = entry;
    snapshot->holds = 1;
    list_init(&snapshot->opening);
    if (captured) {
        snapshot->engine = captured->engine;
        snapshot->manifest = captured->manifest;
    }
    return snapshot;
}

struct snapshot *snapshot_from_capture(struct runtime *source, const struct captured *captured)
{
    struct node node = {
        .id = captured->id,
        .kind = NODE_SNAPSHOT,
        .state = NODE_READY,
        .branch_sequence = captured->branch_sequence,
        .pause_us = captured->report.pause_us,
        .memory_bytes = captured->report.memory_bytes,
        .stored_bytes = captured->report.stored_bytes,
    };
    return snapshot_new(source->core, tree_add(source->core, source->sandbox->entry, &node), captured);
}

void snapshot_list(struct snapshot *snapshot)
{
    struct core *core = snapshot->core;
    snapshot_hold(snapshot);
    snapshot->entry->owner = snapshot;
    snapshot->info.serial = ++core->last_serial;
    list_append(&core->snapshots->listed, &snapshot->link);
    core->snapshots->kept_count += !snapshot_is_stock(snapshot);
}

void snapshot_rename(struct snapshot *snapshot, const char *name)
{
    tree_rename(snapshot->core, snapshot->entry, name);
    snapshot->info.name = snapshot->entry->node.name;
}

void snapshot_hold(struct snapshot *snapshot)
{
    snapshot->holds++;
}

static void delete_in_engine(void *job)
{
    struct snapshot *snapshot = job;
    if (snapshot->needs_tombstone)
        tombstone_leave(snapshot->core, snapshot->info.id);
    recovery_discard(snapshot);
    if (snapshot->engine)
        engine_snapshot_delete(snapshot->engine);
    else
        engine_snapshot_discard(snapshot->info.id);
}

static void free_snapshot(void *job)
{
    struct snapshot *snapshot = job;
    tree_release(snapshot->core, snapshot->entry);
    template_free(snapshot->template);
    free(snapshot);
}

void snapshot_release(struct snapshot *snapshot, const char *reason)
{
    if (--snapshot->holds)
        return;
    tree_end(snapshot->core, snapshot->entry, NODE_DELETED, reason);
    if (snapshot->entry->node.kept)
        deletion_submit(snapshot->core, delete_in_engine, free_snapshot, snapshot);
    else
        workers_submit(snapshot->core->teardowns, delete_in_engine, free_snapshot, snapshot);
}

/* Even after a failure, since a full disk needs the space before it can take the row. */
static void on_deletion_recorded(void *context, const struct error *failure)
{
    struct snapshot *snapshot = context;
    snapshot->needs_tombstone = failure;
    snapshot_release(snapshot, "deleted");
}

int snapshot_delete(struct snapshot *snapshot, struct error *err)
{
    if (snapshot_is_stock(snapshot))
        return error_set(err, EINVAL, "'%s' is a built-in template and cannot be deleted",
                         snapshot->info.name);
    if (!list_is_linked(&snapshot->link))
        return 0;
    list_remove(&snapshot->link);
    snapshot->core->snapshots->kept_count--;
    tree_end(snapshot->core, snapshot->entry, NODE_DELETED, "deleted");
    /* The row goes first, or a crash could leave it without its files. */
    store_sync(snapshot->core->store, on_deletion_recorded, snapshot);
    return 0;
}

static void open_in_engine(void *job)
{
    struct opening *opening = job;
    const struct snapshot *snapshot = opening->snapshot;
    struct engine_snapshot *opened = NULL;
    if (recovery_store(snapshot, &opening->failure) < 0 ||
        engine_snapshot_open(snapshot->info.id, &opened, &opening->failure) < 0)
        return;
    size_t size = 0;
    const void *bytes = engine_snapshot_agent_table(opened, &size);
    if (manifest_decode(bytes, size, &opening->manifest, &opening->failure) < 0)
        engine_snapshot_close(opened);
    else
        opening->opened = opened;
}

static void free_waiter(uv_handle_t *patience)
{
    free(container_of(patience, struct waiter, patience));
}

static void answer_waiter(struct waiter *waiter, const struct error *failure)
{
    waiter->done(waiter->context, failure);
    if (waiter->snapshot)
        uv_close((uv_handle_t *)&waiter->patience, free_waiter);
    else
        free(waiter);
}

void snapshot_opened(struct snapshot *snapshot, const struct error *failure)
{
    /* A callback may ask again, and must then start afresh. */
    snapshot->is_opening = false;
    struct list waiters;
    list_init(&waiters);
    while (!list_is_empty(&snapshot->opening))
        list_append(&waiters, list_take_first(&snapshot->opening));
    for (struct waiter *waiter; (waiter = list_pop(&waiters, struct waiter, link));)
        answer_waiter(waiter, failure);
}

static void on_opened(void *job)
{
    scoped_free struct opening *opening = job;
    struct snapshot *snapshot = opening->snapshot;
    snapshot->engine = opening->opened;
    snapshot->manifest = opening->manifest;
    struct error refusal;
    if (!opening->opened)
        error_describe(&refusal, EIO, "snapshot %s cannot be used: %s", snapshot->info.id,
                       opening->failure.message);
    snapshot_opened(snapshot, opening->opened ? NULL : &refusal);
}

static struct waiter *await_opening(struct snapshot *snapshot, done_callback *done, void *context)
{
    if (!snapshot->is_opening && snapshot_is_stock(snapshot)) {
        stock_build_late(snapshot);
    } else if (!snapshot->is_opening) {
        struct opening *opening = xcalloc(1, sizeof *opening);
        opening->snapshot = snapshot;
        workers_submit(snapshot->core->captures, open_in_engine, on_opened, opening);
    }
    snapshot->is_opening = true;
    struct waiter *waiter = xcalloc(1, sizeof *waiter);
    *waiter = (struct waiter){.done = done, .context = context};
    list_append(&snapshot->opening, &waiter->link);
    return waiter;
}

void snapshot_open(struct snapshot *snapshot, done_callback *done, void *context)
{
    if (snapshot->engine)
        done(context, NULL);
    else
        await_opening(snapshot, done, context);
}

static void lose_patience(uv_timer_t *timer)
{
    struct waiter *waiter = container_of(timer, struct waiter, patience);
    scoped_free char *progress = image_progress();
    struct error refusal;
    error_describe(&refusal, EINPROGRESS,
                   "the template %s is being built for its first use, which takes a few minutes (now: %s); "
                   "ask again, or allow the request more time",
                   waiter->snapshot->info.name, *progress ? progress : "starting it");
    list_remove(&waiter->link);
    answer_waiter(waiter, &refusal);
}

void snapshot_open_soon(struct snapshot *snapshot, done_callback *done, void *context)
{
    if (snapshot->engine || !snapshot_is_stock(snapshot)) {
        snapshot_open(snapshot, done, context);
        return;
    }
    struct waiter *waiter = await_opening(snapshot, done, context);
    waiter->snapshot = snapshot;
    uv_timer_init(snapshot->core->loop, &waiter->patience);
    uv_timer_start(&waiter->patience, lose_patience, CLIENT_PATIENCE_MS, 0);
}

static void cool_in_engine(void *job)
{
    engine_snapshot_cool(((struct snapshot *)job)->engine);
}

static void on_cooled(void *job)
{
    snapshot_release(job, "deleted");
}

static void cool_unused(uv_timer_t *timer)
{
    struct core *core = timer->data;
    bool any_warm = false;
    snapshots_for_each (snapshot, core) {
        if (!snapshot->cool_at_ms)
            continue;
        if (snapshot->cool_at_ms > uv_now(core->loop)) {
            any_warm = true;
            continue;
        }
        snapshot->cool_at_ms = 0;
        snapshot_hold(snapshot);
        workers_submit(core->teardowns, cool_in_engine, on_cooled, snapshot);
    }
    if (!any_warm)
        uv_timer_stop(timer);
}

void snapshot_touch(struct snapshot *snapshot)
{
    struct core *core = snapshot->core;
    if (snapshot_is_stock(snapshot) || core->closing)
        return;
    snapshot->cool_at_ms = uv_now(core->loop) + COOL_AFTER_MS;
    if (!uv_is_active((uv_handle_t *)&core->snapshots->cooling))
        uv_timer_start(&core->snapshots->cooling, cool_unused, COOLING_PERIOD_MS, COOLING_PERIOD_MS);
}

void snapshots_open(struct core *core)
{
    struct snapshots *snapshots = core->snapshots = xcalloc(1, sizeof *snapshots);
    list_init(&snapshots->listed);
    uv_timer_init(core->loop, &snapshots->cooling);
    snapshots->cooling.data = core;
}

void snapshots_close(struct core *core)
{
    for (struct snapshot *snapshot; (snapshot = list_pop(&core->snapshots->listed, struct snapshot, link));) {
        if (snapshot_is_stock(snapshot) && snapshot->engine)
            engine_snapshot_delete(snapshot->engine);
        else if (snapshot->engine)
            engine_snapshot_close(snapshot->engine);
        template_free(snapshot->template);
        free(snapshot);
    }
    close_and_free(core->snapshots);
}

struct snapshot *snapshot_find(struct core *core, const char *id_or_name)
{
    struct tree_node *entry = tree_lookup(core, id_or_name);
    if (entry && entry->node.kind != NODE_SANDBOX && entry->owner)
        return entry->owner;
    snapshots_for_each (snapshot, core)
        if (snapshot->info.name && strcmp(snapshot->info.name, id_or_name) == 0)
            return snapshot;
    struct snapshot *built = template_find(core, id_or_name);
    return built ? built : stock_find_by_engine(core, id_or_name);
}

struct snapshot *snapshot_first(struct core *core)
{
    return list_first(&core->snapshots->listed, struct snapshot, link);
}

struct snapshot *snapshot_next(struct snapshot *snapshot)
{
    return list_after(&snapshot->core->snapshots->listed, &snapshot->link, struct snapshot, link);
}

const struct snapshot_info *snapshot_info(const struct snapshot *snapshot)
{
    return &snapshot->info;
}
