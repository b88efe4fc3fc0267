/* One stretch of a sandbox's life. Being succeeded, as in a pause, ends the stretch and not the sandbox.
 *
 * RUNNING -> ENDED -> TORN DOWN
 * ENDED: it cannot be found, and its processes have been told to die. Its channel closes on the loop's next
 *     turn, which fails whatever was under way; so ending a sandbox never calls back into the caller.
 * TORN DOWN: the engine has let go, which waits for a capture in progress. The memory lasts while it is held.
 */
#include "coppice/clock.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "core/state.h"

#include <sys/param.h>

#define AUTO_PAUSE_RETRY_MS 60000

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
    sandbox->core->sandbox_count -= !sandbox->info.paused;
    tree_release(sandbox->core, sandbox->entry);
    commands_free(sandbox);
    sandbox_set_defaults(sandbox, (struct defaults){0});
    pairs_free(&sandbox->info.metadata);
    pairs_free(&sandbox->info.env);
    egress_rules_free(&sandbox->info.egress);
    free((void *)sandbox->info.template_id);
    free((void *)sandbox->info.template_name);
    free((void *)sandbox->info.pause_error);
    contexts_free(sandbox);
    free(sandbox->end_reason);
    free(sandbox);
}

static void destroy_in_engine(void *job)
{
    struct sandbox *sandbox = job;
    engine_sandbox_destroy(sandbox->engine);
}

static void release_job(void *job)
{
    sandbox_release(job);
}

void sandbox_tear_down(struct sandbox *sandbox)
{
    if (!sandbox->end_reason || sandbox->in_engine_capture)
        return;
    sandbox_hold(sandbox);
    workers_submit(sandbox->core->teardowns, destroy_in_engine, release_job, sandbox);
}

int sandbox_describe_end(const struct sandbox *sandbox, struct error *err)
{
    bool succeeded = sandbox->entry && sandbox->entry->owner && sandbox->entry->owner != sandbox;
    return error_set(err, ERROR_SANDBOX_ENDED, "sandbox %s %s %s", sandbox->id,
                     succeeded ? "was" : "has ended:", sandbox->end_reason);
}

static void on_deadline_closed(uv_handle_t *timer)
{
    sandbox_release(timer->data);
}

static void stop(struct sandbox *sandbox, const char *reason)
{
    sandbox->end_reason = xstrdup(reason);
    list_remove(&sandbox->link);
    if (sandbox->info.paused) {
        sandbox->core->paused_count--;
        core_defer(sandbox->core, release_job, sandbox);
        return;
    }
    egress_link_close(take_pointer(&sandbox->way_out));
    engine_sandbox_kill(sandbox->engine);
    sandbox_tear_down(sandbox);

    struct error ended;
    sandbox_describe_end(sandbox, &ended);
    channel_close(&sandbox->channel, &ended);
    uv_close((uv_handle_t *)&sandbox->deadline, on_deadline_closed);
}

void sandbox_end(struct sandbox *sandbox, enum node_state state, const char *reason)
{
    if (sandbox->end_reason)
        return;
    stop(sandbox, reason); /* `reason` may be the engine's, which a worker now frees */
    if (sandbox->entry) {
        tree_end(sandbox->core, sandbox->entry, state, sandbox->end_reason);
        baseline_discard_if_ended(sandbox->core, sandbox->entry);
    }
    if (sandbox->info.paused)
        paused_discard(sandbox->core, sandbox->entry, sandbox->saved_id);
}

void sandbox_succeed(struct sandbox *old, struct sandbox *next, const char *reason)
{
    const struct sandbox_info *from = &old->info;
    struct sandbox_info *to = &next->info;
    memcpy(next->id, old->id, sizeof next->id);
    to->parent_id = from->parent_id;
    to->template_id = xstrdup(from->template_id);
    to->template_name = from->template_name ? xstrdup(from->template_name) : NULL;
    to->serial = from->serial;
    to->created_at_ms = from->created_at_ms;
    to->timeout_ms = from->timeout_ms;
    if (to->paused)
        to->size = from->size;
    to->lifecycle = from->lifecycle;
    to->ingress = from->ingress;
    egress_rules_copy(&to->egress, &from->egress);
    pairs_merge(&to->metadata, &from->metadata);
    tokens_derive(old->core, to);

    next->is_successor = true;
    next->entry = old->entry;
    next->entry->owner = next;
    tree_hold(old->core, next->entry);
    list_append(&old->link, &next->link); /* just before it */
    commands_cut_off(old);
    stop(old, reason);
}

