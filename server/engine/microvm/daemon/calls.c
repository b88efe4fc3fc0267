/* The calls of protocol.h. The server is trusted, so a handle is an address. */
#include "coppice/memory.h"
#include "engine/microvm/daemon/daemon.h"

#include <fcntl.h>
#include <stdio.h>

struct call {
    struct daemon *daemon;
    int fd;
    struct letter request, reply;
    struct lent *lent; /* NULL without a handle */
    const char *id;
};

static struct lent *lend(struct daemon *daemon, struct lent fields)
{
    struct lent *lent = xcalloc(1, sizeof *lent);
    *lent = fields;
    pthread_mutex_lock(&daemon->lock);
    list_append(&daemon->lent, &lent->link);
    pthread_mutex_unlock(&daemon->lock);
    return lent;
}

void machines_forget(struct daemon *daemon, struct lent *lent)
{
    if (lent->snapshot)
        microvm_snapshot_close(lent->snapshot);
    if (lent->probe)
        microvm_probe_close(lent->probe);
    pthread_mutex_lock(&daemon->lock);
    list_remove(&lent->link);
    pthread_mutex_unlock(&daemon->lock);
    free(lent);
}

static int put_sandbox(struct call *call, const struct lent *lent)
{
    struct letter *reply = &call->reply;
    const struct microvm_sandbox *sandbox = lent->sandbox;
    wire_put_number(&reply->bytes, (uintptr_t)lent);
    wire_put_number(&reply->bytes, (uint64_t)sandbox->machine.pid);
    wire_put_number(&reply->bytes, !(sandbox->shortcomings & GUEST_CANNOT_REJOIN));
    reply->fds[reply->fd_count++] = vm_take_channel(sandbox->vm);
    if ((reply->fds[1] = fcntl(sandbox->machine.link_fd, F_DUPFD_CLOEXEC, 0)) >= 0)
        reply->fd_count++;
    return 0;
}

static int put_snapshot(struct call *call, struct microvm_snapshot *snapshot)
{
    struct buffer *out = &call->reply.bytes;
    wire_put_number(out, (uintptr_t)lend(call->daemon, (struct lent){.snapshot = snapshot}));
    wire_put_number(out, snapshot->ram_bytes);
    wire_put_text(out, snapshot->image_dir);
    wire_put_blob(out, snapshot->table.data, snapshot->table.length);
    return 0;
}

static bool get_flag(struct call *call)
{
    return wire_get_number(&call->request.in, true);
}

static int start(struct call *call, struct error *err)
{
    struct microvm_snapshot image = {.engine = call->daemon->engine,
                                     .image_dir = (char *)wire_get_text(&call->request.in)};
    struct lent fields = {0};
    if (microvm_restore(call->lent ? call->lent->snapshot : &image, call->id, get_flag(call), &fields.sandbox,
                        err) < 0)
        return error_result(err);
    fields.probe = microvm_probe_open(fields.sandbox);
    snprintf(fields.id, sizeof fields.id, "%s", call->id);
    return put_sandbox(call, lend(call->daemon, fields));
}

static int take_survivor(struct call *call, struct error *err)
{
    (void)err;
    struct lent *found = NULL;
    pthread_mutex_lock(&call->daemon->lock);
    list_for_each (struct lent, lent, &call->daemon->lent, link)
        found = !found && lent->is_survivor ? lent : found;
    pthread_mutex_unlock(&call->daemon->lock);
    wire_put_text(&call->reply.bytes, found ? found->id : "");
    if (!found)
        return 0;
    found->is_survivor = false;
    return put_sandbox(call, found);
}

static void announce_thaw(void *context)
{
    letter_send(((const struct call *)context)->fd, &(struct letter){.type = WIRE_RESUME});
}

static int capture(struct call *call, struct error *err)
{
    struct microvm_agent agent = {.files_only = get_flag(call), .thawed = announce_thaw, .context = call};
    agent.table = wire_get_blob(&call->request.in);
    agent.fds = wire_get_blob(&call->request.in);
    struct microvm_snapshot *snapshot;
    struct capture_report report;
    if (microvm_capture(call->lent->sandbox, call->id, &agent, &snapshot, &report, err) < 0)
        return error_result(err);
    wire_put_number(&call->reply.bytes, (uint64_t)report.pause_us);
    wire_put_number(&call->reply.bytes, report.memory_bytes);
    wire_put_number(&call->reply.bytes, report.stored_bytes);
    return put_snapshot(call, snapshot);
}

static int tell_fault(struct call *call, struct error *err)
{
    (void)err;
    wire_put_text(&call->reply.bytes, vm_fault(call->lent->sandbox->vm));
    return 0;
}

static int kill_machine(struct call *call, struct error *err)
{
    (void)err;
    vm_fail(call->lent->sandbox->vm, "killed");
    return 0;
}

static int destroy(struct call *call, struct error *err)
{
    (void)err;
    call->lent->sandbox->mark.is_abandoned = get_flag(call);
    microvm_sandbox_destroy(take_pointer(&call->lent->sandbox));
    return 0;
}

static int release(struct call *call, struct error *err)
{
    (void)err;
    machines_forget(call->daemon, call->lent);
    return 0;
}

static int measure(struct call *call, struct error *err)
{
    (void)err;
    struct usage usage = microvm_measure(call->lent->probe);
    const uint64_t figures[] = {usage.private_bytes, usage.shared_bytes, usage.cpu_ms, usage.disk_bytes,
                                usage.processes};
    buffer_append(&call->reply.bytes, figures, sizeof figures);
    return 0;
}

static int keep_baseline(struct call *call, struct error *err)
{
    return microvm_baseline_keep(call->lent->probe, call->id, err);
}

