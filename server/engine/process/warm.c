/* The server's side of a snapshot's holder: starting it, asking it for children, and ending it. */
#include "coppice/fs.h"
#include "engine/process/process_engine.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

static int spawn_holder(struct engine_snapshot *snapshot, int requests_fd, int state_fd,
                        size_t deferred_count, struct error *err)
{
    const struct engine *engine = snapshot->engine;
    const int given[HOLDER_FD_END] = {
        [HOLDER_REQUESTS_FD] = requests_fd,
        [HOLDER_STATE_FD] = state_fd,
        [HOLDER_AGENT_FD] = engine->agent_program_fd,
        [HOLDER_FILTER_FD] = engine->filter_fd,
        [HOLDER_PROGRAM_FD] = engine->holder_program_fd,
    };
    /* By way of copies that lie above every target, so that none is overwritten early. */
    int copies[HOLDER_FD_END];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int failure = 0;
    for (int fd = HOLDER_REQUESTS_FD; fd < HOLDER_FD_END; fd++) {
        copies[fd] = fcntl(given[fd], F_DUPFD_CLOEXEC, HOLDER_FD_END);
        failure =
            copies[fd] < 0 ? errno : failure | posix_spawn_file_actions_adddup2(&actions, copies[fd], fd);
    }
    for (int fd = 0; fd < HOLDER_REQUESTS_FD; fd++)
        posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);
    posix_spawn_file_actions_addclosefrom_np(&actions, HOLDER_FD_END);

    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);

    char program[32], first_id[16], lanes[16], deferred[24];
    snprintf(program, sizeof program, "/proc/self/fd/%d", HOLDER_PROGRAM_FD);
    snprintf(first_id, sizeof first_id, "%u", engine_first_id());
    snprintf(lanes, sizeof lanes, "%u", snapshot->lane_count);
    snprintf(deferred, sizeof deferred, "%zu", deferred_count);
    if (!failure)
        failure = posix_spawn(&snapshot->lanes[0], program, &actions, &attributes,
                              (char *[]){"coppice-holder", engine->dir, first_id, lanes, deferred, NULL},
                              (char *[]){NULL});

    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    for (int fd = HOLDER_REQUESTS_FD; fd < HOLDER_FD_END; fd++)
        close_fd(&copies[fd]);
    errno = failure;
    return failure ? error_errno(err, "start the snapshot's holder") : 0;
}

static int receive_reply(int fd, struct holder_reply *reply, struct error *err)
{
    if (TEMP_FAILURE_RETRY(recv(fd, reply, sizeof *reply, 0)) != sizeof *reply)
        return error_set(err, EPIPE, "the snapshot's holder died");
    if (!reply->error.code)
        return 0;
    *err = reply->error;
    err->message[sizeof err->message - 1] = '\0';
    return error_result(err);
}

/* Lanes finish the requests that are queued, then exit. */
static void stop_holder(struct engine_snapshot *snapshot)
{
    close_fd(&snapshot->holder_fd);
    for (size_t i = 0; i < ARRAY_LENGTH(snapshot->lanes); i++)
        if (snapshot->lanes[i] > 0)
            TEMP_FAILURE_RETRY(waitpid(snapshot->lanes[i], NULL, 0));
    memset(snapshot->lanes, 0, sizeof snapshot->lanes);
}

static const char *memory_file_name(const struct engine_snapshot *snapshot, uint32_t row)
{
    return state_text(&snapshot->state, snapshot->state.memory_files.rows[row].name);
}

