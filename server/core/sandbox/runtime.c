#include "core/sandbox/runtime.h"

#include "coppice/log.h"
#include "coppice/memory.h"
#include "core/agent/command.h"
#include "core/agent/ports.h"
#include "core/code/context.h"
#include "core/lineage/journal.h"
#include "core/sandbox/adoption.h"
#include "core/snapshot/disk.h"

#include <sys/param.h>

int runtimes_describe_limit(const struct core *core, struct error *err)
{
    return error_set(err, EAGAIN,
                     "the limit of %zu live sandboxes is reached; it follows --max-sandboxes and `ulimit -n`",
                     core->sandboxes->max_runtimes);
}

int runtimes_check_room(const struct core *core, struct error *err)
{
    const struct sandboxes *sandboxes = core->sandboxes;
    if (sandboxes->runtime_count >= sandboxes->max_runtimes)
        return runtimes_describe_limit(core, err);
    if (disk_check_reserve(core, err) < 0)
        return error_result(err);
    return (int)(sandboxes->max_runtimes - sandboxes->runtime_count);
}

struct runtime *runtime_admit(struct core *core)
{
    struct runtime *runtime = xcalloc(1, sizeof *runtime);
    runtime->core = core;
    runtime->holds = 1;
    list_init(&runtime->commands);
    list_init(&runtime->ended_commands);
    list_init(&runtime->contexts);
    list_init(&runtime->captures);
    core->sandboxes->runtime_count++;
    return runtime;
}

void runtime_hold(struct runtime *runtime)
{
    runtime->holds++;
}

void runtime_release(struct runtime *runtime)
{
    if (!runtime || --runtime->holds)
        return;
    runtime->core->sandboxes->runtime_count--;
    commands_free(runtime);
    contexts_free(runtime);
    if (runtime->sandbox)
        sandbox_release(runtime->sandbox);
    free(runtime);
}

int sandbox_restore(struct engine_snapshot *snapshot, struct started_sandbox *started, struct error *err)
{
    if (!engine_can_shrink(engine_of_snapshot(snapshot)))
        started->size = (struct sandbox_size){0};
    int r = engine_restore(snapshot, started->id, &started->engine, &started->channel_fd, err);
    if (r == 0 && (r = engine_sandbox_shrink(started->engine, started->size, err)) < 0) {
        close_fd(&started->channel_fd);
        engine_sandbox_destroy(started->engine);
    }
    if (r < 0)
        started->engine = NULL;
    return r;
}

static void destroy_started(void *job)
{
    engine_sandbox_destroy(job);
}

void started_discard(struct core *core, struct started_sandbox *started)
{
    engine_sandbox_kill(started->engine);
    close_fd(&started->channel_fd);
    workers_submit(core->teardowns, destroy_started, NULL, take_pointer(&started->engine));
}

static void destroy_in_engine(void *job)
{
    engine_sandbox_destroy(((struct runtime *)job)->engine);
}

static void on_destroyed(void *job)
{
    runtime_release(job);
}

void runtime_tear_down(struct runtime *runtime)
{
    if (!runtime->is_stopped || runtime->in_engine_capture)
        return;
    runtime_hold(runtime);
    workers_submit(runtime->core->teardowns, destroy_in_engine, on_destroyed, runtime);
}

static void on_deadline_closed(uv_handle_t *timer)
{
    runtime_release(container_of(timer, struct runtime, deadline));
}

void runtime_leave(struct runtime *runtime)
{
    struct sandbox *sandbox = runtime->sandbox;
    runtime->is_stopped = true;
    sandbox->runtime = NULL;
    sandbox->info.host_pid = 0;
    sandbox->info.epoch++;
    sandbox->samples.disk_bytes = 0;
    egress_link_close(take_pointer(&runtime->way_out));
    struct error ended;
    sandbox_describe_end(sandbox, &ended);
    channel_close(&runtime->channel, &ended);
    uv_close((uv_handle_t *)&runtime->deadline, on_deadline_closed);
}

void runtime_stop(struct runtime *runtime)
{
    runtime_leave(runtime);
    engine_sandbox_kill(runtime->engine);
    runtime_tear_down(runtime);
}

static void on_channel_broken(struct channel *channel, const char *reason)
{
    struct runtime *runtime = container_of(channel, struct runtime, channel);
    const char *fault = engine_sandbox_fault(runtime->engine);
    reason = fault ? fault : reason;
    log_error("sandbox %s failed: %s", runtime->sandbox->id, reason);
    sandbox_end(runtime->sandbox, NODE_FAILED, reason);
}

