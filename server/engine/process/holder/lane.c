/* Serves requests for children, one at a time, until the server hangs up. */
#include "coppice/fs.h"
#include "engine/process/holder/holder.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/pidfd.h>

#define INIT_STACK_BYTES MIB
/* A restore may have to copy large files, but one that reports nothing for this long is stuck. */
#define REPORT_TIMEOUT_MS (120 * 1000)

#define NAMESPACES \
    (CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | \
     CLONE_NEWCGROUP)

struct pipe {
    int read_fd, write_fd;
};

static void pipe_close(struct pipe *pipe)
{
    close_fd(&pipe->read_fd);
    close_fd(&pipe->write_fd);
}

static int pipe_create(struct pipe *pipe)
{
    int fds[2];
    if (pipe2(fds, O_CLOEXEC) < 0)
        return -1;
    *pipe = (struct pipe){fds[0], fds[1]};
    return 0;
}

static int map_ids(const struct holder *holder, pid_t pid, struct error *err)
{
    char map[48];
    int length = snprintf(map, sizeof map, "0 %u %u", holder->first_id, SANDBOX_ID_COUNT);
    static const char *const files[] = {"uid_map", "gid_map"};
    for (size_t i = 0; i < ARRAY_LENGTH(files); i++) {
        char path[48];
        snprintf(path, sizeof path, "/proc/%d/%s", pid, files[i]);
        int r = write_file_at(AT_FDCWD, path, map, (size_t)length, 0, err);
        if (r < 0)
            return r;
    }
    return 0;
}

static int describe_failed_step(const struct holder *holder, struct step_report report, struct error *err)
{
    table_for_each (process, holder->state.processes) {
        const struct process_plan *plan = &holder->plans[table_index(holder->state.processes, process)];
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
static int await_reports(const struct holder *holder, int fd, struct error *err)
{
    uint32_t missing = 0;
    table_for_each (process, holder->state.processes)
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
            return describe_failed_step(holder, report, err);
    }
}

static int start_child(struct holder *holder, struct init_arguments *arguments, char *stack, pid_t *ret_pid,
                       struct error *err)
{
    scoped_fd int root_mount_fd = jail_mount_sandbox(holder, arguments->sandbox_id, err);
    if (root_mount_fd < 0)
        return root_mount_fd;
    scoped(pipe_close) struct pipe mapped = {-1, -1}, report = {-1, -1}, release = {-1, -1};
    if (pipe_create(&mapped) < 0 || pipe_create(&report) < 0 || pipe_create(&release) < 0)
        return error_errno(err, "create a pipe");
    arguments->root_mount_fd = root_mount_fd;
    arguments->mapped_fd = mapped.read_fd;
    arguments->report_fd = report.write_fd;
    arguments->release_fd = release.read_fd;
    atomic_store(holder->arrivals, 0);

    /* Sharing memory saves a copy of the page tables that the agent's exec would only throw away. */
    scoped_fd int pidfd = -1;
    pid_t pid = clone(init_main, stack + INIT_STACK_BYTES,
                      NAMESPACES | CLONE_VM | CLONE_PARENT | CLONE_PIDFD | SIGCHLD, arguments, &pidfd);
    if (pid < 0)
        return error_errno(err, "create the namespaces");
    *ret_pid = pid;
    close_fd(&report.write_fd);

    int r = map_ids(holder, pid, err);
    if (r == 0 && write(mapped.write_fd, "", 1) != 1)
        r = error_errno(err, "start PID 1");
    if (r == 0)
        r = await_reports(holder, report.read_fd, err);
    if (r < 0) {
        /* It must be gone before the rest is released, and before its stack is used again. */
        pidfd_send_signal(pidfd, SIGKILL, NULL, 0);
        poll(&(struct pollfd){.fd = pidfd, .events = POLLIN}, 1, -1);
    }
    return r;
}

_Noreturn void lane_serve(struct holder *holder)
{
    char *stack = mmap(NULL, INIT_STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    holder->arrivals = mmap(NULL, PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED || holder->arrivals == MAP_FAILED)
        _exit(1);

    for (;;) {
        struct holder_request request;
        int fds[MESSAGE_MAX_FDS];
        if (message_receive(HOLDER_REQUESTS_FD, &request, sizeof request, fds) != sizeof request)
            _exit(0);
        struct init_arguments arguments = {.holder = holder,
                                           .sandbox_id = request.sandbox_id,
                                           .channel_fd = fds[1],
                                           .serial = request.serial};
        struct holder_reply reply = {0};
        if (start_child(holder, &arguments, stack, &reply.pids[0], &reply.error) == 0)
            reply.error.code = 0;
        close(fds[1]);
        message_send(fds[0], &reply, sizeof reply, NULL, 0);
        close(fds[0]);
    }
}
