#include "core/sandbox/record.h"

#include "coppice/memory.h"
#include "core/inspect/diff.h"
#include "core/sandbox/runtime.h"
#include "core/sandbox/spec.h"

#include <assert.h>
#include <sys/resource.h>

/* Its channel, its link, the engine's handles and a client's connection. */
#define DESCRIPTORS_PER_SANDBOX 5
#define SPARE_DESCRIPTORS 512

#define TO(state) (1U << SANDBOX_##state)

/* Besides these, any state leads to ENDED. A change that fails goes back to where it began. */
static const unsigned transitions[SANDBOX_STATES] = {
    [SANDBOX_STARTING] = TO(RUNNING) | TO(PAUSED), /* by a restore, an adoption or its stored pause */
    [SANDBOX_RUNNING] = TO(PAUSING) | TO(ROLLING_BACK),
    [SANDBOX_PAUSING] = TO(PAUSED) | TO(RUNNING),
    [SANDBOX_PAUSED] = TO(RESUMING), /* also for a rollback */
    [SANDBOX_RESUMING] = TO(RUNNING) | TO(PAUSED),
    [SANDBOX_ROLLING_BACK] = TO(RUNNING),
};

void sandbox_become(struct sandbox *sandbox, enum sandbox_state state)
{
    size_t *counts = sandbox->core->sandboxes->counts;
    assert((transitions[sandbox->info.state] | TO(ENDED)) & 1U << state);
    counts[sandbox->info.state]--;
    counts[sandbox->info.state = state]++;
}

static size_t sandboxes_that_fit(size_t wanted)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0 || limit.rlim_cur <= SPARE_DESCRIPTORS)
        return 0;
    rlim_t count = (limit.rlim_cur - SPARE_DESCRIPTORS) / DESCRIPTORS_PER_SANDBOX;
    return count < wanted ? count : wanted;
}

int sandboxes_open(struct core *core, const struct core_config *config, struct error *err)
{
    struct sandboxes *sandboxes = core->sandboxes = xcalloc(1, sizeof *sandboxes);
    sandboxes->max_runtimes = sandboxes_that_fit(config->max_sandboxes);
    sandboxes->stop_seconds = config->stop_seconds;
    sandboxes->recovery_hours = config->recovery_hours;
    list_init(&sandboxes->listed);
    list_init(&sandboxes->put_off_discards);
    return tokens_load_secret(core, config->data_dir, err);
}

void sandboxes_close(struct core *core)
{
    if (!core->sandboxes)
        return;
    paused_close(core);
    for (struct sandbox *sandbox; (sandbox = list_pop(&core->sandboxes->listed, struct sandbox, link));)
        sandbox_release(sandbox);
    free(core->sandboxes);
}

struct sandbox *sandbox_new(struct core *core, const char *id)
{
    struct sandbox *sandbox = xcalloc(1, sizeof *sandbox);
    snprintf(sandbox->id, sizeof sandbox->id, "%s", id);
    sandbox->core = core;
    sandbox->holds = 2;
    sandbox->info.id = sandbox->id;
    tokens_derive(core, &sandbox->info);
    list_init(&sandbox->changes);
    core->sandboxes->counts[SANDBOX_STARTING]++;
    return sandbox;
}

void sandbox_list(struct sandbox *sandbox, struct tree_node *entry)
{
    struct sandbox_info *info = &sandbox->info;
    sandbox->entry = entry;
    entry->owner = sandbox;
    info->parent_id = entry->node.parent_id;
    info->created_at_ms = entry->node.created_at_ms;
    info->serial = ++sandbox->core->last_serial;
    list_append(&sandbox->core->sandboxes->listed, &sandbox->link);
}

void sandbox_hold(struct sandbox *sandbox)
{
    sandbox->holds++;
}

void sandbox_set_defaults(struct sandbox *sandbox, struct defaults defaults)
{
    struct defaults old = sandbox->defaults;
    sandbox->defaults.user = defaults.user ? xstrdup(defaults.user) : NULL;
    sandbox->defaults.workdir = defaults.workdir ? xstrdup(defaults.workdir) : NULL;
    free((void *)old.user);
    free((void *)old.workdir);
}

void sandbox_release(struct sandbox *sandbox)
{
    if (--sandbox->holds)
        return;
    sandbox->core->sandboxes->counts[sandbox->info.state]--;
    tree_release(sandbox->core, sandbox->entry);
    sandbox_set_defaults(sandbox, (struct defaults){0});
    spec_free(&sandbox->info.spec);
    pairs_free(&sandbox->info.metadata);
    pairs_free(&sandbox->info.env);
    buffer_free(&sandbox->samples.taken);
    free((void *)sandbox->info.pause_error);
    free(sandbox->end_reason);
    free(sandbox);
}