static void on_channel_broken(struct channel *channel, const char *reason)
{
    struct sandbox *sandbox = container_of(channel, struct sandbox, channel);
    const char *fault = engine_sandbox_fault(sandbox->engine);
    reason = fault ? fault : reason;
    log_error("sandbox %s failed: %s", sandbox->id, reason);
    sandbox_end(sandbox, NODE_FAILED, reason);
}

static void on_channel_closed(struct channel *channel)
{
    struct sandbox *sandbox = container_of(channel, struct sandbox, channel);
    struct error ended;
    sandbox_describe_end(sandbox, &ended);
    interpreter_close(sandbox, &ended);
    sandbox_release(sandbox);
}

int sandboxes_describe_limit(const struct core *core, struct error *err)
{
    return error_set(err, EAGAIN,
                     "the limit of %zu live sandboxes is reached; it follows --max-sandboxes and `ulimit -n`",
                     core->max_sandboxes);
}

int sandboxes_admit(struct core *core, size_t wanted, struct error *err)
{
    if (core->sandbox_count >= core->max_sandboxes)
        return sandboxes_describe_limit(core, err);
    if (disk_check_reserve(core, err) < 0)
        return error_result(err);
    size_t count = MIN(wanted, core->max_sandboxes - core->sandbox_count);
    core->sandbox_count += count;
    return (int)count;
}

int sandbox_restore(struct engine_snapshot *snapshot, struct started_sandbox *started, struct error *err)
{
    int r = engine_restore(snapshot, started->id, &started->engine, &started->channel_fd, err);
    if (r == 0 && (r = engine_sandbox_shrink(started->engine, started->size, err)) < 0) {
        close_fd(&started->channel_fd);
        engine_sandbox_destroy(started->engine);
    }
    if (r < 0)
        started->engine = NULL;
    return r;
}

struct sandbox *sandbox_adopt(struct core *core, const struct started_sandbox *started, struct error *err)
{
    static const struct channel_handler handler = {on_channel_broken, on_channel_closed, ports_on_knock};
    struct sandbox *sandbox = xcalloc(1, sizeof *sandbox);
    memcpy(sandbox->id, started->id, sizeof sandbox->id);
    sandbox->core = core;
    sandbox->engine = started->engine;
    sandbox->info.id = sandbox->id;
    sandbox->info.size = started->size;
    sandbox->info.fork_us = started->took_us;
    sandbox->info.host_pid = engine_sandbox_pid(started->engine);
    tokens_derive(core, &sandbox->info);
    list_init(&sandbox->commands);
    list_init(&sandbox->ended_commands);
    list_init(&sandbox->interpreter.contexts);
    list_init(&sandbox->captures);
    samples_begin(sandbox);

    if (channel_open(&sandbox->channel, core->loop, started->channel_fd, &handler, err) < 0) {
        close(started->channel_fd);
        sandbox->end_reason = xstrdup(err->message);
        sandbox_tear_down(sandbox);
        return NULL;
    }
    network_attach(sandbox);
    uv_timer_init(core->loop, &sandbox->deadline);
    sandbox->deadline.data = sandbox;
    sandbox->holds = 3; /* the channel, the timer and the caller */
    return sandbox;
}

void sandbox_greet(struct sandbox *sandbox, const struct manifest *manifest)
{
    struct buffer *out = channel_begin(&sandbox->channel, WIRE_HELLO, 0);
    wire_put_number(out, WIRE_VERSION);
    scoped_pairs struct pairs env = {0};
    sandbox_full_env(sandbox, &env);
    pairs_encode(out, &env);
    if (manifest)
        sandbox_set_defaults(sandbox, manifest->defaults);
    wire_put_text(out, sandbox->defaults.user);
    wire_put_text(out, sandbox->defaults.workdir);
    wire_put_blob(out, manifest ? manifest->table.next : NULL, manifest ? manifest->table.left : 0);
    channel_send(&sandbox->channel);
    if (!manifest)
        return;
    commands_inherit(sandbox, manifest);
    contexts_inherit(sandbox, manifest);
}

