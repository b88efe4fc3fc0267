/* Starts a batch of children, from a snapshot or from a capture of a live sandbox. Only a few restores are
 * queued at a time, so that batches take turns and a small one does not wait for a large one to finish. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "coppice/template.h"
#include "core/sandbox/size.h"
#include "core/state.h"

#include <cjson/cJSON.h>

/* Enough that a worker finds its next restore waiting, even while the loop is busy. */
#define QUEUED_PER_THREAD 3

struct child {
    struct batch *batch;
    struct started_sandbox started;
    struct sandbox *sandbox; /* held; NULL if it failed */
    struct error failure;
};

struct batch {
    struct operation operation;
    batch_callback *done;
    struct snapshot *snapshot;
    int64_t timeout_ms;
    struct sandbox_size size; /* as it was asked for */
    struct lifecycle lifecycle;
    struct ingress ingress;
    struct egress_rules egress;
    int64_t pause_us;
    char *template_id;
    char *template_name;
    struct pairs env;
    struct pairs metadata;
    char *metadata_json;

    size_t refused; /* for want of room; they are not counted below */
    size_t count;
    size_t submitted;
    size_t finished;
    struct child children[];
};

static void free_contents(struct batch *batch)
{
    batch->operation.core->sandbox_count -= batch->count - batch->submitted;
    tree_release_metadata(batch->operation.core,
                          (batch->count - batch->submitted) * strlen(batch->metadata_json));
    for (size_t i = 0; i < batch->submitted; i++)
        if (batch->children[i].sandbox)
            sandbox_release(batch->children[i].sandbox);
    if (batch->snapshot)
        snapshot_release(batch->snapshot, "its fork is complete");
    pairs_free(&batch->env);
    pairs_free(&batch->metadata);
    egress_rules_free(&batch->egress);
    cJSON_free(batch->metadata_json);
    free(batch->template_id);
    free(batch->template_name);
}

static void fail(struct batch *batch, const struct error *failure)
{
    if (operation_end(&batch->operation))
        batch->done(batch->operation.context, NULL, failure);
    free_contents(batch);
}

static void report(struct batch *batch)
{
    scoped_free struct child_result *results = xcalloc(batch->count + batch->refused, sizeof *results);
    struct error no_room;
    sandboxes_describe_limit(batch->operation.core, &no_room);
    for (size_t i = 0; i < batch->refused; i++)
        results[batch->count + i].failure = &no_room;
    for (size_t i = 0; i < batch->count; i++) {
        struct child *child = &batch->children[i];
        if (i >= batch->submitted)
            error_describe(&child->failure, ECANCELED, "the server is stopping");
        else if (child->sandbox && child->sandbox->end_reason)
            error_describe(&child->failure, EIO, "sandbox %s ended as it started: %s", child->sandbox->id,
                           child->sandbox->end_reason);
        else if (child->sandbox)
            results[i].sandbox = &child->sandbox->info;
        results[i].failure = results[i].sandbox ? NULL : &child->failure;
    }
    store_flush(batch->operation.core->store);
    if (operation_end(&batch->operation))
        batch->done(batch->operation.context,
                    &(struct batch_result){results, batch->count + batch->refused, batch->pause_us}, NULL);
    free_contents(batch);
}

static void restore_in_engine(void *job)
{
    struct child *child = job;
    struct started_sandbox *started = &child->started;
    int64_t start_us = monotonic_us();
    sandbox_restore(child->batch->snapshot->engine, started, &child->failure);
    started->took_us = monotonic_us() - start_us;
}

static struct tree_node *add_node(const struct child *child)
{
    const struct batch *batch = child->batch;
    struct node node = {
        .id = child->started.id,
        .kind = NODE_SANDBOX,
        .state = child->sandbox ? NODE_RUNNING : NODE_FAILED,
        .end_reason = child->sandbox ? NULL : child->failure.message,
        .metadata = batch->metadata_json,
        .fork_us = child->started.took_us,
    };
    tree_release_metadata(batch->operation.core, strlen(batch->metadata_json));
    return tree_add(batch->operation.core, batch->snapshot->entry, &node);
}

