/* The server's side of programs/supervisor. */
#include "coppice/descriptors.h"
#include "coppice/memory.h"
#include "engine/process/process_engine.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define EXIT_WAIT_MS 2000

struct supervisor {
    pthread_mutex_t lock;
    int socket_fd;
};

static int spawn(struct supervisor *supervisor, struct error *err)
{
    scoped_fd int program_fd = program_open_supervisor(err), its_end = -1;
    if (program_fd < 0)
        return program_fd;
    close_fd(&supervisor->socket_fd);
    supervisor->socket_fd = message_pair(&its_end);
    pid_t pid = its_end < 0
                    ? -1
                    : program_spawn((char *[]){"coppice-seccomp", NULL}, (int[]){its_end, program_fd}, 2);
    int status = 0;
    if (pid < 0 || TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) < 0 || (errno = WEXITSTATUS(status)))
        return error_errno(err, "start the supervisor");
    return 0;
}

int supervisor_start(struct supervisor **ret, struct error *err)
{
    *ret = xcalloc(1, sizeof **ret);
    **ret = (struct supervisor){PTHREAD_MUTEX_INITIALIZER, -1};
    return spawn(*ret, err);
}

int supervisor_listen(struct supervisor *supervisor, int listener_fd, struct error *err)
{
    pthread_mutex_lock(&supervisor->lock);
    /* One that was killed is replaced, for the sandboxes to come. */
    int r = message_send(supervisor->socket_fd, "", 1, &listener_fd, 1) < 0 ? spawn(supervisor, err) : 1;
    if (r == 0 && message_send(supervisor->socket_fd, "", 1, &listener_fd, 1) < 0)
        r = error_errno(err, "listen to the snapshot's filter");
    pthread_mutex_unlock(&supervisor->lock);
    close(listener_fd);
    return r < 0 ? r : 0;
}

void supervisor_stop(struct supervisor *supervisor)
{
    if (!supervisor)
        return;
    if (shutdown(supervisor->socket_fd, SHUT_WR) == 0)
        poll(&(struct pollfd){supervisor->socket_fd, POLLIN, 0}, 1, EXIT_WAIT_MS);
    close_fd(&supervisor->socket_fd);
    free(supervisor);
}
