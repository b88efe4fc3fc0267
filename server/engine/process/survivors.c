/* Finds the sandboxes that an earlier server left running. Nothing is written for this when one starts:
 * coppice-files knows how each volume was opened, and the kernel knows whose root it is.
 *
 * An agent that has lost its server either exits or offers a new channel: see coppice/engine.h. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/parallel.h"
#include "coppice/text.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/procfs.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>

#define OFFER_DEADLINE_US (30 * 1000 * 1000)
#define MOUNTINFO_STEP_BYTES 256

/* An open volume. */
struct candidate {
    struct files_call opening;
    struct volume_note note;
    struct volume_handle handle;
    _Atomic pid_t agent; /* 0 if it has none */
    int pidfd, channel_fd;
    struct code_view *view; /* if it is a survivor's view; borrowed */
    bool is_adopted;
};

struct candidates {
    TABLE(struct candidate) list; /* in the order of their numbers */
    TABLE(pid_t) processes;       /* all of the host's */
    int64_t deadline_us;
};

static void candidates_free(struct candidates *candidates)
{
    table_for_each (candidate, candidates->list) {
        close_fd(&candidate->pidfd);
        close_fd(&candidate->channel_fd);
    }
    free(candidates->list.rows);
    free(candidates->processes.rows);
}

static int compare_numbers(const void *number, const void *candidate)
{
    uint32_t left = *(const uint32_t *)number, right = ((const struct candidate *)candidate)->handle.number;
    return (left > right) - (left < right);
}

static struct candidate *find(const struct candidates *candidates, uint32_t number)
{
    return bsearch(&number, candidates->list.rows, candidates->list.count, sizeof(struct candidate),
                   compare_numbers);
}

static int list_volumes(struct files *files, struct candidates *out, struct error *err)
{
    struct volume_handle last = {files_mount(files, files_default_device(files), err), 0};
    for (struct files_call call; handle_call(&last, FILES_NEXT, &call, err) == 0; last.number = call.volume) {
        if (!call.volume)
            return 0;
        struct candidate *candidate = table_add(out->list);
        *candidate = (struct candidate){call, .pidfd = -1, .channel_fd = -1};
        memcpy(&candidate->note, call.note, sizeof candidate->note);
        candidate->handle =
            (struct volume_handle){files_mount(files, candidate->note.device, err), call.volume};
    }
    return error_result(err);
}

/* The root is among the first mounts, and the kernel describes only those that are read. */
static struct candidate *volume_at_root(const struct candidates *candidates, pid_t pid)
{
    char steps[MOUNTINFO_STEP_BYTES], point[4];
    int fd = procfs_open(pid, "mountinfo", O_RDONLY);
    FILE *mounts = fd < 0 ? NULL : fdopen(fd, "r");
    if (!mounts) {
        close_fd(&fd);
        return NULL;
    }
    setvbuf(mounts, steps, _IOFBF, sizeof steps);
    scoped_free char *line = NULL;
    unsigned minor, number;
    bool is_found = false;
    for (size_t room = 0; !is_found && getline(&line, &room, mounts) > 0;)
        /* NOLINTNEXTLINE(cert-err34-c): the kernel wrote these numbers */
        is_found =
            sscanf(line, "%*s %*s 0:%u /%u %2s", &minor, &number, point) == 3 && text_equal(point, "/");
    fclose(mounts);
    struct candidate *candidate = is_found ? find(candidates, number) : NULL;
    return candidate && candidate->note.device == makedev(0, minor) ? candidate : NULL;
}

/* Only a server can make PID 1 of a namespace just below its own, and give it such a root. */
static struct candidate *volume_of_agent(const struct candidates *candidates, pid_t pid)
{
    scoped_buffer struct buffer text = {0};
    bool is_init = procfs_read(pid, "status", &text, &(struct error){0}) == 0 && text.length &&
                   procfs_inner_id(text.data, "NSpid") == 1 && !procfs_nested_id(text.data, "NSpid", 1);
    return is_init ? volume_at_root(candidates, pid) : NULL;
}

