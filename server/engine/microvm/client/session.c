/* Finds or starts the daemon, and makes calls of it. */
#include "coppice/embed.h"
#include "coppice/host.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/microvm/client/client.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define RETRY_US 10000

static struct engine *current;
static volatile sig_atomic_t daemon_pidfd = -1;

struct engine *machines(void)
{
    return current;
}

/* Its machines have died with it. The next start recovers their files, as after any crash. */
static _Noreturn void lose_daemon(void)
{
    log_error(MACHINES_NAME ", which runs the virtual machines, has ended; stopping");
    _exit(EXIT_FAILURE);
}

struct letter machines_request(enum machines_call type, uint64_t handle, const char *id)
{
    struct letter request = {.type = type, .handle = handle};
    wire_put_text(&request.bytes, id);
    return request;
}

/* Returns the call's socket. A kill must get through, so a want of descriptors is waited out. */
static int send_request(const struct letter *request)
{
    for (;; usleep(RETRY_US)) {
        int ends[2];
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
            continue;
        scoped_fd int ours = ends[0], theirs = ends[1];
        if (message_send(current->session_fd, "", 1, &theirs, 1) < 0) {
            if (errno == EPIPE || errno == ECONNRESET)
                lose_daemon();
            continue;
        }
        close_fd(&theirs);
        if (letter_send(ours, request))
            return take_fd(&ours);
    }
}

int machines_ask(struct letter *letter, const struct parked_agent *agent, struct error *err)
{
    scoped_fd int fd = send_request(letter);
    for (bool is_reply = false; !is_reply;) {
        if (!letter_receive(fd, letter))
            lose_daemon();
        is_reply = letter->type != WIRE_RESUME;
        if (!is_reply && agent && agent->thawed)
            agent->thawed(agent->context);
    }
    if (letter->type == WIRE_REPLY)
        return 0;
    int code = (int)wire_get_number(&letter->in, INT32_MAX);
    return error_set(err, code, "%s", wire_get_text(&letter->in));
}

void machines_tell(enum machines_call type, uint64_t handle, const char *id, bool flag)
{
    scoped_letter struct letter letter = machines_request(type, handle, id);
    wire_put_number(&letter.bytes, flag);
    machines_ask(&letter, NULL, &(struct error){0});
}

/* -1 if no daemon listens. */
static int join(const char *dir)
{
    scoped_fd int dir_fd = open(dir, O_PATH | O_DIRECTORY | O_CLOEXEC);
    scoped_fd int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    struct sockaddr_un address = machines_address(dir_fd);
    return connect(fd, (struct sockaddr *)&address, sizeof address) < 0 ? -1 : take_fd(&fd);
}

static int spawn(const struct limits *limits, struct error *err)
{
    /* The server leaves its cgroup for a leaf here, if it must, and the daemon is born there. */
    host_check_limits(limits, err);
    scoped_fd int theirs = -1;
    scoped_fd int ours = message_pair(&theirs);
    struct machines_setup setup = {*limits, engine_first_id(), log_is_json()};
    if (ours < 0 || message_send(ours, &setup, sizeof setup, NULL, 0) < 0)
        return error_errno(err, "start " MACHINES_NAME);

    const struct engine_options *options = engine_options();
    const char *argv[] = {MACHINES_NAME,
                          ENGINE_MACHINES_WORD,
                          engine_data_dir(),
                          options->cache_dir,
                          options->firecracker ? options->firecracker : "",
                          options->accelerator ? options->accelerator : "",
                          NULL};
    return program_spawn_self((char **)argv, environ, theirs) < 0 ? error_errno(err, "start " MACHINES_NAME)
                                                                  : take_fd(&ours);
}

static bool is_greeted(int fd, struct machines_greeting *ret)
{
    return fd >= 0 && message_receive(fd, ret, sizeof *ret, (int[MESSAGE_MAX_FDS]){0}) > 0;
}

static int begin_session(struct engine *engine, const struct limits *limits, struct error *err)
{
    struct machines_greeting greeting = {0};
    /* One that has no machines exits instead. */
    if (!is_greeted(engine->session_fd = join(engine->dir), &greeting)) {
        close_fd(&engine->session_fd);
        if ((engine->session_fd = spawn(limits, err)) < 0)
            return error_result(err);
        if (!is_greeted(engine->session_fd, &greeting))
            return error_set(err, EIO, MACHINES_NAME " ended as it started");
    }
    if (greeting.version != MACHINES_PROTOCOL_VERSION)
        return error_set(err, EBUSY,
                         "machines of another release still run; start and stop that release first");
    if (greeting.failure.code)
        return error_set(err, greeting.failure.code, "%s", greeting.failure.message);
    const struct limits *its = &greeting.limits;
    if (its->memory_bytes != limits->memory_bytes || its->disk_bytes != limits->disk_bytes ||
        its->millicpus != limits->millicpus)
        return error_set(
            err, EBUSY,
            "machines still run under another --memory-mib, --disk-mib or --cpus; start and stop a "
            "server with those first");
    engine->shortfall = *greeting.shortfall ? xstrdup(greeting.shortfall) : NULL;
    daemon_pidfd = pidfd_open(greeting.pid, 0);
    return remains_attach(engine->dir, &engine->remains, err);
}

int machines_open(const char *data_dir, const struct limits *limits, struct engine **ret, struct error *err)
{
    struct engine *engine = current = xcalloc(1, sizeof *engine);
    *engine = (struct engine){xasprintf("%s/microvm", data_dir), -1, .remains = REMAINS_CLOSED};
    if (begin_session(engine, limits, err) < 0) {
        engine->sandbox_count++; /* whatever runs is left as it is */
        machines_close(engine);
        return error_wrap(err, "the microvm engine cannot start");
    }
    *ret = engine;
    return 0;
}

bool machines_has_survivors(const char *data_dir)
{
    scoped_free char *dir = xasprintf("%s/microvm", data_dir);
    scoped_fd int fd = join(dir);
    return is_greeted(fd, &(struct machines_greeting){0});
}

void machines_end_with_server(void)
{
    pidfd_send_signal(daemon_pidfd, SIGTERM, NULL, 0);
}

static bool has_untaken_survivor(void)
{
    scoped_letter struct letter letter = machines_request(CALL_TAKE_SURVIVOR, 0, NULL);
    return machines_ask(&letter, NULL, &(struct error){0}) == 0 && *wire_get_text(&letter.in);
}

void machines_close(struct engine *engine)
{
    bool leaves_machines = engine->sandbox_count || has_untaken_survivor();
    close_fd(&engine->session_fd);
    scoped_fd int pidfd = daemon_pidfd;
    if (!leaves_machines && pidfd >= 0) {
        TEMP_FAILURE_RETRY(poll(&(struct pollfd){pidfd, POLLIN, 0}, 1, -1));
        waitid(P_PIDFD, (id_t)pidfd, &(siginfo_t){0}, WEXITED); /* if it is this server's child */
    }
    daemon_pidfd = -1;
    remains_close(&engine->remains);
    free(engine->shortfall);
    free(engine->dir);
    free(take_pointer(&current));
}

const char *machines_shortfall(const struct engine *engine)
{
    return engine->shortfall;
}

int machines_enable_links(struct engine *engine, struct error *err)
{
    (void)err;
    engine->makes_links = true;
    return 0;
}