static void start_child(struct child *child)
{
    const struct batch *batch = child->batch;
    struct sandbox *sandbox = child->sandbox;
    struct core *core = sandbox->core;
    sandbox->entry = add_node(child);
    sandbox->entry->owner = sandbox;
    list_append(&core->sandboxes, &sandbox->link);

    struct sandbox_info *info = &sandbox->info;
    info->parent_id = sandbox->entry->node.parent_id;
    info->template_id = xstrdup(batch->template_id);
    info->template_name = batch->template_name ? xstrdup(batch->template_name) : NULL;
    info->serial = ++core->last_serial;
    info->created_at_ms = sandbox->entry->node.created_at_ms;
    info->timeout_ms = batch->timeout_ms;
    info->lifecycle = batch->lifecycle;
    info->from_pool = child->started.from_pool;
    info->ingress = batch->ingress;
    egress_rules_copy(&info->egress, &batch->egress);
    pairs_merge(&info->metadata, &batch->metadata);
    pairs_merge(&info->env, &batch->env);
    if (batch->timeout_ms)
        sandbox_set_timeout(sandbox, batch->timeout_ms);
    sandbox_greet(sandbox, &batch->snapshot->manifest);
}

static void end_unwanted(const struct batch *batch, struct sandbox *sandbox)
{
    if (sandbox && batch->operation.core->closing)
        sandbox_end(sandbox, NODE_ENDED, "the server stopped");
    else if (sandbox && batch->operation.silent)
        sandbox_end(sandbox, NODE_ENDED, "the request for it was cancelled");
}

static void settle(struct child *child)
{
    struct batch *batch = child->batch;
    struct core *core = batch->operation.core;
    if (child->started.engine)
        child->sandbox = sandbox_adopt(core, &child->started, &child->failure);
    else
        core->sandbox_count--;

    if (child->sandbox) {
        start_child(child);
        end_unwanted(batch, child->sandbox);
    } else {
        tree_release(core, add_node(child));
        error_prefix(&child->failure, "start sandbox %s", child->started.id);
    }
    snapshot_touch(batch->snapshot);
    batch->finished++;
}

static void on_restored(void *job);

static void submit_more(struct batch *batch)
{
    struct core *core = batch->operation.core;
    while (batch->submitted < batch->count && !batch->operation.silent && !core->closing &&
           batch->submitted - batch->finished < QUEUED_PER_THREAD * core->restore_threads) {
        struct child *child = &batch->children[batch->submitted++];
        child->batch = batch;
        if (!batch->size.memory_mib && !batch->size.cpus &&
            pools_take(core->pools, batch->snapshot, &child->started)) {
            settle(child);
            continue;
        }
        make_id('i', child->started.id);
        child->started.size = size_with(batch->snapshot->manifest.defaults.size, batch->size);
        workers_submit(core->restores, restore_in_engine, on_restored, child);
    }
    if (batch->finished == batch->submitted)
        report(batch);
}

static void on_restored(void *job)
{
    struct child *child = job;
    settle(child);
    submit_more(child->batch);
}

/* Lays the request's variables over the snapshot's. */
static int inherit_env(struct batch *batch, struct error *err)
{
    struct pairs env;
    struct wire_reader encoded = batch->snapshot->manifest.env;
    pairs_decode(&encoded, &env);
    pairs_merge(&env, &batch->env);
    pairs_free(&batch->env);
    batch->env = env;
    return pairs_check_env(&env, err);
}

static void on_snapshot_open(void *context, const struct error *failure)
{
    struct batch *batch = context;
    struct error err;
    if (failure)
        fail(batch, failure);
    else if (inherit_env(batch, &err) < 0)
        fail(batch, &err);
    else
        submit_more(batch);
}

static void open_snapshot(void *argument)
{
    struct batch *batch = argument;
    snapshot_open_soon(batch->snapshot, on_snapshot_open, batch);
}

static void on_captured(void *context, struct sandbox *source, const struct captured *captured,
                        const struct error *failure)
{
    struct batch *batch = context;
    if (captured) {
        batch->snapshot = snapshot_from_capture(source, captured);
        batch->pause_us = captured->report.pause_us;
    }
    on_snapshot_open(batch, failure);
}

static void on_cancel(struct operation *operation)
{
    struct batch *batch = (struct batch *)operation;
    for (size_t i = 0; i < batch->submitted; i++)
        end_unwanted(batch, batch->children[i].sandbox);
}

static char *print_metadata(const struct pairs *metadata)
{
    cJSON *object = cJSON_CreateObject();
    for (size_t i = 0; i < metadata->count; i++)
        cJSON_AddStringToObject(object, metadata->items[i].key, metadata->items[i].value);
    char *text = cJSON_PrintUnformatted(object);
    cJSON_Delete(object);
    return text;
}

