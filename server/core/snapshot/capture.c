/* Captures a sandbox. Its captures take turns, and each goes through
 *
 * PARKING -> IN THE ENGINE -> resumed
 * PARKING: the agent has been asked for its table. From here on, requests for the sandbox are held back.
 * IN THE ENGINE: a worker is using the engine's sandbox, so its teardown waits. A large capture resumes the
 *     agent early, while its memory is still being written.
 * Every way out resumes the agent, though a pause keeps it parked until it has succeeded or failed. */
#include "core/snapshot/capture.h"
#include "coppice/memory.h"
#include "core/code/context.h"
#include "core/snapshot/disk.h"

#define PARK_DEADLINE_MS 10000
#define MAX_QUEUED_CAPTURES 128
#define MAX_PARKED_FDS ((size_t)WIRE_MAX_COMMANDS * WIRE_PORT_COUNT)

struct capture {
    struct list link;
    struct runtime *source;
    struct exchange exchange;
    uv_timer_t deadline;
    uv_async_t thawed;
    bool resumed;
    bool needs_room;
    unsigned flags;
    capture_callback *done; /* NULL once it has been called */
    void *context;

    struct buffer manifest;
    int32_t *fds;
    struct parked_agent parked;
    struct captured result;
    struct error failure;
};

static void begin(struct capture *capture);

static void free_capture(uv_handle_t *timer)
{
    struct capture *capture = timer->data;
    runtime_release(capture->source);
    buffer_free(&capture->manifest);
    free(capture->fds);
    free(capture);
}

static void close_deadline(uv_handle_t *thawed)
{
    struct capture *capture = thawed->data;
    uv_close((uv_handle_t *)&capture->deadline, free_capture);
}

static void report(struct capture *capture, const struct error *failure)
{
    capture->source->capture_count--;
    if (capture->done)
        capture->done(capture->context, capture->source, failure ? NULL : &capture->result, failure);
    uv_close((uv_handle_t *)&capture->thawed, close_deadline);
}

static void resume_agent(struct capture *capture)
{
    if (capture->resumed)
        return;
    capture->resumed = true;
    capture->result.branch_sequence = events_last_sequence(capture->source->core) + 1;
    channel_resume(&capture->source->channel);
}

static void on_thawed(uv_async_t *thawed)
{
    resume_agent(thawed->data);
}

static void announce_thaw(void *context)
{
    uv_async_send(context);
}

static void finish(struct capture *capture, const struct error *failure)
{
    struct runtime *source = capture->source;
    resume_agent(capture);
    list_remove(&capture->link);
    struct capture *next = list_first(&source->captures, struct capture, link);
    if (next && !source->is_stopped)
        begin(next);
    bool abandon_rest = source->is_stopped;
    report(capture, failure);

    if (!abandon_rest)
        return;
    list_for_each (struct capture, waiting, &source->captures, link) {
        struct error ended;
        sandbox_describe_end(source->sandbox, &ended);
        list_remove(&waiting->link);
        report(waiting, &ended);
    }
}

void capture_let_go(struct runtime *source)
{
    finish(container_of(source->captures.next, struct capture, link), NULL);
}

static void delete_in_engine(void *job)
{
    engine_snapshot_delete(job);
}

void capture_discard(struct core *core, struct engine_snapshot *snapshot)
{
    workers_submit(core->teardowns, delete_in_engine, NULL, snapshot);
}

static void run_in_engine(void *job)
{
    struct capture *capture = job;
    struct captured *result = &capture->result;
    struct engine_snapshot *snapshot = NULL;
    struct storage *storage = &capture->source->core->disk->storage;
    if ((capture->needs_room && storage_check_room(storage, &capture->failure) < 0) ||
        engine_capture(capture->source->engine, result->id, &capture->parked, &snapshot, &result->report,
                       &capture->failure) < 0)
        return;
    storage_add(storage, result->report.stored_bytes);
    /* The engine's copy lasts as long as the snapshot. */
    size_t size = 0;
    const void *bytes = engine_snapshot_agent_table(snapshot, &size);
    if (manifest_decode(bytes, size, &result->manifest, &capture->failure) < 0)
        engine_snapshot_delete(snapshot);
    else
        result->engine = snapshot;
}

static void on_engine_done(void *job)
{
    struct capture *capture = job;
    struct runtime *source = capture->source;
    source->in_engine_capture = false;
    runtime_tear_down(source);
    if (source->is_stopped) {
        /* Some of its processes may have died before they were captured. */
        if (capture->result.engine)
            capture_discard(source->core, capture->result.engine);
        sandbox_describe_end(source->sandbox, &capture->failure);
        finish(capture, &capture->failure);
    } else if (!capture->result.engine) {
        error_prefix(&capture->failure, "capture sandbox %s", source->sandbox->id);
        finish(capture, &capture->failure);
    } else if (capture->flags & CAPTURE_STAY_PARKED) {
        capture_callback *done = capture->done;
        capture->done = NULL;
        done(capture->context, source, &capture->result, NULL);
    } else {
        finish(capture, NULL);
    }
}

