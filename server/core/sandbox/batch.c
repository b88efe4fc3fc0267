/* Starts a batch of children, from a snapshot or from a capture of a live sandbox. Only a few restores are
 * queued at a time, so that batches take turns and a small one does not wait for a large one to finish. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "coppice/template.h"
#include "core/sandbox/pool.h"
#include "core/sandbox/spec.h"
#include "core/snapshot/snapshot.h"

#include <cjson/cJSON.h>

#include <sys/param.h>

/* Enough that a worker finds its next restore waiting, even while the loop is busy. */
#define QUEUED_PER_THREAD 3

struct child {
    struct batch *batch;
    struct runtime *runtime; /* held until it has started or failed */
    struct started_sandbox started;
    struct sandbox *sandbox; /* held; NULL if it failed */
    struct error failure;
    struct child *next_settled;
    bool is_told;
};

struct batch {
    struct operation operation;
    batch_callback *done;
    void (*on_child)(void *context, const struct child_result *child, int64_t pause_us);
    struct snapshot *snapshot;
    struct sandbox_spec spec; /* with the size that was asked for */
    int64_t pause_us;
    struct pairs env;
    struct pairs metadata;
    char *metadata_json;

    size_t refused; /* for want of room; they are not counted below */
    size_t count;
    size_t submitted;
    size_t finished;
    size_t storing; /* of the finished, those that the lineage has been asked for */
    bool awaits_store;
    struct child *untold, **last_settled; /* in the order of their finishing */
    size_t told;
    struct child children[];
};

static void free_contents(struct batch *batch)
{
    for (size_t i = batch->submitted; i < batch->count; i++)
        runtime_release(batch->children[i].runtime);
    tree_release_metadata(batch->operation.core,
                          (batch->count - batch->submitted) * strlen(batch->metadata_json));
    for (size_t i = 0; i < batch->submitted; i++)
        if (batch->children[i].sandbox)
            sandbox_release(batch->children[i].sandbox);
    if (batch->snapshot)
        snapshot_release(batch->snapshot, "its fork is complete");
    pairs_free(&batch->env);
    pairs_free(&batch->metadata);
    spec_free(&batch->spec);
    cJSON_free(batch->metadata_json);
}

static void fail(struct batch *batch, const struct error *failure)
{
    if (operation_end(&batch->operation))
        batch->done(batch->operation.context, NULL, failure);
    free_contents(batch);
}

static struct child_result result_of(const struct batch *batch, struct child *child)
{
    if (child >= batch->children + batch->submitted)
        error_describe(&child->failure, ECANCELED, "the server is stopping");
    else if (child->sandbox && child->sandbox->end_reason)
        error_describe(&child->failure, EIO, "sandbox %s ended as it started: %s", child->sandbox->id,
                       child->sandbox->end_reason);
    else if (child->sandbox)
        return (struct child_result){.sandbox = &child->sandbox->info};
    return (struct child_result){.failure = &child->failure};
}

static void tell(const struct batch *batch, struct child_result result)
{
    if (!batch->operation.silent)
        batch->on_child(batch->operation.context, &result, batch->pause_us);
}

static void report(struct batch *batch)
{
    scoped_free struct child_result *results = xcalloc(batch->count + batch->refused, sizeof *results);
    struct error no_room;
    runtimes_describe_limit(batch->operation.core, &no_room);
    size_t listed = 0;
    for (size_t i = batch->told; i < batch->count + batch->refused; i++) {
        struct child_result result =
            i < batch->count ? result_of(batch, &batch->children[i]) : (struct child_result){NULL, &no_room};
        if (batch->on_child)
            tell(batch, result);
        else
            results[listed++] = result;
    }
    if (operation_end(&batch->operation))
        batch->done(batch->operation.context, &(struct batch_result){results, listed, batch->pause_us}, NULL);
    free_contents(batch);
}

static void await_store(struct batch *batch);

static void on_stored(void *context, const struct error *failure)
{
    (void)failure;
    struct batch *batch = context;
    batch->awaits_store = false;
    for (; batch->on_child && batch->told < batch->storing; batch->told++) {
        struct child *child = batch->untold;
        batch->untold = child->next_settled;
        child->is_told = true;
        tell(batch, result_of(batch, child));
    }
    if (batch->storing == batch->submitted)
        report(batch);
    else
        await_store(batch);
}

/* Nobody hears of a child until the lineage has its row, without which the next server would not adopt it. */
static void await_store(struct batch *batch)
{
    bool has_news = batch->on_child && batch->storing < batch->finished;
    if (batch->awaits_store || !(has_news || batch->finished == batch->submitted))
        return;
    batch->awaits_store = true;
    batch->storing = batch->finished;
    events_await_store(batch->operation.core, on_stored, batch);
}

static void restore_in_engine(void *job)
{
    struct child *child = job;
    struct started_sandbox *started = &child->started;
    int64_t start_us = monotonic_us();
    sandbox_restore(child->batch->snapshot->engine, started, &child->failure);
    started->took_us = monotonic_us() - start_us;
}

