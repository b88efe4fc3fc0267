/* Saves one frozen process. */
#include "coppice/fs.h"
#include "engine/process/capture/capture.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

/* Below this, copying the pages takes less time than forking a twin. */
#define TWIN_FROM_BYTES (256 * KIB)

static void subject_done(struct subject *subject)
{
    close_fd(&subject->memory_fd);
    free(subject->tasks.rows);
}

/* They decide who may signal it, and its parent learns them from waitid. */
static void save_zombie_owner(const char *status, struct saved_process *process)
{
    char *uids = (char *)procfs_field(status, "Uid"), *gids = (char *)procfs_field(status, "Gid");
    for (size_t i = 0; i < ARRAY_LENGTH(process->zombie_uid); i++) {
        process->zombie_uid[i] = inner_id(strtoul(uids, &uids, 10));
        process->zombie_gid[i] = inner_id(strtoul(gids, &gids, 10));
    }
}

static int save_identity(struct capture *capture, const struct frozen_process *frozen,
                         struct subject *subject, struct error *err)
{
    scoped_buffer struct buffer status = {0}, stat = {0};
    if (procfs_read(subject->pid, "status", &status, err) < 0 ||
        procfs_read(subject->pid, "stat", &stat, err) < 0)
        return error_set(err, EAGAIN, "it ended during the capture");

    subject->private_bytes =
        (procfs_number(status.data, "RssAnon", 10) + procfs_number(status.data, "VmSwap", 10)) * KIB;

    /* The agent has the first row, and is nobody's parent among the frozen. */
    int32_t parent_pid = capture->state.processes.rows[frozen->parent + 1].pid;
    struct saved_process *process = table_add(capture->state.processes);
    process->pid = procfs_inner_id(status.data, "NStgid");
    process->parent_pid = parent_pid;
    process->group = procfs_inner_id(status.data, "NSpgid");
    process->session = procfs_inner_id(status.data, "NSsid");
    const struct membership *membership = &capture->nesting.memberships.rows[subject->row - 1];
    memcpy(process->namespaces, membership->namespaces, sizeof process->namespaces);
    process->children_pid_namespace = membership->children_pid_namespace;
    static const char *const id_keys[] = {"NStgid", "NSpgid", "NSsid"};
    for (size_t i = 0; i < ARRAY_LENGTH(id_keys); i++)
        nested_ids_save(&capture->state, process, status.data, id_keys[i]);
    process->umask = (uint32_t)procfs_number(status.data, "Umask", 8);
    process->state = frozen->zombie ? PROCESS_ZOMBIE : PROCESS_RUNNING;
    process->continued = frozen->continued;
    process->wait_status = (int32_t)procfs_stat_field(stat.data, 52);
    /* The agent is not probed. Field 35 is zero where the kernel hides the status. */
    if (frozen->zombie && frozen->parent != NO_ROW)
        process->wait_status = frozen->wait_status;
    else if (frozen->zombie && !procfs_stat_field(stat.data, 35))
        return refuse_for_now(err, "it has just ended, and only root may see how; try again");
    if (frozen->zombie)
        save_zombie_owner(status.data, process);

    /* The end of the heap, which has no field, comes from the probe. */
    static const unsigned layout_fields[] = {26, 27, 45, 46, 47, 47, 28, 48, 49, 50, 51};
    for (size_t i = 0; i < ARRAY_LENGTH(layout_fields); i++)
        process->layout[i] = procfs_stat_field(stat.data, layout_fields[i]);

    dev_t terminal = procfs_stat_field(stat.data, 7);
    process->has_terminal = terminal && !frozen->zombie;
    process->terminal = minor(terminal);
    process->in_foreground = terminal && procfs_stat_field(stat.data, 8) == procfs_stat_field(stat.data, 5);

    process->leader_has_exited = subject->pid != frozen->pid;
    const char *name = NULL, *name_end = NULL;
    if (!process->leader_has_exited || procfs_read(frozen->pid, "stat", &stat, err) == 0)
        name = strchr(stat.data, '('), name_end = strrchr(stat.data, ')');
    if (!name || !name_end || (process->leader_has_exited && name_end[2] != 'Z'))
        return error_set(err, EAGAIN, "it ended during the capture");
    snprintf(process->name, sizeof process->name, "%.*s", (int)(name_end - name - 1), name + 1);
    process->exit_signal = (int32_t)procfs_stat_field(stat.data, 38);
    return 0;
}

