#include "coppice/memory.h"
#include "engine/microvm/client/client.h"

#include <stdio.h>

struct engine_sandbox {
    enum engine_kind kind;
    struct engine_probe *probe; /* which has its handle */
    pid_t pid;
    int link_fd;
    bool can_rejoin, is_abandoned;
    char *fault;
};

static struct engine_sandbox *take_sandbox(struct letter *reply, int *ret_channel_fd)
{
    struct engine_sandbox *sandbox = xcalloc(1, sizeof *sandbox);
    *sandbox = (struct engine_sandbox){ENGINE_MICROVM, xcalloc(1, sizeof *sandbox->probe), .link_fd = -1};
    *sandbox->probe = (struct engine_probe){ENGINE_MICROVM, wire_get_number(&reply->in, UINT64_MAX), 1};
    sandbox->pid = (pid_t)wire_get_number(&reply->in, INT32_MAX);
    sandbox->can_rejoin = wire_get_number(&reply->in, true);
    if (machines()->makes_links)
        sandbox->link_fd = take_fd(&reply->fds[1]);
    machines()->sandbox_count++;
    *ret_channel_fd = take_fd(&reply->fds[0]);
    return sandbox;
}

static int start(uint64_t snapshot, const char *image_dir, const char *id, struct engine_sandbox **ret,
                 int *ret_channel_fd, struct error *err)
{
    scoped_letter struct letter letter = machines_request(CALL_START, snapshot, id);
    wire_put_text(&letter.bytes, image_dir);
    wire_put_number(&letter.bytes, machines()->makes_links);
    if (machines_ask(&letter, NULL, err) < 0)
        return error_result(err);
    *ret = take_sandbox(&letter, ret_channel_fd);
    if (*ret_channel_fd >= 0 && ((*ret)->link_fd >= 0 || !machines()->makes_links))
        return 0;
    close_fd(ret_channel_fd);
    machines_sandbox_destroy(take_pointer(ret));
    return error_set(err, EMFILE, "there are no descriptors left for its channel and its link");
}

int machines_boot(struct engine *engine, const char *image_dir, const char *id, struct engine_sandbox **ret,
                  int *ret_channel_fd, struct error *err)
{
    (void)engine;
    return start(0, image_dir, id, ret, ret_channel_fd, err);
}

int machines_restore(struct engine_snapshot *snapshot, const char *id, struct engine_sandbox **ret,
                     int *ret_channel_fd, struct error *err)
{
    return start(snapshot->handle, NULL, id, ret, ret_channel_fd, err);
}

struct engine_sandbox *machines_take_survivor(struct engine *engine, char *id, size_t id_size,
                                              int *ret_channel_fd)
{
    (void)engine;
    scoped_letter struct letter letter = machines_request(CALL_TAKE_SURVIVOR, 0, NULL);
    machines_ask(&letter, NULL, &(struct error){0});
    snprintf(id, id_size, "%s", wire_get_text(&letter.in));
    return *id ? take_sandbox(&letter, ret_channel_fd) : NULL;
}

int machines_capture(struct engine_sandbox *sandbox, const char *snapshot_id,
                     const struct parked_agent *agent, struct engine_snapshot **ret,
                     struct capture_report *ret_report, struct error *err)
{
    scoped_letter struct letter letter = machines_request(CALL_CAPTURE, sandbox->probe->handle, snapshot_id);
    wire_put_number(&letter.bytes, agent->files_only);
    wire_put_blob(&letter.bytes, agent->table, agent->table_size);
    wire_put_number(&letter.bytes, agent->fd_count * sizeof(uint64_t));
    for (size_t i = 0; i < agent->fd_count; i++)
        wire_put_number(&letter.bytes, (uint64_t)agent->fds[i]);
    if (machines_ask(&letter, agent, err) < 0)
        return error_result(err);
    ret_report->pause_us = (int64_t)wire_get_number(&letter.in, INT64_MAX);
    ret_report->memory_bytes = wire_get_number(&letter.in, UINT64_MAX);
    ret_report->stored_bytes = wire_get_number(&letter.in, UINT64_MAX);
    *ret = machines_take_snapshot(&letter.in, snapshot_id);
    return 0;
}

pid_t machines_sandbox_pid(const struct engine_sandbox *sandbox)
{
    return sandbox->pid;
}

int machines_sandbox_link_fd(const struct engine_sandbox *sandbox)
{
    return sandbox->link_fd;
}

bool machines_sandbox_outlasts_server(const struct engine_sandbox *sandbox)
{
    return sandbox->can_rejoin;
}

const char *machines_sandbox_fault(struct engine_sandbox *sandbox)
{
    scoped_letter struct letter letter = machines_request(CALL_FAULT, sandbox->probe->handle, NULL);
    machines_ask(&letter, NULL, &(struct error){0});
    free(sandbox->fault);
    sandbox->fault = xstrdup(wire_get_text(&letter.in));
    return *sandbox->fault ? sandbox->fault : NULL;
}

/* Its own kernel does that, unseen. */
uint64_t machines_sandbox_memory_kills(const struct engine_sandbox *sandbox)
{
    (void)sandbox;
    return 0;
}

/* A machine survives none of the faults that are reported for it. */
void machines_sandbox_note_survival(struct engine_sandbox *sandbox)
{
    (void)sandbox;
}

/* A guest's RAM is part of its snapshot. */
bool machines_can_shrink(const struct engine *engine)
{
    (void)engine;
    return false;
}

int machines_sandbox_shrink(struct engine_sandbox *sandbox, struct sandbox_size size, struct error *err)
{
    (void)sandbox, (void)size, (void)err;
    return 0;
}

void machines_sandbox_kill(struct engine_sandbox *sandbox)
{
    machines_tell(CALL_KILL, sandbox->probe->handle, NULL, false);
}

void machines_sandbox_abandon(struct engine_sandbox *sandbox)
{
    sandbox->is_abandoned = true;
}

void machines_sandbox_destroy(struct engine_sandbox *sandbox)
{
    close_fd(&sandbox->link_fd);
    machines_tell(CALL_DESTROY, sandbox->probe->handle, NULL, sandbox->is_abandoned);
    machines_probe_close(sandbox->probe);
    machines()->sandbox_count--;
    free(sandbox->fault);
    free(sandbox);
}

struct engine_probe *machines_probe_open(const struct engine_sandbox *sandbox)
{
    sandbox->probe->users++;
    return sandbox->probe;
}

void machines_probe_close(struct engine_probe *probe)
{
    if (--probe->users)
        return;
    machines_tell(CALL_RELEASE, probe->handle, NULL, false);
    free(probe);
}

int machines_measure(const struct engine_probe *probe, struct usage *usage, struct error *err)
{
    scoped_letter struct letter letter = machines_request(CALL_MEASURE, probe->handle, NULL);
    if (machines_ask(&letter, NULL, err) < 0)
        return error_result(err);
    uint64_t *const figures[] = {&usage->private_bytes, &usage->shared_bytes, &usage->cpu_ms,
                                 &usage->disk_bytes, &usage->processes};
    for (size_t i = 0; i < ARRAY_LENGTH(figures); i++)
        *figures[i] = wire_get_number(&letter.in, UINT64_MAX);
    return 0;
}