int sandbox_describe_end(const struct sandbox *sandbox, struct error *err)
{
    const char *change = sandbox->last_change ? sandbox->last_change : "left to the next server";
    return error_set(err, ERROR_SANDBOX_ENDED, "sandbox %s %s %s", sandbox->id,
                     sandbox->end_reason ? "has ended:" : "was",
                     sandbox->end_reason ? sandbox->end_reason : change);
}

static void release_later(void *sandbox)
{
    sandbox_release(sandbox);
}

void sandbox_end(struct sandbox *sandbox, enum node_state state, const char *reason)
{
    if (sandbox->end_reason)
        return;
    bool was_paused = sandbox_is_paused(&sandbox->info);
    sandbox->end_reason = xstrdup(reason); /* `reason` may be the engine's, which a worker soon frees */
    sandbox_become(sandbox, SANDBOX_ENDED);
    list_remove(&sandbox->link);
    if (sandbox->runtime)
        runtime_stop(sandbox->runtime);
    if (sandbox->entry)
        tree_end(sandbox->core, sandbox->entry, state, sandbox->end_reason);
    baseline_discard_if_ended(sandbox);
    if (was_paused)
        paused_discard(sandbox, sandbox->saved_id);
    core_defer(sandbox->core, release_later, sandbox);
}

/* A sandbox may run on every processor, so its affinity mask is no guide. nproc reads the first variable. */
static void name_processor_count(const struct sandbox *sandbox, struct pairs *env)
{
    unsigned count = (limits_for_size(sandbox->core->limits, sandbox->info.spec.size).millicpus + 999) / 1000;
    if (sandbox->info.engine == ENGINE_MICROVM || !count || count >= uv_available_parallelism())
        return;
    scoped_free char *text = xasprintf("%u", count);
    pairs_set(env, "OMP_NUM_THREADS", text);
    pairs_set(env, "GOMAXPROCS", text);
}

void sandbox_full_env(const struct sandbox *sandbox, struct pairs *ret)
{
    name_processor_count(sandbox, ret);
    pairs_merge(ret, &sandbox->info.env);
    pairs_set(ret, "E2B_SANDBOX", "true");
    pairs_set(ret, "E2B_SANDBOX_ID", sandbox->id);
    if (sandbox->info.spec.template_id)
        pairs_set(ret, "E2B_TEMPLATE_ID", sandbox->info.spec.template_id);
}

struct sandbox *sandbox_find_any(struct core *core, const char *id)
{
    struct tree_node *entry = tree_lookup(core, id);
    return entry && entry->node.kind == NODE_SANDBOX ? entry->owner : NULL;
}

struct sandbox *sandbox_find(struct core *core, const char *id)
{
    struct sandbox *sandbox = sandbox_find_any(core, id);
    return sandbox && sandbox->runtime ? sandbox : NULL;
}

struct sandbox *sandbox_first(struct core *core)
{
    return list_first(&core->sandboxes->listed, struct sandbox, link);
}

struct sandbox *sandbox_next(struct sandbox *sandbox)
{
    return list_after(&sandbox->core->sandboxes->listed, &sandbox->link, struct sandbox, link);
}

const struct sandbox_info *sandbox_info(const struct sandbox *sandbox)
{
    return &sandbox->info;
}

const char *sandbox_name(const struct sandbox *sandbox)
{
    return sandbox->entry->node.name;
}

void sandbox_set_name(struct sandbox *sandbox, const char *name)
{
    tree_rename(sandbox->core, sandbox->entry, name);
}

void sandbox_kill(struct sandbox *sandbox)
{
    sandbox_end(sandbox, NODE_ENDED, "killed");
}

static void kill_if_live(void *context, const struct node *node)
{
    struct sandbox *sandbox =
        node->kind == NODE_SANDBOX ? container_of(node, struct tree_node, node)->owner : NULL;
    if (!sandbox)
        return;
    sandbox_kill(sandbox);
    ++*(size_t *)context;
}

int sandbox_kill_subtree(struct core *core, const char *root_id, size_t *ret_count, struct error *err)
{
    if (!tree_lookup(core, root_id))
        return error_set(err, ENOENT, "node \"%.100s\" was not found in the tree", root_id);
    *ret_count = 0;
    tree_visit(core, root_id, kill_if_live, ret_count);
    return 0;
}