static bool shares(pid_t a, pid_t b, int resource)
{
    return syscall(SYS_kcmp, a, b, resource, 0, 0) == 0;
}

/* A thread shares everything with its leader. A process shares at most its folders, with its parent. */
static int check_sharing(struct capture *capture, const struct frozen_process *frozen,
                         const struct subject *subject, struct error *err)
{
    static const struct {
        int resource;
        const char *name;
    } kinds[] = {{KCMP_VM, "address space"}, {KCMP_FILES, "descriptor table"}, {KCMP_FS, "working folder"}};
    for (size_t i = 0; i < ARRAY_LENGTH(kinds); i++) {
        struct kcmp_key key = {.kind = kinds[i].resource, .pid = subject->pid};
        uint32_t other = kcmp_find(&capture->kernel_objects, key);
        const struct frozen_process *parent = table_at(capture->freezer.processes, frozen->parent);
        if (other != NO_ROW && kinds[i].resource == KCMP_FS && parent &&
            shares(subject->pid, parent->tid, KCMP_FS))
            capture->state.processes.rows[subject->row].shares_folders = true;
        else if (other != NO_ROW)
            return refuse(err, "it shares its %s with %s", kinds[i].name, process_label((pid_t)other).text);
        else
            kcmp_add(&capture->kernel_objects, key, (uint32_t)subject->pid);
        for (uint32_t t = 1; t < subject->tasks.count; t++)
            if (!shares(subject->pid, subject->tasks.rows[t]->tid, kinds[i].resource))
                return refuse(err, "one of its threads has its own %s", kinds[i].name);
    }
    return 0;
}

static int find_tasks(struct capture *capture, const struct frozen_process *frozen, struct subject *subject,
                      struct error *err)
{
    table_add(subject->tasks);
    index_for_each (entry, &capture->freezer.tasks_by_pid, (uint64_t)frozen->pid) {
        struct task *task = &capture->freezer.tasks.rows[entry->row];
        if (task->state == TASK_FROZEN)
            *(task->tid == subject->pid ? subject->tasks.rows : table_add(subject->tasks)) = task;
    }
    if (!subject->tasks.rows[0] || (subject->memory_fd = procfs_open(subject->pid, "mem", O_RDWR)) < 0)
        return error_set(err, EAGAIN, "it ended during the capture");
    if (!subject->tasks.rows[0]->job_stopped)
        return 0;
    capture->state.processes.rows[subject->row].state = PROCESS_STOPPED;
    return leave_restorer(capture, subject, err);
}

static int check_stop_is_settled(const struct capture *capture, const struct subject *subject,
                                 struct error *err)
{
    bool stopped = capture->state.processes.rows[subject->row].state == PROCESS_STOPPED;
    table_for_each (task, subject->tasks)
        if ((*task)->job_stopped != stopped)
            return error_set(err, EAGAIN, "it is in the middle of stopping");
    return 0;
}

static int save_paths(struct capture *capture, const struct subject *subject, struct error *err)
{
    /* The kernel takes no other as a process's program. */
    struct stat program;
    scoped_fd int program_fd = procfs_open(subject->pid, "exe", O_PATH);
    if (fstat(program_fd, &program) == 0 && !(program.st_mode & (S_IXUSR | S_IXGRP | S_IXOTH)))
        return refuse(err, "its program is no longer executable, which cannot be captured");

    uint32_t executable, working_folder, root_folder;
    int r;
    if ((r = node_save_link(capture, subject->pid, "exe", &executable, err)) < 0 ||
        (r = node_save_link(capture, subject->pid, "cwd", &working_folder, err)) < 0 ||
        (r = node_save_link(capture, subject->pid, "root", &root_folder, err)) < 0)
        return r;
    struct saved_process *process = &capture->state.processes.rows[subject->row];
    process->executable = file_for_node(capture, executable, O_RDONLY);
    process->working_folder = file_for_node(capture, working_folder, O_PATH);
    bool chrooted =
        strcmp(capture->nodes.rows[root_folder].link, "/") != 0 ||
        capture->state.nodes.rows[root_folder].mount_namespace != process->namespaces[NAMESPACE_MOUNT];
    process->root_folder = chrooted ? file_for_node(capture, root_folder, O_PATH) : NO_ROW;
    return 0;
}

