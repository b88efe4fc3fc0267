/* Serves requests for children, one at a time, until the server hangs up. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "programs/zygote/scripts/tracing.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/pidfd.h>
#include <sys/socket.h>

/* A restore that reports nothing for this long is stuck. */
#define REPORT_TIMEOUT_MS (120 * 1000)
#define ATTACH_TIMEOUT_MS (20 * 1000)

struct pipe {
    int read_fd, write_fd;
};

static void pipe_close(struct pipe *pipe)
{
    close_fd(&pipe->read_fd);
    close_fd(&pipe->write_fd);
}

static int pipe_create(struct pipe *pipe, bool both_ways)
{
    int fds[2];
    if ((both_ways ? socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds) : pipe2(fds, O_CLOEXEC)) < 0)
        return -1;
    *pipe = (struct pipe){fds[0], fds[1]};
    return 0;
}

static int describe_failed_step(const struct zygote *zygote, struct step_report report, struct error *err)
{
    table_for_each (process, zygote->state.processes) {
        const struct process_plan *plan = &zygote->plans[table_index(zygote->state.processes, process)];
        if (!plan->first_step || report.position - plan->arena.start >= SCRIPT_MAX_BYTES)
            continue;
        const struct step *step =
            (const struct step *)plan->arena.start + (report.position - plan->arena.start) / sizeof *step;
        errno = (int)-report.result;
        return error_errno(err, "process %d (%.15s): system call %lu(%#lx, %#lx)", process->pid,
                           process->name, step->call[0], step->call[1], step->call[2]);
    }
    return error_set(err, EIO, "a process made a report that cannot be read");
}

/* The pipe ends once every process has reported and PID 1 has become the agent. */
static int await_reports(const struct zygote *zygote, int fd, struct error *err)
{
    uint32_t missing = 0;
    table_for_each (process, zygote->state.processes)
        missing += process->state != PROCESS_ZOMBIE;

    for (;; missing--) {
        if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, REPORT_TIMEOUT_MS) == 0)
            return error_set(err, ETIMEDOUT, "%u processes did not finish restoring", missing);
        struct step_report report;
        if (read(fd, &report, sizeof report) != sizeof report)
            return missing ? error_set(err, ECHILD, "%u processes died while being restored", missing) : 0;
        if (report.position == FAILED_BEFORE_SCRIPT && read(fd, err, sizeof *err) == sizeof *err)
            return error_result(err);
        if (report.position)
            return describe_failed_step(zygote, report, err);
    }
}

/* A crafted snapshot can run its own code from here on, so these reports are only counted. */
static int await_tracers(const struct zygote *zygote, int fd, struct error *err)
{
    if (send(fd, "", 1, MSG_NOSIGNAL) < 0)
        return error_errno(err, "let the tracers attach");
    int64_t deadline_ms = monotonic_us() / 1000 + ATTACH_TIMEOUT_MS;
    for (uint32_t missing = count_tracers(&zygote->state); missing; missing--) {
        struct step_report report;
        int64_t left_ms = deadline_ms - monotonic_us() / 1000;
        if (left_ms < 0 || poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, (int)left_ms) <= 0 ||
            recv(fd, &report, sizeof report, MSG_DONTWAIT) != sizeof report)
            return error_set(err, ETIMEDOUT, "%u debuggers or tracers did not attach again", missing);
        errno = (int)(-(uint64_t)report.result % 4096);
        if (report.position)
            return error_errno(err, "attach a debugger or tracer again");
    }
    return 0;
}

static int start_child(struct zygote *zygote, const struct zygote_request *request,
                       const int fds[MESSAGE_MAX_FDS], struct zygote_reply *reply)
{
    struct error *err = &reply->error;
    scoped(pipe_close) struct pipe report = {-1, -1}, release = {-1, -1};
    if (pipe_create(&report, false) < 0 || pipe_create(&release, zygote->state.tracees.count) < 0)
        return error_errno(err, "create a pipe");
    struct init_arguments arguments = {.zygote = zygote,
                                       .sandbox_id = request->sandbox_id,
                                       .root_mount_fd = fds[REQUEST_ROOT_FD],
                                       .sys_mount_fd = fds[REQUEST_SYS_FD],
                                       .report_fd = report.write_fd,
                                       .release_fd = release.read_fd,
                                       .channel_fd = fds[REQUEST_CHANNEL_FD],
                                       .serial = request->serial,
                                       .has_unified_cgroup = request->has_unified_cgroup};
    atomic_store(zygote->arrivals, 0);

    scoped_fd int pidfd = trampoline_start_init(request, fds, &arguments, reply);
    if (pidfd < 0)
        return pidfd;
    close_fd(&report.write_fd);
    int r = await_reports(zygote, report.read_fd, err);
    if (r == 0 && zygote->state.tracees.count)
        r = await_tracers(zygote, release.write_fd, err);
    if (r < 0 || request->is_trial) {
        /* It must be gone before the rest is released, and before its stack is used again. */
        pidfd_send_signal(pidfd, SIGKILL, NULL, 0);
        poll(&(struct pollfd){.fd = pidfd, .events = POLLIN}, 1, -1);
    }
    return r;
}

_Noreturn void forkserver_serve(struct zygote *zygote)
{
    zygote->arrivals = mmap(NULL, PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (zygote->arrivals == MAP_FAILED)
        _exit(1);

    for (;;) {
        struct zygote_request request;
        int fds[MESSAGE_MAX_FDS];
        if (message_receive(ZYGOTE_REQUESTS_FD, &request, sizeof request, fds) != sizeof request)
            _exit(0);
        struct zygote_reply reply = {0};
        if (start_child(zygote, &request, fds, &reply) == 0)
            reply.error.code = 0;
        for (size_t i = REQUEST_CHANNEL_FD; i < MESSAGE_MAX_FDS; i++)
            close_fd(&fds[i]);
        message_send(fds[REQUEST_REPLY_FD], &reply, sizeof reply, NULL, 0);
        close(fds[REQUEST_REPLY_FD]);
    }
}
