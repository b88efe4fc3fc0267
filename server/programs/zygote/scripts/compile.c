/* Writes each process's script, once for all the children of a snapshot. The script lies in a file mapping,
 * so children share its pages and a later capture knows it by name. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "programs/zygote/nesting/nesting.h"
#include "programs/zygote/scripts/tracing.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

uint64_t compile_span(struct compiler *compiler, struct span span)
{
    const void *bytes = state_bytes(compiler->state, span);
    return bytes ? script_add(&compiler->script, bytes, span.size) : 0;
}

int32_t compile_pid(const struct compiler *compiler, int32_t id)
{
    int32_t number = id_seen_by(compiler->state, id, compiler->process);
    return number || !id ? number : INT32_MAX;
}

/* A flag is a word that one thread raises and others wait for. */
void raise_flag(struct buffer *steps, uint64_t flag)
{
    add_step(steps, SYS_futex, flag, FUTEX_WAKE_OP_PRIVATE, INT_MAX, 0, flag,
             FUTEX_OP(FUTEX_OP_SET, 1, FUTEX_OP_CMP_NE, 0));
}

void await_flag(struct buffer *steps, uint64_t flag)
{
    add_checked_step(steps, STEP_REPEAT_UNTIL_IT_FAILS, SYS_futex, flag, FUTEX_WAIT_PRIVATE, 0);
}

