/* Finds the namespaces of every process, and saves all but their mounts. */
#include "coppice/text.h"
#include "engine/process/capture/capture.h"
#include "engine/process/shared/kernel/landlock.h"
#include "engine/process/shared/kernel/loopback.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/nsfs.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/utsname.h>

#define MAX_NAMESPACES 1024

/* 0 if it cannot be seen. */
static ino_t inode_of(pid_t tid, const char *file)
{
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/%s", tid, file);
    return stat(path, &status) < 0 ? 0 : status.st_ino;
}

static ino_t own_inode(struct capture *capture, enum namespace_kind kind)
{
    ino_t *own = &capture->nesting.own[kind];
    return *own ? *own : (*own = inode_of(capture->sandbox->pid, NAMESPACE_TYPES[kind].file));
}

uint32_t namespace_by_inode(const struct capture *capture, ino_t inode)
{
    const struct index_entry *known = index_next(&capture->nesting.namespaces_by_inode, inode, NULL);
    return known ? known->row + 1 : 0;
}

int namespace_open(const struct capture *capture, enum namespace_kind kind, uint32_t ns)
{
    return ns ? fcntl(capture->nesting.namespaces.rows[ns - 1].fd, F_DUPFD_CLOEXEC, 0)
              : procfs_open(capture->sandbox->pid, NAMESPACE_TYPES[kind].file, O_RDONLY);
}

struct visit {
    int fd;
    int (*run)(void *context, struct error *err);
    void *context;
    struct error *err;
    int result;
};

static void *run_visit(void *opaque)
{
    struct visit *visit = opaque;
    visit->result = unshare(CLONE_FS) < 0 || setns(visit->fd, 0) < 0 ? error_errno(visit->err, "enter it")
                                                                     : visit->run(visit->context, visit->err);
    return NULL;
}

int namespace_visit(int fd, int (*run)(void *context, struct error *err), void *context, struct error *err)
{
    struct visit visit = {fd, run, context, err, 0};
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, run_visit, &visit)))
        return error_errno(err, "start a thread");
    pthread_join(thread, NULL);
    return visit.result;
}

struct description {
    struct capture *capture;
    struct saved_namespace saved;
};

/* The filters let nothing else about it change. */
static int describe_network(void *opaque, struct error *err)
{
    int is_up = loopback_is_up();
    ((struct description *)opaque)->saved.loopback_is_up = is_up > 0;
    return is_up < 0 ? error_errno(err, "examine its loopback") : 0;
}

static int describe_ipc(void *opaque, struct error *err)
{
    (void)opaque;
    struct shm_info segments = {0};
    struct seminfo semaphores = {0};
    struct msginfo queues = {0};
    shmctl(0, SHM_INFO, (struct shmid_ds *)&segments);
    semctl(0, 0, SEM_INFO, &semaphores);
    msgctl(0, MSG_INFO, (struct msqid_ds *)&queues);
    return segments.used_ids || semaphores.semusz || queues.msgpool
               ? refuse(err, "System V objects in it cannot be captured")
               : 0;
}

static int describe_names(void *opaque, struct error *err)
{
    struct description *description = opaque;
    struct utsname names;
    if (uname(&names) < 0)
        return error_errno(err, "read its names");
    const char *rest = text_after(description->capture->sandbox->id, names.domainname);
    description->saved.has_own_domain_name = !rest || *rest != '.';
    description->saved.host_name = state_keep_text(&description->capture->state, names.nodename);
    description->saved.domain_name = state_keep_text(&description->capture->state, names.domainname);
    return 0;
}

static int save_relative(struct capture *capture, int fd, unsigned long request, enum namespace_kind kind,
                         uint32_t *ret, struct error *err)
{
    scoped_fd int relative_fd = ioctl(fd, request);
    return relative_fd < 0 ? error_errno(err, "find the one above")
                           : namespace_save(capture, relative_fd, kind, ret, err);
}

