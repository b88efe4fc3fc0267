#include "engine/process/capture/capture.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/process/capture/continuations.h"
#include "engine/process/capture/memory/page_store.h"
#include "engine/process/capture/tracing/tracing.h"
#include "engine/process/shared/births.h"
#include "engine/process/shared/kernel/processor.h"
#include "engine/process/shared/kernel/vdso.h"
#include "host/cgroups/cgroup_freezer.h"

#include <sched.h>
#include <sys/param.h>
#include <sys/pidfd.h>

/* A process that exits or execs at the wrong moment spoils an attempt, but not the next. */
#define MAX_ATTEMPTS 20
/* A tracee spends much of its time at stops that cannot be captured, and such an attempt ends early. */
#define TRACING_PATIENCE_US (3 * 1000 * 1000)
#define MAX_BACKOFF_US 10000

static int open_sandbox(struct capture *capture, struct error *err)
{
    const struct engine_sandbox *sandbox = capture->sandbox;
    /* An adopted agent's number is its own only while it lives, which setns then confirms. */
    scoped_fd int pidfd =
        sandbox->pidfd < 0 ? pidfd_open(sandbox->pid, 0) : fcntl(sandbox->pidfd, F_DUPFD_CLOEXEC, 0);
    if (pidfd < 0 || (capture->root_fd = procfs_open(sandbox->pid, "root", O_RDONLY | O_DIRECTORY)) < 0 ||
        setns(pidfd, CLONE_NEWNET | CLONE_NEWIPC) < 0)
        return errno == ESRCH || errno == ENOENT ? error_set(err, EPIPE, "the sandbox has ended")
                                                 : error_errno(err, "reach into the sandbox");
    struct clock_offsets own = clock_offsets_of(getpid()), its = clock_offsets_of(sandbox->pid);
    capture->clock_shift =
        (struct clock_offsets){its.monotonic_ns - own.monotonic_ns, its.boottime_ns - own.boottime_ns};
    table_for_each (thread, sandbox->latest->state.threads)
        index_add(&capture->earlier_threads, (uint64_t)thread->tid,
                  table_index(sandbox->latest->state.threads, thread));
    return page_store_open(sandbox->latest, &capture->state, &capture->pages, err);
}

int64_t sandbox_clock_ns(const struct capture *capture, clockid_t clock)
{
    return clock_ns(clock) + (clock == CLOCK_MONOTONIC  ? capture->clock_shift.monotonic_ns
                              : clock == CLOCK_BOOTTIME ? capture->clock_shift.boottime_ns
                                                        : 0);
}

static void save_sandbox(struct capture *capture)
{
    struct state *state = &capture->state;
    const struct state *origin = &capture->sandbox->origin->state;
    struct saved_sandbox *saved = table_add(state->sandbox);
    saved->image_dir = state_keep_text(state, state_text(origin, origin->sandbox.rows->image_dir));
    saved->image_id = state_keep_text(state, state_text(origin, origin->sandbox.rows->image_id));
    saved->agent_table = state_keep(state, capture->agent->table, capture->agent->table_size);
    saved->last_pid = capture->agent->last_pid;
    /* The host's costs a child nothing to show. */
    if (!capture->agent->is_template)
        saved->boot_id = capture->agent->files_only ? boot_id_new() : origin->sandbox.rows->boot_id;
    saved->processor_features = processor_features();
    struct vdso vdso = vdso_of_this_kernel();
    saved->vdso_checksum = vdso_checksum(vdso);
    if (!capture->agent->files_only)
        saved->vdso = state_keep(state, vdso.bytes, vdso.size);
    saved->device = origin->sandbox.rows->device;
    *table_add(state->processes) = (struct saved_process){.pid = 1, .group = 1, .session = 1};
}