static int compare_numbers(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

static int compile_folders(struct compiler *compiler, struct buffer *steps)
{
    const struct saved_process *process = compiler->process;
    add_step(steps, SYS_umask, process->umask);
    if (process->root_folder < compiler->state->files.count) {
        add_step(steps, SYS_fchdir, (uint64_t)compiler->zygote->file_fds[process->root_folder]);
        add_step(steps, SYS_chroot, script_add(&compiler->script, ".", 2));
    }
    if (process->working_folder >= compiler->state->files.count)
        return error_set(compiler->err, EBADMSG, "it has no working folder");
    if (!process_takes_folder_along(compiler->state, process))
        add_step(steps, SYS_fchdir, (uint64_t)compiler->zygote->file_fds[process->working_folder]);
    return 0;
}

/* Those with which it has its threads numbered. */
static size_t list_registrar_fds(const struct compiler *compiler, int fds[static 3])
{
    const struct nesting_fds *nesting = &compiler->zygote->nesting;
    if (!compiler->process->namespaces[NAMESPACE_USER])
        return 0;
    memcpy(fds, (int[]){nesting->turn, nesting->requests[1], nesting->answers[0]}, sizeof(int[3]));
    return 3;
}

static int compile_descriptors(struct compiler *compiler, struct buffer *steps)
{
    const struct zygote *zygote = compiler->zygote;
    const struct saved_process *process = compiler->process;
    size_t count = 0;
    scoped_free int *kept =
        xcalloc((size_t)range_clamp(process->descriptors, compiler->state->descriptors.count).count + 5,
                sizeof *kept);
    kept[count++] = zygote->report_fd;
    kept[count++] = zygote->release_fd;
    count += list_registrar_fds(compiler, kept + count);
    range_for_each (descriptor, compiler->state->descriptors, process->descriptors) {
        if (zygote->file_fds[descriptor->file] != descriptor->fd)
            add_step(steps, SYS_dup3, (uint64_t)zygote->file_fds[descriptor->file], (uint64_t)descriptor->fd,
                     descriptor->close_on_exec ? O_CLOEXEC : 0);
        else if (!descriptor->close_on_exec)
            add_step(steps, SYS_fcntl, (uint64_t)descriptor->fd, F_SETFD, 0);
        kept[count++] = descriptor->fd;
    }

    if (!process->shares_folders && compile_folders(compiler, steps) < 0)
        return error_result(compiler->err);

    qsort(kept, count, sizeof *kept, compare_numbers);
    uint64_t from = 0;
    for (size_t i = 0; i < count; from = (uint64_t)kept[i++] + 1)
        if ((uint64_t)kept[i] > from)
            add_step(steps, SYS_close_range, from, (uint64_t)kept[i] - 1);
    add_step(steps, SYS_close_range, from, UINT_MAX);
    return 0;
}

/* After the descriptors, since closing any copy of a file drops the process's POSIX locks on it. */
static void compile_locks(struct compiler *compiler, struct buffer *steps)
{
    range_for_each (lock, compiler->state->locks, compiler->process->locks) {
        struct flock bytes = {
            .l_type = lock->exclusive ? F_WRLCK : F_RDLCK, .l_start = lock->start, .l_len = lock->length};
        if (lock->kind == LOCK_KIND_FLOCK)
            add_step(steps, SYS_flock, (uint64_t)lock->fd, LOCK_NB | (lock->exclusive ? LOCK_EX : LOCK_SH));
        else
            add_step(steps, SYS_fcntl, (uint64_t)lock->fd,
                     lock->kind == LOCK_KIND_POSIX ? F_SETLK : F_OFD_SETLK,
                     script_add(&compiler->script, &bytes, sizeof bytes));
    }
}

static void compile_clone(struct compiler *compiler, struct clone_args arguments, int32_t tid,
                          struct buffer *steps)
{
    struct script *script = &compiler->script;
    if (!compiler->process->namespaces[NAMESPACE_USER]) {
        arguments.set_tid = script_add(script, &tid, sizeof tid);
        arguments.set_tid_size = 1;
        add_step(steps, SYS_clone3, script_add(script, &arguments, sizeof arguments), sizeof arguments);
        return;
    }
    const struct nesting_fds *fds = &compiler->zygote->nesting;
    struct registrar_request request = {tid, compiler->process->namespaces[NAMESPACE_PID], false};
    uint64_t turn = script_add(script, NULL, sizeof(uint64_t));
    add_step(steps, SYS_read, (uint64_t)fds->turn, turn, sizeof(uint64_t));
    add_step(steps, SYS_write, (uint64_t)fds->requests[1], script_add(script, &request, sizeof request),
             sizeof request);
    add_step(steps, SYS_read, (uint64_t)fds->answers[0], script_add(script, NULL, 1), 1);
    add_step(steps, SYS_clone3, script_add(script, &arguments, sizeof arguments), sizeof arguments);
    add_step(steps, SYS_write, (uint64_t)fds->turn, turn, sizeof(uint64_t));
}

/* Starts a thread, which sets itself up, raises `ready` and waits for `released`. */
static int compile_other_thread(struct compiler *compiler, const struct saved_thread *thread, uint64_t ready,
                                uint64_t released, struct buffer *leader_steps)
{
    scoped_buffer struct buffer steps = {0};
    compile_thread_state(compiler, thread, &steps);
    if (!compiler->has_common_filters)
        compile_filters(compiler, thread, &steps);
    int r;
    if (compiler->state->tracees.count) {
        r = compile_traced_ending(compiler, (struct traced_ending){thread, ready, released}, &steps);
    } else {
        raise_flag(&steps, ready);
        await_flag(&steps, released);
        r = compile_resume(compiler, thread, &steps);
    }
    if (r < 0)
        return r;

    struct clone_args arguments = {
        .flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM,
        .stack = script_add(&compiler->script, steps.data, steps.length) - sizeof(struct step),
        .stack_size = sizeof(struct step),
    };
    compile_clone(compiler, arguments, thread->tid, leader_steps);
    return 0;
}

static int compile_threads(struct compiler *compiler, uint64_t released, struct buffer *steps)
{
    struct range threads = compiler->process->threads;
    uint64_t ready_flags = script_add(&compiler->script, NULL, threads.count * sizeof(uint32_t));
    const struct saved_thread *saved = &compiler->state->threads.rows[threads.first];
    uint32_t first_other = compiler->process->leader_has_exited ? 0 : 1;
    for (uint32_t i = first_other; i < threads.count; i++) {
        int r =
            compile_other_thread(compiler, saved + i, ready_flags + i * sizeof(uint32_t), released, steps);
        if (r < 0)
            return r;
    }
    int registrar_fds[3];
    for (size_t i = list_registrar_fds(compiler, registrar_fds); i > 0; i--)
        add_step(steps, SYS_close, (uint64_t)registrar_fds[i - 1]);
    if (first_other) {
        compile_thread_state(compiler, saved, steps);
    } else {
        add_step(steps, SYS_prctl, PR_SET_NAME,
                 script_add(&compiler->script, compiler->process->name, sizeof compiler->process->name));
        compile_credentials(compiler, &saved->credentials, steps);
    }
    for (uint32_t i = first_other; i < threads.count; i++)
        await_flag(steps, ready_flags + i * sizeof(uint32_t));
    return 0;
}

/* These come after the credentials, whose change would undo the first or trip over the limits. */
static void compile_attributes(struct compiler *compiler, struct buffer *steps)
{
    const struct saved_process *process = compiler->process;
    add_step(steps, SYS_prctl, PR_SET_DUMPABLE, process->dumpable == 1);
    if (process->subreaper)
        add_step(steps, SYS_prctl, PR_SET_CHILD_SUBREAPER, 1);
    if (process->huge_pages_disabled)
        add_step(steps, SYS_prctl, PR_SET_THP_DISABLE, 1);

    for (uint64_t resource = 0; resource < LIMIT_COUNT; resource++) {
        /* A sandbox cannot have more than the server now has. */
        uint64_t own[2], limit[2];
        syscall(SYS_prlimit64, 0, resource, NULL, own);
        for (size_t i = 0; i < 2; i++)
            limit[i] = process->limits[resource][i] < own[1] ? process->limits[resource][i] : own[1];
        if (limit[0] != own[0] || limit[1] != own[1])
            add_step(steps, SYS_prlimit64, 0, resource, script_add(&compiler->script, limit, sizeof limit));
    }
}

/* Seeking in a file of /proc fixes its text, so this waits until the process is itself again. */
static void compile_late_offsets(struct compiler *compiler, struct buffer *steps)
{
    range_for_each (descriptor, compiler->state->descriptors, compiler->process->descriptors) {
        const struct saved_file *file = &compiler->state->files.rows[descriptor->file];
        if (file_is_late(file) && file->offset)
            add_step(steps, SYS_lseek, (uint64_t)descriptor->fd, (uint64_t)file->offset, SEEK_SET);
    }
}

static void compile_report_and_wait(struct compiler *compiler, struct buffer *steps)
{
    uint64_t report_fd = (uint64_t)compiler->zygote->report_fd;
    uint64_t release_fd = (uint64_t)compiler->zygote->release_fd;
    uint64_t zeros = script_add(&compiler->script, NULL, sizeof(struct step_report));
    add_step(steps, SYS_write, report_fd, zeros, sizeof(struct step_report));
    add_step(steps, SYS_close, report_fd);
    /* It finishes its script when it is continued, or when a capture borrows it. */
    if (compiler->process->state == PROCESS_STOPPED)
        add_step(steps, SYS_kill, (uint64_t)compile_pid(compiler, compiler->process->pid), SIGSTOP);
    add_step(steps, SYS_read, release_fd, zeros, 1);
    add_step(steps, SYS_close, release_fd);
}

static int compile_process(struct compiler *compiler, struct process_plan *plan)
{
    struct range threads = range_clamp(compiler->process->threads, compiler->state->threads.count);
    if (!threads.count)
        return error_set(compiler->err, EBADMSG, "it has no threads");

    scoped_buffer struct buffer steps = {0};
    compiler->has_common_filters = filters_are_common(compiler);
    uint64_t released = script_add(&compiler->script, NULL, sizeof(uint32_t));
    int r;
    if ((r = compile_memory(compiler, &steps)) < 0 || (r = compile_descriptors(compiler, &steps)) < 0)
        return r;
    compile_locks(compiler, &steps);
    compile_signals(compiler, &steps);
    if ((r = compile_threads(compiler, released, &steps)) < 0)
        return r;
    compile_timers(compiler, &steps);
    compile_attributes(compiler, &steps);
    compile_late_offsets(compiler, &steps);
    compile_recipients(compiler, &steps);
    if (!compiler->process->leader_has_exited)
        compile_filters(compiler, &compiler->state->threads.rows[threads.first], &steps);
    if (compiler->state->tracees.count)
        return compile_traced_leader(compiler, released, &steps, plan);
    compile_report_and_wait(compiler, &steps);
    if (threads.count > 1 || compiler->process->leader_has_exited)
        raise_flag(&steps, released);
    if (compiler->process->leader_has_exited)
        add_step(&steps, SYS_exit);
    else if ((r = compile_resume(compiler, &compiler->state->threads.rows[threads.first], &steps)) < 0)
        return r;
    plan->first_step = script_add(&compiler->script, steps.data, steps.length);
    return 0;
}

static int install(const struct script *script, struct error *err)
{
    if (script->image.length > SCRIPT_MAX_BYTES / 2)
        return error_set(err, E2BIG, "its script is larger than %zu bytes", SCRIPT_MAX_BYTES / 2);
    scoped_fd int fd = memfd_create(RESTORER_NAME, MFD_CLOEXEC);
    if (fd < 0 || write_all(fd, script->image.data, script->image.length) < 0 ||
        mmap((void *)script->base, script->image.length, PROT_READ | PROT_WRITE | PROT_EXEC,
             MAP_PRIVATE | MAP_FIXED_NOREPLACE, fd, 0) == MAP_FAILED)
        return error_errno(err, "map its script");
    return 0;
}

int compile_scripts(struct zygote *zygote, struct error *err)
{
    table_for_each (process, zygote->state.processes) {
        if (process->pid == 1 || process->state == PROCESS_ZOMBIE)
            continue;
        struct process_plan *plan = &zygote->plans[table_index(zygote->state.processes, process)];
        struct compiler compiler = {
            .zygote = zygote, .state = &zygote->state, .process = process, .err = err};
        script_begin(&compiler.script, plan->arena.start);
        int r = compile_process(&compiler, plan);
        if (r == 0)
            r = install(&compiler.script, err);
        script_free(&compiler.script);
        if (r < 0)
            return error_wrap(err, "process %d (%.15s)", process->pid, process->name);
    }
    return 0;
}
