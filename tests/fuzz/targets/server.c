/* The HTTP glue, every dialect, the core and the lineage, between clients and agents that follow a script:
 *
 *   %hHEAD, a blank line, BODY   a request on a new connection; its key, host and length are added
 *   %cHEAD, a blank line, BODY   the same, with the body in a Connect frame
 *   %nBYTES, %sBYTES             bytes as they are, on a new connection or on the current one
 *   %wTEXT                       a WebSocket message on the current connection
 *   %uDIGIT, %x                  go back to an earlier connection; close the current one
 *   %aTYPE AGE FIELDS            an agent's frame. TYPE is a byte, so @ is WIRE_REPLY; for AGE see
 * agents_answer %bAGE BYTES, %kAGE           an agent's bytes as they are; its death %j, %p hold back jobs,
 * or answers to WIRE_PARK, until the same step comes again %f, %tDIGIT                  the engine's next
 * call fails; 4^DIGIT seconds pass
 *   %q                           the server is told to stop, whatever is under way
 *
 * ${NAME} stands for the value that a JSON member of that name last had in what the server sent to anyone. */
#include "../support/input.h"
#include "../support/server_parts.h"
#include "api/api.h"
#include "coppice/demo.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/snapshot.h"
#include "core/sandbox/record.h"
#include "net/internal.h"
#include "net/socket.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <signal.h>

#define CONNECTIONS 4
#define MAX_STEPS 64
#define MAX_SANDBOXES 8
#define MAX_REPLY_BYTES (64 * KIB)
/* Then the server is stopped, so that its history stays short. */
#define INPUTS_PER_SERVER 200

int __lsan_do_recoverable_leak_check(void);

static const char PROLOGUE[] = "%hPOST /sandboxes\n\n{\"templateID\":\"base\",\"timeout\":3600}";

static uv_loop_t loop;
static char data_dir[] = "/dev/shm/coppice-fuzz-XXXXXX";
static struct api api;
static struct net *net;
static int clients[CONNECTIONS] = {-1, -1, -1, -1};
static size_t current;
static struct buffer replies;
static bool holds_jobs, holds_parks;

static bool read_replies(void)
{
    bool any = false;
    for (size_t i = 0; i < CONNECTIONS; i++) {
        static char bytes[MAX_REPLY_BYTES];
        ssize_t length = clients[i] < 0 ? 0 : read(clients[i], bytes, sizeof bytes);
        if (length > 0 && replies.length < MAX_REPLY_BYTES)
            buffer_append(&replies, bytes, (size_t)length);
        any |= length > 0;
    }
    return any;
}

/* Some work passes from one turn of the loop to the next without a sign. */
static void settle(void)
{
    for (int quiet_turns = 0; quiet_turns < 3; quiet_turns++) {
        uv_run(&loop, UV_RUN_NOWAIT);
        bool worked = !holds_jobs && jobs_advance();
        if (agents_listen(!holds_parks, &replies) + read_replies() + worked)
            quiet_turns = -1;
    }
}

static void send_bytes(const void *bytes, size_t length)
{
    send(clients[current], bytes, length, MSG_NOSIGNAL);
}

static void connect_anew(void)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
        abort();
    current = (current + 1) % CONNECTIONS;
    close_fd(&clients[current]);
    clients[current] = ends[0];
    connection_open(net, ends[1], (struct connection_owner){.handle = api_handle, .context = &api});
}

static void append_last_value(struct buffer *out, const char *name, size_t length)
{
    scoped_free char *key = xasprintf("\"%.*s\":", (int)length, name);
    const char *value = NULL, *end = replies.data + replies.length;
    for (const char *at = replies.data; (at = memmem(at, (size_t)(end - at), key, strlen(key))); value = at)
        at += strlen(key);
    if (value && *value == '"')
        value++;
    if (value)
        buffer_append(out, value, strcspn(value, "\",}"));
}

static void expand(struct buffer *out, struct wire_reader text)
{
    const char *at = text.next, *end = at + text.left, *open, *close;
    while ((open = memmem(at, (size_t)(end - at), "${", 2)) &&
           (close = memchr(open, '}', (size_t)(end - open)))) {
        buffer_append(out, at, (size_t)(open - at));
        append_last_value(out, open + 2, (size_t)(close - open - 2));
        at = close + 1;
    }
    buffer_append(out, at, (size_t)(end - at));
}

static void send_request(const struct buffer *text, bool in_frame)
{
    const char *gap = strstr(text->data, "\n\n"), *end = text->data + text->length;
    const char *body = gap ? gap + 2 : end;
    scoped_free char *head = xstrndup(text->data, gap ? (size_t)(gap - text->data) : text->length);
    bool is_native = strstr(head, " /v1/") || strstr(head, " /metrics"), has_host = strstr(head, "\nHost:");
    size_t length = (size_t)(end - body);

    scoped_buffer struct buffer out = {0};
    char *rest = head;
    buffer_printf(&out, "%s HTTP/1.1\r\n", strsep(&rest, "\n"));
    while (rest)
        buffer_printf(&out, "%s\r\n", strsep(&rest, "\n"));
    buffer_printf(&out, "%s%s%s\r\nContent-Length: %zu\r\n\r\n", has_host ? "" : "Host: localhost\r\n",
                  is_native ? "Authorization: Bearer " : "X-API-Key: ", api.key, length + (in_frame ? 5 : 0));
    if (in_frame) {
        buffer_append(&out, "", 1);
        buffer_append(&out, &(uint32_t){htonl((uint32_t)length)}, sizeof(uint32_t));
    }
    buffer_append(&out, body, length);
    connect_anew();
    send_bytes(out.data, out.length);
}

