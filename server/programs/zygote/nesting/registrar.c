/* A process in a nested user namespace may not choose the numbers of its forks and threads in the PID
 * namespaces above. So it asks the registrar, a process that still has the restore's capabilities, to make
 * those the next ones to be given out. One asks at a time. The registrar ends once nobody can ask any more.
 */
#include "coppice/fs.h"
#include "engine/process/shared/kernel/processor.h"
#include "programs/zygote/nesting/nesting.h"

#include <fcntl.h>
#include <linux/sched.h>
#include <stdalign.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/wait.h>

struct errand {
    const struct zygote *zygote;
    int last_pid_fd;
    uint32_t ns;
    int32_t last_pid;
};

/* These return an errno. The setting is that of the writer's own PID namespace. */
static int write_last_pid(void *opaque)
{
    const struct errand *errand = opaque;
    char text[16];
    return pwrite_all(errand->last_pid_fd, text, (size_t)snprintf(text, sizeof text, "%d", errand->last_pid),
                      0) < 0
               ? errno
               : 0;
}

static int create_procs(void *opaque)
{
    const struct errand *errand = opaque;
    const struct state *state = &errand->zygote->state;
    table_for_each (system, state->file_systems)
        if (system->kind == FILE_SYSTEM_PROC && system->pid_namespace == errand->ns &&
            move_fd(proc_create(state_text(state, system->options)),
                    errand->zygote->nesting.file_systems[table_index(state->file_systems, system)]) < 0)
            return errno;
    return 0;
}

/* By a child whose number is spare at every level, so that it changes no namespace's next one. */
static int run_inside(struct errand *errand, int (*run)(void *))
{
    static alignas(16) char stack[32 * KIB];
    const struct zygote *zygote = errand->zygote;
    if (!errand->ns)
        return (errno = run(errand)) ? -1 : 0;
    pid_t numbers[MAX_NESTING_DEPTH + 1];
    for (size_t i = 0; i < ARRAY_LENGTH(numbers); i++)
        numbers[i] = zygote->births.spare_pids[1];
    struct clone_args arguments = {.flags = CLONE_VM | CLONE_FILES | CLONE_VFORK,
                                   .stack = (uintptr_t)stack,
                                   .stack_size = sizeof stack,
                                   .set_tid = (uintptr_t)numbers,
                                   .set_tid_size = pid_namespace_depth(&zygote->state, errand->ns) + 1};
    if (namespace_switch(zygote, NAMESPACE_PID, errand->ns) < 0)
        return -1;
    long pid = processor_clone(&arguments, sizeof arguments, run, errand);
    int status = 0;
    errno = pid < 0 ? (int)-pid : waitpid((pid_t)pid, &status, __WALL) < 0 ? errno : WEXITSTATUS(status);
    return errno ? -1 : 0;
}

static int make_next(struct errand *errand, struct registrar_request request)
{
    const struct state *state = &errand->zygote->state;
    for (errand->ns = request.ns;; errand->ns = state_namespace(state, errand->ns)->parent) {
        int32_t number = id_seen_in(state, request.id, errand->ns);
        /* A spare one is the same everywhere. */
        errand->last_pid = (number ? number : request.id) - 1;
        if (run_inside(errand, write_last_pid) < 0)
            return -1;
        if (!errand->ns)
            return 0;
    }
}

static int take_in(struct errand *errand, struct registrar_request init)
{
    const struct zygote *zygote = errand->zygote;
    char path[32];
    snprintf(path, sizeof path, "%d/ns/pid", init.id);
    errand->ns = init.ns;
    int fd = openat(zygote->nesting.proc, path, O_RDONLY | O_CLOEXEC);
    return move_fd(fd, namespace_fd(zygote, NAMESPACE_PID, init.ns)) < 0 ? -1
                                                                         : run_inside(errand, create_procs);
}

/* No call shows a nested namespace's from outside, so it goes on from its highest number. */
static int restore_last_pids(struct errand *errand)
{
    const struct state *state = &errand->zygote->state;
    for (errand->ns = 0; errand->ns <= state->namespaces.count; errand->ns++) {
        errand->last_pid = errand->ns ? 0 : state->sandbox.rows->last_pid;
        table_for_each (nested, state->nested_ids)
            if (nested->ns == errand->ns)
                errand->last_pid = MAX(errand->last_pid, nested->number);
        /* One whose init is a zombie takes no more processes. */
        if (errand->last_pid && run_inside(errand, write_last_pid) < 0 && errno != ENOMEM)
            return -1;
    }
    return 0;
}

static int serve(const struct zygote *zygote, struct error *err)
{
    const struct nesting_fds *fds = &zygote->nesting;
    struct errand errand = {zygote, openat(fds->proc, "sys/kernel/ns_last_pid", O_WRONLY | O_CLOEXEC), 0, 0};
    unsigned inits_to_come = 0;
    table_for_each (ns, zygote->state.namespaces)
        inits_to_come += ns->kind == NAMESPACE_PID;
    if (!inits_to_come && mounts_finish(zygote, err) < 0)
        return error_result(err);

    close(fds->requests[1]);
    for (struct registrar_request request;
         read(fds->requests[0], &request, sizeof request) == sizeof request;) {
        if ((request.is_init ? take_in : make_next)(&errand, request) < 0)
            return error_errno(err, "number task %d in its PID namespaces", request.id);
        if (request.is_init && --inits_to_come == 0 && mounts_finish(zygote, err) < 0)
            return error_result(err);
        write_all(fds->answers[1], "", 1);
    }
    return restore_last_pids(&errand) < 0 ? error_errno(err, "set the next PIDs") : 0;
}

static int create_pipe(const int numbers[2])
{
    int ends[2];
    return pipe2(ends, O_CLOEXEC) < 0 || move_fd(ends[0], numbers[0]) < 0 ? -1 : move_fd(ends[1], numbers[1]);
}

int registrar_start(const struct zygote *zygote, struct error *err)
{
    const struct nesting_fds *fds = &zygote->nesting;
    if (!zygote->state.namespaces.count)
        return 0;
    if (dontfork_except(zygote, 0, 0, err) < 0)
        return error_result(err);
    struct clone_args arguments = {.set_tid = (uintptr_t)zygote->births.spare_pids, .set_tid_size = 1};
    long pid = move_fd(eventfd(1, EFD_CLOEXEC), fds->turn) < 0 || create_pipe(fds->requests) < 0 ||
                       create_pipe(fds->answers) < 0
                   ? -1
                   : syscall(SYS_clone3, &arguments, sizeof arguments);
    if (pid == 0) {
        if (serve(zygote, err) < 0)
            report_failure(zygote, err);
        _exit(0);
    }
    return pid < 0 ? error_errno(err, "start the registrar") : 0;
}

int registrar_await(const struct zygote *zygote, struct error *err)
{
    if (!zygote->state.namespaces.count)
        return 0;
    close(zygote->nesting.requests[1]);
    int status = -1;
    waitpid(zygote->births.spare_pids[0], &status, __WALL);
    return status == 0 ? 0 : error_set(err, ECHILD, "the registrar failed");
}

void turn_begin(const struct zygote *zygote)
{
    eventfd_read(zygote->nesting.turn, &(eventfd_t){0});
}

void turn_end(const struct zygote *zygote)
{
    eventfd_write(zygote->nesting.turn, 1);
}

int registrar_ask(const struct zygote *zygote, struct registrar_request request)
{
    return write_all(zygote->nesting.requests[1], &request, sizeof request) < 0 ||
                   read(zygote->nesting.answers[0], &(char){0}, 1) != 1
               ? -1
               : 0;
}