static int compare(struct call *call, struct error *err)
{
    struct wire_reader *in = &call->request.in;
    struct microvm_comparison comparison = {.engine = call->daemon->engine,
                                            .probe = call->lent ? call->lent->probe : NULL,
                                            .snapshot_id = call->id,
                                            .baseline_id = wire_get_text(in)};
    const struct lent *captured = (const void *)wire_get_number(in, UINTPTR_MAX);
    comparison.captured = captured ? captured->snapshot : NULL;
    comparison.allowed_us = (int64_t)wire_get_number(in, INT64_MAX);
    return microvm_compare(&comparison, wire_get_blob(in), &call->reply.bytes, err);
}

static int open_snapshot(struct call *call, struct error *err)
{
    struct microvm_snapshot *snapshot;
    return microvm_snapshot_open(call->daemon->engine, call->id, get_flag(call), &snapshot, err) < 0
               ? error_result(err)
               : put_snapshot(call, snapshot);
}

static int sync_snapshot(struct call *call, struct error *err)
{
    return microvm_snapshot_sync(call->lent->snapshot, err);
}

static int close_snapshot(struct call *call, struct error *err)
{
    if (get_flag(call))
        microvm_snapshot_delete(take_pointer(&call->lent->snapshot));
    return release(call, err);
}

static int discard(struct call *call, struct error *err)
{
    (void)err;
    (call->request.type == CALL_DISCARD_SNAPSHOT   ? microvm_snapshot_discard
     : call->request.type == CALL_DISCARD_BASELINE ? microvm_baseline_discard
                                                   : microvm_remains_discard)(call->daemon->engine, call->id);
    return 0;
}

static int store_remains(struct call *call, struct error *err)
{
    struct wire_reader *in = &call->request.in;
    const char *snapshot_id = wire_get_text(in);
    struct origin origin = {.image_dir = wire_get_text(in)};
    origin.image_id = wire_get_text(in);
    origin.table = wire_get_blob(in);
    return microvm_remains_store(call->daemon->engine, call->id, snapshot_id, &origin, err);
}

static int export(struct call *call, struct error *err)
{
    int fd = microvm_export(call->lent->snapshot, &call->reply.bytes, err);
    if (fd < 0)
        return error_result(err);
    call->reply.fds[call->reply.fd_count++] = fd;
    return 0;
}

static int begin_import(struct call *call, struct error *err)
{
    struct microvm_snapshot *snapshot;
    return microvm_import(call->daemon->engine, call->id, wire_get_blob(&call->request.in), &snapshot, err) <
                   0
               ? error_result(err)
               : put_snapshot(call, snapshot);
}

static int end_import(struct call *call, struct error *err)
{
    call->lent->snapshot->image_dir = xstrdup(wire_get_text(&call->request.in));
    return snapshot_load_disk(call->lent->snapshot, err);
}

static void answer(struct call *call)
{
    static int (*const handlers[CALL_COUNT])(struct call *, struct error *) = {
        [CALL_START] = start,
        [CALL_TAKE_SURVIVOR] = take_survivor,
        [CALL_CAPTURE] = capture,
        [CALL_FAULT] = tell_fault,
        [CALL_KILL] = kill_machine,
        [CALL_DESTROY] = destroy,
        [CALL_RELEASE] = release,
        [CALL_MEASURE] = measure,
        [CALL_KEEP_BASELINE] = keep_baseline,
        [CALL_COMPARE] = compare,
        [CALL_OPEN] = open_snapshot,
        [CALL_SYNC] = sync_snapshot,
        [CALL_CLOSE] = close_snapshot,
        [CALL_DISCARD_SNAPSHOT] = discard,
        [CALL_DISCARD_BASELINE] = discard,
        [CALL_DISCARD_REMAINS] = discard,
        [CALL_STORE_REMAINS] = store_remains,
        [CALL_EXPORT] = export,
        [CALL_BEGIN_IMPORT] = begin_import,
        [CALL_END_IMPORT] = end_import,
    };
    call->lent = (void *)call->request.handle;
    call->id = wire_get_text(&call->request.in);
    call->reply.type = WIRE_REPLY;
    struct error err;
    if (handlers[call->request.type](call, &err) < 0) {
        call->reply.type = WIRE_FAILURE;
        buffer_clear(&call->reply.bytes);
        wire_put_number(&call->reply.bytes, (uint64_t)err.code);
        wire_put_text(&call->reply.bytes, err.message);
    }
    letter_send(call->fd, &call->reply);
}

static void *serve(void *argument)
{
    struct call *call = argument;
    struct daemon *daemon = call->daemon;
    if (letter_receive(call->fd, &call->request) && call->request.type < CALL_COUNT)
        answer(call);
    letter_free(&call->request);
    letter_free(&call->reply);
    close_fd(&call->fd);
    free(call);
    pthread_mutex_lock(&daemon->lock);
    daemon->call_count--;
    pthread_cond_signal(&daemon->call_ended);
    pthread_mutex_unlock(&daemon->lock);
    return NULL;
}

void machines_answer(struct daemon *daemon, int fd)
{
    struct call *call = xcalloc(1, sizeof *call);
    *call = (struct call){.daemon = daemon, .fd = fd};
    pthread_mutex_lock(&daemon->lock);
    daemon->call_count++;
    pthread_mutex_unlock(&daemon->lock);
    pthread_t thread;
    if (pthread_create(&thread, NULL, serve, call) == 0)
        pthread_detach(thread);
    else
        serve(call);
}

void machines_await_answers(struct daemon *daemon)
{
    pthread_mutex_lock(&daemon->lock);
    while (daemon->call_count)
        pthread_cond_wait(&daemon->call_ended, &daemon->lock);
    pthread_mutex_unlock(&daemon->lock);
}
