#include "coppice/list.h"
#include "coppice/memory.h"
#include "core/snapshot/manifest.h"
#include "engine/engines.h"
#include "server_parts.h"

#include <assert.h>
#include <sys/socket.h>

#define REMEMBERED_REQUESTS 8

struct engine_sandbox {
    enum engine_kind kind;
    struct list link;
    int agent_fd;
    uint64_t last_id;
    struct buffer unread;
    char *fault; /* freed with the sandbox, as a real engine's is */
};

struct engine_snapshot {
    enum engine_kind kind;
    struct buffer table;
};

static struct list sandboxes = {&sandboxes, &sandboxes};
static bool fails_next;
/* The latest is first. */
static struct request {
    struct engine_sandbox *sandbox;
    uint64_t id;
} requests[REMEMBERED_REQUESTS];

void engine_fail_next(bool fails)
{
    fails_next = fails;
}

static int outcome(struct error *err)
{
    bool fails = fails_next;
    fails_next = false;
    return fails ? error_set(err, EIO, "the script said so") : 0;
}

static int start(struct engine_sandbox **ret, int *ret_channel_fd, struct error *err)
{
    int ends[2];
    if (outcome(err) < 0)
        return error_result(err);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
        return error_errno(err, "create a channel");
    struct engine_sandbox *sandbox = xcalloc(1, sizeof *sandbox);
    sandbox->agent_fd = ends[0];
    sandbox->fault = xstrdup("the script stopped it");
    list_append(&sandboxes, &sandbox->link);
    *ret = sandbox;
    *ret_channel_fd = ends[1];
    return 0;
}

int process_engine_open(const char *data_dir, const struct limits *limits, struct engine **ret,
                        struct error *err)
{
    (void)data_dir, (void)limits, (void)err;
    *ret = (void *)&sandboxes;
    return 0;
}

struct engine_probe *process_engine_probe_open(const struct engine_sandbox *sandbox)
{
    (void)sandbox;
    static enum engine_kind kind = ENGINE_PROCESS;
    return (void *)&kind;
}

bool process_engine_sandbox_outlasts_server(const struct engine_sandbox *sandbox)
{
    (void)sandbox;
    return true;
}

int process_engine_boot(struct engine *engine, const char *image_dir, const char *id,
                        struct engine_sandbox **ret, int *ret_channel_fd, struct error *err)
{
    (void)engine, (void)image_dir, (void)id;
    return start(ret, ret_channel_fd, err);
}

int process_engine_restore(struct engine_snapshot *snapshot, const char *id, struct engine_sandbox **ret,
                           int *ret_channel_fd, struct error *err)
{
    (void)id;
    return snapshot->table.length ? start(ret, ret_channel_fd, err) : error_set(err, EBADMSG, "it is empty");
}

int process_engine_capture(struct engine_sandbox *sandbox, const char *snapshot_id,
                           const struct parked_agent *agent, struct engine_snapshot **ret,
                           struct capture_report *ret_report, struct error *err)
{
    (void)snapshot_id;
    if (outcome(err) < 0)
        return error_result(err);
    if (sandbox->agent_fd < 0)
        return error_set(err, ESRCH, "it has died");
    *ret = xcalloc(1, sizeof **ret);
    buffer_append(&(*ret)->table, agent->table, agent->table_size);
    *ret_report = (struct capture_report){0};
    return 0;
}

const char *process_engine_sandbox_fault(struct engine_sandbox *sandbox)
{
    return sandbox->fault;
}

uint64_t process_engine_sandbox_memory_kills(const struct engine_sandbox *sandbox)
{
    return sandbox->fault != NULL;
}

void process_engine_sandbox_kill(struct engine_sandbox *sandbox)
{
    close_fd(&sandbox->agent_fd);
}

void process_engine_sandbox_destroy(struct engine_sandbox *sandbox)
{
    for (size_t i = 0; i < REMEMBERED_REQUESTS; i++)
        if (requests[i].sandbox == sandbox)
            requests[i].sandbox = NULL;
    close_fd(&sandbox->agent_fd);
    list_remove(&sandbox->link);
    buffer_free(&sandbox->unread);
    free(sandbox->fault);
    free(sandbox);
}