int holder_start_deferred(struct engine_snapshot *snapshot, const struct deferred_file *files, size_t count,
                          struct error *err)
{
    scoped_buffer struct buffer state = {0};
    state_encode(&snapshot->state, &state);
    scoped_fd int state_fd = memfd_create("state", MFD_CLOEXEC);
    int ends[2];
    if (state_fd < 0 || write_all(state_fd, state.data, state.length) < 0 ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return error_errno(err, "prepare the snapshot's holder");

    snapshot->holder_fd = ends[0];
    struct holder_reply reply = {0};
    int r = spawn_holder(snapshot, ends[1], state_fd, count, err);
    close(ends[1]);
    for (size_t i = 0; r == 0 && i < count; i++)
        if (message_send(snapshot->holder_fd, &files[i].row, sizeof files[i].row,
                         (int[]){files[i].pages_fd, files[i].file_fd}, 2) < 0)
            r = error_errno(err, "hand the source's memory to the snapshot's holder");
    if (r == 0)
        r = receive_reply(snapshot->holder_fd, &reply, err);
    memcpy(snapshot->lanes + 1, reply.pids, sizeof reply.pids);
    for (size_t i = 0; i < count; i++)
        object_set_writer(snapshot->engine, memory_file_name(snapshot, files[i].row), reply.writers[i]);
    if (r < 0)
        stop_holder(snapshot);
    return r;
}

static int start_holder(struct engine_snapshot *snapshot, struct error *err)
{
    if (snapshot->holder_fd >= 0)
        return 0;
    int r = 0;
    for (uint32_t i = 0; r == 0 && i < snapshot->state.memory_files.count; i++)
        r = object_await(snapshot->engine, memory_file_name(snapshot, i), err);
    return r < 0 ? r : holder_start_deferred(snapshot, NULL, 0, err);
}

int process_engine_snapshot_warm(struct engine_snapshot *snapshot, struct error *err)
{
    pthread_mutex_lock(&snapshot->holder_lock);
    int r = start_holder(snapshot, err);
    pthread_mutex_unlock(&snapshot->holder_lock);
    return r;
}

void process_engine_snapshot_cool(struct engine_snapshot *snapshot)
{
    pthread_mutex_lock(&snapshot->holder_lock);
    stop_holder(snapshot);
    pthread_mutex_unlock(&snapshot->holder_lock);
}

static int send_request(struct engine_snapshot *snapshot, const struct holder_request *request,
                        const int *fds, size_t fd_count, struct error *err)
{
    int r = start_holder(snapshot, err);
    if (r == 0 && message_send(snapshot->holder_fd, request, sizeof *request, fds, fd_count) < 0)
        return error_errno(err, "ask the snapshot's holder for a child");
    return r;
}

int holder_start_child(struct engine_sandbox *sandbox, int network_fd, int channel_fd, struct error *err)
{
    struct engine_snapshot *snapshot = sandbox->origin;
    scoped(cgroup_close_doors) struct cgroup_doors doors = CGROUP_NO_DOORS;
    int ends[2];
    int r = cgroup_open_doors(sandbox->engine->cgroups, sandbox->cgroup, &doors, err);
    if (r < 0)
        return r;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return error_errno(err, "create a socket pair");
    scoped_fd int reply_fd = ends[0];

    struct holder_request request = {.serial = sandbox->engine->sandbox_serial++,
                                     .has_unified_cgroup = doors.unified_fd >= 0};
    snprintf(request.sandbox_id, sizeof request.sandbox_id, "%s", sandbox->id);
    int fds[MESSAGE_MAX_FDS] = {
        [REQUEST_REPLY_FD] = ends[1], [REQUEST_CHANNEL_FD] = channel_fd, [REQUEST_NETWORK_FD] = network_fd};
    size_t count = REQUEST_CGROUP_FDS;
    if (request.has_unified_cgroup)
        fds[count++] = doors.unified_fd;
    for (size_t i = 0; i < CGROUP_MAX_HIERARCHIES; i++)
        if (doors.task_fds[i] >= 0)
            fds[count++] = doors.task_fds[i];

    pthread_mutex_lock(&snapshot->holder_lock);
    r = send_request(snapshot, &request, fds, count, err);
    if (r == -EPIPE || r == -ECONNRESET) {
        /* It was killed while idle, perhaps for its memory. The snapshot itself is whole. */
        stop_holder(snapshot);
        r = send_request(snapshot, &request, fds, count, err);
    }
    pthread_mutex_unlock(&snapshot->holder_lock);
    close(ends[1]);

    struct holder_reply reply = {0};
    if (r == 0)
        r = receive_reply(reply_fd, &reply, err);
    sandbox->pid = reply.pids[0];
    if (reply.pids[1] > 0)
        TEMP_FAILURE_RETRY(waitpid(reply.pids[1], NULL, 0));
    return r;
}
