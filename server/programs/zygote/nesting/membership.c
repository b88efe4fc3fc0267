/* Takes a process into its namespaces. It can only go down among user namespaces, and keeps no rights above,
 * so it does that as late as it can. */
#include "programs/zygote/nesting/nesting.h"

#include <fcntl.h>
#include <linux/securebits.h>
#include <sched.h>
#include <string.h>
#include <sys/param.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/stat.h>

/* PID 1 shares this with its forkserver, and never changes it. */
static struct {
    uint32_t namespaces[NAMESPACE_KINDS];
    struct span groups;
} here;

uint32_t current_namespace(enum namespace_kind kind)
{
    return here.namespaces[kind];
}

pid_t local_pid(const struct zygote *zygote, int32_t id)
{
    return id_seen_in(&zygote->state, id, here.namespaces[NAMESPACE_PID]);
}

static uint32_t id_mapped_into(const struct state *state, uint32_t id, uint32_t user_namespace, bool is_group)
{
    const struct saved_namespace *saved = state_namespace(state, user_namespace);
    if (!saved)
        return id;
    uint32_t outer = id_mapped_into(state, id, saved->owner, is_group);
    char *next = (char *)state_text(state, is_group ? saved->gid_map : saved->uid_map);
    for (uint64_t count = 1; count;) {
        uint64_t inside = strtoul(next, &next, 10), outside = strtoul(next, &next, 10);
        if (outer - outside < (count = strtoul(next, &next, 10)))
            return (uint32_t)(inside + outer - outside);
    }
    return UINT32_MAX;
}

uint32_t local_id(const struct zygote *zygote, uint32_t id, bool is_group)
{
    return id_mapped_into(&zygote->state, id, here.namespaces[NAMESPACE_USER], is_group);
}

/* Where setgroups is denied, they are the ones that were inherited. */
static int take_groups(const struct zygote *zygote, struct span span)
{
    static gid_t local[NGROUPS_MAX];
    if (state_spans_equal(&zygote->state, span, here.groups))
        return 0;
    const gid_t *groups = state_bytes(&zygote->state, span);
    size_t count = groups ? MIN(span.size / sizeof *groups, NGROUPS_MAX) : 0;
    for (size_t i = 0; i < count; i++)
        local[i] = local_id(zygote, groups[i], true);
    here.groups = span;
    return (int)syscall(SYS_setgroups, count, local);
}

/* An ID that is not mapped can only have been inherited, and -1 leaves it. */
int become_member(const struct zygote *zygote, const struct saved_credentials *ids, uint32_t user_namespace,
                  struct error *err)
{
    uint32_t uid[4], gid[4];
    for (size_t i = 0; i < ARRAY_LENGTH(uid); i++) {
        uid[i] = local_id(zygote, ids->uid[i], false);
        gid[i] = local_id(zygote, ids->gid[i], true);
    }
    if (prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP) < 0 || take_groups(zygote, ids->groups) < 0 ||
        syscall(SYS_setresgid, gid[0], gid[1], gid[2]) < 0 ||
        syscall(SYS_setresuid, uid[0], uid[1], uid[2]) < 0)
        return error_errno(err, "set its user");
    syscall(SYS_setfsgid, gid[3]);
    syscall(SYS_setfsuid, uid[3]);
    if (here.namespaces[NAMESPACE_USER] != user_namespace &&
        namespace_switch(zygote, NAMESPACE_USER, user_namespace) < 0)
        return error_errno(err, "enter its user namespace");
    here.namespaces[NAMESPACE_USER] = user_namespace;
    /* Its files in /proc belong to the host's root otherwise. */
    prctl(PR_SET_DUMPABLE, 1);
    return 0;
}

static bool is_at_or_below(const struct state *state, uint32_t user_namespace, uint32_t top)
{
    while (user_namespace && user_namespace != top)
        user_namespace = state_namespace(state, user_namespace)->owner;
    return user_namespace == top;
}

static int join(const struct zygote *zygote, enum namespace_kind kind, uint32_t ns, struct error *err)
{
    if (here.namespaces[kind] != ns && namespace_switch(zygote, kind, ns) < 0)
        return error_errno(err, "enter its %s namespace", NAMESPACE_TYPES[kind].name);
    here.namespaces[kind] = ns;
    return 0;
}

