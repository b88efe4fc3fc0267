#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/holder/holder.h"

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
        return error_errno(err, "read the holder's input");
    buffer_commit(out, (size_t)status.st_size);
    close(fd);
    return 0;
}

static int load_state(struct holder *holder, int fd, struct error *err)
{
    scoped_buffer struct buffer bytes = {0};
    int r = read_input(fd, &bytes, err);
    return r < 0 ? r : state_decode(bytes.data, bytes.length, &holder->state, err);
}

/* A process cannot be asked what it registered for, and forks inherit this, so every restored one has it all.
 */
static void register_for_barriers(void)
{
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE, 0, 0);
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_RSEQ, 0, 0);
}

/* All that a seed can pass on. */
static int take_order(struct holder *holder, const struct holder *donor, const char *engine_dir,
                      struct holder_order *order, int fds[MESSAGE_MAX_FDS], struct error *err)
{
    if (message_receive(HOLDER_REQUESTS_FD, order, sizeof *order, fds) != sizeof *order)
        _exit(1);
    holder->is_lasting = order->is_lasting;
    holder->allows_nesting = order->allows_nesting;
    scoped_fd int view_fd = fds[ORDER_VIEW_FD];
    int r;
    /* The deferred files' descriptors come after the vestibule's, whose fixed number they could take. */
    if ((r = load_state(holder, fds[ORDER_STATE_FD], err)) < 0 ||
        (r = births_plan(&holder->state, &holder->births, err)) < 0 || (r = resume_prepare(err)) < 0 ||
        (r = clocks_catch_up(holder->state.sandbox.rows, err)) < 0 ||
        (!donor && (r = jail_enter(holder, engine_dir, err)) < 0) ||
        (!donor && (r = vestibule_create(holder, err)) < 0) ||
        (r = deferred_receive(holder, order->deferred_count, err)) < 0 ||
        (r = contents_open(holder, err)) < 0 || (r = files_plan(holder, err)) < 0)
        return r;
    return stage_memory(holder, donor, view_fd, err);
}

static int get_ready(struct holder *holder, uint64_t cookie, struct holder_reply *reply, int *ret_listener_fd)
{
    int r = compile_scripts(holder, &reply->error);
    if (r < 0)
        return r;
    sqlite_keys_find(holder);
    large_pages_collapse_heap();
    register_for_barriers();
    r = deferred_start_writers(holder, reply->writers, &reply->error);
    return r < 0 ? r : filters_load(holder, cookie, ret_listener_fd, &reply->error);
}

/* Returns only in an heir, which is then to hold another snapshot. */
static void hold(struct holder *holder, const struct holder *donor, const char *engine_dir)
{
    prctl(PR_SET_NAME, "coppice-holder");
    struct holder_order order;
    struct holder_reply reply = {0};
    int fds[MESSAGE_MAX_FDS], listener_fd = -1;
    int r = take_order(holder, donor, engine_dir, &order, fds, &reply.error);
    if (r == 0 && fds[ORDER_SEED_FD] >= 0 && (reply.pids[0] = seed_start(holder, fds[ORDER_SEED_FD])) == 0)
        return;
    if (r == 0 && (r = get_ready(holder, order.cookie, &reply, &listener_fd)) == 0)
        reply.error.code = 0;
    /* Without a seed or a lane, all is only slower. */
    for (size_t i = 1; r == 0 && i < MIN(order.lanes, HOLDER_MAX_LANES); i++)
        if ((reply.pids[i] = fork_sibling()) == 0) {
            close_fd(&listener_fd);
            lane_serve(holder);
        }
    if (message_send(HOLDER_REQUESTS_FD, &reply, sizeof reply, &listener_fd, listener_fd >= 0) < 0 || r < 0)
        _exit(1);
    close_fd(&listener_fd);
    lane_serve(holder);
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    close(HOLDER_PROGRAM_FD);
    fcntl(HOLDER_REQUESTS_FD, F_SETFD, FD_CLOEXEC);
    fcntl(HOLDER_AGENT_FD, F_SETFD, FD_CLOEXEC);
    umask(0);
    large_pages_gather_heap();
    /* Not sigprocmask, which leaves the C library's own signals open. */
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &(uint64_t){UINT64_MAX}, NULL, sizeof(uint64_t));

    /* A signal that the server ignores would stay ignored in every sandbox. */
    for (int signal = 1; signal <= SIGNAL_COUNT; signal++)
        syscall(SYS_rt_sigaction, signal, &(struct saved_action){0}, NULL, sizeof(uint64_t));

    uid_t first_id = (uid_t)strtoul(argv[2], NULL, 10);
    for (struct holder *donor = NULL, *holder;; donor = holder) {
        holder = xcalloc(1, sizeof *holder);
        holder->first_id = first_id;
        holder->rootless = first_id == ROOTLESS_FIRST_ID;
        hold(holder, donor, argv[1]);
    }
}