static bool read_parked_agent(struct capture *capture, struct wire_reader *in)
{
    struct parked_agent *parked = &capture->parked;
    parked->last_pid = (int32_t)wire_get_number(in, INT32_MAX);
    struct wire_reader table = wire_get_blob(in);
    parked->fd_count = in->left / sizeof(uint64_t);
    if (parked->fd_count > MAX_PARKED_FDS)
        return false;
    parked->fds = capture->fds = xcalloc(parked->fd_count, sizeof *capture->fds);
    for (size_t i = 0; i < parked->fd_count; i++) {
        capture->fds[i] = (int32_t)wire_get_number(in, INT32_MAX);
        if (capture->fds[i] <= ENGINE_AGENT_CHANNEL_FD)
            return false;
    }

    const struct runtime *source = capture->source;
    scoped_buffer struct buffer contexts = {0};
    if (capture->flags & CAPTURE_FILES_ONLY) {
        *parked = (struct parked_agent){.files_only = true};
        table = manifest_empty_table();
    } else {
        contexts_encode(source, &contexts);
    }
    struct defaults defaults = source->sandbox->defaults;
    defaults.size = source->sandbox->info.spec.size;
    manifest_encode(&capture->manifest, &source->sandbox->info.env, defaults, source->prelude,
                    (struct wire_reader){.next = contexts.data, .left = contexts.length}, table);
    parked->is_template = capture->flags & CAPTURE_TEMPLATE;
    parked->table = capture->manifest.data;
    parked->table_size = capture->manifest.length;
    return wire_is_complete(in);
}

static bool on_parked(struct exchange *exchange, struct wire_frame *frame)
{
    struct capture *capture = container_of(exchange, struct capture, exchange);
    if (frame->type != WIRE_REPLY || !read_parked_agent(capture, &frame->payload))
        return false;
    exchange_close(exchange);
    uv_timer_stop(&capture->deadline);
    if (!(capture->flags & CAPTURE_STAY_PARKED)) {
        capture->parked.thawed = announce_thaw;
        capture->parked.context = &capture->thawed;
    }
    capture->source->in_engine_capture = true;
    workers_submit(capture->source->core->captures, run_in_engine, on_engine_done, capture);
    return true;
}

static void on_park_failure(struct exchange *exchange, const struct error *failure)
{
    finish(container_of(exchange, struct capture, exchange), failure);
}

static void on_park_deadline(uv_timer_t *timer)
{
    struct capture *capture = timer->data;
    exchange_close(&capture->exchange);
    error_describe(&capture->failure, ETIMEDOUT, "capture sandbox %s: its agent did not answer within %d s",
                   capture->source->sandbox->id, PARK_DEADLINE_MS / 1000);
    finish(capture, &capture->failure);
}

static void begin(struct capture *capture)
{
    static const struct exchange_type type = {on_parked, on_park_failure};
    exchange_open(&capture->exchange, &capture->source->channel, &type, 0);
    channel_park(&capture->source->channel, capture->exchange.id);
    uv_timer_start(&capture->deadline, on_park_deadline, PARK_DEADLINE_MS, 0);
}

int capture_start(struct sandbox *sandbox, unsigned flags, size_t children, capture_callback *done,
                  void *context, struct error *err)
{
    struct runtime *source = sandbox_runtime(sandbox, err);
    if (!source)
        return error_result(err);
    if (source->capture_count >= MAX_QUEUED_CAPTURES)
        return error_set(err, EAGAIN, "%d branches of sandbox %s are already waiting", MAX_QUEUED_CAPTURES,
                         sandbox->id);
    bool adds_node = sandbox->entry && !(flags & CAPTURE_STAY_PARKED);
    if (adds_node && sandbox->entry->node.depth >= TREE_MAX_DEPTH - 1)
        return error_set(err, EINVAL, "sandbox %s cannot be branched: a tree has at most %d levels",
                         sandbox->id, TREE_MAX_DEPTH);

    /* A full server must still be able to start, and to save its sandboxes when it stops. */
    bool needs_room = core_is_ready(source->core);
    if (needs_room && disk_check_reserve(source->core, err) < 0)
        return error_result(err);

    struct capture *capture = xcalloc(1, sizeof *capture);
    *capture = (struct capture){.source = source,
                                .flags = flags,
                                .needs_room = needs_room,
                                .parked.children = children,
                                .done = done,
                                .context = context};
    make_id(flags & CAPTURE_TEMPLATE ? 't' : 's', capture->result.id);
    uv_timer_init(source->core->loop, &capture->deadline);
    uv_async_init(source->core->loop, &capture->thawed, on_thawed);
    capture->deadline.data = capture->thawed.data = capture;
    runtime_hold(source);
    source->capture_count++;
    bool first = list_is_empty(&source->captures);
    list_append(&source->captures, &capture->link);
    if (first)
        begin(capture);
    return 0;
}
