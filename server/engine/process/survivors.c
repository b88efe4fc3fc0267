/* Finds the sandboxes that an earlier server left running. Nothing is written for this when one starts:
 * coppice-files knows how each volume was opened, and the kernel knows whose root it is.
 *
 * An agent that has lost its server either exits or offers a new channel: see coppice/engine.h. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/procfs.h"

#include <ctype.h>
#include <stdio.h>
#include <sys/pidfd.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>

#define OFFER_DEADLINE_US (30 * 1000 * 1000)

/* An open volume. */
struct candidate {
    struct files_call opening;
    struct volume_note note;
    struct volume_handle handle;
    pid_t agent; /* 0 if it has none */
    int pidfd;
    struct code_view *view; /* if it is a survivor's view; borrowed */
    bool is_adopted;
};

struct candidates {
    TABLE(struct candidate) list; /* in the order of their numbers */
};

static void candidates_free(struct candidates *candidates)
{
    table_for_each (candidate, candidates->list)
        close_fd(&candidate->pidfd);
    free(candidates->list.rows);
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
        *candidate = (struct candidate){call, .pidfd = -1};
        memcpy(&candidate->note, call.note, sizeof candidate->note);
        candidate->handle =
            (struct volume_handle){files_mount(files, candidate->note.device, err), call.volume};
    }
    return error_result(err);
}

/* Only a server can make PID 1 of a namespace just below its own, and give it such a root. */
static struct candidate *volume_of_agent(const struct candidates *candidates, pid_t pid)
{
    struct error ignored;
    scoped_buffer struct buffer text = {0};
    if (procfs_read(pid, "status", &text, &ignored) < 0 || !text.length ||
        procfs_inner_id(text.data, "NSpid") != 1 || procfs_nested_id(text.data, "NSpid", 1) ||
        procfs_read(pid, "mountinfo", &text, &ignored) < 0)
        return NULL;
    char *rest = text.data;
    for (const char *line; (line = strsep(&rest, "\n"));) {
        unsigned minor, number;
        char point[4];
        /* NOLINTNEXTLINE(cert-err34-c): the kernel wrote these numbers */
        if (sscanf(line, "%*s %*s 0:%u /%u %2s", &minor, &number, point) != 3 || !text_equal(point, "/"))
            continue;
        struct candidate *candidate = find(candidates, number);
        return candidate && candidate->note.device == makedev(0, minor) ? candidate : NULL;
    }
    return NULL;
}

static void find_agents(const struct candidates *candidates)
{
    scoped_dir DIR *processes = open_dir_at(AT_FDCWD, "/proc");
    for (struct dirent *entry; processes && (entry = next_entry(processes));) {
        pid_t pid = isdigit((unsigned char)*entry->d_name) ? (pid_t)strtol(entry->d_name, NULL, 10) : 0;
        /* First, so that it is of the process that is looked at, or else of one that has ended. */
        scoped_fd int pidfd = pid ? pidfd_open(pid, 0) : -1;
        struct candidate *candidate = pidfd < 0 ? NULL : volume_of_agent(candidates, pid);
        if (candidate && !candidate->agent) {
            candidate->agent = pid;
            candidate->pidfd = take_fd(&pidfd);
        }
    }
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

static void adopt(struct engine *engine, const struct candidates *candidates, struct candidate *candidate,
                  int64_t deadline_us)
{
    const struct files_call *opening = &candidate->opening;
    const char *folder = text_after(opening->own_dir, "sandboxes/");
    struct candidate *view = find(candidates, opening->view);
    scoped_fd int channel_fd = folder && view ? take_channel(candidate, deadline_us) : -1;
    if (channel_fd < 0) {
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
    sandbox->network = network_of(sandbox->pid);
    capture_notes_load(sandbox);
    twins_end_strays(sandbox->pid);
    candidate->is_adopted = true;
    *table_add(engine->survivors) = (struct survivor){sandbox, take_fd(&channel_fd)};
}

int survivors_find(struct engine *engine, struct error *err)
{
    scoped(candidates_free) struct candidates candidates = {0};
    if (list_volumes(engine->files, &candidates, err) < 0)
        return error_result(err);
    if (candidates.list.count)
        find_agents(&candidates);
    int64_t deadline_us = monotonic_us() + OFFER_DEADLINE_US;
    table_for_each (candidate, candidates.list)
        if (candidate->agent)
            adopt(engine, &candidates, candidate, deadline_us);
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
    table_for_each (survivor, engine->survivors)
        if (text_equal(survivor->sandbox->id, name) || text_equal(survivor->sandbox->cgroup, name))
            return true;
    return false;
}

bool process_engine_sandbox_outlasts_server(const struct engine_sandbox *sandbox)
{
    (void)sandbox;
    return true;
}

void survivors_confine(struct engine *engine)
{
    table_for_each (survivor, engine->survivors) {
        struct engine_sandbox *sandbox = survivor->sandbox;
        struct error err;
        if (cgroup_set_limits(engine->cgroups, sandbox->cgroup, &err) < 0)
            log_error("sandbox %s: %s", sandbox->id, err.message);
        sandbox->survived_memory_kills = cgroup_memory_kills(engine->cgroups, sandbox->cgroup);
        slots_occupy(engine->slots, sandbox->cgroup);
        sandbox_watch_memory(sandbox);
    }
}

struct engine_sandbox *process_engine_take_survivor(struct engine *engine, char *id, size_t id_size,
                                                    int *ret_channel_fd)
{
    if (!engine->survivors.count)
        return NULL;
    struct survivor survivor = engine->survivors.rows[--engine->survivors.count];
    struct engine_sandbox *sandbox = survivor.sandbox;
    snprintf(id, id_size, "%.*s", (int)strcspn(sandbox->id, "."), sandbox->id);
    struct error err;
    if (engine->makes_links && network_reopen_link(&sandbox->network, &err) < 0)
        log_error("sandbox %s has no outbound network: %s", id, err.message);
    *ret_channel_fd = survivor.channel_fd;
    return sandbox;
}