static int check_options(struct core *core, const struct sandbox_options *options, struct error *err)
{
    if (!core_is_ready(core))
        return error_set(err, EAGAIN, "the server is %s", core->closing ? "stopping" : "still starting");
    if (options->count < 1 || options->count > SANDBOX_MAX_BATCH)
        return error_set(err, EINVAL, "the count must be from 1 to %d", SANDBOX_MAX_BATCH);
    if (options->timeout_ms < 0 || options->timeout_ms > SANDBOX_MAX_TIMEOUT_MS)
        return error_set(err, EINVAL, "the timeout must be from 0 to %lld seconds",
                         (long long)SANDBOX_MAX_TIMEOUT_MS / 1000);
    if (pairs_check(&options->metadata, "the metadata", err) < 0 ||
        network_check_rules(&options->egress, err) < 0)
        return error_result(err);
    return pairs_check_env(&options->env, err);
}

/* `origin` gives what the children inherit outside their snapshot. */
static struct batch *new_batch(struct core *core, const struct sandbox_info *origin,
                               const struct sandbox_options *options, batch_callback *done, void *context,
                               struct error *err)
{
    if (check_options(core, options, err) < 0)
        return NULL;
    scoped_pairs struct pairs metadata = {0};
    pairs_merge(&metadata, &origin->metadata);
    pairs_merge(&metadata, &options->metadata);
    int admitted =
        pairs_check(&metadata, "the metadata", err) < 0 ? -1 : sandboxes_admit(core, options->count, err);
    if (admitted < 0)
        return NULL;
    size_t count = (size_t)admitted;
    char *metadata_json = print_metadata(&metadata);
    if (tree_reserve_metadata(core, count * strlen(metadata_json), err) < 0) {
        core->sandbox_count -= count;
        cJSON_free(metadata_json);
        return NULL;
    }

    static const struct operation_type type = {.on_cancel = on_cancel};
    struct batch *batch = operation_new(sizeof *batch + count * sizeof(struct child), core, &type, context);
    batch->done = done;
    batch->count = count;
    batch->refused = options->count - count;
    batch->timeout_ms = options->timeout_ms;
    batch->size = options->size;
    batch->lifecycle = origin->lifecycle;
    batch->ingress = origin->ingress;
    egress_rules_copy(&batch->egress, &origin->egress);
    batch->template_id = xstrdup(origin->template_id);
    batch->template_name = origin->template_name ? xstrdup(origin->template_name) : NULL;
    batch->metadata_json = metadata_json;
    pairs_merge(&batch->metadata, &metadata);
    pairs_merge(&batch->env, &options->env);
    return batch;
}

static int check_max_size(const struct template_info *template, struct sandbox_size asked, struct error *err)
{
    struct sandbox_size max = template->max_size;
    if (max.cpus && asked.cpus > max.cpus)
        return error_set(err, EINVAL, "template %s allows at most %u processors", template->name, max.cpus);
    if (max.memory_mib && asked.memory_mib > max.memory_mib)
        return error_set(err, EINVAL, "template %s allows at most %u MiB of memory", template->name,
                         max.memory_mib);
    return 0;
}

struct operation *sandbox_create(struct snapshot *from, const struct sandbox_options *options,
                                 batch_callback *done, void *context, struct error *err)
{
    struct sandbox_info origin = {.template_id = from->info.id,
                                  .template_name = from->info.name,
                                  .lifecycle = options->lifecycle,
                                  .ingress = options->ingress,
                                  .egress = options->egress};
    if (from->template) {
        if (check_max_size(from->template, options->size, err) < 0)
            return NULL;
        origin.template_id = from->template->id;
        origin.template_name = from->template->name;
    }
    struct batch *batch = new_batch(from->core, &origin, options, done, context, err);
    if (!batch)
        return NULL;
    batch->snapshot = from;
    snapshot_hold(from);
    core_defer(from->core, open_snapshot, batch);
    return &batch->operation;
}

struct operation *sandbox_fork(struct sandbox *source, const struct sandbox_options *options,
                               batch_callback *done, void *context, struct error *err)
{
    struct batch *batch = new_batch(source->core, &source->info, options, done, context, err);
    if (!batch)
        return NULL;
    if (capture_start(source, 0, batch->count, on_captured, batch, err) < 0) {
        operation_end(&batch->operation);
        free_contents(batch);
        return NULL;
    }
    return &batch->operation;
}