const void *process_engine_snapshot_agent_table(const struct engine_snapshot *snapshot, size_t *ret_size)
{
    *ret_size = snapshot->table.length;
    return snapshot->table.data;
}

int process_engine_snapshot_sync(struct engine_snapshot *snapshot, struct error *err)
{
    (void)snapshot;
    return outcome(err);
}

/* Nothing is stored, so every snapshot comes back as one of a sandbox that had no commands. */
int process_engine_snapshot_open(struct engine *engine, const char *id, struct engine_snapshot **ret,
                                 struct error *err)
{
    (void)engine, (void)id;
    if (outcome(err) < 0)
        return error_result(err);
    *ret = xcalloc(1, sizeof **ret);
    manifest_encode(&(*ret)->table, &(struct pairs){0}, (struct defaults){0}, NULL, (struct wire_reader){0},
                    manifest_empty_table());
    return 0;
}

int process_engine_snapshot_open_files(struct engine *engine, const char *id, struct engine_snapshot **ret,
                                       struct error *err)
{
    return process_engine_snapshot_open(engine, id, ret, err);
}

void process_engine_snapshot_close(struct engine_snapshot *snapshot)
{
    buffer_free(&snapshot->table);
    free(snapshot);
}

void process_engine_snapshot_delete(struct engine_snapshot *snapshot)
{
    process_engine_snapshot_close(snapshot);
}

static void send_frame(const struct request *request, uint32_t type, const struct buffer *payload)
{
    scoped_buffer struct buffer out = {0};
    size_t frame = wire_begin(&out, type, request->id);
    buffer_append(&out, payload->data, payload->length);
    wire_end(&out, frame);
    if (request->sandbox)
        send(request->sandbox->agent_fd, out.data, out.length, MSG_NOSIGNAL);
}

static void take_request(struct engine_sandbox *sandbox, const struct wire_frame *frame, bool park_at_once)
{
    struct request request = {sandbox, frame->id};
    if (frame->id <= sandbox->last_id)
        return;
    sandbox->last_id = frame->id;
    if (frame->type == WIRE_PARK && park_at_once) {
        scoped_buffer struct buffer parked = {0};
        wire_put_number(&parked, 1);
        wire_put_blob(&parked, manifest_empty_table().next, manifest_empty_table().left);
        send_frame(&request, WIRE_REPLY, &parked);
        return;
    }
    memmove(requests + 1, requests, sizeof requests - sizeof *requests);
    requests[0] = request;
}

bool agents_listen(bool park_at_once, struct buffer *heard)
{
    size_t earlier_length = heard->length;
    list_for_each (struct engine_sandbox, sandbox, &sandboxes, link) {
        static char bytes[64 * KIB];
        ssize_t length = sandbox->agent_fd < 0 ? 0 : read(sandbox->agent_fd, bytes, sizeof bytes);
        if (length <= 0)
            continue;
        buffer_append(heard, bytes, (size_t)length);
        buffer_append(&sandbox->unread, bytes, (size_t)length);
        struct wire_reader in = {.next = sandbox->unread.data, .left = sandbox->unread.length};
        int found;
        for (struct wire_frame frame; (found = wire_get_frame(&in, WIRE_MAX_REQUEST_BYTES, &frame)) > 0;)
            take_request(sandbox, &frame, park_at_once);
        assert(found == 0);
        buffer_consume(&sandbox->unread, sandbox->unread.length - in.left);
    }
    return heard->length > earlier_length;
}

void agents_answer(unsigned age, uint32_t type, const struct buffer *payload)
{
    send_frame(&requests[age % REMEMBERED_REQUESTS], type, payload);
}

void agents_send_bytes(unsigned age, const void *bytes, size_t length)
{
    const struct engine_sandbox *sandbox = requests[age % REMEMBERED_REQUESTS].sandbox;
    if (sandbox)
        send(sandbox->agent_fd, bytes, length, MSG_NOSIGNAL);
}

void agents_stop_one(unsigned age)
{
    struct engine_sandbox *sandbox = requests[age % REMEMBERED_REQUESTS].sandbox;
    if (sandbox)
        close_fd(&sandbox->agent_fd);
}

void agents_stop_all(void)
{
    list_for_each (struct engine_sandbox, sandbox, &sandboxes, link)
        close_fd(&sandbox->agent_fd);
}
