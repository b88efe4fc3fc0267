/* A sandbox's start and end. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/procfs.h"

#include <signal.h>
#include <stdio.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

char *sandbox_dir(const struct engine *engine, const char *folder)
{
    return xasprintf("%s/sandboxes/%s", engine->dir, folder);
}

/* Returns a detached mount of them. */
static int open_files(struct engine_sandbox *sandbox, struct error *err)
{
    const struct engine *engine = sandbox->engine;
    const struct volume_handle *view = code_view_of(sandbox->origin, err);
    if (!view)
        return error_result(err);
    /* Only builders boot an image, and a server whose disk is nearly full must still build its templates. */
    struct files_call call = {.view = view->number,
                              .limit_bytes = engine->disk_bytes,
                              .reserve_bytes = sandbox->origin->is_bare_image ? 0 : engine->reserve_bytes,
                              .is_restoring = state_reuses_inodes(&sandbox->origin->state)};
    snprintf(call.own_dir, sizeof call.own_dir, "sandboxes/%s", sandbox->id);
    snprintf(call.mark_path, sizeof call.mark_path, "origins/%s", sandbox->mark.name);
    int r = snapshot_open_volume(sandbox->origin, &call, &sandbox->volume, err);
    return r < 0 ? r : handle_mount(&sandbox->volume, err);
}

struct engine_sandbox *sandbox_new_from(struct engine_snapshot *origin)
{
    struct engine_sandbox *sandbox = xcalloc(1, sizeof *sandbox);
    sandbox->engine = origin->engine;
    sandbox->pidfd = -1;
    sandbox->origin = snapshot_ref(origin);
    sandbox->latest = snapshot_ref(origin);
    sandbox->published = *state_files(&origin->state);
    version_ref(sandbox->engine, &sandbox->published);
    sandbox->engine->sandbox_count++;
    return sandbox;
}

void sandbox_watch_memory(struct engine_sandbox *sandbox)
{
    sandbox->watched.agent = sandbox->pid;
    sandbox->watched.agent_pidfd = sandbox->pidfd;
    sandbox->watched.slot_name = sandbox->cgroup;
    memory_watch_add(sandbox->engine->memory_watch, &sandbox->watched);
}

int process_engine_restore(struct engine_snapshot *snapshot, const char *id, struct engine_sandbox **ret,
                           int *ret_channel_fd, struct error *err)
{
    int ends[2];
    int r = id_check(id, err);
    if (r < 0)
        return r;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return error_errno(err, "create the agent's channel");
    scoped_fd int channel_fd = ends[0], agent_fd = ends[1];

    struct slot slot;
    if ((r = slot_take(snapshot->engine->slots, id, &slot, err)) < 0)
        return r;

    struct engine_sandbox *sandbox = sandbox_new_from(snapshot);
    sandbox->network = slot.network;
    snprintf(sandbox->id, sizeof sandbox->id, "%s.%s", id, slot.name);
    snprintf(sandbox->cgroup, sizeof sandbox->cgroup, "%s", slot.name);

    mark_choose_name(&sandbox->mark, sandbox->id);

    scoped_fd int root_fd = open_files(sandbox, err);
    scoped_fd int sys_fd = r =
        root_fd < 0 ? root_fd : sys_folder_mount(sandbox->engine->files, slot.name, err);
    if (r < 0 || (r = zygote_start_child(sandbox, agent_fd, root_fd, sys_fd, err)) < 0 ||
        (!snapshot->is_trial && (r = sandbox_mark(sandbox, err)) < 0)) {
        /* If its forkserver died, a process that nobody knows of may still be in there. */
        network_close(&sandbox->network);
        close_fd(&root_fd);
        close_fd(&sys_fd);
        engine_sandbox_destroy(sandbox);
        return r;
    }
    sandbox->watched.inherited_bytes = state_memory_bytes(&snapshot->state);
    sandbox_watch_memory(sandbox);
    *ret = sandbox;
    *ret_channel_fd = take_fd(&channel_fd);
    return 0;
}

