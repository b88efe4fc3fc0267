/* The server's side: watches links, and has the starter fork a gateway for each that stirs.
 *
 * IDLE -> QUEUED -> SERVED -> IDLE
 * IDLE: its frames are watched. QUEUED: the starter has no room for the request yet.
 * SERVED: its control socket is watched, which ends if the gateway dies. */
#include "coppice/descriptors.h"
#include "coppice/embed.h"
#include "coppice/list.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "host/egress/gateway.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>
#include <uv.h>

#define TAP_QUEUE_FRAMES 1000

/* A socket with its poll handle, which outlives its owner until the loop lets go. */
struct watched {
    uv_poll_t poll;
    int fd;
};

struct egress {
    uv_loop_t *loop;
    char *arguments[3];
    pid_t starter_pid;
    struct watched *starter; /* NULL while there is none */
    struct list queued;
};

struct egress_link {
    struct egress *egress;
    const struct egress_rules *rules;
    struct watched *frames;
    struct watched *control; /* NULL unless it is served */
    struct list queued;
    bool is_held;
    bool failure_is_logged;
};

static struct watched *watch(uv_loop_t *loop, int fd, void *owner)
{
    struct watched *watched = xcalloc(1, sizeof *watched);
    if (uv_poll_init(loop, &watched->poll, fd) < 0) {
        free(watched);
        return NULL;
    }
    watched->poll.data = owner;
    watched->fd = fd;
    return watched;
}

static void free_handle(uv_handle_t *handle)
{
    free(handle);
}

static void unwatch_and_close(struct watched **watched)
{
    if (!*watched)
        return;
    uv_close((uv_handle_t *)&(*watched)->poll, free_handle);
    close((*watched)->fd);
    *watched = NULL;
}

/* Makes a pair of sockets, and watches one. */
static struct watched *watch_new_pair(uv_loop_t *loop, void *owner, int *ret_other_fd)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return NULL;
    struct watched *watched = watch(loop, ends[0], owner);
    if (!watched)
        close(ends[0]);
    *ret_other_fd = ends[1];
    return watched;
}

/* It ends without delay, and its gateways end with it. */
static void stop_starter(struct egress *egress)
{
    unwatch_and_close(&egress->starter);
    if (egress->starter_pid > 0 && kill(egress->starter_pid, SIGKILL) == 0)
        TEMP_FAILURE_RETRY(waitpid(egress->starter_pid, NULL, 0));
    egress->starter_pid = 0;
}

static int run_starter(struct egress *egress, struct error *err)
{
    scoped_fd int requests_fd = -1;
    if (!(egress->starter = watch_new_pair(egress->loop, egress, &requests_fd)))
        return error_errno(err, "create a socket pair");
    char **given = egress->arguments;
    pid_t pid =
        program_spawn_self((char *[]){"coppice", EGRESS_PROCESS_WORD, given[0], given[1], given[2], NULL},
                           (char *[]){log_is_json() ? "COPPICE_LOG_FORMAT=json" : NULL, NULL}, requests_fd);
    if (pid > 0) {
        egress->starter_pid = pid;
        return 0;
    }
    int r = error_errno(err, "start the outbound network");
    stop_starter(egress);
    return r;
}

static bool send_rules(const struct egress_link *link)
{
    const struct egress_rules *rules = link->rules;
    scoped_buffer struct buffer message = {0};
    buffer_printf(&message, "%d%d%s%c%s", rules->no_internet, link->is_held, rules->allow ? rules->allow : "",
                  '\0', rules->deny ? rules->deny : "");
    return send(link->control->fd, message.data, message.length + 1, MSG_NOSIGNAL) > 0;
}

static void on_first_frame(uv_poll_t *poll, int status, int events);

/* The frames that wait are dropped, so that only new ones can cause another try. */
static void fail(struct egress_link *link, const char *reason)
{
    if (!link->failure_is_logged)
        log_error("a sandbox lost its outbound connections: %s", reason);
    link->failure_is_logged = true;
    unwatch_and_close(&link->control);
    ssize_t size = 1;
    for (int i = 0; i < TAP_QUEUE_FRAMES && size > 0; i++)
        size = read(link->frames->fd, &(char){0}, 1);
    if (size > 0 || (size < 0 && errno == EAGAIN))
        uv_poll_start(&link->frames->poll, UV_READABLE, on_first_frame);
}