static int describe(struct description *description, int fd, struct error *err)
{
    struct capture *capture = description->capture;
    struct saved_namespace *saved = &description->saved;
    int r = save_relative(capture, fd, NS_GET_USERNS, NAMESPACE_USER, &saved->owner, err);
    if (r < 0)
        return r;
    switch (saved->kind) {
    case NAMESPACE_USER:
        return user_namespace_describe(&capture->state, fd, saved, err);
    case NAMESPACE_PID:
        return save_relative(capture, fd, NS_GET_PARENT, NAMESPACE_PID, &saved->parent, err);
    case NAMESPACE_NETWORK:
        /* See supervisor/network.c. */
        return saved->owner ? namespace_visit(fd, describe_network, description, err)
                            : refuse_for_now(err, "a route socket in it cannot be captured");
    case NAMESPACE_IPC:
        return namespace_visit(fd, describe_ipc, description, err);
    case NAMESPACE_UTS:
        return namespace_visit(fd, describe_names, description, err);
    default:
        return 0;
    }
}

int namespace_save(struct capture *capture, int fd, enum namespace_kind kind, uint32_t *ret,
                   struct error *err)
{
    struct stat status;
    if (fstat(fd, &status) < 0)
        return error_errno(err, "examine its %s namespace", NAMESPACE_TYPES[kind].name);
    if ((*ret = namespace_by_inode(capture, status.st_ino)) || status.st_ino == own_inode(capture, kind))
        return 0;
    if (capture->state.namespaces.count >= MAX_NAMESPACES)
        return refuse(err, "the sandbox has more than %d namespaces", MAX_NAMESPACES);

    struct description description = {capture, {.kind = kind}};
    if (describe(&description, fd, err) < 0)
        return error_wrap(err, "its %s namespace", NAMESPACE_TYPES[kind].name);
    int kept_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (kept_fd < 0)
        return error_errno(err, "hold its %s namespace", NAMESPACE_TYPES[kind].name);
    index_add(&capture->nesting.namespaces_by_inode, status.st_ino, capture->state.namespaces.count);
    *table_add(capture->nesting.namespaces) = (struct known_namespace){kept_fd, -1};
    *table_add(capture->state.namespaces) = description.saved;
    *ret = capture->state.namespaces.count;
    return 0;
}

static int save_link(struct capture *capture, pid_t tid, const char *file, enum namespace_kind kind,
                     uint32_t *ret, struct error *err)
{
    scoped_fd int fd = procfs_open(tid, file, O_RDONLY);
    return fd < 0 ? refuse_for_now(err, "its %s namespace is not yet in use, or no longer",
                                   NAMESPACE_TYPES[kind].name)
                  : namespace_save(capture, fd, kind, ret, err);
}

static int find_membership(struct capture *capture, const struct frozen_process *process,
                           struct membership *ret, struct error *err)
{
    /* Making or joining any other takes a capability that the sandbox's own does not give. */
    if (inode_of(process->tid, "ns/user") == own_inode(capture, NAMESPACE_USER))
        return 0;
    if (process->zombie)
        return save_link(capture, process->tid, "ns/pid", NAMESPACE_PID, &ret->namespaces[NAMESPACE_PID],
                         err);
    int r = 0;
    for (enum namespace_kind kind = 0; r == 0 && kind < NAMESPACE_KINDS; kind++)
        r = save_link(capture, process->tid, NAMESPACE_TYPES[kind].file, kind, &ret->namespaces[kind], err);
    if (r < 0 || (r = save_link(capture, process->tid, "ns/pid_for_children", NAMESPACE_PID,
                                &ret->children_pid_namespace, err)) < 0)
        return r;
    if (ret->children_pid_namespace == ret->namespaces[NAMESPACE_PID])
        ret->children_pid_namespace = 0;
    return 0;
}

int namespaces_save(struct capture *capture, struct error *err)
{
    table_for_each (process, capture->freezer.processes)
        if (find_membership(capture, process, table_add(capture->nesting.memberships), err) < 0)
            return error_wrap(err, "%s", process_label(process->pid).text);
    return mounts_save(capture, err);
}

void nested_ids_save(struct state *state, const struct saved_process *process, const char *status,
                     const char *key)
{
    uint32_t ns = process->namespaces[NAMESPACE_PID];
    for (unsigned depth = pid_namespace_depth(state, ns); depth; depth--) {
        struct saved_nested_id nested = {procfs_inner_id(status, key), ns,
                                         procfs_nested_id(status, key, depth)};
        if (nested.number)
            *table_add(state->nested_ids) = nested;
        ns = state_namespace(state, ns)->parent;
    }
}

static bool has_same_ids(const struct state *state, const struct saved_credentials *a,
                         const struct saved_credentials *b)
{
    return memcmp(a->uid, b->uid, sizeof a->uid) == 0 && memcmp(a->gid, b->gid, sizeof a->gid) == 0 &&
           state_spans_equal(state, a->groups, b->groups);
}