/* Its mask is zero. */
static void send_message(const struct buffer *text)
{
    uint8_t head[8] = {0x81, 0x80 | 126, (uint8_t)(text->length >> 8), (uint8_t)text->length};
    send_bytes(head, sizeof head);
    send_bytes(text->data, text->length);
}

static void act_as_client(struct step step)
{
    scoped_buffer struct buffer text = {0};
    expand(&text, step.text);
    if (step.letter == 'n')
        connect_anew();
    if (step.letter == 'n' || step.letter == 's')
        send_bytes(text.data, text.length);
    else if (step.letter == 'w')
        send_message(&text);
    else
        send_request(&text, step.letter == 'c');
}

static void act_as_agent(struct step step)
{
    uint32_t type = step.letter == 'a' ? step_take(&step) : 0;
    unsigned age = step_take(&step);
    scoped_buffer struct buffer text = {0}, fields = {0};
    expand(&text, step.text);
    fields_from_notation(&fields, (struct wire_reader){.next = text.data, .left = text.length});
    if (step.letter == 'a')
        agents_answer(age, type, &fields);
    else if (step.letter == 'b')
        agents_send_bytes(age, fields.data, fields.length);
    else
        agents_stop_one(age);
}

/* False if it ends with the server's stop. */
static bool follow(const void *bytes, size_t length)
{
    struct wire_reader script = {.next = bytes, .left = length};
    struct step step;
    for (int count = 0; count < MAX_STEPS && step_next(&script, &step); count++) {
        if (step.letter == 'q')
            return false;
        if (step.letter && strchr("hcnsw", step.letter))
            act_as_client(step);
        else if (step.letter && strchr("abk", step.letter))
            act_as_agent(step);
        else if (step.letter == 'u')
            current = (current + CONNECTIONS - step_take(&step) % CONNECTIONS) % CONNECTIONS;
        else if (step.letter == 'x')
            close_fd(&clients[current]);
        else if (step.letter == 'f')
            engine_fail_next(true);
        else if (step.letter == 't')
            clock_advance((int64_t)1 << 2 * (step_take(&step) % 8));
        holds_jobs ^= step.letter == 'j';
        holds_parks ^= step.letter == 'p';
        settle();
    }
    return true;
}

static void send_clients_away(void)
{
    for (size_t i = 0; i < CONNECTIONS; i++)
        close_fd(&clients[i]);
    for (; net->socket_count; settle())
        sockets_abort(net);
    holds_jobs = holds_parks = false;
    api_forget_replays(&api);
    demos_stop();
}

static void clear_away(void)
{
    engine_fail_next(false);
    /* A build that was waiting its turn starts another sandbox. */
    do {
        for (struct sandbox *sandbox; (sandbox = sandbox_first(api.core));)
            sandbox_kill(sandbox);
        agents_stop_all();
        clock_advance(1);
        settle();
    } while (api.core->sandboxes->runtime_count);
    for (struct snapshot *next, *snapshot = snapshot_first(api.core); snapshot; snapshot = next) {
        next = snapshot_next(snapshot);
        snapshot_delete(snapshot, &(struct error){0});
    }
    settle();
}

static void start_server(void)
{
    struct error err;
    struct core_config config = {.data_dir = data_dir,
                                 .cache_dir = data_dir,
                                 .max_sandboxes = MAX_SANDBOXES,
                                 .stop_seconds = 5,
                                 .network = {NETWORK_OFF}};
    if (make_directories(data_dir, 0700, &err) < 0 || core_open(&loop, &config, &api.core, &err) < 0) {
        fprintf(stderr, "%s\n", err.message);
        abort();
    }
    /* Only "base" gets built, since nobody answers for "python". */
    static const char hooks_end_well[] = "%a@1#7\n%aC1#0#0";
    settle();
    follow(hooks_end_well, sizeof hooks_end_well - 1);
    clear_away();
    api.core->ready = true;
}

static void on_core_closed(void *context, const struct error *failure)
{
    (void)context, (void)failure;
    api.core = NULL;
}

static void remove_data(void)
{
    remove_tree_at(AT_FDCWD, data_dir, &(struct error){0});
}

/* Whatever the last input left under way has to end, and leave nothing behind. */
static void stop_server(void)
{
    core_close(api.core, false, on_core_closed, NULL);
    while (api.core) {
        clock_advance(1);
        settle();
    }
    engine_fail_next(false);
    remove_data();
    if (__lsan_do_recoverable_leak_check())
        abort();
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    signal(SIGPIPE, SIG_IGN);
    api = (struct api){.domain = "sbx.localhost"};
    api_set_key(&api, "key");
    if (!mkdtemp(data_dir) || atexit(remove_data) || uv_loop_init(&loop) < 0 ||
        net_open(&loop, "127.0.0.1:0", api_handle, &api, &net, &(struct error){0}) < 0)
        abort();
    /* Clients come by socket pairs. */
    shutdown(net->listen_fd, SHUT_RDWR);
    net->max_sockets = 0;
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static unsigned inputs;
    if (!api.core)
        start_server();
    scoped_free char *kept_replies = xasprintf("%s/replies", data_dir);
    remove_tree_at(AT_FDCWD, kept_replies, &(struct error){0});
    api_load_replays(&api, data_dir);
    buffer_clear(&replies);
    buffer_append(&replies, "", 0);
    follow(PROLOGUE, sizeof PROLOGUE - 1);
    assert(sandbox_first(api.core));
    bool serves_on = follow(data, size) && ++inputs % INPUTS_PER_SERVER;
    if (getenv("SHOW_REPLIES"))
        fwrite(replies.data, 1, replies.length, stdout);
    send_clients_away();
    if (serves_on)
        clear_away();
    else
        stop_server();
    return 0;
}