static void on_gateway_ended(uv_poll_t *poll, int status, int events)
{
    (void)status, (void)events;
    fail(poll->data, "its gateway ended");
}

static int request_gateway(struct egress_link *link, struct error *err)
{
    struct egress *egress = link->egress;
    scoped_fd int control_fd = -1;
    if (!egress->starter && run_starter(egress, err) < 0)
        return error_result(err);
    link->control = watch_new_pair(egress->loop, link, &control_fd);
    if (!link->control || !send_rules(link) ||
        message_send(egress->starter->fd, "", 1, (int[]){link->frames->fd, control_fd}, 2) < 0) {
        int r = error_errno(err, "start its gateway");
        unwatch_and_close(&link->control);
        return r;
    }
    uv_poll_start(&link->control->poll, UV_READABLE, on_gateway_ended);
    return 0;
}

static void on_starter_writable(uv_poll_t *poll, int status, int events);

static void serve_queue(struct egress *egress)
{
    list_for_each (struct egress_link, link, &egress->queued, queued) {
        struct error err;
        int r = request_gateway(link, &err);
        if (r == -EPIPE || r == -ECONNRESET) {
            stop_starter(egress);
            r = request_gateway(link, &err);
        }
        if (r == -EAGAIN && egress->starter) {
            uv_poll_start(&egress->starter->poll, UV_WRITABLE, on_starter_writable);
            return;
        }
        list_remove(&link->queued);
        if (r < 0)
            fail(link, err.message);
    }
}

static void on_starter_writable(uv_poll_t *poll, int status, int events)
{
    (void)status, (void)events;
    uv_poll_stop(poll);
    serve_queue(poll->data);
}

static void on_first_frame(uv_poll_t *poll, int status, int events)
{
    (void)events;
    struct egress_link *link = poll->data;
    uv_poll_stop(poll);
    if (status < 0)
        return;
    list_append(&link->egress->queued, &link->queued);
    serve_queue(link->egress);
}

struct egress_link *egress_link_open(struct egress *egress, int frames_fd, const struct egress_rules *rules)
{
    struct egress_link *link = xcalloc(1, sizeof *link);
    *link = (struct egress_link){egress, rules, .frames = watch(egress->loop, frames_fd, link)};
    if (!link->frames) {
        log_error("a sandbox has no outbound network: its link cannot be watched");
        free(link);
        return NULL;
    }
    uv_poll_start(&link->frames->poll, UV_READABLE, on_first_frame);
    return link;
}

/* A gateway that cannot be told must not go on under the old rules. */
void egress_link_update(struct egress_link *link)
{
    if (link && link->control && !send_rules(link))
        fail(link, "its gateway did not take the new rules");
}

void egress_link_hold(struct egress_link *link, bool held)
{
    if (!link || link->is_held == held)
        return;
    link->is_held = held;
    egress_link_update(link);
}

void egress_link_close(struct egress_link *link)
{
    if (!link)
        return;
    list_remove(&link->queued);
    unwatch_and_close(&link->control);
    uv_close((uv_handle_t *)&link->frames->poll, free_handle);
    free(link);
}

int egress_open(uv_loop_t *loop, const struct egress_config *config, struct egress **ret, struct error *err)
{
    struct egress *egress = xcalloc(1, sizeof *egress);
    egress->loop = loop;
    egress->arguments[0] = xasprintf("%u", config->user);
    egress->arguments[1] = xstrdup(config->allow ? config->allow : "");
    egress->arguments[2] = xstrdup(config->deny ? config->deny : "");
    list_init(&egress->queued);
    if (run_starter(egress, err) < 0) {
        egress_close(egress);
        return error_result(err);
    }
    *ret = egress;
    return 0;
}

void egress_close(struct egress *egress)
{
    if (!egress)
        return;
    stop_starter(egress);
    for (size_t i = 0; i < ARRAY_LENGTH(egress->arguments); i++)
        free(egress->arguments[i]);
    free(egress);
}