static int save_frozen(struct capture *capture, struct error *err)
{
    if (capture->agent->files_only)
        return files_seal(capture, err);
    int r = ipc_save(capture, err);
    if (r == 0 && (r = namespaces_save(capture, err)) == 0)
        r = descriptors_save_agent(capture, err);
    table_for_each (process, capture->freezer.processes)
        if (r == 0 &&
            (tracing_settle(capture, process->pid, err) < 0 || process_save(capture, process, err) < 0))
            r = error_wrap(err, "%s", process_label(process->pid).text);
    if (r < 0 || (r = nesting_finish(capture, err)) < 0 || (r = descriptors_save_passed(capture, err)) < 0 ||
        (r = timerfds_finish(capture, err)) < 0 || (r = epolls_finish(capture, err)) < 0 ||
        (r = terminals_finish(capture, err)) < 0 || (r = sockets_join(capture, err)) < 0)
        return r;
    mappings_finish(capture);
    return (r = watches_finish(capture, err)) < 0 ? r : files_seal(capture, err);
}

static int freeze(struct capture *capture, struct error *err)
{
    int r = freezer_freeze(&capture->freezer, err);
    continuations_begin(capture);
    return r;
}

static int run_attempt(struct capture *capture, struct error *err)
{
    int r = open_sandbox(capture, err);
    if (r < 0)
        return r;
    save_sandbox(capture);
    twins_await_earlier(capture->sandbox->pid);

    int64_t start_us = monotonic_us();
    pthread_mutex_lock(&capture->freezer.tasks_lock);
    r = freeze(capture, err);
    if (r == 0 && capture->obstacles->list.count) {
        obstacles_wait_out(capture);
        r = freeze(capture, err);
    }
    if (r == 0 && !capture->agent->files_only)
        r = tracing_freeze(capture, err);
    if (r == 0)
        r = save_frozen(capture, err);
    table_for_each (fd, capture->passed_fds)
        close_fd(fd);
    capture->state.sandbox.rows->monotonic_ns = sandbox_clock_ns(capture, CLOCK_MONOTONIC);
    capture->state.sandbox.rows->boottime_ns = sandbox_clock_ns(capture, CLOCK_BOOTTIME);
    tracing_thaw(capture);
    freezer_thaw(&capture->freezer);
    pthread_mutex_unlock(&capture->freezer.tasks_lock);
    capture->report.pause_us = monotonic_us() - start_us;
    struct error cause;
    bool has_threads = r == 0 && !capture->agent->files_only;
    if (capture_notes_save(capture->sandbox, has_threads ? &capture->state : &capture->sandbox->latest->state,
                           &cause) < 0)
        log_error("sandbox %s: %s", capture->sandbox->id, cause.message);
    capture->is_thawed = true;

    struct births births = {0};
    if (r == 0)
        r = births_plan(&capture->state, &births, err);
    births_free(&births);
    if (r == 0)
        r = twins_save(capture, err);
    /* Their memory is better freed at once, unless the zygote is to read it. */
    size_t deferred_count;
    page_store_deferred(capture->pages, &deferred_count);
    if (!deferred_count)
        twins_end(capture);
    if (r == 0)
        r = page_store_flush(capture->pages, err);
    return r < 0 ? r : files_publish(capture, err);
}

/* No thread of the page store outlives the tracer. */
static int attempt(struct capture *capture, struct error *err)
{
    int r = run_attempt(capture, err);
    if (r < 0)
        page_store_close(take_pointer(&capture->pages));
    return r;
}

/* Objects that no snapshot has taken by now are removed. */
static void capture_done(struct capture *capture)
{
    twins_end(capture);
    if (capture->base)
        snapshot_unref(capture->base);
    page_store_close(capture->pages);
    state_free(&capture->state);
    close_fd(&capture->root_fd);
    socket_survey_free(capture->survey);
    nesting_free(&capture->nesting);
    freezer_free(&capture->freezer);
    kcmp_free(&capture->kernel_objects);
    table_for_each (node, capture->nodes)
        free(node->link);
    struct index *indexes[] = {&capture->files_by_node,    &capture->nodes_by_inode,
                               &capture->pipes_by_inode,   &capture->sockets_by_inode,
                               &capture->watches_by_inode, &capture->earlier_threads};
    for (size_t i = 0; i < ARRAY_LENGTH(indexes); i++)
        index_free(indexes[i]);
    void *tables[] = {capture->files.rows, capture->pipes.rows,        capture->sockets.rows,
                      capture->nodes.rows, capture->socket_notes.rows, capture->passed_fds.rows,
                      capture->twins.rows};
    for (size_t i = 0; i < ARRAY_LENGTH(tables); i++)
        free(tables[i]);
}