/* Returns -1 once the agent has gone. */
static int take_channel(const struct candidate *candidate, int64_t deadline_us)
{
    do {
        scoped_fd int fd = pidfd_getfd(candidate->pidfd, ENGINE_AGENT_OFFER_FD, 0);
        struct stat status;
        if (fd >= 0 && fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode))
            return take_fd(&fd);
    } while (!process_exits_within(candidate->pidfd, 1) && monotonic_us() < deadline_us);
    return -1;
}

static void look_at_process(void *context, size_t index)
{
    const struct candidates *candidates = context;
    pid_t pid = candidates->processes.rows[index];
    /* First, so that it is of the process that is looked at, or else of one that has ended. */
    scoped_fd int pidfd = pidfd_open(pid, 0);
    struct candidate *candidate = pidfd < 0 ? NULL : volume_of_agent(candidates, pid);
    if (!candidate || !atomic_compare_exchange_strong(&candidate->agent, &(pid_t){0}, pid))
        return;
    candidate->pidfd = take_fd(&pidfd);
    candidate->channel_fd = take_channel(candidate, candidates->deadline_us);
}

static int find_agents(struct candidates *candidates, struct error *err)
{
    scoped_dir DIR *processes = open_dir_at(AT_FDCWD, "/proc");
    for (struct dirent *entry; processes && (entry = next_entry(processes));)
        if (isdigit((unsigned char)*entry->d_name))
            *table_add(candidates->processes) = (pid_t)strtol(entry->d_name, NULL, 10);
    candidates->deadline_us = monotonic_us() + OFFER_DEADLINE_US;
    return parallel_for(candidates->processes.count, look_at_process, candidates, err);
}

static struct engine_snapshot *origin_of(struct engine *engine, const struct candidate *candidate,
                                         struct candidate *view, const char *image_id)
{
    const struct files_call *opening = &candidate->opening;
    struct state state = state_of_files(engine, opening->image_dir, image_id, &opening->version);
    state.sandbox.rows->device = candidate->note.device;
    state.sandbox.rows->boot_id = candidate->note.boot_id;
    struct engine_snapshot *origin = snapshot_from_state(engine, "origin", &state);
    view->is_adopted = true;
    origin->view = view->view = view->view ? code_view_ref(view->view)
                                           : code_view_adopt(engine, &view->opening.version, view->handle);
    return origin;
}

static void adopt(struct engine *engine, const struct candidates *candidates, struct candidate *candidate)
{
    const struct files_call *opening = &candidate->opening;
    const char *folder = text_after(opening->own_dir, "sandboxes/");
    struct candidate *view = find(candidates, opening->view);
    if (!folder || !view || candidate->channel_fd < 0) {
        process_end(candidate->pidfd);
        return;
    }

    struct engine_sandbox *sandbox =
        sandbox_new_from(origin_of(engine, candidate, view, candidate->note.image_id));
    snapshot_unref(sandbox->origin);
    snprintf(sandbox->id, sizeof sandbox->id, "%s", folder);
    snprintf(sandbox->cgroup, sizeof sandbox->cgroup, "%s", strchr(folder, '.') + 1);
    snprintf(sandbox->mark.name, sizeof sandbox->mark.name, "%s", text_after(opening->mark_path, "origins/"));
    sandbox->volume = candidate->handle;
    sandbox->pid = candidate->agent;
    sandbox->pidfd = take_fd(&candidate->pidfd);
    sandbox->watched.inherited_bytes = candidate->note.inherited_bytes;
    candidate->is_adopted = true;
    *table_add(engine->survivors) = (struct survivor){sandbox, take_fd(&candidate->channel_fd)};
}

static struct engine_sandbox *survivor_at(const struct engine *engine, size_t index)
{
    return engine->survivors.rows[index].sandbox;
}

