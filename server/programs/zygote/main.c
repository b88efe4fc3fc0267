#include "coppice/fs.h"
#include "coppice/memory.h"
#include "programs/zygote/zygote.h"

#include <fcntl.h>
#include <linux/membarrier.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/stat.h>

int read_input(int fd, struct buffer *out, struct error *err)
{
    struct stat status;
    if (fstat(fd, &status) < 0 ||
        pread_all(fd, buffer_reserve(out, (size_t)status.st_size), (size_t)status.st_size, 0) < 0)
        return error_errno(err, "read the zygote's input");
    buffer_commit(out, (size_t)status.st_size);
    close(fd);
    return 0;
}

static int load_state(struct zygote *zygote, int fd, struct error *err)
{
    scoped_buffer struct buffer bytes = {0};
    int r = read_input(fd, &bytes, err);
    return r < 0 ? r : state_decode(bytes.data, bytes.length, &zygote->state, err);
}

/* A process cannot be asked what it registered for, and forks inherit this, so every restored one has it all.
 */
static void register_for_barriers(void)
{
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE, 0, 0);
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_RSEQ, 0, 0);
}

/* All that a spawner can pass on. */
static int take_order(struct zygote *zygote, const struct zygote *base, const char *engine_dir,
                      struct zygote_order *order, int fds[MESSAGE_MAX_FDS], struct error *err)
{
    if (message_receive(ZYGOTE_REQUESTS_FD, order, sizeof *order, fds) != sizeof *order)
        _exit(1);
    zygote->is_lasting = order->is_lasting;
    zygote->allows_nesting = order->allows_nesting;
    scoped_fd int view_fd = fds[ORDER_VIEW_FD];
    int r;
    /* The deferred files' descriptors come after the bare mount namespace's, whose fixed number they could
     * take. */
    if ((r = load_state(zygote, fds[ORDER_STATE_FD], err)) < 0 ||
        (r = births_plan(&zygote->state, &zygote->births, err)) < 0 || (r = resume_prepare(err)) < 0 ||
        (r = clocks_catch_up(zygote->state.sandbox.rows, err)) < 0 ||
        (!base && (r = jail_enter(zygote, engine_dir, err)) < 0) ||
        (!base && (r = bare_mounts_create(zygote, err)) < 0) ||
        (r = deferred_receive(zygote, order->deferred_count, err)) < 0 ||
        (r = contents_open(zygote, err)) < 0 || (r = files_plan(zygote, err)) < 0)
        return r;
    return stage_memory(zygote, base, view_fd, err);
}

static int get_ready(struct zygote *zygote, uint64_t cookie, struct zygote_reply *reply, int *ret_listener_fd)
{
    int r = compile_scripts(zygote, &reply->error);
    if (r < 0)
        return r;
    sqlite_keys_find(zygote);
    large_pages_collapse_heap();
    register_for_barriers();
    r = deferred_start_writers(zygote, reply->writers, &reply->error);
    return r < 0 ? r : filters_load(zygote, cookie, ret_listener_fd, &reply->error);
}

/* Returns only in a derived zygote, which is then to hold another snapshot. */
static void hold(struct zygote *zygote, const struct zygote *base, const char *engine_dir)
{
    prctl(PR_SET_NAME, "coppice-zygote");
    struct zygote_order order;
    struct zygote_reply reply = {0};
    int fds[MESSAGE_MAX_FDS], listener_fd = -1;
    int r = take_order(zygote, base, engine_dir, &order, fds, &reply.error);
    if (r == 0 && fds[ORDER_SPAWNER_FD] >= 0 &&
        (reply.pids[0] = spawner_start(zygote, fds[ORDER_SPAWNER_FD])) == 0)
        return;
    if (r == 0 && (r = get_ready(zygote, order.cookie, &reply, &listener_fd)) == 0)
        reply.error.code = 0;
    /* Without a spawner or a forkserver, all is only slower. */
    for (size_t i = 1; r == 0 && i < MIN(order.forkservers, ZYGOTE_MAX_FORKSERVERS); i++)
        if ((reply.pids[i] = fork_sibling()) == 0) {
            close_fd(&listener_fd);
            forkserver_serve(zygote);
        }
    if (message_send(ZYGOTE_REQUESTS_FD, &reply, sizeof reply, &listener_fd, listener_fd >= 0) < 0 || r < 0)
        _exit(1);
    close_fd(&listener_fd);
    forkserver_serve(zygote);
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    close(ZYGOTE_PROGRAM_FD);
    fcntl(ZYGOTE_REQUESTS_FD, F_SETFD, FD_CLOEXEC);
    fcntl(ZYGOTE_AGENT_FD, F_SETFD, FD_CLOEXEC);
    umask(0);
    large_pages_gather_heap();
    /* Not sigprocmask, which leaves the C library's own signals open. */
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &(uint64_t){UINT64_MAX}, NULL, sizeof(uint64_t));

    /* A signal that the server ignores would stay ignored in every sandbox. */
    for (int signal = 1; signal <= SIGNAL_COUNT; signal++)
        syscall(SYS_rt_sigaction, signal, &(struct saved_action){0}, NULL, sizeof(uint64_t));

    uid_t first_id = (uid_t)strtoul(argv[2], NULL, 10);
    for (struct zygote *base = NULL, *zygote;; base = zygote) {
        zygote = xcalloc(1, sizeof *zygote);
        zygote->first_id = first_id;
        zygote->rootless = first_id == ROOTLESS_FIRST_ID;
        hold(zygote, base, argv[1]);
    }
}
