/* The server's side of a snapshot's zygote: starting it, asking it for children, and ending it. */
#include "coppice/fs.h"
#include "engine/process/process_engine.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

static int spawn_zygote(struct engine_snapshot *snapshot, struct error *err)
{
    const struct engine *engine = snapshot->engine;
    scoped_fd int requests_fd = -1;
    if ((snapshot->zygote_fd = message_pair(&requests_fd)) < 0)
        return error_errno(err, "create a socket pair");
    snapshot->generation = 0;
    const int fds[] = {requests_fd, engine->agent_program_fd, engine->filter_fd, engine->nesting_filter_fd,
                       engine->zygote_program_fd};
    _Static_assert(ZYGOTE_REQUESTS_FD + ARRAY_LENGTH(fds) == ZYGOTE_FD_END, "as zygote_protocol.h has them");
    char first_id[16];
    snprintf(first_id, sizeof first_id, "%u", engine_first_id());
    snapshot->zygote_pids[0] =
        program_spawn((char *[]){"coppice-zygote", engine->dir, first_id, NULL}, fds, ARRAY_LENGTH(fds));
    return snapshot->zygote_pids[0] < 0 ? error_errno(err, "start the snapshot's zygote") : 0;
}

static int receive_reply(const struct engine *engine, int fd, struct zygote_reply *reply, struct error *err)
{
    int fds[MESSAGE_MAX_FDS];
    if (message_receive(fd, reply, sizeof *reply, fds) != sizeof *reply)
        return error_set(err, EPIPE, "the snapshot's zygote died");
    if (fds[0] >= 0 && supervisor_listen(engine->supervisor, fds[0], err) < 0)
        return error_result(err);
    if (!reply->error.code)
        return 0;
    *err = reply->error;
    err->message[sizeof err->message - 1] = '\0';
    return error_result(err);
}

/* Forkservers finish the requests that are queued, then exit. */
static void stop_zygote(struct engine_snapshot *snapshot)
{
    if (snapshot->references > 1 && snapshot_is_large(snapshot))
        bases_let_linger(snapshot);
    else
        bases_remove(snapshot);
    close_fd(&snapshot->zygote_fd);
    for (size_t i = 0; i < ARRAY_LENGTH(snapshot->zygote_pids); i++)
        if (snapshot->zygote_pids[i] > 0)
            TEMP_FAILURE_RETRY(waitpid(snapshot->zygote_pids[i], NULL, 0));
    memset(snapshot->zygote_pids, 0, sizeof snapshot->zygote_pids);
}

static const char *memory_file_name(const struct engine_snapshot *snapshot, uint32_t row)
{
    return state_text(&snapshot->state, snapshot->state.memory_files.rows[row].name);
}

static int send_order(struct engine_snapshot *snapshot, size_t deferred_count, int *ret_spawner_fd,
                      struct error *err)
{
    size_t children = snapshot->known_children;
    unsigned forkservers = snapshot->engine->forkservers;
    struct zygote_order order = {.forkservers =
                                     children && children < forkservers ? (unsigned)children : forkservers,
                                 .deferred_count = deferred_count,
                                 .cookie = snapshot->engine->cookie,
                                 .allows_nesting = snapshot->engine->supervisor,
                                 .is_lasting = !children};
    bool has_spawner = bases_want(snapshot);

    const struct volume_handle *view = code_view_of(snapshot, err);
    scoped_fd int view_fd = view ? handle_mount(view, err) : -1;
    if (view_fd < 0)
        return error_result(err);
    scoped_buffer struct buffer state = {0};
    state_encode(&snapshot->state, &state);
    scoped_fd int state_fd = memfd_create("state", MFD_CLOEXEC), spawners_end = -1;
    if (state_fd < 0 || write_all(state_fd, state.data, state.length) < 0 ||
        (has_spawner && (*ret_spawner_fd = message_pair(&spawners_end)) < 0))
        return error_errno(err, "prepare the snapshot's zygote");
    int fds[] = {[ORDER_STATE_FD] = state_fd, [ORDER_VIEW_FD] = view_fd, [ORDER_SPAWNER_FD] = spawners_end};
    if (message_send(snapshot->zygote_fd, &order, sizeof order, fds, ORDER_SPAWNER_FD + has_spawner) < 0)
        return error_errno(err, "give the zygote its snapshot");
    return 0;
}