static int make_snapshot(struct capture *capture, const char *id, struct engine_snapshot **ret,
                         struct error *err)
{
    struct engine_sandbox *sandbox = capture->sandbox;
    capture->report.stored_bytes += page_store_new_bytes(capture->pages);
    capture->report.memory_bytes += state_memory_bytes(&capture->state);

    struct engine_snapshot *snapshot = snapshot_from_state(sandbox->engine, id, &capture->state);
    code_view_offer(sandbox->latest->view, snapshot);
    snapshot->known_children = capture->agent->children;
    size_t deferred_count;
    const struct deferred_file *deferred = page_store_deferred(capture->pages, &deferred_count);
    /* The last snapshot, which is let go below, may have the pages that this one's zygote is to inherit. */
    bool warms_now = deferred_count || (snapshot->known_children && snapshot_is_large(snapshot));
    if (warms_now && zygote_start_deferred(snapshot, deferred, deferred_count, err) < 0) {
        snapshot_unref(snapshot);
        capture->is_last_attempt = true;
        return error_result(err);
    }
    /* The store still looks into the snapshot that is about to be let go. */
    page_store_close(take_pointer(&capture->pages));
    if (!capture->agent->files_only) {
        snapshot_unref(sandbox->latest);
        sandbox->latest = snapshot_ref(snapshot);
    }
    *ret = snapshot;
    return 0;
}

static void obstacles_free(struct obstacles *obstacles)
{
    free(obstacles->list.rows);
}

static int capture_in_attempts(struct engine_sandbox *sandbox, const char *snapshot_id,
                               const struct parked_agent *agent, struct engine_snapshot **ret,
                               struct capture_report *ret_report, struct error *err)
{
    int r = id_check(snapshot_id, err);
    if (r < 0 || (r = files_prepare(sandbox, err)) < 0)
        return r;

    bool use_twins = true, needs_cgroup = false;
    scoped(obstacles_free) struct obstacles obstacles = {0};
    int64_t start_us = monotonic_us();
    for (unsigned attempts = 1;; attempts++) {
        struct capture capture = {
            .sandbox = sandbox,
            .agent = agent,
            .use_twins = use_twins,
            .freezer = {.agent_pid = sandbox->pid, .tasks_lock = PTHREAD_MUTEX_INITIALIZER},
            .obstacles = &obstacles,
            .root_fd = -1,
        };
        capture.base = bases_take_closest(sandbox->latest);
        r = tracer_run(&capture, attempt, err);
        if (r == 0 && (r = make_snapshot(&capture, snapshot_id, ret, err)) == 0)
            *ret_report = capture.report;
        capture_done(&capture);

        if ((r != -EAGAIN && r != -ESRCH) || capture.is_last_attempt)
            return r;
        bool is_patient = capture.freezer.traced_count && monotonic_us() - start_us < TRACING_PATIENCE_US;
        if (attempts >= MAX_ATTEMPTS && !is_patient) {
            err->code = ENOTSUP;
            return error_result(err);
        }
        /* The sandbox may be killing the twins. */
        use_twins = r != -ESRCH && use_twins;
        usleep(MIN(200 * attempts, MAX_BACKOFF_US));
        /* While it waits to be moved, a tracee runs on into the next fork. */
        if ((needs_cgroup |= capture.freezer.needed_cgroup))
            cgroup_freezer_hasten();
    }
}

int process_engine_capture(struct engine_sandbox *sandbox, const char *snapshot_id,
                           const struct parked_agent *agent, struct engine_snapshot **ret,
                           struct capture_report *ret_report, struct error *err)
{
    const struct cgroups *cgroups = sandbox->engine->cgroups;
    cgroup_allow_for_copy(cgroups, sandbox->cgroup, sandbox->size, true);
    int r = capture_in_attempts(sandbox, snapshot_id, agent, ret, ret_report, err);
    if (cgroup_is_half_full(cgroups, sandbox->cgroup, sandbox->size))
        twins_await_earlier(sandbox->pid);
    cgroup_allow_for_copy(cgroups, sandbox->cgroup, sandbox->size, false);
    return r;
}
