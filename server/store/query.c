/* The server's side of a query: it starts the process, and ends it if it takes too long. */
#include "store/query_protocol.h"

#include "coppice/clock.h"
#include "coppice/embed.h"
#include "coppice/fs.h"
#include "coppice/memory.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/pidfd.h>
#include <sys/wait.h>

#define CANCEL_CHECK_MS 50
#define PROGRAM_FD 3
#define PROGRAM_PATH "/proc/self/fd/3"

EMBED_FILE(query_program, "coppice-query");

static int start(int program_fd, const char *database_path, int request_fd, int reply_fd, pid_t *ret_pid)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, request_fd, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, reply_fd, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, program_fd, PROGRAM_FD);
    posix_spawn_file_actions_addclosefrom_np(&actions, PROGRAM_FD + 1);
    char *argv[] = {"coppice-query", (char *)database_path, NULL};
    /* Only what it may need in order to load. */
    const char *libraries = getenv("LD_LIBRARY_PATH");
    scoped_free char *variable = libraries ? xasprintf("LD_LIBRARY_PATH=%s", libraries) : NULL;
    errno = posix_spawn(ret_pid, PROGRAM_PATH, &actions, NULL, argv, (char *[]){variable, NULL});
    int result = errno ? -1 : 0;
    posix_spawn_file_actions_destroy(&actions);
    return result;
}

static int await_exit(pid_t pid, const atomic_bool *cancelled, struct error *err)
{
    scoped_fd int pidfd = pidfd_open(pid, 0);
    if (pidfd < 0)
        return error_errno(err, "watch the query");
    int64_t deadline_us = monotonic_us() + (int64_t)QUERY_MAX_SECONDS * 1000000;
    while (poll(&(struct pollfd){.fd = pidfd, .events = POLLIN}, 1, CANCEL_CHECK_MS) <= 0) {
        if (*cancelled)
            return error_set(err, ECANCELED, "the query was cancelled");
        if (monotonic_us() > deadline_us)
            return error_set(err, EINVAL, "the query ran past the time limit of %d seconds",
                             QUERY_MAX_SECONDS);
    }
    return 0;
}

static int read_reply(int fd, int status, struct buffer *reply, struct error *err)
{
    off_t size = lseek(fd, 0, SEEK_END);
    if (size < 0 || pread_all(fd, buffer_reserve(reply, (size_t)size), (size_t)size, 0) < 0)
        return error_errno(err, "read the query's result");
    buffer_commit(reply, (size_t)size);
    if (!WIFEXITED(status))
        return error_set(err, EIO, "the query's process died: %s", strsignal(WTERMSIG(status)));
    switch (WEXITSTATUS(status)) {
    case QUERY_ANSWERED:
        return 0;
    case QUERY_REFUSED:
        return error_set(err, EINVAL, "%s", reply->data);
    case QUERY_BROKEN:
        return error_set(err, EIO, "read the lineage: %s", reply->data);
    default:
        return error_set(err, EIO, "the query's process exited with status %d", WEXITSTATUS(status));
    }
}

int query_run(const char *database_path, const struct buffer *request, const atomic_bool *cancelled,
              struct buffer *reply, struct error *err)
{
    scoped_fd int program_fd =
        program_open("coppice-query", query_program, EMBEDDED_SIZE(query_program), err);
    if (program_fd < 0)
        return program_fd;
    scoped_fd int request_fd = memfd_create("query", MFD_CLOEXEC);
    scoped_fd int reply_fd = memfd_create("reply", MFD_CLOEXEC);
    pid_t pid = 0;
    if (request_fd < 0 || reply_fd < 0 || pwrite_all(request_fd, request->data, request->length, 0) < 0 ||
        start(program_fd, database_path, request_fd, reply_fd, &pid) < 0)
        return error_set(err, EIO, "start the query: %s", strerror(errno));

    int r = await_exit(pid, cancelled, err), status = 0;
    if (r < 0)
        kill(pid, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    return r < 0 ? r : read_reply(reply_fd, status, reply, err);
}