static struct saved_credentials ids_of(const struct state *state, const struct saved_process *process)
{
    range_for_each (thread, state->threads, process->threads)
        return thread->credentials;
    const uint32_t *uid = process->zombie_uid, *gid = process->zombie_gid;
    return (struct saved_credentials){.uid = {uid[0], uid[1], uid[2], uid[1]},
                                      .gid = {gid[0], gid[1], gid[2], gid[1]},
                                      .groups = here.groups};
}

/* Below, it has no rights over a folder whose owner is not mapped, and so it takes its own along. */
static int go_down(const struct zygote *zygote, const struct saved_process *process, uint32_t user_namespace,
                   struct error *err)
{
    syscall(SYS_fchdir, file_fd(zygote, process->working_folder)); /* process_enter_folder makes sure */
    struct saved_credentials ids = ids_of(&zygote->state, process);
    return become_member(zygote, &ids, user_namespace, err);
}

int gate_enter(const struct zygote *zygote, const struct saved_process *init, struct error *err)
{
    const struct state *state = &zygote->state;
    uint32_t owner = state_namespace(state, init->namespaces[NAMESPACE_PID])->owner;
    /* Those that belong higher up can only be inherited. */
    for (enum namespace_kind kind = NAMESPACE_MOUNT; kind < NAMESPACE_KINDS; kind++) {
        const struct saved_namespace *saved = state_namespace(state, init->namespaces[kind]);
        if (saved && !is_at_or_below(state, saved->owner, owner) &&
            join(zygote, kind, init->namespaces[kind], err) < 0)
            return error_result(err);
    }
    return go_down(zygote, init, owner, err);
}

int init_settle(const struct zygote *zygote, const struct saved_process *init, struct error *err)
{
    here.namespaces[NAMESPACE_PID] = init->namespaces[NAMESPACE_PID];
    if (registrar_ask(zygote, (struct registrar_request){init->pid, here.namespaces[NAMESPACE_PID], true}) <
        0)
        return error_errno(err, "announce a PID namespace");
    return 0;
}

int process_join_namespaces(const struct zygote *zygote, const struct saved_process *process,
                            struct error *err)
{
    for (enum namespace_kind kind = NAMESPACE_MOUNT;
         process->state != PROCESS_ZOMBIE && kind < NAMESPACE_KINDS; kind++)
        if (join(zygote, kind, process->namespaces[kind], err) < 0)
            return error_result(err);
    if (!process->children_pid_namespace)
        return 0;
    const struct saved_process *init = namespace_init(&zygote->state, process->children_pid_namespace);
    scoped_fd int pidfd = init ? pidfd_open(local_pid(zygote, init->pid), 0) : -1;
    return setns(pidfd, CLONE_NEWPID) < 0 ? error_errno(err, "choose the PID namespace of its children") : 0;
}

int process_enter_user_namespace(const struct zygote *zygote, const struct saved_process *process,
                                 struct error *err)
{
    uint32_t ns = process->namespaces[NAMESPACE_USER];
    if (process->state == PROCESS_ZOMBIE || (!ns && !here.namespaces[NAMESPACE_USER]))
        return 0;
    return go_down(zygote, process, ns, err);
}

static bool is_working_folder(int fd)
{
    struct statx ours, wanted;
    return statx(AT_FDCWD, "", AT_EMPTY_PATH, STATX_INO | STATX_MNT_ID, &ours) == 0 &&
           statx(fd, "", AT_EMPTY_PATH, STATX_INO | STATX_MNT_ID, &wanted) == 0 &&
           ours.stx_ino == wanted.stx_ino && ours.stx_mnt_id == wanted.stx_mnt_id;
}

bool process_takes_folder_along(const struct state *state, const struct saved_process *process)
{
    return process->namespaces[NAMESPACE_USER] && process->state != PROCESS_ZOMBIE &&
           process->root_folder >= state->files.count;
}

int process_enter_folder(const struct zygote *zygote, const struct saved_process *process, struct error *err)
{
    int fd = file_fd(zygote, process->working_folder);
    if (process_takes_folder_along(&zygote->state, process) && !is_working_folder(fd) && fchdir(fd) < 0)
        return error_errno(err, "enter its working folder");
    return 0;
}