static void take_over(void *engine, size_t index)
{
    struct engine_sandbox *sandbox = survivor_at(engine, index);
    sandbox->network = network_of(sandbox->pid);
    capture_notes_load(sandbox);
    twins_end_strays(sandbox->pid);
}

static int compare_slot_name(const void *name, const void *survivor)
{
    return strcmp(name, ((const struct survivor *)survivor)->sandbox->cgroup);
}

static int compare_survivors(const void *left, const void *right)
{
    return compare_slot_name(((const struct survivor *)left)->sandbox->cgroup, right);
}

int survivors_find(struct engine *engine, struct error *err)
{
    scoped(candidates_free) struct candidates candidates = {0};
    if (list_volumes(engine->files, &candidates, err) < 0 ||
        (candidates.list.count && find_agents(&candidates, err) < 0))
        return error_result(err);
    table_for_each (candidate, candidates.list)
        if (candidate->agent)
            adopt(engine, &candidates, candidate);
    if (engine->survivors.count)
        qsort(engine->survivors.rows, engine->survivors.count, sizeof(struct survivor), compare_survivors);
    if (parallel_for(engine->survivors.count, take_over, engine, err) < 0)
        return error_result(err);
    table_for_each (candidate, candidates.list) {
        const char *slot_name = strchr(candidate->opening.own_dir, '.');
        if (candidate->is_adopted)
            continue;
        handle_close(&candidate->handle, slot_name);
        if (slot_name)
            sys_folder_remove(engine->files, slot_name + 1);
    }
    /* A server that restarts in place is still the parent of those that died meanwhile. */
    for (siginfo_t ended = {0}; waitid(P_ALL, 0, &ended, WEXITED | WNOHANG) == 0 && ended.si_pid;)
        ended.si_pid = 0;
    return 0;
}

bool survivors_include(void *context, const char *name)
{
    const struct engine *engine = context;
    const char *dot = strchr(name, '.');
    const struct survivor *found = engine->survivors.count
                                       ? bsearch(dot ? dot + 1 : name, engine->survivors.rows,
                                                 engine->survivors.count, sizeof *found, compare_slot_name)
                                       : NULL;
    return found && (!dot || text_equal(found->sandbox->id, name));
}

bool process_engine_sandbox_outlasts_server(const struct engine_sandbox *sandbox)
{
    (void)sandbox;
    return true;
}

static void confine(void *context, size_t index)
{
    const struct engine *engine = context;
    struct engine_sandbox *sandbox = survivor_at(engine, index);
    struct error err;
    if (cgroup_set_limits(engine->cgroups, sandbox->cgroup, &err) < 0)
        log_error("sandbox %s: %s", sandbox->id, err.message);
    sandbox->survived_memory_kills = cgroup_memory_kills(engine->cgroups, sandbox->cgroup);
    slots_occupy(engine->slots, sandbox->cgroup);
    sandbox_watch_memory(sandbox);
}

int survivors_confine(struct engine *engine, struct error *err)
{
    return parallel_for(engine->survivors.count, confine, engine, err);
}

static void reopen_link(void *engine, size_t index)
{
    struct engine_sandbox *sandbox = survivor_at(engine, index);
    struct error err;
    if (network_reopen_link(&sandbox->network, &err) < 0)
        log_error("sandbox %s has no outbound network: %s", sandbox->id, err.message);
}

int survivors_reopen_links(struct engine *engine, struct error *err)
{
    return parallel_for(engine->survivors.count, reopen_link, engine, err);
}

struct engine_sandbox *process_engine_take_survivor(struct engine *engine, char *id, size_t id_size,
                                                    int *ret_channel_fd)
{
    if (!engine->survivors.count)
        return NULL;
    struct survivor survivor = engine->survivors.rows[--engine->survivors.count];
    struct engine_sandbox *sandbox = survivor.sandbox;
    snprintf(id, id_size, "%.*s", (int)strcspn(sandbox->id, "."), sandbox->id);
    *ret_channel_fd = survivor.channel_fd;
    return sandbox;
}