/* A restore enters namespaces and takes on IDs while the process has one thread. */
static int check_threads(const struct capture *capture, const struct subject *subject, struct error *err)
{
    static const char *const files[] = {"ns/net", "ns/ipc", "ns/uts", "ns/cgroup", "ns/pid_for_children"};
    const struct state *state = &capture->state;
    const struct saved_process *process = &state->processes.rows[subject->row];
    const struct saved_thread *threads = table_at(state->threads, process->threads.first);
    for (size_t i = 0; threads && subject->tasks.count > 1 && i < ARRAY_LENGTH(files); i++) {
        ino_t usual = inode_of(subject->pid, files[i]);
        for (uint32_t t = 1; t < subject->tasks.count; t++)
            if (process->children_pid_namespace || inode_of(subject->tasks.rows[t]->tid, files[i]) != usual ||
                !has_same_ids(state, &threads->credentials, &threads[t].credentials))
                return refuse_for_now(err,
                                      "a nested process whose threads differ in their namespaces or users "
                                      "cannot be captured");
    }
    return 0;
}

/* The mounts that it inherited from the sandbox around it were locked, and restored ones would not be. */
static bool could_unlock_mounts(const struct state *state, const struct saved_process *process)
{
    const struct saved_namespace *mounts = state_namespace(state, process->namespaces[NAMESPACE_MOUNT]);
    const struct saved_credentials *held = &state->threads.rows[process->threads.first].credentials;
    return mounts && mounts->owner == process->namespaces[NAMESPACE_USER] &&
           state_namespace(state, mounts->owner)->owner && held->permitted & 1U << CAP_SYS_ADMIN;
}

int nesting_check_process(struct capture *capture, const struct subject *subject, struct error *err)
{
    const struct state *state = &capture->state;
    const struct saved_process *process = &state->processes.rows[subject->row];
    bool is_nested = process->namespaces[NAMESPACE_USER], may_use_landlock = is_nested;
    range_for_each (thread, state->threads, process->threads)
        may_use_landlock |= thread->credentials.no_new_privileges;
    if (may_use_landlock && landlock_is_marked(subject->pid))
        return refuse(err, "it is under Landlock, whose rules the kernel shows to nobody");
    if (!is_nested)
        return 0;

    ino_t time = inode_of(capture->sandbox->pid, "ns/time");
    if (inode_of(subject->pid, "ns/time") != time || inode_of(subject->pid, "ns/time_for_children") != time)
        return refuse(err, "a time namespace cannot be captured");
    if (could_unlock_mounts(state, process))
        return refuse_for_now(
            err, "it may still change mounts, two user namespaces down, which cannot be captured");
    return check_threads(capture, subject, err);
}

/* An init takes no signal from itself, which is how a restore stops or kills. */
static int check_init(const struct state *state, uint32_t ns, struct error *err)
{
    const struct saved_process *init = namespace_init(state, ns);
    if (!init || init->state == PROCESS_STOPPED || init->continued ||
        (init->state == PROCESS_ZOMBIE && WIFSIGNALED(init->wait_status)))
        return refuse_for_now(err,
                              "a PID namespace whose init is stopped, killed or gone cannot be captured");
    return 0;
}

int nesting_finish(struct capture *capture, struct error *err)
{
    struct state *state = &capture->state;
    if (state->nested_ids.count)
        qsort(state->nested_ids.rows, state->nested_ids.count, sizeof *state->nested_ids.rows,
              nested_ids_compare);
    table_for_each (ns, state->namespaces)
        if (ns->kind == NAMESPACE_PID && check_init(state, table_index(state->namespaces, ns) + 1, err) < 0)
            return error_result(err);
    return 0;
}

void nesting_free(struct nesting *nesting)
{
    table_for_each (ns, nesting->namespaces) {
        close_fd(&ns->fd);
        close_fd(&ns->root_fd);
    }
    table_for_each (mount, nesting->mounts) {
        free(mount->own_source);
        close_fd(&mount->tree_fd);
    }
    table_for_each (text, nesting->mount_tables)
        free(*text);
    index_free(&nesting->namespaces_by_inode);
    index_free(&nesting->mounts_by_id);
    index_free(&nesting->file_systems_by_device);
    free(nesting->namespaces.rows);
    free(nesting->memberships.rows);
    free(nesting->mounts.rows);
    free(nesting->mount_tables.rows);
}