int zygote_start_deferred(struct engine_snapshot *snapshot, const struct deferred_file *files, size_t count,
                          struct error *err)
{
    pid_t derived = bases_derive_zygote(snapshot, &snapshot->zygote_fd);
    snapshot->zygote_pids[0] = derived;
    int r = derived > 0 ? 0 : spawn_zygote(snapshot, err);
    scoped_fd int spawner_fd = -1;
    if (r == 0)
        r = send_order(snapshot, count, &spawner_fd, err);
    struct zygote_reply reply = {0};
    for (size_t i = 0; r == 0 && i < count; i++)
        if (message_send(snapshot->zygote_fd, &files[i].row, sizeof files[i].row,
                         (int[]){files[i].pages_fd, files[i].file_fd}, 2) < 0)
            r = error_errno(err, "hand the source's memory to the snapshot's zygote");
    if (r == 0)
        r = receive_reply(snapshot->engine, snapshot->zygote_fd, &reply, err);
    memcpy(snapshot->zygote_pids + 1, reply.pids + 1, sizeof reply.pids - sizeof *reply.pids);
    if (reply.pids[0] > 0)
        bases_add(snapshot, take_fd(&spawner_fd), reply.pids[0]);
    for (size_t i = 0; i < count; i++)
        object_set_writer(snapshot->engine, memory_file_name(snapshot, files[i].row), reply.writers[i]);
    if (r < 0)
        stop_zygote(snapshot);
    return r;
}

static int start_zygote(struct engine_snapshot *snapshot, struct error *err)
{
    if (snapshot->zygote_fd >= 0)
        return 0;
    int r = 0;
    for (uint32_t i = 0; r == 0 && i < snapshot->state.memory_files.count; i++)
        r = object_await(snapshot->engine, memory_file_name(snapshot, i), err);
    return r < 0 ? r : zygote_start_deferred(snapshot, NULL, 0, err);
}

int process_engine_snapshot_warm(struct engine_snapshot *snapshot, struct error *err)
{
    pthread_mutex_lock(&snapshot->zygote_lock);
    int r = start_zygote(snapshot, err);
    pthread_mutex_unlock(&snapshot->zygote_lock);
    return r;
}

void process_engine_snapshot_cool(struct engine_snapshot *snapshot)
{
    pthread_mutex_lock(&snapshot->zygote_lock);
    stop_zygote(snapshot);
    pthread_mutex_unlock(&snapshot->zygote_lock);
}

static int send_request(struct engine_snapshot *snapshot, const struct zygote_request *request,
                        const int *fds, size_t fd_count, struct error *err)
{
    int r = start_zygote(snapshot, err);
    if (r == 0 && message_send(snapshot->zygote_fd, request, sizeof *request, fds, fd_count) < 0)
        return error_errno(err, "ask the snapshot's zygote for a child");
    return r;
}

int zygote_start_child(struct engine_sandbox *sandbox, int channel_fd, int root_fd, int sys_fd,
                       struct error *err)
{
    struct engine_snapshot *snapshot = sandbox->origin;
    scoped(cgroup_close_doors) struct cgroup_doors doors = CGROUP_NO_DOORS;
    int r = cgroup_open_doors(sandbox->engine->cgroups, sandbox->cgroup, &doors, err);
    if (r < 0)
        return r;
    int forkservers_end;
    scoped_fd int reply_fd = message_pair(&forkservers_end);
    if (reply_fd < 0)
        return error_errno(err, "create a socket pair");

    struct zygote_request request = {.serial = sandbox->engine->sandbox_serial++,
                                     .has_unified_cgroup = doors.unified_fd >= 0,
                                     .is_trial = snapshot->is_trial};
    snprintf(request.sandbox_id, sizeof request.sandbox_id, "%s", sandbox->id);
    int fds[MESSAGE_MAX_FDS] = {[REQUEST_REPLY_FD] = forkservers_end,
                                [REQUEST_CHANNEL_FD] = channel_fd,
                                [REQUEST_NETWORK_FD] = sandbox->network.namespace_fd,
                                [REQUEST_ROOT_FD] = root_fd,
                                [REQUEST_SYS_FD] = sys_fd};
    size_t count = REQUEST_CGROUP_FDS;
    if (request.has_unified_cgroup)
        fds[count++] = doors.unified_fd;
    for (size_t i = 0; i < CGROUP_MAX_HIERARCHIES; i++)
        if (doors.task_fds[i] >= 0)
            fds[count++] = doors.task_fds[i];

    pthread_mutex_lock(&snapshot->zygote_lock);
    r = send_request(snapshot, &request, fds, count, err);
    if (r == -EPIPE || r == -ECONNRESET) {
        /* It was killed while idle, perhaps for its memory. The snapshot itself is whole. */
        stop_zygote(snapshot);
        r = send_request(snapshot, &request, fds, count, err);
    }
    pthread_mutex_unlock(&snapshot->zygote_lock);
    close(forkservers_end);

    struct zygote_reply reply = {0};
    if (r == 0)
        r = receive_reply(sandbox->engine, reply_fd, &reply, err);
    sandbox->pid = reply.pids[0];
    if (reply.pids[1] > 0)
        TEMP_FAILURE_RETRY(waitpid(reply.pids[1], NULL, 0));
    return r;
}
