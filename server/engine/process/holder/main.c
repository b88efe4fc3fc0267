#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/holder/holder.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/membarrier.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/stat.h>

static int read_whole(int fd, struct buffer *out, struct error *err)
{
    struct stat status;
    if (fstat(fd, &status) < 0 ||
        pread_all(fd, buffer_reserve(out, (size_t)status.st_size), (size_t)status.st_size, 0) < 0)
        return error_errno(err, "read the holder's input");
    buffer_commit(out, (size_t)status.st_size);
    close(fd);
    return 0;
}

static int load_state(struct holder *holder, struct error *err)
{
    scoped_buffer struct buffer bytes = {0};
    int r = read_whole(HOLDER_STATE_FD, &bytes, err);
    return r < 0 ? r : state_decode(bytes.data, bytes.length, &holder->state, err);
}

/* Compiling a filter is slow, so the holder does it once and every sandbox inherits it. Loading it while
 * privileged spares no_new_privs, which would break sudo. */
static int load_filter(struct error *err)
{
    scoped_buffer struct buffer code = {0};
    int r = read_whole(HOLDER_FILTER_FD, &code, err);
    if (r < 0)
        return r;
    struct sock_fprog program = {(unsigned short)(code.length / sizeof(struct sock_filter)),
                                 (struct sock_filter *)code.data};
    if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program) < 0)
        return error_errno(err, "load the seccomp filter");
    return 0;
}

/* A process cannot be asked what it registered for, and forks inherit this, so every restored one has it all.
 */
static void register_for_barriers(void)
{
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE, 0, 0);
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_RSEQ, 0, 0);
}

static int prepare(struct holder *holder, const char *engine_dir, struct error *err)
{
    int r;
    if ((r = load_state(holder, err)) < 0 || (r = births_plan(&holder->state, &holder->births, err)) < 0 ||
        (r = resume_prepare(err)) < 0 || (r = clocks_catch_up(holder->state.sandbox.rows, err)) < 0 ||
        (r = jail_enter(holder, engine_dir, err)) < 0 || (r = contents_open(holder, err)) < 0 ||
        (r = files_plan(holder, err)) < 0 || (r = stage_memory(holder, err)) < 0 ||
        (r = compile_scripts(holder, err)) < 0)
        return r;
    sqlite_keys_find(holder);
    register_for_barriers();
    return load_filter(err);
}

int main(int argc, char **argv)
{
    if (argc != 5)
        return 2;
    prctl(PR_SET_NAME, "coppice-holder");
    close(HOLDER_PROGRAM_FD);
    fcntl(HOLDER_REQUESTS_FD, F_SETFD, FD_CLOEXEC);
    fcntl(HOLDER_AGENT_FD, F_SETFD, FD_CLOEXEC);
    umask(0);
    /* Not sigprocmask, which leaves the C library's own signals open. */
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &(uint64_t){UINT64_MAX}, NULL, sizeof(uint64_t));

    /* A signal that the server ignores would stay ignored in every sandbox. */
    for (int signal = 1; signal <= SIGNAL_COUNT; signal++)
        syscall(SYS_rt_sigaction, signal, &(struct saved_action){0}, NULL, sizeof(uint64_t));

    static struct holder holder;
    holder.first_id = (uid_t)strtoul(argv[2], NULL, 10);
    holder.rootless = holder.first_id == ROOTLESS_FIRST_ID;
    size_t lanes = MIN(strtoul(argv[3], NULL, 10), HOLDER_MAX_LANES);

    struct holder_reply reply = {0};
    int r = deferred_receive(&holder, strtoul(argv[4], NULL, 10), &reply.error);
    if (r == 0 && (r = prepare(&holder, argv[1], &reply.error)) == 0)
        r = deferred_start_writers(&holder, reply.writers, &reply.error);
    for (size_t i = 0; r == 0 && i + 1 < lanes; i++) {
        pid_t lane = (pid_t)syscall(SYS_clone, CLONE_PARENT | SIGCHLD, 0, 0, 0, 0);
        if (lane == 0)
            lane_serve(&holder);
        reply.pids[i] = lane > 0 ? lane : 0; /* fewer lanes are only slower */
    }
    if (r == 0)
        reply.error.code = 0;
    if (message_send(HOLDER_REQUESTS_FD, &reply, sizeof reply, NULL, 0) < 0 || r < 0)
        return 1;
    lane_serve(&holder);
}