static void on_channel_closed(struct channel *channel)
{
    struct runtime *runtime = container_of(channel, struct runtime, channel);
    struct error ended;
    sandbox_describe_end(runtime->sandbox, &ended);
    interpreter_close(runtime, &ended);
    adoption_free(runtime);
    runtime_release(runtime);
}

static bool on_notice(struct channel *channel, struct wire_frame *frame)
{
    struct runtime *runtime = container_of(channel, struct runtime, channel);
    if (runtime->adoption)
        return adoption_take(runtime, frame);
    return frame->type == WIRE_KNOCK && ports_on_knock(runtime, &frame->payload);
}

int runtime_start(struct runtime *runtime, struct sandbox *sandbox, struct started_sandbox *started,
                  struct error *err)
{
    static const struct channel_handler handler = {on_channel_broken, on_channel_closed, on_notice};
    if (channel_open(&runtime->channel, runtime->core->loop, started->channel_fd, &handler, err) < 0) {
        started_discard(runtime->core, started);
        return error_result(err);
    }
    if (sandbox->runtime) {
        commands_cut_off(sandbox->runtime);
        runtime_stop(sandbox->runtime);
    }
    runtime->engine = started->engine;
    runtime->sandbox = sandbox;
    runtime->holds += 2; /* the channel and the timer */
    uv_timer_init(runtime->core->loop, &runtime->deadline);

    struct sandbox_info *info = &sandbox->info;
    sandbox_hold(sandbox);
    sandbox->runtime = runtime;
    sandbox_become(sandbox, SANDBOX_RUNNING);
    info->epoch++;
    info->engine = engine_of_sandbox(started->engine);
    info->spec.size = started->size;
    info->fork_us = started->took_us;
    info->from_pool = started->from_pool;
    info->host_pid = engine_sandbox_pid(started->engine);
    samples_begin(&sandbox->samples);
    network_attach(runtime);
    return 0;
}

struct sandbox *builder_start(struct runtime *runtime, struct started_sandbox *started, struct error *err)
{
    struct sandbox *builder = started->engine ? sandbox_new(runtime->core, started->id) : NULL;
    if (builder && runtime_start(runtime, builder, started, err) < 0) {
        sandbox_kill(builder);
        sandbox_release(take_pointer(&builder));
    }
    runtime_release(runtime);
    return builder;
}

void runtime_greet(struct runtime *runtime, const struct manifest *manifest)
{
    struct sandbox *sandbox = runtime->sandbox;
    channel_cork(&runtime->channel, true);
    struct buffer *out = channel_begin(&runtime->channel, WIRE_HELLO, 0);
    wire_put_number(out, WIRE_VERSION);
    scoped_pairs struct pairs env = {0};
    sandbox_full_env(sandbox, &env);
    pairs_encode(out, &env);
    if (manifest)
        sandbox_set_defaults(sandbox, manifest->defaults);
    wire_put_text(out, sandbox->defaults.user);
    wire_put_text(out, sandbox->defaults.workdir);
    wire_put_blob(out, manifest ? manifest->table.next : NULL, manifest ? manifest->table.left : 0);
    channel_send(&runtime->channel);
    if (manifest) {
        commands_inherit(runtime, manifest);
        contexts_inherit(runtime, manifest);
    }
    runtime_send_memo(runtime);
    channel_cork(&runtime->channel, false);
}

int runtime_check_available(const struct runtime *runtime, struct error *err)
{
    if (runtime->is_stopped)
        return sandbox_describe_end(runtime->sandbox, err);
    if (channel_is_congested(&runtime->channel))
        return error_set(err, EAGAIN, "sandbox %s has too many requests waiting", runtime->sandbox->id);
    return 0;
}

struct runtime *sandbox_runtime(const struct sandbox *sandbox, struct error *err)
{
    int r = sandbox->runtime ? runtime_check_available(sandbox->runtime, err)
                             : sandbox_describe_end(sandbox, err);
    return r < 0 ? NULL : sandbox->runtime;
}

void runtime_publish_output(struct runtime *runtime, uint64_t command_id, int32_t pid,
                            enum output_stream stream, const char *bytes, size_t length)
{
    struct sandbox *sandbox = runtime->sandbox;
    if (!sandbox->entry || runtime->is_stopped)
        return;
    events_publish_output(runtime->core, sandbox->entry,
                          &(struct event){.kind = EVENT_OUTPUT,
                                          .node_id = sandbox->id,
                                          .command = {.id = command_id, .pid = pid},
                                          .output = {.stream = stream, .bytes = bytes, .length = length}});
}