/* Given NULL, the node of a child that failed. */
static struct tree_node *add_node(const struct child *child, const struct sandbox *sandbox)
{
    const struct batch *batch = child->batch;
    scoped_free char *record = sandbox ? sandbox_describe(sandbox, NULL) : NULL;
    struct node node = {
        .id = child->started.id,
        .kind = NODE_SANDBOX,
        .state = sandbox ? NODE_RUNNING : NODE_FAILED,
        .end_reason = sandbox ? NULL : child->failure.message,
        .metadata = batch->metadata_json,
        .resumption = record,
        .fork_us = child->started.took_us,
    };
    tree_release_metadata(batch->operation.core, strlen(batch->metadata_json));
    return tree_add(batch->operation.core, batch->snapshot->entry, &node);
}

static struct sandbox *start_child(struct child *child)
{
    const struct batch *batch = child->batch;
    struct sandbox *sandbox = sandbox_new(batch->operation.core, child->started.id);
    struct sandbox_info *info = &sandbox->info;
    spec_copy(&info->spec, &batch->spec);
    if (runtime_start(child->runtime, sandbox, &child->started, &child->failure) < 0) {
        sandbox_kill(sandbox);
        sandbox_release(sandbox);
        return NULL;
    }
    pairs_merge(&info->metadata, &batch->metadata);
    pairs_merge(&info->env, &batch->env);
    if (batch->spec.timeout_ms)
        sandbox_set_timeout(sandbox, batch->spec.timeout_ms);
    sandbox_list(sandbox, add_node(child, sandbox));
    runtime_greet(child->runtime, &batch->snapshot->manifest);
    return sandbox;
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
    child->sandbox = child->started.engine ? start_child(child) : NULL;
    runtime_release(child->runtime);
    if (child->sandbox) {
        end_unwanted(batch, child->sandbox);
    } else {
        tree_release(core, add_node(child, NULL));
        error_prefix(&child->failure, "start sandbox %s", child->started.id);
    }
    snapshot_touch(batch->snapshot);
    *(batch->told == batch->finished ? &batch->untold : batch->last_settled) = child;
    batch->last_settled = &child->next_settled;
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
        if (!batch->spec.size.memory_mib && !batch->spec.size.cpus &&
            pools_take(core->pools, batch->snapshot, &child->started)) {
            settle(child);
            continue;
        }
        make_id('i', child->started.id);
        child->started.size = size_with(batch->snapshot->manifest.defaults.size, batch->spec.size);
        workers_submit(core->restores, restore_in_engine, on_restored, child);
    }
    await_store(batch);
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

static void on_captured(void *context, struct runtime *source, const struct captured *captured,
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
        if (!batch->children[i].is_told)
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
    if (spec_check(&options->spec, err) < 0 || pairs_check(&options->metadata, "the metadata", err) < 0)
        return error_result(err);
    return pairs_check_env(&options->env, err);
}

/* Children have `spec` but for the timeout and the size, and the request's metadata over `inherited`. */
static struct batch *new_batch(struct core *core, const struct sandbox_spec *spec,
                               const struct pairs *inherited, const struct sandbox_options *options,
                               batch_callback *done, void *context, struct error *err)
{
    if (check_options(core, options, err) < 0)
        return NULL;
    scoped_pairs struct pairs metadata = {0};
    pairs_merge(&metadata, inherited);
    pairs_merge(&metadata, &options->metadata);
    int room = pairs_check(&metadata, "the metadata", err) < 0 ? -1 : runtimes_check_room(core, err);
    if (room < 0)
        return NULL;
    size_t count = MIN((size_t)room, options->count);
    char *metadata_json = print_metadata(&metadata);
    if (tree_reserve_metadata(core, count * strlen(metadata_json), err) < 0) {
        cJSON_free(metadata_json);
        return NULL;
    }

    static const struct operation_type type = {.on_cancel = on_cancel};
    struct batch *batch = operation_new(sizeof *batch + count * sizeof(struct child), core, &type, context);
    batch->done = done;
    batch->on_child = options->on_child;
    batch->count = count;
    batch->refused = options->count - count;
    spec_copy(&batch->spec, spec);
    batch->spec.timeout_ms = options->spec.timeout_ms;
    batch->spec.size = options->spec.size;
    batch->metadata_json = metadata_json;
    pairs_merge(&batch->metadata, &metadata);
    pairs_merge(&batch->env, &options->env);
    for (size_t i = 0; i < count; i++)
        batch->children[i].runtime = runtime_admit(core);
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
    if (from->template && check_max_size(from->template, options->spec.size, err) < 0)
        return NULL;
    struct sandbox_spec spec = options->spec;
    spec.template_id = from->template ? from->template->id : from->info.id;
    spec.template_name = from->template ? from->template->name : from->info.name;
    struct batch *batch = new_batch(from->core, &spec, &(struct pairs){0}, options, done, context, err);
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
    struct batch *batch =
        new_batch(source->core, &source->info.spec, &source->info.metadata, options, done, context, err);
    if (!batch)
        return NULL;
    if (capture_start(source, 0, batch->count, on_captured, batch, err) < 0) {
        operation_end(&batch->operation);
        free_contents(batch);
        return NULL;
    }
    return &batch->operation;
}