/* A sandbox may run on every processor, so its affinity mask is no guide. nproc reads the first variable. */
static void name_processor_count(const struct sandbox *sandbox, struct pairs *env)
{
    unsigned count = (limits_for_size(sandbox->core->limits, sandbox->info.size).millicpus + 999) / 1000;
    if (!engine_shows_host_processors() || !count || count >= uv_available_parallelism())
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
    if (sandbox->info.template_id)
        pairs_set(ret, "E2B_TEMPLATE_ID", sandbox->info.template_id);
}

int sandbox_check_available(const struct sandbox *sandbox, struct error *err)
{
    if (sandbox->end_reason)
        return sandbox_describe_end(sandbox, err);
    if (channel_is_congested(&sandbox->channel))
        return error_set(err, EAGAIN, "sandbox %s has too many requests waiting", sandbox->id);
    return 0;
}

struct sandbox *sandbox_find_any(struct core *core, const char *id)
{
    struct tree_node *entry = tree_lookup(core, id);
    return entry && entry->node.kind == NODE_SANDBOX ? entry->owner : NULL;
}

struct sandbox *sandbox_find(struct core *core, const char *id)
{
    struct sandbox *sandbox = sandbox_find_any(core, id);
    return sandbox && !sandbox->info.paused ? sandbox : NULL;
}

struct sandbox *sandbox_first(struct core *core)
{
    return list_first(&core->sandboxes, struct sandbox, link);
}

struct sandbox *sandbox_next(struct sandbox *sandbox)
{
    return list_after(&sandbox->core->sandboxes, &sandbox->link, struct sandbox, link);
}

const struct sandbox_info *sandbox_info(const struct sandbox *sandbox)
{
    return &sandbox->info;
}

bool sandbox_is_running(const struct sandbox *sandbox)
{
    return !sandbox->end_reason && !sandbox->info.paused;
}

const char *sandbox_name(const struct sandbox *sandbox)
{
    return sandbox->entry->node.name;
}

void sandbox_set_name(struct sandbox *sandbox, const char *name)
{
    tree_rename(sandbox->core, sandbox->entry, name);
}

/* Killing it would lose what its owner asked to keep, so after a failure it runs on. */
static void on_auto_paused(void *context, const struct error *failure)
{
    struct sandbox *sandbox = context;
    if (failure && !sandbox->end_reason) {
        log_error("%s; it runs on for %d s", failure->message, AUTO_PAUSE_RETRY_MS / 1000);
        if (sandbox->info.ends_at_ms < unix_time_ms() + AUTO_PAUSE_RETRY_MS)
            sandbox_set_timeout(sandbox, AUTO_PAUSE_RETRY_MS);
    }
    sandbox_release(sandbox);
}

static void on_deadline(uv_timer_t *timer)
{
    struct sandbox *sandbox = timer->data;
    const struct lifecycle *lifecycle = &sandbox->info.lifecycle;
    /* The last change arms the timer again. */
    if (sandbox_is_changing(sandbox))
        return;
    if (!lifecycle->auto_pause) {
        sandbox_end(sandbox, NODE_ENDED, "timed out");
        return;
    }
    struct error err;
    sandbox_hold(sandbox);
    if (!sandbox_auto_pause(sandbox, on_auto_paused, sandbox, &err))
        on_auto_paused(sandbox, &err);
}

void sandbox_arm_deadline(struct sandbox *sandbox)
{
    int64_t left_ms = sandbox->info.ends_at_ms - unix_time_ms();
    if (!sandbox->info.paused && sandbox->info.ends_at_ms)
        uv_timer_start(&sandbox->deadline, on_deadline, left_ms > 0 ? (uint64_t)left_ms : 0, 0);
}

void sandbox_set_timeout(struct sandbox *sandbox, int64_t timeout_ms)
{
    if (sandbox->end_reason || sandbox->info.paused)
        return;
    if (timeout_ms < 0)
        timeout_ms = 0;
    if (timeout_ms > SANDBOX_MAX_TIMEOUT_MS)
        timeout_ms = SANDBOX_MAX_TIMEOUT_MS;
    sandbox->info.ends_at_ms = unix_time_ms() + timeout_ms;
    sandbox_arm_deadline(sandbox);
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