int process_engine_boot(struct engine *engine, const char *image_dir, const char *id,
                        struct engine_sandbox **ret, int *ret_channel_fd, struct error *err)
{
    struct engine_snapshot *empty;
    int r = snapshot_of_image(engine, image_dir, &empty, err);
    if (r < 0)
        return r;
    r = engine_restore(empty, id, ret, ret_channel_fd, err);
    engine_snapshot_close(empty);
    return r;
}

int process_engine_sandbox_shrink(struct engine_sandbox *sandbox, struct sandbox_size size, struct error *err)
{
    sandbox->size = size;
    if (!size.memory_mib && !size.cpus)
        return 0;
    const struct engine *engine = sandbox->engine;
    struct sys_report report = {.limits = cgroups_limits(engine->cgroups, size)};
    int r = sys_folder_report(engine->files, sandbox->cgroup, report, err);
    return r < 0 ? r : cgroup_shrink(engine->cgroups, sandbox->cgroup, size, err);
}

pid_t process_engine_sandbox_pid(const struct engine_sandbox *sandbox)
{
    return sandbox->pid;
}

int process_engine_sandbox_link_fd(const struct engine_sandbox *sandbox)
{
    return sandbox->network.link_fd;
}

/* SIGKILL shows as pending from when it is sent until the process is reaped. */
static bool agent_was_killed(const struct engine_sandbox *sandbox)
{
    scoped_buffer struct buffer status = {0};
    return procfs_read(sandbox->pid, "status", &status, &(struct error){0}) == 0 &&
           procfs_number(status.data, "ShdPnd", 16) & 1U << (SIGKILL - 1);
}

uint64_t process_engine_sandbox_memory_kills(const struct engine_sandbox *sandbox)
{
    return cgroup_memory_kills(sandbox->engine->cgroups, sandbox->cgroup) + sandbox->watched.kills;
}

/* The kernel counts its kills for memory, but does not say whom it chose. */
const char *process_engine_sandbox_fault(struct engine_sandbox *sandbox)
{
    uint64_t kills = engine_sandbox_memory_kills(sandbox);
    return kills > sandbox->survived_memory_kills && agent_was_killed(sandbox) ? "out of memory" : NULL;
}

void process_engine_sandbox_note_survival(struct engine_sandbox *sandbox)
{
    uint64_t kills = engine_sandbox_memory_kills(sandbox);
    if (kills > sandbox->survived_memory_kills && !agent_was_killed(sandbox))
        sandbox->survived_memory_kills = kills;
}

void process_end(int pidfd)
{
    pidfd_send_signal(pidfd, SIGKILL, NULL, 0);
    process_exits_within(pidfd, -1);
    waitid(P_PIDFD, (id_t)pidfd, &(siginfo_t){0}, WEXITED | WNOHANG);
}

/* The kernel ends the rest of the namespace with PID 1. */
void process_engine_sandbox_kill(struct engine_sandbox *sandbox)
{
    if (sandbox->pidfd >= 0)
        pidfd_send_signal(sandbox->pidfd, SIGKILL, NULL, 0);
    else if (sandbox->pid > 0)
        kill(sandbox->pid, SIGKILL);
}

void process_engine_sandbox_destroy(struct engine_sandbox *sandbox)
{
    engine_sandbox_kill(sandbox);
    memory_watch_remove(sandbox->engine->memory_watch, &sandbox->watched);
    if (sandbox->pidfd >= 0)
        process_end(sandbox->pidfd);
    else if (sandbox->pid > 0)
        TEMP_FAILURE_RETRY(waitpid(sandbox->pid, NULL, 0));
    close_fd(&sandbox->pidfd);

    struct engine *engine = sandbox->engine;
    slots_vacate(engine->slots, &sandbox->network);
    handle_close(&sandbox->volume, sandbox->mark.is_abandoned);
    bool files_may_go = mark_remove(&engine->remains, &sandbox->mark);
    if (!files_may_go || !slots_retire(engine->slots, sandbox->id, sandbox->cgroup)) {
        if (files_may_go)
            folder_discard(engine->sandboxes_fd, sandbox->id);
        slot_forget(engine, sandbox->cgroup);
    }
    snapshot_unref(sandbox->origin);
    snapshot_unref(sandbox->latest);
    free(sandbox->peeked_sockets.rows);
    version_unref(engine, &sandbox->published);
    free(sandbox);
    engine->sandbox_count--;
}