static int save_small_files(struct capture *capture, const struct subject *subject, struct error *err)
{
    struct saved_process *process = &capture->state.processes.rows[subject->row];
    scoped_buffer struct buffer text = {0};
    int r = procfs_read(subject->pid, "auxv", &text, err);
    if (r < 0)
        return r;
    process->auxiliary_vector = state_keep(&capture->state, text.data, text.length);

    if ((r = procfs_read(subject->pid, "oom_score_adj", &text, err)) < 0)
        return r;
    process->oom_score_adjustment = (int32_t)strtol(text.data, NULL, 10);
    return 0;
}

static int save_threads(struct capture *capture, struct subject *subject, struct error *err)
{
    uint32_t first = capture->state.threads.count;
    table_for_each (task, subject->tasks) {
        int r = thread_save(capture, subject, *task, err);
        if (r < 0)
            return r;
    }
    capture->state.processes.rows[subject->row].threads = table_since(capture->state.threads, first);
    return 0;
}

/* A twin must go to the agent: a subreaper or a nested init would be told of a child that it never had. And
 * it would run under the process's seccomp filters. */
static bool may_have_twin(const struct capture *capture, const struct frozen_process *frozen,
                          const struct subject *subject)
{
    const struct saved_process *process = &capture->state.processes.rows[subject->row];
    if (subject->has_filters || process->namespaces[NAMESPACE_PID] || process->children_pid_namespace)
        return false;
    for (uint32_t row = frozen->parent; row != NO_ROW; row = capture->freezer.processes.rows[row].parent)
        if (capture->state.processes.rows[row + 1].subreaper)
            return false;
    return true;
}

/* A restore forks children from the leader, whose exit would then count as their parent's death. */
static int check_parent_death_signal(const struct capture *capture, const struct frozen_process *frozen,
                                     const struct subject *subject, struct error *err)
{
    const struct state *state = &capture->state;
    range_for_each (thread, state->threads, state->processes.rows[subject->row].threads)
        if (thread->parent_death_signal && state->processes.rows[frozen->parent + 1].leader_has_exited)
            return refuse(err, "it awaits the death of a parent whose main thread has exited");
    return 0;
}

int process_save(struct capture *capture, const struct frozen_process *frozen, struct error *err)
{
    scoped(subject_done) struct subject subject = {
        .pid = frozen->tid, .row = capture->state.processes.count, .memory_fd = -1};
    int r = save_identity(capture, frozen, &subject, err);
    if (r < 0 || frozen->zombie)
        return r;

    /* Descriptors come before mappings: they are the better way to a deleted file's contents. */
    if ((r = find_tasks(capture, frozen, &subject, err)) < 0 ||
        (r = check_sharing(capture, frozen, &subject, err)) < 0 ||
        (r = descriptors_save(capture, subject.pid, subject.row, err)) < 0 ||
        (r = save_paths(capture, &subject, err)) < 0 || (r = mappings_save(capture, &subject, err)) < 0 ||
        (r = save_small_files(capture, &subject, err)) < 0 ||
        (r = save_threads(capture, &subject, err)) < 0 ||
        (r = nesting_check_process(capture, &subject, err)) < 0 ||
        (r = timers_save(capture, &subject, err)) < 0)
        return r;

    bool want_twin = capture->use_twins && subject.private_bytes >= TWIN_FROM_BYTES &&
                     may_have_twin(capture, frozen, &subject);
    if ((r = probe_process(capture, &subject, want_twin, err)) < 0 ||
        (r = check_parent_death_signal(capture, frozen, &subject, err)) < 0 ||
        (r = check_stop_is_settled(capture, &subject, err)) < 0)
        return r;
    if (subject.has_twin && !subject.twin_is_partial)
        return 0;
    return memory_save(capture, subject.pid, subject.row, subject.has_twin ? PAGES_NOT_INHERITED : PAGES_ALL,
                       err);
}
